// The dsh processes that the relay has launched.

import { badge, empty, missingNodes, muted, page, problemLine } from './dom.js';
import { duration, nameOf, size } from './format.js';
import { useApp, useLoaded, useTicks } from './hooks.js';
import { RowAction, table } from './rows.js';
import { h } from './vendor/preact.js';

export function WorkersView() {
  const { relay } = useApp();
  /** @type {{value?: {workers: WorkerLine[], missingNodes?: string[]}, problem?: string}} */
  const { value, problem } = useLoaded(() => relay.json('admin/workers'), '', useTicks(2000));
  const workers = value?.workers ?? [];

  /** @param {WorkerLine} worker */
  async function stop({ id, agent, caller }) {
    const sure = confirm(`Stop the worker of ${caller ? `${caller} at ` : ''}${agent}? Its turns and commands end, and its running tasks fail.`);
    if (sure) await relay.fetch(`admin/workers/${id}/stop`, { method: 'POST' });
  }

  const stopButton = (/** @type {WorkerLine} */ worker, /** @type {{isGone: boolean}} */ { isGone }) =>
    h(RowAction, { label: 'Stop', isOffered: !isGone && worker.state !== 'stopping', action: () => stop(worker) });
  return page(
    h('h1', null, 'Workers'),
    muted('Each is a dsh that the relay has launched. Another starts when it is needed, with the same sessions.'),
    value &&
      table(workers, [
        { name: 'Caller', class: 'wide', cell: ({ caller }) => (caller === null ? 'All callers' : nameOf(caller)) },
        { name: 'Agent', cell: ({ agent }) => agent },
        workers.some(({ node }) => node) && { name: 'Node', cell: ({ node }) => node },
        { name: 'State', cell: ({ state }, { isGone }) => badge(isGone ? 'stopped' : state) },
        { name: 'Sandbox', cell: ({ sandboxed }) => (sandboxed ? 'sandboxed' : 'no sandbox') },
        { name: 'Memory', class: 'number', cell: ({ memoryBytes }) => memoryBytes !== null && size(memoryBytes) },
        { name: 'Sessions', class: 'number', cell: ({ sessions }) => sessions },
        { name: 'Age', class: 'number', cell: ({ ageSeconds }) => duration(ageSeconds * 1000) },
        { name: 'Action', class: 'action', cell: stopButton },
      ]),
    value && !workers.length && empty('None runs now. A dsh that the relay is attached to is not listed.'),
    missingNodes(value?.missingNodes),
    problemLine(problem),
  );
}
