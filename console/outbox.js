// Each message from Enter until it is in its session's transcript. Its id is dsh's `requestId`, by which a repeat is known.

import { Refusal } from './api.js';
import { Delivery } from './delivery.js';
import { NEW_SESSION } from './drafts.js';
import { messageOf, randomId } from './format.js';
import { currentRoute, go } from './router.js';
import { Store } from './store.js';

/** How long a transcript may lag behind the reply to a prompt. */
const LAG = 3000;

/**
 * @typedef {object} Outgoing
 * @property {string} id
 * @property {string} sessionId
 * @property {string} text
 * @property {import('./attachments.js').Attached[]} files
 * @property {'preparing' | 'sending' | 'accepted' | 'unconfirmed' | 'failed'} state from `sending` on, dsh may have it
 * @property {string} [problem]
 * @property {number} afterSeq its entry comes later than this
 */

/**
 * A session in which no message has arrived yet.
 * @typedef {{agent: string, repo: string, ref: string, isMade?: boolean}} Start
 */

/** @typedef {import('./transcript.js').Transcript} Transcript */

export class Outbox extends Store {
  /** @type {Outgoing[]} */
  messages;
  /** @type {Map<string, Start>} */
  starts;
  /** @type {WeakMap<Outgoing, Delivery>} */
  #deliveries = new WeakMap();
  /** @type {WeakMap<Outgoing, number>} */
  #missingSince = new WeakMap();
  /**
   * The last delivery of each session. They go one after the other.
   * @type {Map<string, Promise<void>>}
   */
  #queues = new Map();
  #app;

  /** @param {Pick<App, 'relay' | 'saved' | 'drafts'>} app */
  constructor(app) {
    super();
    this.#app = app;
    const { messages = [], starts = [] } = app.saved.get('outbox') ?? {};
    this.messages = messages;
    this.starts = new Map(starts);
    for (const message of this.messages) {
      if (message.state === 'sending') message.state = 'unconfirmed';
      if (message.state === 'preparing') Object.assign(message, { state: 'failed', problem: 'The page was reloaded first.' });
    }
  }

  /** @param {string} sessionId */
  of(sessionId) {
    return this.messages.filter((message) => message.sessionId === sessionId);
  }

