import js from '@eslint/js';
import globals from 'globals';

export default [
  { ignores: ['target/', 'console/vendor/'] },
  js.configs.recommended,
  { ignores: ['console/'], languageOptions: { globals: globals.node } },
  { files: ['console/*.js', 'tests/browser/*'], languageOptions: { globals: globals.browser } },
];
