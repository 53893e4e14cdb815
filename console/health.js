// The state of the relay's parts, and what flows through it.

import { barChart, sum } from './chart.js';
import { badge, muted, page, problemLine } from './dom.js';
import { count, exactly, when } from './format.js';
import { useApp, useChanges } from './hooks.js';
import { Store } from './store.js';
import { h } from './vendor/preact.js';

const SECONDS = 120;

/** It runs from the start, so that the charts have a past when they are first seen. */
export class HealthReports extends Store {
  /** @type {Health[]} */
  recent = [];
  problem = '';

  /** @param {import('./api.js').Relay} relay */
  constructor(relay) {
    super();
    relay.subscribe('health', {}, {
      item: (/** @type {Health} */ report) => {
        [this.recent, this.problem] = [[...this.recent.slice(-SECONDS), report], ''];
        this.changed();
      },
      error: (message) => {
        this.problem = message;
        this.changed();
      },
    });
  }
}

/** @param {{reports: HealthReports}} props */
export function HealthView({ reports }) {
  const { relay } = useApp();
  useChanges(reports);
  const { recent, problem } = reports;
  const [last, isCurrent] = [recent.at(-1), relay.isConnected && !problem];
  return page(
    h('h1', null, 'Health'),
    problemLine(problem || (last && !isCurrent ? `Nothing is known since ${exactly(last.at)}.` : '')),
    h('div', { class: 'panels charts' }, growth('Events', recent.map(({ events }) => events)), growth('Tokens', recent.map(({ tokens }) => tokens))),
    h('div', { class: 'panels' }, last?.parts.map((part) => panel(part, isCurrent))),
  );
}

/**
 * @param {string} title
 * @param {number[]} totals one a second. They start again at 0 when the relay restarts.
 */
function growth(title, totals) {
  const steps = [...Array(SECONDS).fill(0), ...totals.slice(1).map((total, at) => Math.max(0, total - totals[at]))].slice(-SECONDS);
  const peak = Math.max(...steps);
  return h(
    'figure',
    { class: 'panel' },
    h('figcaption', { class: 'row' }, h('h2', null, title), h('strong', null, count(sum(steps)))),
    barChart(steps.map((step) => ({ values: [step] })), `${title} each second`),
    h('div', { class: 'row muted' }, h('span', null, 'The last 2 minutes'), h('span', null, peak ? `at most ${count(peak)} a second` : 'nothing yet')),
  );
}

/**
 * @param {Part} part
 * @param {boolean} isCurrent
 */
function panel({ name, isUp, about, lags, lastError }, isCurrent) {
  const state = isUp === null ? 'off' : !isCurrent ? 'unknown' : isUp ? 'up' : 'down';
  const counts = lags.map(([number, what]) => h('li', null, h('strong', null, number.toLocaleString('en')), ` ${what}`));
  const trouble = lastError ? `Last error, ${when(lastError.at)}: ${lastError.message}` : 'No error since the start';
  return h(
    'article',
    { key: name, class: 'panel', 'aria-label': name },
    h('div', { class: 'row' }, h('h2', null, name), badge(state)),
    muted(about),
    isUp !== null && [h('ul', null, counts), h('p', { class: isUp ? 'muted' : 'problem' }, trouble)],
  );
}
