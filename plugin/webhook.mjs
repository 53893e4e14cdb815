// Sends dsh's session events to dsh-relay. `dsh-relay hook` writes this file out.
//
// It queues no events. For each session it keeps only how far the relay has come, and reads the rest
// from the session's own log when it sends, so an outage costs no memory and loses nothing.

import { setTimeout as sleep } from 'node:timers/promises';

/**
 * @typedef {{ type: string, seq: number, time: number }} SessionEvent
 * @typedef {object} Session
 * @property {string} id
 * @property {object} header
 * @property {number} seq The length of its log.
 * @property {(from: number, to: number) => readonly SessionEvent[]} snapshotEvents
 * @typedef {object} Context
 * @property {(event: string, listener: (...args: any[]) => unknown, options: object) => void} on
 * @property {(setup: () => () => Promise<void>) => void} effect
 * @typedef {{ url: string, tokenEnv: string }} Config
 * @typedef {object} Progress
 * @property {number} sent The seq of the first event that the relay has not acknowledged.
 * @property {number} firstLive Events before this one are from before the plugin was watching.
 * @typedef {{ json: string, count: number, acknowledge: () => void }} Batch
 */

const LINGER_MS = 100;
const BATCH_EVENTS = 500;
const BATCH_CHARACTERS = 2_000_000;
const REQUEST_TIMEOUT_MS = 30_000;
const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 30_000;
// dsh gives its plugins five seconds to stop.
const FLUSH_MS = 4000;
// A session that is behind cannot be freed. Past this many, the one that has waited longest is let go.
const MAX_SESSIONS_BEHIND = 1000;

export const name = 'dsh-relay-webhook';

/** @param {string} message */
function warn(message) {
  console.error(`${name}: ${message}`);
}

class Sender {
  /** @type {WeakMap<Session, Progress>} */
  #progress = new WeakMap();
  /** @type {Set<Session>} */
  #behind = new Set();
  /** @type {Promise<void> | undefined} */
  #sending;
  #stopping = new AbortController();
  #batchEvents = BATCH_EVENTS;
  #config;

  /** @param {Config} config */
  constructor(config) {
    this.#config = config;
  }

  /**
   * @param {Session} session
   * @param {SessionEvent} event
   */
  notice(session, event) {
    // Starting at 0 also covers what an earlier dsh could not deliver. The relay drops what it has.
    if (!this.#progress.has(session)) this.#progress.set(session, { sent: 0, firstLive: event.seq });
    this.#behind.add(session);
    if (this.#behind.size > MAX_SESSIONS_BEHIND) {
      const [oldest] = this.#behind;
      this.#behind.delete(oldest);
      warn(`session ${oldest.id} is not delivered until it is used again, or backfilled`);
    }
    this.#sending ??= this.#sendAll();
  }

  async flush() {
    this.#stopping.abort();
    const deadline = new AbortController();
    await Promise.race([this.#sending, sleep(FLUSH_MS, undefined, deadline).catch(() => {})]);
    deadline.abort();
    if (this.#behind.size > 0) {
      warn(`${this.#behind.size} session(s) are not delivered until they are used again, or backfilled`);
    }
  }

  async #sendAll() {
    let retry = FIRST_RETRY_MS;
    await this.#pause(LINGER_MS);
    while (this.#behind.size > 0) {
      const failure = await this.#sendOne().catch((error) => ({ why: `${error.cause ?? error}`, waitMs: 0 }));
      if (failure) {
        if (retry === FIRST_RETRY_MS) warn(`${failure.why}; trying again until it works`);
        await this.#pause(Math.min(Math.max(retry, failure.waitMs), LONGEST_RETRY_MS), FIRST_RETRY_MS);
      }
      retry = failure ? Math.min(retry * 2, LONGEST_RETRY_MS) : FIRST_RETRY_MS;
    }
    this.#sending = undefined;
  }

  /**
   * Never keeps dsh from exiting, and is cut short once it is stopping.
   * @param {number} ms
   */
  async #pause(ms, whenStoppingMs = 0) {
    const { signal } = this.#stopping;
    const options = signal.aborted ? { ref: false } : { ref: false, signal };
    await sleep(signal.aborted ? whenStoppingMs : ms, undefined, options).catch(() => {});
  }

  /** @returns {Promise<{ why: string, waitMs: number } | undefined>} */
  async #sendOne() {
    const batches = this.#nextBatches();
    const token = process.env[this.#config.tokenEnv]?.trim();
    const response = await fetch(this.#config.url, {
      method: 'POST',
      headers: { 'content-type': 'application/json', ...(token && { authorization: `Bearer ${token}` }) },
      body: `[${batches.map((batch) => batch.json).join(',')}]`,
      redirect: 'error',
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    const why = `the relay answered ${response.status}: ${(await response.text()).slice(0, 300)}`;
    if (response.status === 400 || response.status === 413) {
      // One event will never be taken. Smaller batches find it, so that it holds up no other.
      const count = batches.reduce((sum, batch) => sum + batch.count, 0);
      this.#batchEvents = Math.ceil(count / 2) || 1;
      if (count > 1) return undefined;
      warn(`leaving out an event: ${why}`);
    } else if (!response.ok) {
      return { why, waitMs: Number(response.headers.get('retry-after')) * 1000 || 0 };
    }
    for (const batch of batches) batch.acknowledge();
    this.#batchEvents = Math.min(this.#batchEvents * 2, BATCH_EVENTS);
    return undefined;
  }

  /** @returns {Batch[]} */
  #nextBatches() {
    const batches = [];
    const room = { events: this.#batchEvents, characters: BATCH_CHARACTERS };
    for (const session of this.#behind) {
      if (room.events <= 0 || room.characters <= 0) break;
      const progress = /** @type {Progress} */ (this.#progress.get(session));
      const history = progress.sent < progress.firstLive;
      const end = Math.min(history ? progress.firstLive : session.seq, progress.sent + room.events);
      /** @type {string[]} */
      const events = [];
      for (const event of session.snapshotEvents(progress.sent, end)) {
        if (room.characters <= 0) break;
        const json = JSON.stringify(event);
        events.push(json);
        room.characters -= json.length;
        room.events -= 1;
      }
      const json = `{"session":${JSON.stringify(session.header)},"history":${history},"events":[${events}]}`;
      const acknowledge = () => {
        progress.sent += events.length;
        // A session with more to send goes to the back, so that a long one does not starve the rest.
        this.#behind.delete(session);
        if (progress.sent < session.seq) this.#behind.add(session);
      };
      batches.push({ json, count: events.length, acknowledge });
    }
    return batches;
  }
}

/**
 * @param {Context} ctx
 * @param {Config} config
 */
export function apply(ctx, config) {
  const sender = new Sender(config);
  ctx.on('session/event', (session, event) => sender.notice(session, event), { global: true });
  ctx.effect(() => () => sender.flush());
}
