// The list of sessions. It is one stop for Tab, and the arrow keys move within it.

import { SearchField, badge, button, empty, problemLine } from './dom.js';
import { ORIGINS, counted, sessionLink, when } from './format.js';
import { useApp, useChanges, useKeptFocus } from './hooks.js';
import { useSteadyRows } from './rows.js';
import { useState } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/** @param {SessionLine} line */
export const stateBadge = ({ state, silentSince }) => badge(state, silentSince ? `silent since ${when(silentSince)}` : state);

/** @param {{selected: string}} props */
export function Sidebar({ selected }) {
  const { sessions, about } = useApp();
  useChanges(sessions);
  const { found, search, problem } = sessions;
  const field = h(SearchField, { label: 'Search sessions', value: search, onChange: (text) => sessions.look(text) });
  const tools = h('div', { class: 'row' }, field, h('a', { class: 'button primary', href: '#/new' }, about.hasDsh ? 'New' : 'Connect'));
  return h('aside', { 'aria-label': 'Sessions' }, tools, found && h(List, { key: found.search, ...found, selected }), problemLine(problem));
}

/** @param {{search: string, lines: SessionLine[], hasMore: boolean, selected: string}} props */
function List({ search, lines, hasMore, selected }) {
  const { sessions, about } = useApp();
  const { rows, handlers, note } = useSteadyRows(lines);
  const [list, [focused, setFocused]] = [useKeptFocus('[tabindex="0"]'), useState('')];
  const tabStop = [focused, selected].find((id) => rows.some(({ item }) => item.id === id)) ?? rows[0]?.item.id;

  /** @param {KeyboardEvent} event */
  function onKeyDown(event) {
    const links = [...(list.current?.querySelectorAll('a') ?? [])];
    const at = links.findIndex((link) => link === event.target);
    const next = links[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: links.length - 1 }[event.key] ?? -1];
    if (next) event.preventDefault();
    next?.focus();
  }

  const links = rows.map(({ item: line, isGone }) => {
    const { id, title, origin, agent, owner, tokens, activeAt } = line;
    const facts = [ORIGINS[origin], about.hasAgents && agent, owner !== about.caller && owner, counted(tokens, 'token')];
    return h(
      'a',
      {
        key: id,
        class: isGone ? 'session gone' : 'session',
        href: sessionLink(id),
        tabIndex: id === tabStop ? 0 : -1,
        'aria-current': id === selected ? 'page' : undefined,
        onFocus: () => setFocused(id),
      },
      h('span', { class: 'title' }, title ?? id),
      h('span', { class: 'muted' }, when(activeAt)),
      h('span', { class: 'muted' }, facts.filter(Boolean).join(' · ')),
      stateBadge(line),
    );
  });
  const first = about.hasDsh ? 'No sessions yet. Start one with New.' : 'No sessions yet. Connect a dsh to see its conversations.';
  return h(
    'div',
    { ref: list, class: 'session-list', onKeyDown, ...handlers },
    links,
    !rows.length && empty(search ? 'No title or id has that text.' : first),
    hasMore && button('Show more', () => sessions.showMore(), { class: 'quiet' }),
    note,
  );
}
