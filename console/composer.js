// Writes a message and hands it over. It never waits for the relay, so the next one can be typed at once.

import { chips } from './attachments.js';
import { button, problemLine } from './dom.js';
import { useAction, useApp, useChanges, useKeptFocus } from './hooks.js';
import { useLayoutEffect, useRef } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/** A first message leads to another view, and the typing goes on there. */
let hasJustSent = false;

/**
 * @param {object} props
 * @param {string} props.sessionId
 * @param {string} props.placeholder
 * @param {(draft: import('./drafts.js').Draft) => void} props.onSend
 * @param {(() => Promise<unknown>) | false} [props.stop] while a turn runs
 */
export function Composer({ sessionId, placeholder, onSend, stop }) {
  const { drafts } = useApp();
  useChanges(drafts);
  const [form, stopping] = [useKeptFocus('textarea'), useAction()];
  const picker = useRef(/** @type {HTMLInputElement | null} */ (null));
  useLayoutEffect(() => {
    if (hasJustSent || matchMedia('(hover: hover)').matches) form.current?.querySelector('textarea')?.focus();
    hasJustSent = false;
  }, []);
  const { text, files, problem } = drafts.of(sessionId);
  const attach = (/** @type {FileList | null | undefined} */ list) => drafts.attach(sessionId, [...(list ?? [])]);

  /** @param {Event} event */
  function submit(event) {
    event.preventDefault();
    const draft = drafts.of(sessionId);
    const lost = draft.files.find(({ file }) => !file);
    if (lost) return drafts.update(sessionId, { problem: `Attach ${lost.name} again, or remove it.` });
    if (!draft.text.trim() && !draft.files.length) return;
    hasJustSent = !sessionId;
    onSend(drafts.take(sessionId));
  }

  /** @param {DragEvent} event */
  function onDrop(event) {
    if (!event.dataTransfer?.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  }

  function onPick() {
    attach(picker.current?.files);
    if (picker.current) picker.current.value = '';
  }

  return h(
    'form',
    { ref: form, class: 'composer', onSubmit: submit, onDragOver: (event) => event.preventDefault(), onDrop },
    chips(files, (attached) => drafts.update(sessionId, { files: files.filter(({ id }) => id !== attached.id), problem: '' })),
    h('textarea', {
      rows: 1,
      value: text,
      'aria-label': 'Message',
      placeholder: stop ? 'Steer the running turn' : placeholder,
      onInput: (/** @type {Event} */ { currentTarget }) => drafts.update(sessionId, { text: /** @type {HTMLTextAreaElement} */ (currentTarget).value }),
      onKeyDown: (/** @type {KeyboardEvent} */ event) => event.key === 'Enter' && !event.shiftKey && !event.isComposing && submit(event),
      onPaste: (/** @type {ClipboardEvent} */ { clipboardData }) => attach(clipboardData?.files),
    }),
    problemLine(problem || (stop ? stopping.problem : '')),
    h(
      'div',
      { class: 'actions' },
      button('Attach', () => picker.current?.click(), { class: 'quiet' }),
      h('input', { ref: picker, type: 'file', multiple: true, hidden: true, onChange: onPick }),
      stop && button('Stop', () => stopping.run(stop)),
      h('button', { class: 'primary' }, stop ? 'Steer' : 'Send'),
    ),
  );
}
