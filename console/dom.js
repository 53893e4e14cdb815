// Builds elements. A string is always text, and never markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * A property with a dash in its name is set as an attribute.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> & Record<`${string}-${string}`, string>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, properties, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes('-')) element.setAttribute(name, String(value));
    else Object.assign(element, { [name]: value });
  }
  fill(element, ...children);
  return element;
}

/**
 * Replaces the children. The focus stays on the element with the same `data-key`.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement?.getAttribute('data-key');
  parent.replaceChildren(...children.flatMap((child) => child || []));
  const twin = focused && parent.querySelector(`[data-key="${CSS.escape(focused)}"]`);
  if (twin instanceof HTMLElement) twin.focus({ preventScroll: true });
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {string} [className]
 */
export function button(label, onclick, className = '') {
  return h('button', { type: 'button', className, onclick: () => void onclick() }, label);
}

/**
 * @param {string} state picks the colour
 * @param {string} [label]
 */
export function badge(state, label = state) {
  return h('span', { className: 'badge', 'data-state': state }, label);
}

/** A line for the cause of a failure. It takes no room while it is empty. */
export function problemLine() {
  return h('p', { className: 'problem', role: 'alert' });
}

/**
 * Runs an action, and shows in `line` why it failed.
 * @param {HTMLElement} line
 * @param {() => Promise<unknown>} action
 * @returns {Promise<boolean>} whether it worked
 */
export async function attempt(line, action) {
  line.textContent = '';
  try {
    await action();
    return true;
  } catch (error) {
    line.textContent = error instanceof Error ? error.message : String(error);
    return false;
  }
}

/** @param {string} command */
export function commandBox(command) {
  const code = h('pre', { tabIndex: 0 }, command);
  const copy = button('Copy', async () => {
    getSelection()?.selectAllChildren(code);
    // Only a secure page has a clipboard. Elsewhere the selection is ready for the keyboard.
    await navigator.clipboard?.writeText(command);
    copy.textContent = navigator.clipboard ? 'Copied' : 'Selected';
  });
  return h('div', { className: 'command' }, code, copy);
}