  /**
   * @param {Start} start
   * @param {import('./drafts.js').Draft} draft
   * @returns {string} the session's id
   */
  begin(start, draft) {
    const sessionId = `session-${randomId()}`;
    this.starts.set(sessionId, { ...start });
    this.deliver(this.#add({ id: randomId(), sessionId, afterSeq: 0, ...draft }), false);
    return sessionId;
  }

  /**
   * @param {Transcript} transcript
   * @param {import('./drafts.js').Draft} draft
   */
  send({ target, lastSeq, status }, draft) {
    this.deliver(this.#add({ id: randomId(), sessionId: target.sessionId, afterSeq: lastSeq, ...draft }), status.running);
  }

  /**
   * @param {Outgoing} message
   * @param {boolean} steers
   */
  deliver(message, steers) {
    const delivery = new Delivery(this.#app.relay, message, () => this.#save());
    this.#deliveries.set(message, delivery);
    for (const attached of message.files) attached.progress = 0;
    this.#set(message, 'preparing');
    const run = async () => {
      if (!this.messages.includes(message)) return;
      await this.#makeSession(message.sessionId);
      await delivery.run(steers ? 'steer' : 'queue', () => this.messages.includes(message));
      if (this.messages.includes(message)) this.#confirm(message);
    };
    const before = this.#queues.get(message.sessionId) ?? Promise.resolve();
    this.#queues.set(message.sessionId, before.then(run).catch((error) => this.#fail(message, error)));
  }

  /**
   * The message that waits in dsh's queue, to be sent anew. There is none if this page lacks its files.
   * @param {Transcript} transcript
   * @param {Queued} queued
   * @returns {(() => Outgoing) | undefined}
   */
  copyOf({ target, lastSeq }, { requestId, text, attachments }) {
    const own = this.messages.find(({ id }) => id === requestId);
    if (attachments.length && !own?.files.every(({ file }) => file)) return undefined;
    return () => own ?? this.#add({ id: requestId, sessionId: target.sessionId, afterSeq: lastSeq, text, files: [] });
  }

  /**
   * @param {Outgoing} message
   * @param {import('./attachments.js').Attached} attached
   */
  removeFile(message, attached) {
    message.files = message.files.filter((other) => other !== attached);
    this.#deliveries.get(message)?.startOver();
    if (message.files.length || message.text.trim()) this.#save();
    else this.remove(message);
  }

  /**
   * @param {Outgoing} message
   * @param {boolean} [isEdited] it goes back into the composer
   */
  remove(message, isEdited) {
    const { sessionId } = message;
    const isUnused = this.starts.has(sessionId) && this.of(sessionId).length === 1;
    this.forget(message.id);
    this.#deliveries.get(message)?.startOver();
    if (isEdited) this.#app.drafts.restore(sessionId, [message]);
    if (isUnused) this.#giveUp(sessionId);
  }

  /**
   * What was written for a session that does not exist is for a new one instead.
   * @param {string} sessionId
   * @param {string} [problem]
   */
  moveToNewSession(sessionId, problem) {
    const { drafts } = this.#app;
    drafts.restore(NEW_SESSION, [...this.of(sessionId), drafts.take(sessionId)], problem);
    this.messages = this.messages.filter((message) => message.sessionId !== sessionId);
    this.starts.delete(sessionId);
    this.#save();
    if (currentRoute().id === sessionId) go('#/new', { replaces: true });
  }

  /** @param {string} id */
  forget(id) {
    this.messages = this.messages.filter((message) => message.id !== id);
    this.#save();
  }

  /**
   * Settles what has arrived, and what is surely lost. Call it after each change, and now and then.
   * @param {Transcript} transcript
   */
  compareWith(transcript) {
    const { target, requestIds, status, isCurrent, start } = transcript;
    // With anything said in it, it must never be deleted as unused.
    if ((requestIds.size || start) && this.starts.delete(target.sessionId)) this.#save();
    for (const message of this.of(target.sessionId)) {
      const isQueued = status.queued.some(({ requestId }) => requestId === message.id);
      const isAwaited = message.state === 'accepted' || message.state === 'unconfirmed';
      const isMissing = isAwaited && !isQueued && isCurrent && !status.isReading;
      const since = this.#missingSince.get(message) ?? Date.now();
      if (isMissing) this.#missingSince.set(message, since);
      else this.#missingSince.delete(message);

      if (requestIds.has(message.id)) {
        this.forget(message.id);
      } else if (isQueued && (message.state === 'unconfirmed' || message.state === 'failed')) {
        this.#confirm(message);
      } else if (isAwaited && transcript.isMissing) {
        this.#set(message, 'failed', 'Its session is gone.');
      } else if (isMissing && start > message.afterSeq + 1) {
        if (!transcript.problem) transcript.loadOlder();
      } else if (isMissing && Date.now() - since > LAG) {
        this.#set(message, 'failed', message.state === 'accepted' ? 'dsh has dropped it unread, as it does when it restarts.' : message.problem);
      }
    }
  }

  /** @param {Omit<Outgoing, 'state'>} fields */
  #add(fields) {
    /** @type {Outgoing} */
    const message = { ...fields, state: 'accepted' };
    this.messages = [...this.messages, message];
    this.#save();
    return message;
  }

  /** @param {string} sessionId */
  async #makeSession(sessionId) {
    const start = this.starts.get(sessionId);
    if (!start || start.isMade) return;
    const source = start.repo && { [/[:/]/.test(start.repo) ? 'url' : 'name']: start.repo };
    const repo = start.repo || start.ref ? { ...source, ref: start.ref } : undefined;
    await this.#app.relay.call('session/create', { request: { sessionId, repo } }, { agent: start.agent });
    start.isMade = true;
    this.#save();
  }

  /** @param {Outgoing} message */
  #confirm(message) {
    this.starts.delete(message.sessionId);
    this.#set(message, 'accepted');
  }

  /**
   * @param {Outgoing} message
   * @param {unknown} error
   */
  #fail(message, error) {
    if (!this.messages.includes(message)) return;
    const isInDoubt = message.state === 'sending' && !(error instanceof Refusal);
    const isFirst = this.starts.has(message.sessionId) && this.of(message.sessionId)[0] === message;
    if (error instanceof Refusal && isFirst) this.#giveUp(message.sessionId, error.message);
    else this.#set(message, isInDoubt ? 'unconfirmed' : 'failed', messageOf(error));
  }

  /**
   * Leaves no empty session behind.
   * @param {string} sessionId
   * @param {string} [problem]
   */
  #giveUp(sessionId, problem) {
    this.moveToNewSession(sessionId, problem);
    // It may not have been made, or still be in the making.
    Promise.resolve(this.#queues.get(sessionId)).then(() => this.#app.relay.call('session/delete', { request: { sessionId } })).catch(() => {});
  }

  /**
   * @param {Outgoing} message
   * @param {Outgoing['state']} state
   * @param {string} [problem]
   */
  #set(message, state, problem) {
    Object.assign(message, { state, problem });
    if (state !== 'preparing') for (const attached of message.files) attached.progress = undefined;
    this.#missingSince.delete(message);
    this.#save();
  }

  #save() {
    this.#app.saved.set('outbox', { messages: this.messages, starts: [...this.starts] });
    this.changed();
  }
}
