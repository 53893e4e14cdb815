// The only place where a string becomes markup. The relay has rendered and sanitised it.

import { useLayoutEffect, useRef } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/** @param {string} html */
export const markdown = (html) => h('div', { class: 'markdown', dangerouslySetInnerHTML: { __html: html } });

/**
 * Markup or text that is still being written. What is there stays, so that it can be selected.
 * @param {{html: string} | {text: string}} props
 */
export function Growing(props) {
  const element = useRef(/** @type {HTMLDivElement | null} */ (null));
  useLayoutEffect(() => {
    const wanted = document.createElement('template');
    if ('html' in props) wanted.innerHTML = props.html;
    else wanted.content.append(props.text);
    if (element.current) update(element.current, wanted.content);
  }, Object.values(props));
  return h('div', { ref: element, class: 'html' in props ? 'markdown' : 'text' });
}

/**
 * @param {Node} shown
 * @param {Node} wanted
 */
function update(shown, wanted) {
  const nodes = [...wanted.childNodes];
  for (const [at, node] of nodes.entries()) {
    const old = shown.childNodes[at];
    if (!old) shown.appendChild(node);
    else if (old instanceof Text && node instanceof Text) updateText(old, node.data);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (!old.isEqualNode(node)) update(old, node);
  }
  while (shown.childNodes.length > nodes.length) shown.lastChild?.remove();
}

/**
 * @param {Text} node
 * @param {string} text
 */
function updateText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else if (node.data.startsWith(text)) node.deleteData(text.length, node.length);
  else node.data = text;
}
