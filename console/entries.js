// How each kind of entry looks.

import { attempt, button, h, problemLine } from './dom.js';
import { count } from './format.js';

/**
 * The only place where a string becomes markup. The relay has rendered and sanitised it.
 * @param {HTMLElement} element
 * @param {string} html
 */
export function setMarkdown(element, html) {
  element.innerHTML = html;
  return element;
}

/** @param {HTMLElement} text */
export function thoughtFold(text) {
  return h('details', { className: 'thought' }, h('summary', {}, 'Thoughts'), text);
}

/**
 * @param {Entry & {kind: 'user'}} entry
 * @param {((attachment: Attachment) => Promise<string>) | undefined} loadImage gives a data URL
 */
export function userMessage({ text, attachments, time }, loadImage) {
  const shown = attachments.map((attachment) => {
    const chip = h('span', { className: 'chip' }, String(attachment.name ?? 'Image'));
    if (attachment.mediaType?.startsWith('image/')) {
      // The chip stays if the image cannot be had.
      loadImage?.(attachment).then((src) => chip.replaceWith(h('img', { src, alt: chip.textContent })), () => {});
    }
    return chip;
  });
  const files = shown.length > 0 && h('div', { className: 'chips' }, ...shown);
  return h('article', { className: 'user', title: new Date(time).toLocaleString(), 'aria-label': 'Prompt' }, text, files);
}

/**
 * @param {Entry & {kind: 'assistant'}} entry
 * @param {HTMLElement[]} calls
 */
export function assistantMessage({ html, thought, usage, model }, calls) {
  const input = usage && usage.inputTokens + (usage.cacheReadTokens ?? 0) + (usage.cacheWriteTokens ?? 0);
  const facts = [usage && `${count(input ?? 0)} tokens in, ${count(usage.outputTokens)} out`, model].filter(Boolean);
  return h(
    'article',
    { className: 'assistant', 'aria-label': 'Answer' },
    thought && thoughtFold(h('p', {}, thought)),
    html && setMarkdown(h('div', { className: 'markdown' }), html),
    ...calls,
    html && h('p', { className: 'usage muted' }, facts.join(' · ')),
  );
}

/**
 * @param {Entry & {kind: 'files'}} entry
 * @param {((index: number) => Promise<Response>) | undefined} fetchFile
 */
export function presentedFiles({ files }, fetchFile) {
  const problem = problemLine();
  const rows = files.map(({ name, description }, index) => {
    const save = async (/** @type {Response} */ response) => {
      // With its own type, a file could be opened as a page of the relay's.
      const href = URL.createObjectURL(new Blob([await response.blob()], { type: 'application/octet-stream' }));
      h('a', { href, download: name }).click();
      URL.revokeObjectURL(href);
    };
    const download = fetchFile && button('Download', () => attempt(problem, () => fetchFile(index).then(save)));
    return h('div', { className: 'row' }, h('span', {}, h('strong', {}, name), h('span', { className: 'muted' }, ` ${description}`)), download);
  });
  return h('div', { className: 'files' }, ...rows, problem);
}

/** @param {Entry & {kind: 'failure'}} entry */
export function failure({ text, code }) {
  return h('p', { className: 'failure' }, h('strong', {}, 'The turn failed. '), text, code && ` (${code})`);
}
