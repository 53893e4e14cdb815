// Runs MCP's conformance tool. It imports `globSync`, which Node.js 20 lacks and no server scenario calls.

import { register } from 'node:module';

const asUrl = (source) => `data:text/javascript,${encodeURIComponent(source)}`;
const fs = asUrl(`export * from 'node:fs'; export const globSync = undefined;`);
register(
  asUrl(`export const resolve = (name, from, next) =>
    next(name === 'fs' && from.parentURL.includes('/conformance/dist/') ? ${JSON.stringify(fs)} : name, from);`),
);
await import('../../node_modules/@modelcontextprotocol/conformance/dist/index.js');
