// A session's title and facts, its tabs, and renaming and deleting it.

import { button, muted, problemLine } from './dom.js';
import { ORIGINS, counted, sessionLink } from './format.js';
import { useAction, useApp, useKeptFocus } from './hooks.js';
import { go } from './router.js';
import { stateBadge } from './session-list.js';
import { useLayoutEffect, useRef, useState } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/** dsh cuts a longer title without a word. */
const TITLE_BYTES = 80;
const TABS = { '': 'Conversation', changes: 'Changes', files: 'Files' };

/** @param {{transcript: import('./transcript.js').Transcript, tab: string, isNew: boolean}} props */
export function Header({ transcript: { target, status, opening }, tab, isNew }) {
  const { relay, sessions, about } = useApp();
  const [{ sessionId }, { run, problem }, [isRenaming, setRenaming]] = [target, useAction(), useState(false)];
  const line = sessions.find(sessionId);
  const title = status.title ?? line?.title ?? (isNew ? 'New session' : sessionId);

  /** @param {string} wanted */
  async function rename(wanted) {
    const bytes = new TextEncoder().encode(wanted.trim()).length;
    if (bytes > TITLE_BYTES) throw new Error(`A title may have ${TITLE_BYTES} bytes, and this one has ${bytes}.`);
    await relay.call('session/rename', { request: { sessionId, title: wanted } });
    setRenaming(false);
  }

  async function remove() {
    if (!confirm('Delete this session? It is stopped and hidden, and its rows in the mirror are marked as deleted.')) return;
    await relay.call('session/delete', { request: { sessionId } });
    go('#/', { replaces: true });
  }

  const facts = line && [ORIGINS[line.origin], about.hasAgents && line.agent, line.owner, counted(line.tokens, 'token'), line.id].filter(Boolean).join(' · ');
  const link = (/** @type {[string, string]} */ [name, label]) =>
    h('a', { href: sessionLink(sessionId) + (name && `/${name}`), 'aria-current': name === tab ? 'page' : undefined }, label);
  const hasWorkspace = opening?.readOnly !== 'notInDsh' && line?.origin !== 'dsh';
  return h(
    'header',
    { ref: useKeptFocus('.rename') },
    h(
      'div',
      { class: 'row' },
      h('a', { class: 'back button quiet', href: '#/', 'aria-label': 'Back to the sessions' }, '‹'),
      h(
        'div',
        { class: 'heading' },
        isRenaming ? h(TitleForm, { title, save: (wanted) => run(() => rename(wanted)), close: () => run(() => setRenaming(false)) }) : h('h1', null, title),
        muted(line && stateBadge(line), facts),
        problemLine(problem),
      ),
      opening && !opening.readOnly && [button('Rename', () => setRenaming(true), { class: 'quiet rename' }), button('Delete', () => run(remove), { class: 'quiet' })],
    ),
    hasWorkspace && h('nav', { class: 'tabs', 'aria-label': 'Session' }, Object.entries(TABS).map(link)),
  );
}

/** @param {{title: string, save: (title: string) => void, close: () => void}} props */
function TitleForm({ title, save, close }) {
  const [input, [text, setText]] = [useRef(/** @type {HTMLInputElement | null} */ (null)), useState(title)];
  useLayoutEffect(() => input.current?.select(), []);
  /** @param {Event} event */
  function onSubmit(event) {
    event.preventDefault();
    save(text);
  }
  const onInput = () => setText(input.current?.value ?? '');
  const field = h('input', { ref: input, value: text, required: true, 'aria-label': 'Title', onInput, onKeyDown: ({ key }) => key === 'Escape' && close() });
  return h('form', { class: 'row', onSubmit }, field, h('button', null, 'Save'));
}
