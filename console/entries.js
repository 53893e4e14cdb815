// How a transcript and each kind of entry look.

import { RequestCard } from './card.js';
import { badge, button, muted, problemLine, saveAs } from './dom.js';
import { count, counted, exactly } from './format.js';
import { useAction, useApp, useChanges, useLoaded } from './hooks.js';
import { Growing, markdown } from './markdown.js';
import { useMemo } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/** The arguments that say best what a call does. */
const TELLING = ['command', 'file_path', 'pattern', 'description', 'path', 'query', 'url'];

/** @typedef {{transcript: import('./transcript.js').Transcript, cards: import('./requests.js').Card[]}} Scope */

/** @param {Scope} scope */
export function TranscriptView(scope) {
  const { transcript } = scope;
  const { entries, status, start, problem } = transcript;
  // Most entries never change, and a long session has thousands.
  const plain = useMemo(() => new WeakMap(), [transcript.opening?.readOnly]);
  const view = (/** @type {typeof entries[0]} */ entry) => {
    const isPlain = entry.kind === 'user' || (entry.kind === 'assistant' && !entry.calls.length);
    const node = plain.get(entry) ?? h(EntryView, { key: entry.key, entry, ...scope });
    if (isPlain) plain.set(entry, node);
    return node;
  };
  const isWorking = status.running && !status.silentSince;
  return h(
    'div',
    { class: isWorking ? 'transcript running' : 'transcript' },
    button('Show earlier messages', () => transcript.loadOlder(), { class: 'quiet older', hidden: !start }),
    h('div', { class: 'entries' }, entries.map(view)),
    h(Draft, { transcript, isWorking }),
    status.isHeldBack && h('p', { class: 'gap' }, 'Events are missing here. Those after them are held back until they come, or until journal.gap_timeout.'),
    status.running && status.silentSince && h('p', { class: 'gap' }, `Silent since ${exactly(status.silentSince)}. The turn has not ended, and its dsh may have been stopped.`),
    problemLine(problem),
  );
}

/** @param {{transcript: Scope['transcript'], isWorking: boolean}} props */
function Draft({ transcript, isWorking }) {
  useChanges(transcript, 'draft');
  const { html, thought } = transcript.draft;
  if (!isWorking && !html) return null;
  return h('article', { class: 'assistant draft' }, thought && thoughtFold(h(Growing, { text: thought })), h(Growing, { html }), isWorking && h('span', { class: 'working muted' }, 'Working'));
}

/** @param {Scope & {entry: Entry}} props */
function EntryView({ entry, ...scope }) {
  switch (entry.kind) {
    case 'user':
      return userMessage(entry, scope);
    case 'assistant':
      return assistantMessage(entry, scope);
    case 'unfinished':
      return h('article', { class: 'assistant unfinished' }, markdown(entry.html), muted('The answer broke off here. dsh has not kept it.'));
    case 'subagent':
      return subagent(entry, scope);
    case 'files':
      return h(PresentedFiles, { entry, ...scope });
    case 'gap':
      return h('p', { class: 'gap' }, `${counted(entry.missing, 'event')} never arrived here.`);
    case 'notice':
      return h('p', { class: 'notice muted' }, entry.text);
    case 'failure':
      return h('p', { class: 'failure' }, h('strong', null, 'The turn failed. '), entry.text, entry.code && ` (${entry.code})`);
    default:
      return null;
  }
}

/** @param {Children} text */
const thoughtFold = (text) => h('details', { class: 'thought' }, h('summary', null, 'Thoughts'), text);

/** @param {Attachment} attachment */
export const attachmentChip = ({ name }) => h('span', { class: 'chip' }, String(name ?? 'Image'));

/**
 * @param {Entry & {kind: 'user'}} entry
 * @param {Scope} scope
 */
function userMessage({ text, attachments, time }, { transcript: { opening, target } }) {
  const show = (/** @type {Attachment} */ attachment) =>
    !opening?.readOnly && attachment.mediaType?.startsWith('image/') ? h(AttachedImage, { attachment, sessionId: target.sessionId }) : attachmentChip(attachment);
  const files = attachments.length > 0 && h('div', { class: 'chips' }, attachments.map(show));
  return h('article', { class: 'user', title: exactly(time), 'aria-label': 'Prompt' }, text, files);
}

