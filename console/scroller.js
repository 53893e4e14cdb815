// Keeps the reader's place in a conversation that grows at both ends.

import { useLayoutEffect, useRef } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/** In pixels: how near the end counts as reading along, and how near the top as wanting more. */
const [NEAR_END, NEAR_TOP] = [60, 1200];

/**
 * @param {object} props
 * @param {number} props.start it falls when something has been added at the top
 * @param {number} props.jumps it goes to the end when this changes
 * @param {() => void} props.loadOlder
 * @param {Children} [props.children]
 */
export function Scroller({ start, jumps, loadOlder, children }) {
  const element = useRef(/** @type {HTMLDivElement | null} */ (null));
  // `unfolded` is what the reader has just opened. Keeping up with the end stops before it would leave the view.
  const state = useRef({ isAtEnd: true, lastTop: 0, start, unfolded: /** @type {Element | null} */ (null) }).current;
  const fromEnd = element.current && start < state.start ? element.current.scrollHeight - element.current.scrollTop : undefined;
  state.start = start;

  function keepUp() {
    const [box, selection] = [element.current, getSelection()];
    if (!box || !state.isAtEnd || (selection?.type === 'Range' && box.contains(selection.anchorNode))) return;
    box.scrollTop = box.scrollHeight;
    const overshoot = state.unfolded?.isConnected ? box.getBoundingClientRect().top - state.unfolded.getBoundingClientRect().top : 0;
    if (overshoot <= 0) return;
    box.scrollTop -= overshoot;
    [state.isAtEnd, state.unfolded] = [false, null];
  }

  function loadIfNearTop() {
    if (element.current && element.current.scrollTop < NEAR_TOP) loadOlder();
  }

  function onScroll() {
    const { scrollTop = 0, scrollHeight = 0, clientHeight = 0 } = element.current ?? {};
    // Growth alone moves the end away, so only scrolling up leaves it.
    state.isAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_END || (state.isAtEnd && scrollTop >= state.lastTop);
    state.lastTop = scrollTop;
    loadIfNearTop();
  }

  /** @param {MouseEvent} event */
  function onClick({ target }) {
    state.unfolded = state.isAtEnd && target instanceof Element ? target.closest('details:not([open]) > summary') : null;
  }

  useLayoutEffect(() => {
    const sizes = new ResizeObserver(keepUp);
    for (const watched of [element.current, element.current?.firstElementChild]) if (watched) sizes.observe(watched);
    return () => sizes.disconnect();
  }, []);
  useLayoutEffect(() => {
    if (element.current && fromEnd !== undefined) element.current.scrollTop = element.current.scrollHeight - fromEnd;
    keepUp();
    loadIfNearTop();
  }, [start]);
  useLayoutEffect(() => {
    [state.isAtEnd, state.unfolded] = [true, null];
    keepUp();
  }, [jumps]);
  return h('div', { ref: element, class: 'scroller', tabIndex: 0, role: 'region', 'aria-label': 'Conversation', onScroll, onClick }, h('div', { class: 'column' }, children));
}
