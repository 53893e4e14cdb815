// The state of the relay's parts, and what flows through it.

import { Chart } from './chart.js';
import { badge, fill, h, problemLine } from './dom.js';
import { when } from './format.js';

/**
 * @param {App} app
 * @returns {View}
 */
export function healthView({ relay }) {
  const [events, tokens] = [new Chart('Events'), new Chart('Tokens')];
  const [parts, problem] = [h('div', { className: 'panels' }), problemLine()];
  let shown = '';
  relay.subscribe('health', {}, {
    item(/** @type {Health} */ health) {
      problem.textContent = '';
      events.add(health.events);
      tokens.add(health.tokens);
      // Drawing the same again would take away a selection.
      const json = JSON.stringify(health.parts);
      if (json !== shown) fill(parts, ...health.parts.map(panel));
      shown = json;
    },
    error: (message) => (problem.textContent = message),
  });
  const charts = h('div', { className: 'panels charts' }, events.element, tokens.element);
  return { element: h('section', { className: 'page' }, h('div', {}, h('h1', {}, 'Health'), problem, charts, parts)), dispose() {} };
}

/** @param {Part} part */
function panel({ name, isUp, about, lags, lastError }) {
  const state = isUp === null ? 'off' : isUp ? 'up' : 'down';
  const counts = lags.map(([number, what]) => h('li', {}, h('strong', {}, number.toLocaleString('en')), ` ${what}`));
  const trouble = lastError ? `Last error, ${when(lastError.at)}: ${lastError.message}` : 'No error since the start';
  return h(
    'article',
    { className: 'panel', 'aria-label': name },
    h('div', { className: 'row' }, h('h2', {}, name), badge(state)),
    h('p', { className: 'muted' }, about),
    isUp !== null && h('ul', {}, ...counts),
    isUp !== null && h('p', { className: isUp ? 'muted' : 'problem' }, trouble),
  );
}
