// The files of a session's workspace.

import { SearchField, button, empty, page, pager, problemLine, saveAs } from './dom.js';
import { size, when } from './format.js';
import { useApp, useCounter, useLoaded } from './hooks.js';
import { filter, pageTokens, setFilters } from './router.js';
import { RowAction, table } from './rows.js';
import { h } from './vendor/preact.js';

/** @type {Record<string, string>} */
const KINDS = { link: 'link', other: 'not a file', unreadable: 'unreadable folder' };

/** @param {{sessionId: string, isRunning: boolean}} props */
export function WorkspaceView({ sessionId, isRunning }) {
  const { relay } = useApp();
  const [round, refresh] = useCounter();
  const route = `console/api/workspace?${new URLSearchParams({ sessionId, path: filter('folder'), pageToken: pageTokens().at(-1) ?? '' })}`;
  const { value, problem } = useLoaded(() => /** @type {Promise<FilePage>} */ (relay.json(route)), route, `${round} ${isRunning}`);

  /** @param {string} path */
  async function download(path) {
    const response = await relay.fetch(`console/api/workspace/file?${new URLSearchParams({ sessionId, path })}`);
    saveAs(path.slice(path.lastIndexOf('/') + 1), await response.blob());
  }

  const files = value?.files.map((file) => ({ ...file, id: file.path }));
  return page(
    h(
      'div',
      { class: 'row filters' },
      h(SearchField, { label: 'Folder', value: filter('folder'), onChange: (folder) => setFilters({ folder }) }),
      h('span', { class: 'muted' }),
      button('Refresh', refresh),
      pager(value?.nextPageToken, ['Previous', 'Next']),
    ),
    problemLine(problem),
    files?.length === 0 && empty('There are no files here.'),
    !!files?.length &&
      table(files, [
        { name: 'Path', class: 'wide', cell: ({ path }) => h('code', null, path) },
        { name: 'Size', class: 'number', cell: ({ bytes, type }) => KINDS[type] ?? size(bytes ?? 0) },
        { name: 'Changed', class: 'number', cell: ({ modifiedAt }) => modifiedAt && when(modifiedAt) },
        { name: 'Action', class: 'action', cell: ({ path, type }) => h(RowAction, { label: 'Download', isOffered: type === 'file', action: () => download(path) }) },
      ], route),
  );
}
