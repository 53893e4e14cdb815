// The audit log, newest first.

import { SearchField, badge, button, empty, missingNodes, page, pager, problemLine, select } from './dom.js';
import { exactly, nameOf, sessionLink } from './format.js';
import { useApp, useCounter, useLoaded } from './hooks.js';
import { filter, pageTokens, setFilters } from './router.js';
import { table } from './rows.js';
import { h } from './vendor/preact.js';

const REFUSALS = ['rule-refusal', 'budget-refusal', 'egress-refusal', 'access-refusal', 'sign-in-failure'];
const ACTIONS = ['send', 'answer', 'approve', 'reject', 'cancel', 'delete', ...REFUSALS, 'admin'];
const FIELDS = { caller: 'Caller', sessionId: 'Session id', taskId: 'Task id' };

export function AuditView() {
  const { relay, about } = useApp();
  const [round, refresh] = useCounter();
  const wanted = [...['action', ...Object.keys(FIELDS)].map((name) => [name, filter(name)]), ['pageToken', pageTokens().at(-1) ?? '']];
  const route = `admin/audit?${new URLSearchParams(wanted.filter(([, value]) => value))}`;
  /** @type {{value?: {entries: AuditEntry[], nextPageToken: string, missingNodes?: string[]}, problem?: string}} */
  const { value, problem } = useLoaded(() => relay.json(route), route, round);
  return page(
    h('div', { class: 'row filters' }, h('h1', null, 'Audit log'), h('span', { class: 'muted' }), button('Refresh', refresh), pager(value?.nextPageToken)),
    h(
      'div',
      { class: 'row filters fields' },
      select('Action', filter('action'), [['', 'Any action'], ...ACTIONS.map((name) => /** @type {[string, string]} */ ([name, name]))], (action) => setFilters({ action })),
      Object.entries(FIELDS).map(([name, label]) => h(SearchField, { label, value: filter(name), onChange: (text) => setFilters({ [name]: text }) })),
    ),
    problemLine(problem),
    missingNodes(value?.missingNodes),
    value?.entries.length === 0 && empty('No entry matches.'),
    !!value?.entries.length &&
      table(value.entries, [
        { name: 'Time', cell: ({ time }) => exactly(time) },
        { name: 'Action', cell: ({ action }) => badge(REFUSALS.includes(action) ? 'rejected' : action, action) },
        { name: 'Caller', cell: ({ caller, action }) => (caller === null ? (action === 'sign-in-failure' ? 'unknown' : 'the relay') : nameOf(caller)) },
        about.hasAgents && { name: 'Agent', cell: ({ agent }) => agent },
        { name: 'Details', class: 'wide', cell: details },
      ], route),
  );
}

/** @param {AuditEntry} entry */
function details({ detail, sessionId, taskId }) {
  const links = [
    sessionId && h('a', { href: sessionLink(sessionId) }, 'Session'),
    taskId && h('a', { href: `#/tasks?${new URLSearchParams({ search: taskId })}` }, 'Task'),
  ];
  const facts = Object.entries(detail).map(([name, text]) => h('span', null, h('span', { class: 'muted' }, `${name} `), text));
  return h('div', { class: 'details' }, links, facts);
}
