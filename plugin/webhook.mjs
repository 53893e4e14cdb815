// Sends dsh's session events and model requests to dsh-relay. `dsh-relay hook` writes this file out.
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
 * @typedef {{ url: string, tokenEnv: string, events: boolean }} Config
 * @typedef {{ sessionId?: string, purpose?: string, signal?: AbortSignal }} ModelRequest
 * @typedef {{ afterSeq: number, json: string }} Call
 * @typedef {object} Progress
 * @property {number} sent The seq of the first event that the relay has not acknowledged.
 * @property {number} firstLive Events before this one are history: from before the plugin was watching, or sent before.
 * @property {Call[]} calls The model calls that the relay has not acknowledged.
 * @typedef {{ json: string, count: number, acknowledge: (resend: string[]) => void }} Batch
 * @typedef {{ ok: boolean, refused: boolean, text: string, why: string, waitMs: number }} Answer
 */

const LINGER_MS = 100;
const BATCH_ITEMS = 500;
const BATCH_CHARACTERS = 2_000_000;
const REQUEST_TIMEOUT_MS = 30_000;
const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 30_000;
// dsh gives its plugins five seconds to stop.
const FLUSH_MS = 4000;
// A session that is behind cannot be freed. Past this many, the one that has waited longest is let go.
const MAX_SESSIONS_BEHIND = 1000;
// Model requests are in no log, so they do wait here. The relay rebuilds those that find no room.
const MAX_CALL_CHARACTERS = 16_000_000;
// While the relay wants no requests, it is asked again this often at most.
const ASK_AGAIN_MS = 10_000;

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
  #stopped = new AbortController();
  #batchItems = BATCH_ITEMS;
  /** @type {Map<string, Session>} */
  #loaded = new Map();
  #callCharacters = 0;
  #wantsRequests = true;
  #answeredAt = 0;
  #mustAsk = false;
  #config;

  /** @param {Config} config */
  constructor(config) {
    this.#config = config;
    this.#ask();
  }

  /**
   * @param {Session} session
   * @param {SessionEvent} event
   */
  notice(session, event) {
    // Starting at 0 also covers what an earlier dsh could not deliver. The relay drops what it has.
    if (!this.#progress.has(session)) this.#progress.set(session, { sent: 0, firstLive: event.seq, calls: [] });
    this.#loaded.set(session.id, session);
    if (this.#config.events) this.#markBehind(session);
    else if (!this.#wantsRequests && Date.now() - this.#answeredAt > ASK_AGAIN_MS) this.#ask();
  }

  /** @param {Session} session */
  forget(session) {
    if (this.#loaded.get(session.id) === session) this.#loaded.delete(session.id);
  }

  /**
   * @param {ModelRequest} request
   * @param {() => AsyncIterable<object>} next
   */
  observe(request, next) {
    const session = this.#loaded.get(request.sessionId ?? '');
    if (!session || !this.#wantsRequests) return next();
    const call = { afterSeq: session.seq - 1, startedAt: Date.now(), request: { ...request, signal: undefined } };
    if (request.purpose) return this.#observeSideCall(session, call, next());
    this.#keep(session, call);
    return next();
  }

  /**
   * The log does not show a side call's reply, so that is sent too.
   * @param {Session} session
   * @param {{ afterSeq: number }} call
   * @param {AsyncIterable<object>} stream
   */
  async *#observeSideCall(session, call, stream) {
    const chunks = [];
    try {
      for await (const chunk of stream) {
        chunks.push({ ...chunk, time: Date.now() });
        yield chunk;
      }
    } finally {
      const finished = { ...call, endedAt: Date.now(), chunks };
      this.#keep(session, finished);
    }
  }

  /**
   * @param {Session} session
   * @param {{ afterSeq: number }} call
   */
  #keep(session, call) {
    try {
      const json = JSON.stringify(call);
      if (this.#callCharacters + json.length > MAX_CALL_CHARACTERS) return;
      this.#callCharacters += json.length;
      this.#progressOf(session).calls.push({ afterSeq: call.afterSeq, json });
      this.#markBehind(session);
    } catch (error) {
      warn(`leaving out a model request: ${error}`);
    }
  }

  /**
   * @param {Session} session
   * @param {(call: Call) => boolean} isDone
   */
  #release(session, isDone) {
    const progress = this.#progressOf(session);
    for (const call of progress.calls.filter(isDone)) this.#callCharacters -= call.json.length;
    progress.calls = progress.calls.filter((call) => !isDone(call));
  }

  /** @param {Session} session */
  #progressOf(session) {
    return /** @type {Progress} */ (this.#progress.get(session));
  }

  /** @param {Session} session */
  #markBehind(session) {
    this.#behind.add(session);
    if (this.#behind.size > MAX_SESSIONS_BEHIND) {
      const [oldest] = this.#behind;
      this.#behind.delete(oldest);
      this.#release(oldest, () => true);
      warn(`session ${oldest.id} is not delivered until it is used again, or backfilled`);
    }
    this.#sending ??= this.#sendAll();
  }

  /** Every answer says whether requests are wanted, also that to an empty body. */
  #ask() {
    this.#mustAsk = true;
    this.#sending ??= this.#sendAll();
  }

  async flush() {
    this.#stopping.abort();
    await Promise.race([this.#sending, sleep(FLUSH_MS, undefined, this.#stopped).catch(() => {})]);
    // A request in flight would keep dsh alive.
    this.#stopped.abort();
    if (this.#behind.size > 0) {
      warn(`${this.#behind.size} session(s) are not delivered until they are used again, or backfilled`);
    }
  }

  async #sendAll() {
    let retry = FIRST_RETRY_MS;
    await this.#pause(LINGER_MS);
    while (this.#behind.size > 0 || (this.#mustAsk && !this.#stopping.signal.aborted)) {
      const failure = await this.#sendOne().catch((error) => ({ why: `${error.cause ?? error}`, waitMs: 0 }));
      if (this.#stopped.signal.aborted) break;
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
    const count = batches.reduce((sum, batch) => sum + batch.count, 0);
    let answer = await this.#post(batches);
    if (answer.refused && count === 1) {
      // A proxy may be refusing everything. The item is to blame only if it fails when nothing else does.
      const probe = await this.#post([]);
      if (!probe.ok) return probe;
      answer = await this.#post(batches);
    }
    let resend = [];
    if (answer.ok) {
      const receipt = JSON.parse(answer.text);
      [this.#wantsRequests, resend] = [receipt.wantsRequests === true, receipt.resend ?? []];
      [this.#mustAsk, this.#answeredAt] = [false, Date.now()];
    } else if (answer.refused && count > 0) {
      // One item will never be taken. Smaller batches find it, so that it holds up no other.
      this.#batchItems = Math.ceil(count / 2);
      if (count > 1) return undefined;
      warn(`leaving out an event or a request: ${answer.why}`);
    } else {
      return answer;
    }
    for (const batch of batches) batch.acknowledge(resend);
    this.#batchItems = Math.min(this.#batchItems * 2, BATCH_ITEMS);
    return undefined;
  }

  /**
   * @param {Batch[]} batches
   * @returns {Promise<Answer>}
   */
  async #post(batches) {
    const token = process.env[this.#config.tokenEnv]?.trim();
    const response = await fetch(this.#config.url, {
      method: 'POST',
      headers: { 'content-type': 'application/json', ...(token && { authorization: `Bearer ${token}` }) },
      body: `[${batches.map((batch) => batch.json).join(',')}]`,
      redirect: 'error',
      signal: AbortSignal.any([AbortSignal.timeout(REQUEST_TIMEOUT_MS), this.#stopped.signal]),
    });
    const text = await response.text();
    return {
      ok: response.ok,
      refused: response.status === 400 || response.status === 413,
      text,
      why: `the relay answered ${response.status}: ${text.slice(0, 300)}`,
      waitMs: Number(response.headers.get('retry-after')) * 1000 || 0,
    };
  }

  /** @returns {Batch[]} */
  #nextBatches() {
    const batches = [];
    const room = { items: this.#batchItems, characters: BATCH_CHARACTERS };
    for (const session of this.#behind) {
      if (room.items <= 0 || room.characters <= 0) break;
      batches.push(this.#nextBatch(session, room));
    }
    return batches;
  }

  /**
   * @param {Session} session
   * @param {{ items: number, characters: number }} room
   * @returns {Batch}
   */
  #nextBatch(session, room) {
    const progress = this.#progressOf(session);
    if (!this.#config.events) progress.sent = session.seq;
    const history = progress.sent < progress.firstLive;
    const end = Math.min(history ? progress.firstLive : session.seq, progress.sent + room.items);
    const unsent = session.snapshotEvents(progress.sent, end);
    /** @type {string[]} */
    const events = [];
    /** @type {Call[]} */
    const calls = [];
    while (room.items > 0 && room.characters > 0) {
      // A call goes right after the event that it followed, so before the one that holds its reply.
      const call = progress.calls.find((c) => c.afterSeq < progress.sent + events.length && !calls.includes(c));
      if (!call && events.length === unsent.length) break;
      const json = call?.json ?? JSON.stringify(unsent[events.length]);
      if (call) calls.push(call);
      else events.push(json);
      room.characters -= json.length;
      room.items -= 1;
    }
    const content = `"events":[${events}],"requests":[${calls.map((call) => call.json)}]`;
    /** @param {string[]} resend */
    const acknowledge = (resend) => {
      progress.sent += events.length;
      // Not while history is being sent, or a relay that trims at once would have it start over for ever.
      if (!history && resend.includes(session.id)) [progress.firstLive, progress.sent] = [progress.sent, 0];
      this.#release(session, (call) => calls.includes(call));
      // A session with more to send goes to the back, so that a long one does not starve the rest.
      this.#behind.delete(session);
      if (progress.calls.length > 0 || (this.#config.events && progress.sent < session.seq)) this.#behind.add(session);
    };
    const json = `{"session":${JSON.stringify(session.header)},"history":${history},${content}}`;
    return { json, count: events.length + calls.length, acknowledge };
  }
}

/**
 * @param {Context} ctx
 * @param {Config} config
 */
export function apply(ctx, config) {
  const sender = new Sender(config);
  ctx.on('session/event', (session, event) => sender.notice(session, event), { global: true });
  ctx.on('session/disposed', (session) => sender.forget(session), { global: true });
  ctx.on('llm/stream', (request, next) => sender.observe(request, next), { global: true });
  ctx.effect(() => () => sender.flush());
}
