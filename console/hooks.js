// How views get at state, streams, routes and actions.

import { messageOf } from './format.js';
import { useContext, useEffect, useLayoutEffect, useReducer, useRef, useState } from './vendor/hooks.js';
import { createContext } from './vendor/preact.js';

export const AppContext = createContext(/** @type {App} */ ({}));

export const useApp = () => useContext(AppContext);

/** @returns {[number, () => void]} a count, and what raises it and so draws the view again */
export function useCounter() {
  const [count, raise] = useReducer((/** @type {number} */ before) => before + 1, 0);
  return [count, () => raise(undefined)];
}

/**
 * Draws the view again after each such event.
 * @param {EventTarget} source
 */
export function useChanges(source, type = 'change') {
  const [count, raise] = useCounter();
  useLayoutEffect(() => {
    source.addEventListener(type, raise);
    return () => source.removeEventListener(type, raise);
  }, [source, type]);
  return count;
}

/** @param {number} milliseconds */
export function useTicks(milliseconds) {
  const [count, raise] = useCounter();
  useEffect(() => {
    const timer = setInterval(raise, milliseconds);
    return () => clearInterval(timer);
  }, [milliseconds]);
  return count;
}

/**
 * The latest result of `load`, which runs again when `key` or `round` changes. Only a new `key` clears it meanwhile.
 * @template Value
 * @param {() => Promise<Value>} load
 * @param {string} key
 * @param {unknown} [round]
 * @returns {{value?: Value, problem?: string, isLoading: boolean}}
 */
export function useLoaded(load, key, round) {
  const [state, setState] = useState(/** @type {{key?: string, round?: unknown, value?: Value, problem?: string}} */ ({}));
  const rounds = useRef({ begun: 0, shown: 0 }).current;
  useEffect(() => {
    const own = ++rounds.begun;
    const show = (/** @type {typeof state} */ result) => {
      if (own < rounds.shown) return;
      rounds.shown = own;
      setState((before) => ({ key, round, value: before.key === key ? before.value : undefined, ...result }));
    };
    load().then((value) => show({ value }), (error) => show({ problem: messageOf(error) }));
  }, [key, round]);
  return state.key === key ? { ...state, isLoading: state.round !== round } : { isLoading: true };
}

/**
 * A stream's latest item.
 * @template Item
 * @param {string} endpoint
 * @param {object} args
 * @returns {{value?: Item, problem?: string}}
 */
export function useStream(endpoint, args) {
  const { relay } = useApp();
  const key = JSON.stringify(args);
  const [state, setState] = useState(/** @type {{key?: string, value?: Item, problem?: string}} */ ({}));
  useEffect(
    () =>
      relay.subscribe(endpoint, args, {
        item: (/** @type {Item} */ value) => setState({ key, value }),
        error: (problem) => setState((before) => ({ ...(before.key === key && before), key, problem })),
      }),
    [endpoint, key],
  );
  return state.key === key ? state : {};
}

/** One thing at a time that a person has asked for. Its problem stays until the next try. */
export function useAction() {
  const [state, setState] = useState({ isBusy: false, problem: '' });
  const isBusy = useRef(false);
  /** @param {() => unknown} action */
  async function run(action) {
    if (isBusy.current) return;
    let problem = '';
    setState({ isBusy: (isBusy.current = true), problem });
    try {
      await action();
    } catch (error) {
      problem = messageOf(error);
    }
    setState({ isBusy: (isBusy.current = false), problem });
  }
  return { ...state, run };
}

/**
 * Keeps the focus inside an element when the control that has it is moved, disabled or removed.
 * @template {HTMLElement} Container
 * @param {string} [fallback] selects what gets it, if not the element itself
 */
export function useKeptFocus(fallback) {
  const container = useRef(/** @type {Container | null} */ (null));
  const before = container.current?.contains(document.activeElement) ? document.activeElement : null;
  useLayoutEffect(() => {
    const isUsable = before?.isConnected && !before.matches(':disabled');
    if (!before || (isUsable && before === document.activeElement)) return;
    if (document.activeElement !== before && document.activeElement !== document.body) return;
    const next = isUsable ? before : fallback ? container.current?.querySelector(fallback) : container.current;
    if (next instanceof HTMLElement) next.focus({ preventScroll: true });
  });
  return container;
}
