// Loaded into each dsh that the relay launches. dsh unpacks its native modules into a cache that all its
// processes share, but each of them reads and hashes all 100 MB of it again before it loads one. This loads a
// module straight from the cache once some process has unpacked it in full.
import { createHash } from 'node:crypto';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';

export const name = 'dsh-relay-modules';

/** @param {{ effect(start: () => () => void): void }} ctx */
export function apply(ctx) {
  const cache = join(process.env.PKG_NATIVE_CACHE_PATH || join(homedir(), '.cache'), 'pkg');
  ctx.effect(() => {
    const unpackAndLoad = process.dlopen;
    process.dlopen = (module, path, ...flags) => {
      const content = readFileSync(path);
      const folder = join(cache, createHash('sha256').update(content).digest('hex'));
      const [unpacked, mark] = [join(folder, path.split('/node_modules/').at(-1) ?? ''), join(folder, '.complete')];
      try {
        if (existsSync(mark) && readFileSync(unpacked).equals(content)) return unpackAndLoad(module, unpacked, ...flags);
      } catch {
        // Something has cleaned the cache in part, and unpacking mends it.
      }
      unpackAndLoad(module, path, ...flags);
      try {
        if (existsSync(unpacked)) writeFileSync(mark, '');
      } catch {
        // A cache that is read-only stays unmarked.
      }
    };
    return () => void (process.dlopen = unpackAndLoad);
  });
}
