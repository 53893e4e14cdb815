// Writes and sends a prompt, steers a running turn, and stops it.

import { Attachments } from './attachments.js';
import { attempt, button, h, problemLine } from './dom.js';
import { randomId } from './format.js';

export class Composer {
  /** @type {(sessionId: string) => void} */
  onSent = () => {};
  #text = h('textarea', { rows: 1, 'aria-label': 'Message' });
  #send = h('button', { className: 'primary' });
  #stop = button('Stop', () => attempt(this.#problem, () => this.#call('session/cancel', {})));
  #problem = problemLine();
  #isRunning = false;
  /** A second try of the same prompt keeps it, so that dsh can tell. */
  #requestId = randomId();
  #app;
  #attachments;
  #sessionId;
  #isNew;
  #draftKey;

  /**
   * @param {App} app
   * @param {string} [sessionId] without one, the first prompt makes a session
   */
  constructor(app, sessionId) {
    this.#app = app;
    this.#attachments = new Attachments(app.about.bodyBytes);
    this.#sessionId = sessionId ?? `session-${randomId()}`;
    this.#isNew = !sessionId;
    this.#draftKey = `dsh-relay:draft:${sessionId ?? ''}`;
    this.#text.value = sessionStorage.getItem(this.#draftKey) ?? '';

    const picker = h('input', { type: 'file', multiple: true, hidden: true });
    picker.onchange = () => this.#attach(picker.files).then(() => (picker.value = ''));
    const attach = button('Attach', () => picker.click(), 'quiet');
    const actions = h('div', { className: 'actions' }, attach, picker, this.#stop, this.#send);
    this.element = h('form', { className: 'composer' }, this.#attachments.element, this.#text, this.#problem, actions);
    this.#listen();
    this.setRunning(false);
  }

  /** @param {boolean} isRunning */
  setRunning(isRunning) {
    if (!isRunning && document.activeElement === this.#stop) this.#text.focus();
    this.#isRunning = isRunning;
    this.#stop.hidden = !isRunning;
    this.#send.textContent = isRunning ? 'Steer' : 'Send';
    this.#text.placeholder = isRunning ? 'Steer the running turn' : `Message ${this.#app.about.agent}`;
  }

  /** @param {string} text */
  say(text) {
    this.#text.value = text;
    this.element.requestSubmit();
  }

  #listen() {
    this.element.onsubmit = (event) => {
      event.preventDefault();
      this.#submit();
    };
    this.#text.onkeydown = (event) => {
      if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#submit();
    };
    this.#text.oninput = () => this.#edited();
    this.#text.onpaste = ({ clipboardData }) => void this.#attach(clipboardData?.files);
    this.element.ondragover = (event) => event.preventDefault();
    this.element.ondrop = (event) => {
      if (!event.dataTransfer?.files.length) return;
      event.preventDefault();
      this.#attach(event.dataTransfer.files);
    };
  }

  #edited() {
    this.#requestId = randomId();
    sessionStorage.setItem(this.#draftKey, this.#text.value);
  }

  /** @param {FileList | null | undefined} files */
  async #attach(files) {
    const added = await Promise.allSettled([...(files ?? [])].map((file) => this.#attachments.add(file)));
    this.#problem.textContent = added.flatMap((one) => (one.status === 'rejected' ? one.reason.message : [])).join(' ');
    this.#edited();
  }

  async #submit() {
    const text = this.#text.value;
    if (this.#send.disabled || (!text.trim() && this.#attachments.isEmpty)) return;
    this.#send.disabled = this.#text.readOnly = true;
    const sent = await attempt(this.#problem, async () => {
      if (this.#isNew) await this.#call('session/create', {});
      const files = await this.#attachments.blocks(this.#app.relay, this.#sessionId);
      const content = [...(text.trim() ? [{ type: 'text', text }] : []), ...files];
      await this.#call('session/prompt', { requestId: this.#requestId, mode: this.#isRunning ? 'steer' : 'queue', content });
    });
    this.#send.disabled = this.#text.readOnly = false;
    if (!sent) return;
    this.#text.value = '';
    this.#attachments.clear();
    this.#edited();
    this.onSent(this.#sessionId);
  }

  /**
   * @param {string} method
   * @param {object} request
   */
  #call(method, request) {
    return this.#app.relay.call(method, { request: { sessionId: this.#sessionId, ...request } });
  }
}
