// The A2A tasks, newest change first.

import { Copyable, SearchField, badge, empty, page, pager, problemLine, select } from './dom.js';
import { duration, sessionLink, when } from './format.js';
import { useApp, useStream, useTicks } from './hooks.js';
import { filter, pageTokens, setFilters } from './router.js';
import { RowAction, hasJustMoved, table } from './rows.js';
import { a2aCurl, tokenHint } from './snippets.js';
import { h } from './vendor/preact.js';

const UNFINISHED = ['submitted', 'working', 'input-required'];
/** @type {[string, string][]} */
const STATES = [['', 'Any state'], ...[...UNFINISHED, 'completed', 'failed', 'canceled'].map((state) => /** @type {[string, string]} */ ([state, state]))];

/** @typedef {import('./rows.js').Row<TaskLine>} Row */

export function TasksView() {
  const { relay, about } = useApp();
  useTicks(1000);
  const args = { state: filter('state'), search: filter('search'), pageToken: pageTokens().at(-1) };
  /** @type {{value?: TaskPage, problem?: string}} */
  const { value, problem } = useStream('tasks', args);

  /** @param {Row} row */
  async function cancel(row) {
    const { id, owner, agent, prompt } = row.item;
    if (hasJustMoved(row) && !confirm(`The list has just changed. Cancel “${prompt || id}”${owner && ` of ${owner}`}?`)) return;
    await relay.fetch(`console/api/cancel?${new URLSearchParams({ id, owner, agent })}`, { method: 'POST' });
  }

  const isUnfinished = (/** @type {TaskLine} */ { state }) => UNFINISHED.includes(state);
  const took = (/** @type {TaskLine} */ task, /** @type {Row} */ { isGone }) =>
    !isGone && task.createdAt && duration((isUnfinished(task) ? Date.now() : Date.parse(task.changedAt)) - Date.parse(task.createdAt));
  const list = table(value?.tasks ?? [], [
    { name: 'Prompt', class: 'wide', cell: subject },
    { name: 'State', cell: ({ state }, { isGone }) => badge(isGone ? 'gone' : state, isGone ? 'left this page' : state) },
    about.hasAgents && { name: 'Agent', cell: ({ agent }) => agent },
    Boolean(about.caller) && { name: 'Caller', cell: ({ owner }) => owner },
    { name: 'Started', class: 'number', cell: ({ createdAt }) => createdAt && when(createdAt) },
    { name: 'Duration', class: 'number', cell: took },
    { name: 'Action', class: 'action', cell: (task, row) => h(RowAction, { label: 'Cancel', isOffered: isUnfinished(task), action: () => cancel(row) }) },
  ], JSON.stringify(args));
  const none = args.state || args.search ? 'No task matches.' : 'No tasks yet. Run the command below, and its task appears here.';
  return page(
    h(
      'div',
      { class: 'row filters' },
      h('h1', null, 'Tasks'),
      h('span', { class: 'muted' }, value && `${value.total.toLocaleString('en')} in all`),
      select('State', args.state, STATES, (state) => setFilters({ state })),
      h(SearchField, { label: 'Task, context or session id', value: args.search, onChange: (search) => setFilters({ search }) }),
      pager(value?.nextPageToken),
    ),
    value && list,
    value?.tasks.length === 0 && empty(none),
    problemLine(problem),
    about.agents.length > 0 && [h('h2', null, 'Send a task to this relay'), tokenHint(about), h(Copyable, { text: a2aCurl(about, about.agents[0]) })],
  );
}

/** @param {TaskLine} task */
function subject({ id, contextId, sessionId, prompt }) {
  const ids = h('p', { class: 'ids muted' }, h('span', null, 'Task ', h('code', null, id)), h('span', null, 'Context ', h('code', null, contextId)));
  return [h('p', { class: 'prompt' }, sessionId ? h('a', { href: sessionLink(sessionId) }, prompt || id) : prompt || id), ids];
}
