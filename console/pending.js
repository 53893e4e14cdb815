// The messages that the agent has yet to read: those in dsh's queue, and those on their way there.

import { chips } from './attachments.js';
import { button, problemLine } from './dom.js';
import { attachmentChip } from './entries.js';
import { useAction, useApp, useChanges, useTicks } from './hooks.js';
import { useEffect } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/** How the id of an A2A task's prompt begins. */
const OF_A_TASK = 'relay:';
const LABELS = {
  preparing: 'Sending…',
  sending: 'Sending…',
  accepted: 'Sent',
  unconfirmed: 'Checking whether it has arrived…',
  failed: 'Not delivered.',
};

/** @typedef {import('./transcript.js').Transcript} Transcript */

/** @param {{transcript: Transcript}} props */
export function Pending({ transcript }) {
  const { outbox } = useApp();
  useChanges(outbox);
  useTicks(1000);
  useEffect(() => outbox.compareWith(transcript));
  const { queued } = transcript.status;
  const isElsewhere = (/** @type {string} */ id) => transcript.requestIds.has(id) || queued.some(({ requestId }) => requestId === id);
  const own = outbox.of(transcript.target.sessionId).filter(({ id }) => !isElsewhere(id));
  return h(
    'div',
    { class: 'pending' },
    h('div', { class: 'queued' }, queued.map((item) => h(QueuedMessage, { key: item.itemId, item, transcript }))),
    h('div', { class: 'outgoing' }, own.map((message) => h(OutgoingMessage, { key: message.id, message, transcript }))),
  );
}

/** @param {{item: Queued, transcript: Transcript}} props */
function QueuedMessage({ item, transcript }) {
  const { relay, outbox } = useApp();
  const { run, problem } = useAction();
  const { target, status, opening } = transcript;
  const isOurs = !opening?.readOnly && !item.requestId.startsWith(OF_A_TASK);
  const copy = isOurs && !status.running && outbox.copyOf(transcript, item);
  const dequeue = () => relay.call('session/updateQueue', { request: { sessionId: target.sessionId, itemId: item.itemId, action: { kind: 'remove' } } });
  // dsh has no call that starts a turn for what is queued.
  const sendNow = async (/** @type {import('./outbox.js').Outgoing} */ message) => outbox.deliver(await dequeue().then(() => message), false);
  return h(
    'article',
    { class: 'user', 'aria-label': 'Unread message' },
    item.text,
    item.attachments.length > 0 && h('div', { class: 'chips' }, item.attachments.map(attachmentChip)),
    h(
      'footer',
      null,
      h('span', { class: 'muted' }, status.running ? 'Not read yet' : 'Not read. It goes with the next message.'),
      copy && button('Send now', () => run(() => sendNow(copy())).then(focusComposer)),
      isOurs && button('Remove', () => run(() => dequeue().then(() => outbox.forget(item.requestId))).then(focusComposer)),
    ),
    problemLine(problem),
  );
}

/** @param {{message: import('./outbox.js').Outgoing, transcript: Transcript}} props */
function OutgoingMessage({ message, transcript }) {
  const { outbox, about } = useApp();
  const { state, problem, text, files } = message;
  const start = outbox.starts.get(message.sessionId);
  const repo = start && !start.isMade && (start.repo || about.agents.find(({ id }) => id === start.agent)?.defaultRepo);
  const label = state === 'preparing' && repo ? `Checking out ${repo}…` : [LABELS[state], state === 'failed' && problem].filter(Boolean).join(' ');
  const mayChange = state === 'preparing' || state === 'failed';
  const act = (/** @type {string} */ name, /** @type {() => void} */ action) => button(name, () => [action(), focusComposer()]);
  return h(
    'article',
    { class: 'user', 'data-state': state, 'aria-label': 'Outgoing message' },
    text,
    chips(files, mayChange && ((attached) => outbox.removeFile(message, attached))),
    h(
      'footer',
      null,
      h('span', { class: state === 'failed' ? 'problem' : 'muted', role: 'status' }, label),
      state === 'failed' && !transcript.isMissing && act('Send again', () => outbox.deliver(message, transcript.status.running)),
      mayChange && !transcript.isMissing && act('Edit', () => outbox.remove(message, true)),
      state === 'failed' && act('Remove', () => outbox.remove(message)),
    ),
  );
}

/** The button that had the focus is about to go. */
function focusComposer() {
  document.querySelector('textarea')?.focus();
}
