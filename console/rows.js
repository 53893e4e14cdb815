// Lists that change while someone is about to click on them.

import { problemLine } from './dom.js';
import { useAction, useCounter, useKeptFocus } from './hooks.js';
import { useLayoutEffect, useRef } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/** In milliseconds: a finger leaves the list between two taps, and a hand needs time to react to a move. */
const [HOLD_AFTER_LEAVING, REACTION] = [1000, 500];
const MOST_ADDED = 100;
/** In pixels. It brings no other row's button under the pointer. */
const SLIGHT_MOVE = 20;

/**
 * @template Item
 * @typedef {object} Row
 * @property {Item} item
 * @property {boolean} isGone it stays only so that the others keep their places
 * @property {number} movedAt
 */

/**
 * While the pointer is over a list, no row moves: each changes in its place, and new ones go to the end.
 * @template {{id: string}} Item
 * @param {Item[]} items
 */
export function useSteadyRows(items) {
  const [, redraw] = useCounter();
  const state = useRef({ rows: /** @type {Row<Item>[]} */ ([]), isHeld: false, timer: 0 }).current;
  const current = new Map(items.map((item) => [item.id, item]));
  const held = new Map(state.isHeld ? state.rows.map(({ item }) => [item.id, item]) : []);
  const ordered = [...new Map([...held, ...current]).values()].slice(0, Math.max(held.size, items.length + MOST_ADDED));
  const before = state.rows;
  state.rows = ordered.map((item, at) => ({
    item,
    isGone: !current.has(item.id),
    movedAt: !before[at] ? 0 : before[at].item.id === item.id ? before[at].movedAt : Date.now(),
  }));
  const handlers = {
    onPointerEnter() {
      clearTimeout(state.timer);
      state.isHeld = true;
    },
    onPointerLeave() {
      state.timer = setTimeout(() => {
        state.isHeld = false;
        redraw();
      }, HOLD_AFTER_LEAVING);
    },
  };
  const isOutOfOrder = ordered.some((item, at) => item.id !== items[at]?.id);
  const note = isOutOfOrder && h('p', { class: 'held muted' }, 'Rows keep their places while you point at them.');
  return { rows: state.rows, handlers, note };
}

/**
 * @template Item
 * @typedef {{name: string, cell: (item: Item, row: Row<Item>) => Children, class?: 'wide' | 'number' | 'action'}} Column
 */

/**
 * @template {{id: string}} Item
 * @param {Item[]} items
 * @param {(Column<Item> | false)[]} columns
 * @param {string} [key] a table with another starts afresh
 */
export function table(items, columns, key) {
  return h(/** @type {typeof Table<Item>} */ (Table), { key, items, columns: columns.filter((column) => column !== false) });
}

/**
 * @template {{id: string}} Item
 * @param {{items: Item[], columns: Column<Item>[]}} props
 */
function Table({ items, columns }) {
  const { rows, handlers, note } = useSteadyRows(items);
  const head = h('tr', null, columns.map((column) => h('th', { scope: 'col', class: column.class }, h('span', null, column.name))));
  const body = rows.map((row) => h(/** @type {typeof TableRow<Item>} */ (TableRow), { key: row.item.id, row, columns }));
  return h('div', { ref: useKeptFocus(), tabIndex: -1, ...handlers }, h('table', { class: 'table' }, h('thead', null, head), h('tbody', null, body)), note);
}

/**
 * @template Item
 * @param {{row: Row<Item>, columns: Column<Item>[]}} props
 */
function TableRow({ row, columns }) {
  const cells = columns.map((column) => h('td', { class: column.class, 'data-label': column.name }, column.cell(row.item, row)));
  const [element, top] = [useKeptFocus(), useRef(0)];
  // A row above it may have changed its height.
  useLayoutEffect(() => {
    const before = top.current;
    top.current = element.current?.offsetTop ?? 0;
    if (before && Math.abs(top.current - before) > SLIGHT_MOVE) row.movedAt = Date.now();
  });
  return h('tr', { ref: element, tabIndex: -1, class: row.isGone ? 'gone' : undefined }, cells);
}

/**
 * Whether it has come to its place too recently for a click there to be surely meant for it.
 * @param {Row<unknown>} row
 */
export const hasJustMoved = (row) => Date.now() - row.movedAt < REACTION;

/**
 * A row's button, with the cause if what it does fails.
 * @param {{label: string, isOffered: boolean, action: () => unknown}} props
 */
export function RowAction({ label, isOffered, action }) {
  const { run, isBusy, problem } = useAction();
  const onClick = (/** @type {MouseEvent} */ { detail }) => detail < 2 && run(action);
  return [isOffered && h('button', { type: 'button', 'aria-disabled': isBusy, onClick }, label), problemLine(problem)];
}
