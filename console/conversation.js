// One session: its transcript with what waits in it and the composer, or its changes, or its files.

import { RequestCard } from './card.js';
import { ChangesView } from './changes.js';
import { Composer } from './composer.js';
import { button, empty, muted } from './dom.js';
import { TranscriptView } from './entries.js';
import { Header } from './header.js';
import { useApp, useChanges, useCounter } from './hooks.js';
import { Pending } from './pending.js';
import { isOpen } from './requests.js';
import { Scroller } from './scroller.js';
import { Transcript } from './transcript.js';
import { useLayoutEffect, useMemo } from './vendor/hooks.js';
import { h } from './vendor/preact.js';
import { WorkspaceView } from './workspace.js';

const READ_ONLY = {
  notInDsh: 'This session is not in the relay’s own dsh, so it is read-only.',
  dshIsDown: 'dsh is down. This is the conversation as the relay has stored it.',
};

/** @param {{sessionId: string, tab: string}} props */
export function SessionView({ sessionId, tab }) {
  const { relay, outbox, sessions } = useApp();
  const transcript = useMemo(() => new Transcript(relay, { sessionId }), [sessionId]);
  for (const store of [transcript, outbox, sessions]) useChanges(store);
  const start = outbox.starts.get(sessionId);
  const exists = !start || Boolean(start.isMade);
  useLayoutEffect(() => {
    if (exists) transcript.open();
    return () => transcript.close();
  }, [transcript, exists]);

  if (transcript.isMissing) return h(Missing, { transcript });
  const props = { sessionId, isRunning: transcript.status.running };
  const body = tab === 'changes' ? h(ChangesView, props) : tab === 'files' ? h(WorkspaceView, props) : h(Conversation, { transcript });
  return h('section', { class: 'conversation' }, h(Header, { transcript, tab, isNew: Boolean(start) }), body);
}

/** @param {{transcript: Transcript}} props */
function Missing({ transcript }) {
  const notice = [h('h1', null, 'No such session'), muted('It has been deleted, or the link is wrong, or it is someone else’s.'), h('a', { href: '#/' }, 'Back to the sessions')];
  const [{ outbox, drafts }, { sessionId }] = [useApp(), transcript.target];
  const isUnsent = [...outbox.of(sessionId), drafts.of(sessionId)].some(({ text, files }) => text || files.length);
  const move = isUnsent && h('div', { class: 'actions' }, button('Move what is unsent to a new session', () => outbox.moveToNewSession(sessionId)));
  return h('section', { class: 'welcome' }, h('div', { class: 'column' }, notice, h(Pending, { transcript }), move));
}

/** @param {{transcript: Transcript}} props */
function Conversation({ transcript }) {
  const { relay, requests, sessions, outbox, about } = useApp();
  useChanges(requests);
  const [sent, noteSent] = useCounter();
  const { target, status, opening, entries, start } = transcript;
  const cards = [...requests.cards.values()];
  // A card whose call is not on the page, as in a folded subagent, goes to the end.
  const strays = cards.filter((card) => !transcript.place(card) && opening && isOpen(card) && sessions.homeOf(card.request) === target.sessionId);
  const isEmpty = opening && !entries.length && !status.running && !status.queued.length && !outbox.of(target.sessionId).length;
  const agentId = sessions.find(target.sessionId)?.agent ?? outbox.starts.get(target.sessionId)?.agent;
  const composer = h(Composer, {
    sessionId: target.sessionId,
    placeholder: `Message ${about.agents.find(({ id }) => id === agentId)?.name ?? 'the agent'}`,
    onSend: (draft) => [outbox.send(transcript, draft), noteSent()],
    stop: status.running && (() => relay.call('session/cancel', { request: target })),
  });
  return [
    h(
      Scroller,
      { start, jumps: sent, loadOlder: () => transcript.loadOlder() },
      h(TranscriptView, { transcript, cards }),
      isEmpty && empty('Nothing has been said in this session yet.'),
      h('div', { class: 'strays' }, strays.map((card) => h(RequestCard, { key: card.request.eventId, card }))),
      h(Pending, { transcript }),
    ),
    h('div', { class: 'dock column' }, todoList(status.todos), opening?.readOnly ? h('p', { class: 'read-only muted' }, READ_ONLY[opening.readOnly]) : composer),
  ];
}

/** @param {Status['todos']} given */
function todoList(given) {
  const todos = Array.isArray(given) ? given.filter(Boolean) : [];
  const done = todos.filter((todo) => todo.status === 'completed').length;
  const current = todos.find((todo) => todo.status === 'in_progress');
  const summary = h('summary', null, h('strong', null, `To do: ${done} of ${todos.length} done`), h('span', { class: 'subject muted' }, String(current?.content ?? '')));
  return todos.length > 0 && h('details', { class: 'todos' }, summary, h('ul', null, todos.map((todo) => h('li', { 'data-state': todo.status }, String(todo.content)))));
}
