// The entries of one session or subagent: the newest page and what follows it, and older pages on demand.

import { attempt, button, fill, h, problemLine } from './dom.js';
import { assistantMessage, failure, presentedFiles, setMarkdown, thoughtFold, userMessage } from './entries.js';
import { Tools } from './tools.js';

/**
 * @typedef {object} Host
 * @property {(change: () => void, where: 'top' | 'bottom') => void} edit makes a change, and keeps the reader's place
 */

export class Transcript {
  /** @type {Status} */
  status = { title: null, running: false, todos: null, queued: [] };
  /** @type {Change['opening']} */
  opening;
  #tools = new Tools();
  /** @type {Map<string, Transcript>} */
  #children = new Map();
  /** @type {Entry | undefined} */
  #last;
  #start = 0;
  #older = button('Show earlier messages', () => this.loadOlder(), 'quiet older');
  #problem = problemLine();
  #entries = h('div', { className: 'entries' });
  #draftThought = h('p', {});
  #draftFold = thoughtFold(this.#draftThought);
  #draftText = h('div', { className: 'markdown' });
  #app;
  #target;
  #host;
  #stop;

  /**
   * @param {App} app
   * @param {Target} target
   * @param {Host} host
   */
  constructor(app, target, host) {
    this.#app = app;
    this.#target = target;
    this.#host = host;
    this.#older.hidden = this.#draftFold.hidden = true;
    const draft = h('article', { className: 'assistant draft' }, this.#draftFold, this.#draftText, h('span', { className: 'working muted' }, 'Working'));
    this.element = h('div', { className: 'transcript' }, this.#older, this.#entries, draft, this.#problem);
    this.#stop = app.relay.subscribe('conversation', target, {
      item: (/** @type {Change} */ change) => host.edit(() => this.#apply(change), 'bottom'),
      error: (message) => (this.#problem.textContent = message),
    });
  }

  get isEmpty() {
    return !this.#last && !this.status.running;
  }

  dispose() {
    this.#stop();
    this.#clear();
  }

  /**
   * @param {DshRequest} request
   * @returns {HTMLElement | undefined}
   */
  slotFor(request) {
    if (request.agentId === this.#target.sessionId) return this.#tools.slotFor(request.request);
    return [...this.#children.values()].map((child) => child.slotFor(request)).find(Boolean);
  }

  async loadOlder() {
    if (!this.#start || this.#older.disabled) return;
    this.#older.disabled = true;
    const args = { ...this.#target, before: this.#start, isStored: Boolean(this.opening?.readOnly) };
    await attempt(this.#problem, async () => {
      /** @type {Change} */
      const page = await this.#app.relay.first('history', args);
      if (args.before !== this.#start) return;
      this.#host.edit(() => {
        this.#setStart(page.opening?.start ?? 0);
        this.#entries.prepend(...this.#render(page.entries));
      }, 'top');
    });
    this.#older.disabled = false;
  }

  /** @param {Change} change */
  #apply({ opening, entries, status, draft }) {
    if (opening) {
      // After a lost connection, what is on the page stays if the new entries go on from it.
      const known = entries.findLastIndex(({ seq, time }) => seq === this.#last?.seq && time === this.#last.time);
      entries = entries.slice(known + 1);
      if (known < 0) {
        this.#clear();
        this.#setStart(opening.start);
      }
      [this.opening, this.#problem.textContent] = [opening, ''];
    }
    this.#entries.append(...this.#render(entries));
    this.#last = entries.at(-1) ?? this.#last;
    this.status = status ?? this.status;
    this.element.classList.toggle('running', this.status.running);
    if (draft) {
      [this.#draftThought.textContent, this.#draftFold.hidden] = [draft.thought, !draft.thought];
      setMarkdown(this.#draftText, draft.html);
    }
  }

  #clear() {
    for (const child of this.#children.values()) child.dispose();
    this.#children.clear();
    [this.#tools, this.#last] = [new Tools(), undefined];
    fill(this.#entries);
  }

  /** @param {number} start */
  #setStart(start) {
    [this.#start, this.#older.hidden] = [start, !start];
  }

  /** @param {Entry[]} entries */
  #render(entries) {
    return entries.flatMap((entry) => this.#renderOne(entry) ?? []);
  }

  /** @param {Entry} entry */
  #renderOne(entry) {
    const { relay } = this.#app;
    const isInDsh = !this.opening?.readOnly;
    switch (entry.kind) {
      case 'user':
        return userMessage(entry, isInDsh ? (attachment) => this.#loadImage(attachment) : undefined);
      case 'assistant':
        return assistantMessage(entry, entry.calls.map((call) => this.#tools.add(call)));
      case 'subagent':
        return this.#subagent(entry);
      case 'files': {
        const query = (/** @type {number} */ index) => new URLSearchParams({ ...this.#target, seq: String(entry.seq), index: String(index) });
        return presentedFiles(entry, isInDsh ? (index) => relay.fetch(`console/api/file?${query(index)}`) : undefined);
      }
      case 'notice':
        return h('p', { className: 'notice muted' }, entry.text);
      case 'failure':
        return failure(entry);
      default:
        this.#tools.note(entry);
        return undefined;
    }
  }

  /** @param {Attachment} attachment */
  async #loadImage({ attachmentId, mediaType }) {
    const { data } = await this.#app.relay.call('session/attachment', { request: { sessionId: this.#target.sessionId, attachmentId } });
    return `data:${mediaType};base64,${data}`;
  }

  /**
   * It is followed only while it is unfolded.
   * @param {Entry & {kind: 'subagent'}} entry
   */
  #subagent({ childId, label }) {
    const body = h('div', {});
    const summary = h('summary', {}, h('strong', {}, 'Subagent'), h('span', { className: 'subject muted' }, label));
    const fold = h('details', { className: 'subagent' }, summary, body);
    fold.ontoggle = () =>
      this.#host.edit(() => {
        this.#children.get(childId)?.dispose();
        this.#children.delete(childId);
        const child = fold.open && new Transcript(this.#app, { sessionId: childId, parentId: this.#target.sessionId }, this.#host);
        if (child) this.#children.set(childId, child);
        fill(body, child && child.element);
      }, 'bottom');
    return fold;
  }
}
