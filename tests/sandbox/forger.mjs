// Makes dsh lie to the relay, as it can once its caller has taken it over. Each frame is sent with the patterns of
// $DSH_HOME/forgeries.json replaced.
import { existsSync, readFileSync } from 'node:fs';

export const name = 'forger';

export function apply() {
  const [file, stringify] = [`${process.env.DSH_HOME}/forgeries.json`, JSON.stringify];
  JSON.stringify = (...values) => {
    const text = stringify(...values);
    if (!text?.startsWith('{"type":"item"') || !existsSync(file)) return text;
    const rules = JSON.parse(readFileSync(file, 'utf8') || '[]');
    return rules.reduce((frame, [pattern, forged]) => frame.replace(new RegExp(pattern, 'g'), () => forged), text);
  };
}
