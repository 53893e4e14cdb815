// A small bar chart. Each bar is a stack of values, whose colours go by their order.

import { h } from './vendor/preact.js';

const HEIGHT = 100;

/**
 * @param {{values: number[], title?: string}[]} bars
 * @param {string} description for those who cannot see it
 */
export function barChart(bars, description) {
  const peak = Math.max(...bars.map(({ values }) => sum(values)));
  const stack = (/** @type {typeof bars[0]} */ { values, title }, /** @type {number} */ at) => {
    let y = HEIGHT;
    const parts = values.map((value, series) => {
      const height = value && Math.max(1, (value / peak) * HEIGHT);
      return height > 0 && h('rect', { class: `series-${series}`, x: at + 0.1, y: (y -= height), width: 0.8, height });
    });
    return h('g', null, title && h('title', null, title), parts);
  };
  return h('svg', { class: 'chart', viewBox: `0 0 ${bars.length} ${HEIGHT}`, preserveAspectRatio: 'none', role: 'img', 'aria-label': description }, bars.map(stack));
}

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
