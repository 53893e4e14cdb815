// The small parts that views are made of. A string is always text, and never markup.

import { pageTokens, setFilters } from './router.js';
import { useEffect, useRef, useState } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

const TYPING_PAUSE = 200;

/**
 * @param {string} label
 * @param {() => unknown} onClick
 * @param {import('preact').ButtonHTMLAttributes<HTMLButtonElement>} [more]
 */
export function button(label, onClick, more) {
  return h('button', { key: label, type: 'button', onClick, ...more }, label);
}

/**
 * @param {string} state picks the colour
 * @param {string} [label]
 */
export function badge(state, label = state) {
  return h('span', { class: 'badge', 'data-state': state }, label);
}

/** @param {Children[]} children */
export const muted = (...children) => h('p', { class: 'muted' }, ...children);

/** @param {string} text */
export const empty = (text) => h('p', { class: 'empty' }, text);

/** @param {string | null | undefined} cause of a failure */
export const problemLine = (cause) => (cause ? h('p', { class: 'problem', role: 'alert' }, cause) : null);

/** @param {string[] | undefined} nodes */
export const missingNodes = (nodes) => problemLine(nodes && `This lacks the part of ${nodes.join(', ')}, which gave no answer.`);

/** @param {Children[]} children */
export const page = (...children) => h('section', { class: 'page' }, h('div', null, ...children));

/**
 * @param {string} label
 * @param {string} value
 * @param {[string, string][]} options each value with its text
 * @param {(value: string) => void} onChange
 */
export function select(label, value, options, onChange) {
  const choices = options.map(([value, text]) => h('option', { value }, text));
  return h('select', { 'aria-label': label, value, onChange: ({ currentTarget }) => onChange(/** @type {HTMLSelectElement} */ (currentTarget).value) }, choices);
}

/**
 * Reports its text once the typing pauses.
 * @param {{label: string, value: string, onChange: (value: string) => void}} props
 */
export function SearchField({ label, value, onChange }) {
  const [text, setText] = useState(value);
  const timer = useRef(0);
  useEffect(() => () => clearTimeout(timer.current), []);
  useEffect(() => setText((typed) => (timer.current || typed.trim() === value ? typed : value)), [value]);
  /** @param {Event} event */
  function onInput({ target }) {
    const typed = /** @type {HTMLInputElement} */ (target).value;
    setText(typed);
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      timer.current = 0;
      onChange(typed.trim());
    }, TYPING_PAUSE);
  }
  return h('input', { type: 'search', value: text, placeholder: label, 'aria-label': label, maxLength: 1024, onInput });
}

/**
 * @param {string | null | undefined} nextToken
 * @param {[string, string]} labels
 */
export function pager(nextToken, [back, on] = ['Newer', 'Older']) {
  const tokens = pageTokens();
  // A disabled button would lose the focus.
  const step = (/** @type {string} */ label, /** @type {string[] | false} */ page) =>
    button(label, () => page && setFilters({ page }), { 'aria-disabled': !page });
  return h('div', { class: 'actions' }, step(back, tokens.length > 0 && tokens.slice(0, -1)), step(on, nextToken ? [...tokens, nextToken] : false));
}

/** @param {{text: string}} props */
export function Copyable({ text }) {
  const [code, [label, setLabel]] = [useRef(/** @type {HTMLPreElement | null} */ (null)), useState('Copy')];
  useEffect(() => setLabel('Copy'), [text]);
  async function copy() {
    if (code.current) getSelection()?.selectAllChildren(code.current);
    // Only a secure page has a clipboard. Elsewhere the selection is ready for the keyboard.
    setLabel((await navigator.clipboard?.writeText(text).then(() => 'Copied', () => '')) || 'Selected');
  }
  return h('div', { class: 'command' }, h('pre', { ref: code }, text), h('button', { type: 'button', onClick: copy }, label));
}

/**
 * @param {string} name
 * @param {Blob} content
 */
export function saveAs(name, content) {
  // With its own type, a file could be opened as a page of the relay's.
  const href = URL.createObjectURL(new Blob([content], { type: 'application/octet-stream' }));
  Object.assign(document.createElement('a'), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
