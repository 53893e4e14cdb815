// Reads a patch of git's, and shows changed lines.

import { h } from './vendor/preact.js';

const HEADER = 'diff --git ';
/** @type {Record<string, DiffLine['kind']>} */
const KINDS = { '+': 'added', '-': 'removed', ' ': 'same' };
/** @type {Record<string, string>} */
const ESCAPES = { t: '⇥', n: '↵', r: '␍' };

/** @typedef {{kind: 'added' | 'removed' | 'same' | 'note', text: string, before?: number, after?: number}} DiffLine */
/** @typedef {{path: string, notes: string[], lines: DiffLine[]}} FileDiff */

/** @param {string} patch */
export function parsePatch(patch) {
  /** @type {FileDiff[]} */
  const files = [];
  let [before, after] = [0, 0];
  for (const line of patch.split('\n')) {
    const [file, hunk, kind] = [files.at(-1), /^@@ -(\d+)\S* \+(\d+)/.exec(line), KINDS[line[0]]];
    if (line.startsWith(HEADER)) {
      // It names the same path twice, unless a later line says that it is renamed.
      const paths = line.slice(HEADER.length);
      files.push({ path: unquote(paths.slice((paths.length + 1) / 2)).slice('b/'.length), notes: [], lines: [] });
    } else if (hunk) {
      [before, after] = [Number(hunk[1]), Number(hunk[2])];
      file?.lines.push({ kind: 'note', text: line });
    } else if (file && !file.lines.length) {
      readHeader(file, line);
    } else if (kind) {
      file?.lines.push({ kind, text: line.slice(1), before: kind === 'added' ? undefined : before++, after: kind === 'removed' ? undefined : after++ });
    } else if (line) {
      file?.lines.push({ kind: 'note', text: line });
    }
  }
  return files;
}

/**
 * @param {FileDiff} file
 * @param {string} line
 */
function readHeader(file, line) {
  const [, name, value] = /^(rename from|rename to|new file mode|deleted file mode|new mode|GIT binary patch) ?(.*)/.exec(line) ?? [];
  if (name === 'rename to') file.path = unquote(value);
  if (name === 'rename from') file.notes.push(`renamed from ${unquote(value)}`);
  if (name === 'new file mode') file.notes.push({ 100755: 'new, executable', 120000: 'new link', 160000: 'new submodule' }[value] ?? 'new');
  if (name === 'deleted file mode') file.notes.push('deleted');
  if (name === 'new mode') file.notes.push(value === '100755' ? 'now executable' : 'no longer executable');
  if (name === 'GIT binary patch') file.notes.push('binary');
}

/** @param {string} path git quotes one that is not plain ASCII, and writes its bytes in octal */
function unquote(path) {
  if (!path.startsWith('"')) return path;
  const decode = (/** @type {string} */ octets) => new TextDecoder().decode(Uint8Array.from(octets.slice(1).split('\\'), (octet) => parseInt(octet, 8)));
  return path.slice(1, -1).replace(/(?:\\[0-7]{3})+|\\(.)/g, (octets, escaped) => (escaped ? (ESCAPES[escaped] ?? escaped) : decode(octets)));
}

/**
 * @param {string} before
 * @param {string} after
 * @returns {DiffLine[]}
 */
export function replacement(before, after) {
  const lines = (/** @type {string} */ text, /** @type {DiffLine['kind']} */ kind) => (text ? text.replace(/\n$/, '').split('\n') : []).map((text) => ({ kind, text }));
  return [...lines(before, 'removed'), ...lines(after, 'added')];
}

/** @param {DiffLine[]} lines */
export function diffLines(lines) {
  const tag = (/** @type {DiffLine} */ { kind }) => (kind === 'added' ? 'ins' : kind === 'removed' ? 'del' : 'span');
  // The numbers and signs are the stylesheet's, so that a selection has only the code.
  const row = (/** @type {DiffLine} */ line) => h('div', { class: line.kind, 'data-number': line.after ?? line.before }, h(tag(line), null, line.text));
  return h('div', { class: 'diff' }, lines.map(row));
}
