// The A2A tasks, newest change first.

import { attempt, badge, button, commandBox, fill, h, problemLine } from './dom.js';
import { duration, randomId, sessionLink, shellWord, when } from './format.js';

const UNFINISHED = ['submitted', 'working', 'input-required'];
const STATES = [...UNFINISHED, 'completed', 'failed', 'canceled'];

/**
 * @param {App} app
 * @returns {View}
 */
export function tasksView({ relay, about }) {
  const options = STATES.map((state) => h('option', {}, state));
  const state = h('select', { 'aria-label': 'State' }, h('option', { value: '' }, 'Any state'), ...options);
  const context = h('input', { type: 'search', placeholder: 'Context id', maxLength: 1024, 'aria-label': 'Context id' });
  const [total, problem, list] = [h('span', { className: 'muted' }), problemLine(), h('div', {})];
  /** The token of each page on the way to the one that is shown. */
  let trail = [''];
  /** @type {TaskPage | undefined} */
  let page;
  let stop = () => {};

  /** @param {string[]} newTrail */
  function load(newTrail) {
    stop();
    trail = newTrail;
    stop = relay.subscribe('tasks', { state: state.value, contextId: context.value.trim(), pageToken: trail.at(-1) }, {
      item(/** @type {TaskPage} */ item) {
        [page, problem.textContent] = [item, ''];
        render();
      },
      error: (message) => (problem.textContent = message),
    });
  }

  function render() {
    if (!page) return;
    const { tasks, nextPageToken } = page;
    total.textContent = `${page.total.toLocaleString('en')} in all`;
    const empty = state.value || context.value ? 'No task matches.' : 'No tasks yet. Run the command below, and its task appears here.';
    const names = ['Prompt', 'State', about.hasAgents && 'Agent', about.caller && 'Caller', 'Started', 'Duration', 'Action'].filter(Boolean);
    const head = h('thead', {}, h('tr', {}, ...names.map((name) => h('th', { scope: 'col' }, h('span', {}, name)))));
    fill(
      list,
      tasks.length ? h('table', { className: 'tasks' }, head, h('tbody', {}, ...tasks.map(row))) : h('p', { className: 'empty' }, empty),
      h(
        'div',
        { className: 'actions' },
        trail.length > 1 && button('Newer', () => load(trail.slice(0, -1))),
        nextPageToken && button('Older', () => load([...trail, nextPageToken])),
      ),
    );
  }

  /** @param {TaskLine} task */
  function row(task) {
    const cancel = button('Cancel', () => {
      const query = new URLSearchParams({ id: task.id, owner: task.owner, agent: task.agent });
      return attempt(problem, () => relay.fetch(`console/api/cancel?${query}`, { method: 'POST' }));
    });
    cancel.dataset.key = `cancel ${task.id}`;
    const label = task.prompt || task.id;
    const prompt = task.sessionId ? h('a', { href: sessionLink(task.sessionId), 'data-key': task.id }, label) : label;
    const isUnfinished = UNFINISHED.includes(task.state);
    const took = h('td', { className: 'number', 'data-since': (isUnfinished && task.createdAt) || '' });
    if (task.createdAt) took.textContent = duration((isUnfinished ? Date.now() : Date.parse(task.changedAt)) - Date.parse(task.createdAt));
    return h(
      'tr',
      {},
      h('td', { className: 'prompt', title: `Task ${task.id}\nContext ${task.contextId}` }, prompt),
      h('td', {}, badge(task.state)),
      about.hasAgents && h('td', {}, task.agent),
      about.caller && h('td', {}, task.owner),
      h('td', { className: 'number' }, task.createdAt && when(task.createdAt)),
      took,
      h('td', {}, isUnfinished && cancel),
    );
  }

  const clock = setInterval(() => {
    for (const cell of list.querySelectorAll('td')) {
      if (cell.dataset.since) cell.textContent = duration(Date.now() - Date.parse(cell.dataset.since));
    }
  }, 1000);
  state.onchange = context.oninput = () => load(['']);
  load(['']);
  const filters = h('div', { className: 'row filters' }, h('h1', {}, 'Tasks'), total, state, context);
  const sample = about.hasDsh ? [h('h2', {}, 'Send a task to this relay'), commandBox(curlLine(about))] : [];
  return {
    element: h('section', { className: 'page' }, h('div', {}, filters, problem, list, ...sample)),
    dispose() {
      stop();
      clearInterval(clock);
    },
  };
}

/**
 * The shell adds to the id, since the relay runs a message only once.
 * @param {About} about
 */
function curlLine({ a2aUrl, caller }) {
  const message = { messageId: `${randomId().slice(0, 8)}-'$RANDOM'`, role: 'ROLE_USER', parts: [{ text: 'Hello' }] };
  const lines = [
    `curl -N ${shellWord(`${a2aUrl}/rest/message:stream`)} -H 'A2A-Version: 1.0'`,
    caller && '-H "Authorization: Bearer $DSH_RELAY_TOKEN"',
    `--json '${JSON.stringify({ message })}'`,
  ];
  return lines.filter(Boolean).join(' \\\n  ');
}