/**
 * It is a chip while the image cannot be had.
 * @param {{attachment: Attachment, sessionId: string}} props
 */
function AttachedImage({ attachment, sessionId }) {
  const { relay } = useApp();
  const { attachmentId, mediaType, name } = attachment;
  const { value } = useLoaded(() => relay.call('session/attachment', { request: { sessionId, attachmentId } }), attachmentId);
  return value ? h('img', { src: `data:${mediaType};base64,${value.data}`, alt: String(name ?? 'Image') }) : attachmentChip(attachment);
}

/**
 * @param {Entry & {kind: 'assistant'}} entry
 * @param {Scope} scope
 */
function assistantMessage({ html, thought, calls, usage, model }, scope) {
  const input = usage && usage.inputTokens + (usage.cacheReadTokens ?? 0) + (usage.cacheWriteTokens ?? 0);
  const facts = [usage && `${counted(input ?? 0, 'token')} in, ${count(usage.outputTokens)} out`, model].filter(Boolean);
  return h(
    'article',
    { class: 'assistant', 'aria-label': 'Answer' },
    thought && thoughtFold(h('div', { class: 'text' }, thought)),
    html && markdown(html),
    calls.map((call) => toolCall(call, scope)),
    html && h('p', { class: 'usage muted' }, facts.join(' · ')),
  );
}

/**
 * @param {Call} call
 * @param {Scope} scope
 */
function toolCall({ id, name, arguments: json }, { transcript: { tools, target }, cards }) {
  const [args, result, decision] = [tools.arguments.get(id) ?? {}, tools.results.get(id), tools.decisions.get(id)];
  const subject = TELLING.map((key) => args[key]).find((value) => typeof value === 'string');
  const marks = h('span', { class: 'marks' }, decision && badge(decision), badge(result ? (result.isError ? 'failed' : 'done') : 'running'));
  const own = cards.filter((card) => card.callId === id && card.request.agentId === target.sessionId);
  return h(
    'div',
    { class: 'tool' },
    h(
      'details',
      null,
      h('summary', null, h('code', null, name), h('span', { class: 'subject muted' }, subject), marks),
      h('pre', null, Object.keys(args).length ? JSON.stringify(args, null, 2) : json),
      result && h('pre', { class: 'result' }, result.text || '(no output)'),
    ),
    own.map((card) => h(RequestCard, { key: card.request.eventId, card, callArguments: card.request.request.toolName === name ? args : undefined })),
  );
}

/**
 * @param {Entry & {kind: 'subagent'}} entry
 * @param {Scope} scope
 */
function subagent({ childId, label }, { transcript, cards }) {
  const child = transcript.children.get(childId);
  const onToggle = (/** @type {Event} */ { target }) => transcript.setUnfolded(childId, /** @type {HTMLDetailsElement} */ (target).open);
  const summary = h('summary', null, h('strong', null, 'Subagent'), h('span', { class: 'subject muted' }, label));
  return h('details', { class: 'subagent', onToggle }, summary, child && h(TranscriptView, { transcript: child, cards }));
}

/** @param {Scope & {entry: Entry & {kind: 'files'}}} props */
function PresentedFiles({ entry, transcript: { opening, target } }) {
  const { relay } = useApp();
  const { run, problem } = useAction();
  const rows = entry.files.map(({ name, description }, index) => {
    const query = new URLSearchParams({ ...target, seq: String(entry.seq), index: String(index) });
    const download = async () => saveAs(name, await (await relay.fetch(`console/api/file?${query}`)).blob());
    const about = h('span', null, h('strong', null, name), h('span', { class: 'muted' }, ` ${description}`));
    return h('div', { class: 'row' }, about, !opening?.readOnly && button('Download', () => run(download)));
  });
  return h('div', { class: 'files' }, rows, problemLine(problem));
}
