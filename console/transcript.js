// The entries of one session or subagent: the newest page and what follows it, and older pages on demand.

import { messageOf } from './format.js';
import { isOpen } from './requests.js';
import { Store } from './store.js';
import { Tools } from './tools.js';

/** Also fires `draft`, which alone is frequent. */
export class Transcript extends Store {
  /** @type {(Entry & {key: number})[]} */
  entries = [];
  /** @type {Status} */
  status = { title: null, running: false, todos: null, queued: [], isReading: false, silentSince: null, isHeldBack: false };
  /** @type {Change['opening']} */
  opening;
  draft = { html: '', thought: '' };
  /** There is more history before this seq, unless it is 0. */
  start = 0;
  problem = '';
  isMissing = false;
  /** It follows dsh, and has missed nothing. */
  isCurrent = false;
  isLoadingOlder = false;
  tools = new Tools();
  /**
   * Of the prompts among the entries.
   * @type {Set<string>}
   */
  requestIds = new Set();
  /**
   * The subagents that are unfolded. Only those are followed.
   * @type {Map<string, Transcript>}
   */
  children = new Map();
  /** @type {Entry | undefined} */
  #last;
  #lastKey = 0;
  #stop = () => {};
  #relay;

  /**
   * @param {import('./api.js').Relay} relay
   * @param {Target} target
   */
  constructor(relay, target) {
    super();
    this.#relay = relay;
    this.target = target;
  }

  get lastSeq() {
    return this.#last?.seq ?? 0;
  }

  open() {
    const lose = () => (this.isCurrent = false);
    this.#relay.addEventListener('connection', lose);
    const unsubscribe = this.#relay.subscribe('conversation', this.target, {
      item: (/** @type {Change} */ change) => this.#apply(change),
      error: (problem, code) => {
        [this.problem, this.isMissing, this.isCurrent] = [problem, code === 'session/not-found', false];
        this.changed();
      },
    });
    this.#stop = () => {
      unsubscribe();
      this.#relay.removeEventListener('connection', lose);
    };
  }

  close() {
    this.#stop();
    this.#closeChildren();
  }

  /**
   * @param {string} childId
   * @param {boolean} isUnfolded
   */
  setUnfolded(childId, isUnfolded) {
    this.children.get(childId)?.close();
    this.children.delete(childId);
    if (isUnfolded) {
      const child = new Transcript(this.#relay, { sessionId: childId, parentId: this.target.sessionId });
      child.addEventListener('change', () => this.changed());
      child.open();
      this.children.set(childId, child);
    }
    this.changed();
  }

  /**
   * Finds the call that a card belongs on.
   * @param {import('./requests.js').Card} card
   * @returns {boolean} whether that is on the page
   */
  place(card) {
    if (card.request.agentId !== this.target.sessionId) return [...this.children.values()].some((child) => child.place(card));
    if (isOpen(card)) card.callId ??= this.tools.callOf(card.request.request);
    return this.tools.arguments.has(card.callId ?? '');
  }

  async loadOlder() {
    if (!this.start || this.isLoadingOlder) return;
    const args = { ...this.target, before: this.start, isStored: Boolean(this.opening?.readOnly) };
    this.isLoadingOlder = true;
    try {
      /** @type {Change} */
      const page = await this.#relay.first('history', args);
      if (args.before === this.start) [this.start, this.entries] = [page.opening?.start ?? 0, [...this.#take(page.entries), ...this.entries]];
      this.problem = '';
    } catch (error) {
      this.problem = messageOf(error);
    }
    this.isLoadingOlder = false;
    this.changed();
  }

  /** @param {Change} change */
  #apply({ opening, entries, status, draft }) {
    const fresh = opening ? this.#reopen(opening, entries) : entries;
    const hasAnswer = fresh.some(({ kind }) => kind === 'assistant');
    // dsh stores an answer only at its end, so after a crash this page alone has it.
    const isCutOff = opening && this.draft.html && !hasAnswer && !draft?.html;
    const keepsDraft = isCutOff && opening.readOnly;
    if (isCutOff && !keepsDraft) this.entries = [...this.entries, ...this.#take([{ kind: 'unfinished', html: this.draft.html, seq: 0, time: 0 }])];
    if (fresh.length) [this.entries, this.#last] = [[...this.entries, ...this.#take(fresh)], fresh.at(-1)];
    this.status = status ?? this.status;
    if (draft && !keepsDraft) this.draft = draft;
    if (opening || status || fresh.length) this.changed();
    this.dispatchEvent(new Event('draft'));
  }

  /**
   * After a lost connection, what is on the page stays if the new entries go on from it.
   * @param {NonNullable<Change['opening']>} opening
   * @param {Entry[]} entries
   * @returns {Entry[]} those that are new
   */
  #reopen(opening, entries) {
    [this.opening, this.problem, this.isMissing, this.isCurrent] = [opening, '', false, !opening.readOnly];
    const known = entries.findLastIndex(({ seq, time }) => seq === this.#last?.seq && time === this.#last.time);
    if (known < 0) {
      this.#closeChildren();
      [this.entries, this.tools, this.requestIds, this.start, this.#last] = [[], new Tools(), new Set(), opening.start, undefined];
      // It would stand before its prompt.
      if (this.draft.html) this.draft = { html: '', thought: '' };
    }
    return entries.slice(known + 1);
  }

  /** @param {Entry[]} entries */
  #take(entries) {
    for (const entry of entries) {
      this.tools.note(entry);
      if (entry.kind === 'user') this.requestIds.add(entry.requestId);
    }
    return entries.map((entry) => ({ ...entry, key: ++this.#lastKey }));
  }

  #closeChildren() {
    for (const child of this.children.values()) child.close();
    this.children.clear();
  }
}
