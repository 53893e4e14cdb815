// What the caller has spent of their budgets, and what they, or for an admin everyone, have used.

import { barChart, sum } from './chart.js';
import { badge, empty, missingNodes, muted, page, problemLine, select } from './dom.js';
import { count, counted, dollars, exactly, nameOf } from './format.js';
import { useApp, useLoaded, useTicks } from './hooks.js';
import { filter, setFilters } from './router.js';
import { table } from './rows.js';
import { h } from './vendor/preact.js';

const DAY = 86_400_000;
/** The groups that get a colour. The rest share one. */
const COLOURS = 5;
const BUDGETS = { usd_per_month: 'This month', tokens_per_day: 'Today', tokens_per_task: 'Each task' };
const GROUPS = { caller: 'Caller', agent: 'Agent', day: 'Day', model: 'Model' };
/** @type {[string, string][]} */
const PERIODS = [['7', 'Last 7 days'], ['', 'Last 30 days'], ['month', 'This month'], ['365', 'Last 365 days']];

/** @typedef {keyof GROUPS} Group */

export function UsageView() {
  const { relay, about } = useApp();
  const [round, days] = [useTicks(10_000), daysOf(filter('period'))];
  const groups = /** @type {Group[]} */ (Object.keys(GROUPS)).filter((group) => about.isAdmin || group !== 'caller');
  const group = groups.find((name) => name === filter('by')) ?? groups[0];
  const load = async () => {
    /** @type {UsageReport[]} */
    const [own, all] = await Promise.all(['usage', ...(about.isAdmin ? ['admin/usage'] : [])].map((path) => relay.json(`${path}?from=${days[0]}`)));
    return { ...(all ?? own), budgets: own.you?.budgets ?? [] };
  };
  const { value, problem } = useLoaded(load, days[0], round);
  return page(
    h('h1', null, 'Usage'),
    problemLine(problem),
    value && (value.budgets.length ? h('div', { class: 'panels charts' }, value.budgets.map(budgetPanel)) : muted('You have no budget, so nothing limits your spending.')),
    h(
      'div',
      { class: 'row filters' },
      h('h2', null, about.isAdmin ? 'Everyone' : 'Yours'),
      h('span', { class: 'muted' }, 'Days are in UTC.'),
      select('Period', filter('period'), PERIODS, (period) => setFilters({ period })),
      select('Group', group, groups.map((name) => [name, `By ${name}`]), (by) => setFilters({ by })),
    ),
    missingNodes(value?.missingNodes),
    value && (value.rows.length ? [chart(value.rows, days, group), totals(value.rows, group)] : empty('No model was called in this period.')),
  );
}

/** @param {string} period */
function daysOf(period) {
  const length = { 7: 7, 365: 365, month: new Date().getUTCDate() }[period] ?? 30;
  return Array.from({ length }, (_, at) => new Date(Date.now() - (length - 1 - at) * DAY).toISOString().slice(0, 10));
}

/** @param {Budget} budget */
function budgetPanel({ budget, limit, spent, resetsAt }) {
  const [amount, unit] = budget === 'usd_per_month' ? [dollars, ''] : [count, ' tokens'];
  const name = BUDGETS[budget];
  return h(
    'article',
    { class: 'panel', 'aria-label': name },
    h('div', { class: 'row' }, h('h2', null, name), resetsAt && spent >= limit && badge('down', 'spent')),
    h('p', null, resetsAt ? [h('strong', null, amount(spent)), ` of ${amount(limit)}${unit}`] : `At most ${amount(limit)}${unit}`),
    resetsAt && [h('meter', { max: limit, high: 0.8 * limit, optimum: 0, value: spent, 'aria-label': name }), muted(`It resets on ${exactly(resetsAt)}.`)],
  );
}

/**
 * The latest day, or else the largest, comes first.
 * @param {UsageRow[]} rows
 * @param {Group} group
 */
function grouped(rows, group) {
  /** @type {Map<string, UsageRow[]>} */
  const byName = new Map();
  for (const row of rows) byName.get(row[group])?.push(row) ?? byName.set(row[group], [row]);
  const groups = [...byName].map(([id, own]) => ({ id, rows: own, tokens: tokensOf(own) }));
  return groups.sort((a, b) => (group === 'day' ? b.id.localeCompare(a.id) : b.tokens - a.tokens));
}

/** @param {UsageRow[]} rows */
const tokensOf = (rows) => sum(rows.map(({ totalTokens }) => totalTokens));

/**
 * @param {UsageRow[]} rows
 * @param {string[]} days
 * @param {Group} group
 */
function chart(rows, days, group) {
  const groups = group === 'day' ? [{ id: 'all', rows }] : grouped(rows, group);
  const rest = groups.slice(COLOURS).flatMap((other) => other.rows);
  const series = [...groups.slice(0, COLOURS), ...(rest.length ? [{ id: 'others', rows: rest }] : [])];
  const byDay = series.map((one) => new Map(grouped(one.rows, 'day').map(({ id, tokens }) => [id, tokens])));
  const bars = days.map((day) => {
    const values = byDay.map((tokens) => tokens.get(day) ?? 0);
    return { values, title: `${day}: ${counted(sum(values), 'token')}` };
  });
  const peak = Math.max(...bars.map(({ values }) => sum(values)));
  return h(
    'figure',
    { class: 'panel daily' },
    h('figcaption', { class: 'row' }, h('h2', null, 'Tokens'), h('strong', null, count(tokensOf(rows)))),
    barChart(bars, 'Tokens each day'),
    h('div', { class: 'row muted' }, h('span', null, days[0]), h('span', null, `at most ${count(peak)} a day`), h('span', null, 'today')),
    group !== 'day' && h('ul', { class: 'legend' }, series.map(({ id }, at) => h('li', { class: `series-${at}` }, nameOf(id)))),
  );
}

/**
 * @param {UsageRow[]} rows
 * @param {Group} group
 */
function totals(rows, group) {
  const whole = (/** @type {number[]} */ numbers) => sum(numbers).toLocaleString('en');
  const cost = (/** @type {UsageRow[]} */ own) => {
    const priced = own.flatMap(({ usd }) => usd ?? []);
    return priced.length ? `${priced.length < own.length ? 'over ' : ''}${dollars(sum(priced))}` : 'no price';
  };
  return table(grouped(rows, group), [
    { name: GROUPS[group], class: 'wide', cell: ({ id }) => nameOf(id) },
    { name: 'Calls', class: 'number', cell: (one) => whole(one.rows.map(({ calls }) => calls)) },
    { name: 'Tokens', class: 'number', cell: ({ tokens }) => tokens.toLocaleString('en') },
    rows.some((row) => row.estimatedTokens) && { name: 'Also estimated', class: 'number', cell: (one) => whole(one.rows.map((row) => row.estimatedTokens)) },
    { name: 'Cost', class: 'number', cell: (one) => cost(one.rows) },
  ], group);
}
