// A small bar chart of how much a counter grew in each of the last seconds.

import { h } from './dom.js';
import { count } from './format.js';

const SVG = 'http://www.w3.org/2000/svg';
const [BARS, HEIGHT] = [120, 40];

export class Chart {
  /** @type {number[]} */
  #steps = [];
  /** @type {number | undefined} */
  #last;
  #figure = h('strong', {});
  #peak = h('span', {});
  #bars = document.createElementNS(SVG, 'path');

  /** @param {string} title */
  constructor(title) {
    const svg = document.createElementNS(SVG, 'svg');
    svg.setAttribute('viewBox', `0 0 ${BARS} ${HEIGHT}`);
    svg.setAttribute('preserveAspectRatio', 'none');
    svg.ariaHidden = 'true';
    svg.append(this.#bars);
    const axis = h('div', { className: 'row muted' }, h('span', {}, 'The last 2 minutes'), this.#peak);
    this.element = h('figure', { className: 'panel' }, h('figcaption', { className: 'row' }, h('h2', {}, title), this.#figure), svg, axis);
  }

  /** @param {number} total it starts again at 0 when the relay restarts */
  add(total) {
    this.#steps = [...this.#steps, Math.max(0, total - (this.#last ?? total))].slice(-BARS);
    this.#last = total;
    const peak = Math.max(...this.#steps);
    const first = BARS - this.#steps.length;
    const bar = (/** @type {number} */ step, /** @type {number} */ at) =>
      `M${first + at} ${HEIGHT}v${step && -Math.max(1, (step / peak) * HEIGHT)}h0.8V${HEIGHT}z`;
    this.#bars.setAttribute('d', this.#steps.map(bar).join(''));
    this.#figure.textContent = count(this.#steps.reduce((sum, step) => sum + step));
    this.#peak.textContent = peak ? `at most ${count(peak)} a second` : 'nothing yet';
  }
}
