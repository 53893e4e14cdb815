// All that differs between a session's repository and its workspace.

import { diffLines, parsePatch } from './diff.js';
import { badge, button, empty, muted, page, problemLine, saveAs } from './dom.js';
import { counted, size } from './format.js';
import { useApp, useCounter, useLoaded } from './hooks.js';
import { useState } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

const SHOWN_BYTES = 4 * 2 ** 20;
/** Files beyond either begin folded. */
const [LINES_OF_A_FILE, LINES_IN_ALL] = [500, 3000];

/** @param {{sessionId: string, isRunning: boolean}} props */
export function ChangesView({ sessionId, isRunning }) {
  const { relay } = useApp();
  const [round, refresh] = useCounter();
  const { value, problem, isLoading } = useLoaded(() => load(relay, sessionId), sessionId, `${round} ${isRunning}`);
  const again = (/** @type {string} */ label) => button(label, () => isLoading || refresh(), { 'aria-disabled': isLoading });
  if (value === null) return page(empty('This session did not begin with a repository, so it has no patch. What it has written is under Files.'));
  if (!value) return page(problemLine(problem) ?? empty('Making the diff…'), problem && h('div', { class: 'actions' }, again('Try again')));

  const { checkout, summary, omissions, patch, files } = value;
  const base = [checkout.name ?? checkout.url ?? 'The bundle', checkout.ref, checkout.commit.slice(0, 10)].filter(Boolean).join(' · ');
  const caveats = [
    isRunning && 'The agent is still at work.',
    patch.size > SHOWN_BYTES && `Only the first ${size(SHOWN_BYTES)} of ${size(patch.size)} are shown. The download has all.`,
    checkout.submodules > 0 && `Not checked out: ${counted(checkout.submodules, 'submodule')}.`,
    checkout.lfsFiles > 0 && `Only as pointers: ${counted(checkout.lfsFiles, 'file')} of Git LFS.`,
    ...omissions,
  ];
  let lines = 0;
  const fileView = (/** @type {import('./diff.js').FileDiff} */ file) => {
    const beginsOpen = file.lines.length <= LINES_OF_A_FILE && (lines += file.lines.length) <= LINES_IN_ALL;
    return h(FileView, { key: [file.path, ...file.notes].join(), file, beginsOpen });
  };
  return page(
    h(
      'div',
      { class: 'row filters' },
      h('h2', null, summary.filesChanged ? `${counted(summary.filesChanged, 'file')} changed` : 'Nothing has changed'),
      summary.filesChanged > 0 && tally(summary.insertions, summary.deletions),
      h('span', { class: 'muted' }, base),
      again('Refresh'),
      summary.filesChanged > 0 && button('Download patch', () => saveAs('changes.diff', patch), { class: 'primary' }),
    ),
    problemLine(problem),
    caveats.map((caveat) => caveat && muted(caveat)),
    files.map(fileView),
  );
}

/**
 * @param {import('./api.js').Relay} relay
 * @param {string} sessionId
 */
async function load(relay, sessionId) {
  const response = await relay.fetch(`console/api/changes?${new URLSearchParams({ sessionId })}`);
  if (response.status === 204) return null;
  const body = await response.blob();
  const lineEnd = new Uint8Array(await body.slice(0, SHOWN_BYTES).arrayBuffer()).indexOf('\n'.charCodeAt(0));
  /** @type {Changes} */
  const changes = JSON.parse(await body.slice(0, lineEnd).text());
  const patch = body.slice(lineEnd + 1);
  return { ...changes, patch, files: parsePatch(await patch.slice(0, SHOWN_BYTES).text()) };
}

/** @param {{file: import('./diff.js').FileDiff, beginsOpen: boolean}} props */
function FileView({ file: { path, notes, lines }, beginsOpen }) {
  const [isOpen, setOpen] = useState(beginsOpen);
  const countOf = (/** @type {string} */ kind) => lines.filter((line) => line.kind === kind).length;
  const summary = h('summary', null, h('code', null, path), notes.map((note) => badge('note', note)), lines.length > 0 && tally(countOf('added'), countOf('removed')));
  const onToggle = (/** @type {Event} */ { target }) => setOpen(/** @type {HTMLDetailsElement} */ (target).open);
  return h('details', { class: 'file', open: isOpen, onToggle }, summary, isOpen && lines.length > 0 && diffLines(lines));
}

/**
 * @param {number} added
 * @param {number} removed
 */
function tally(added, removed) {
  return h('span', { class: 'tally' }, h('span', { class: 'good' }, `+${added}`), ' ', h('span', { class: 'bad' }, `−${removed}`));
}
