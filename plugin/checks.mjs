// Loaded into each dsh that the relay launches. It holds tool calls and model calls until the relay has checked
// them against its rules and budgets. The relay comes for them, so nothing here knows its address, and without a
// relay they wait. It also holds a task's tool calls until the relay has copied the files that it has presented.

import { once } from 'node:events';

export const name = 'dsh-relay-checks';
export const inject = ['connection', 'sessions'];

/** The relay is told that larger arguments are unknown. */
const MAX_ARGUMENT_CHARACTERS = 1_000_000;
const CHECKS_PER_POLL = 16;
/** Enough to copy the largest file, or for the relay to restart. */
const COPY_MS = 30_000;

/**
 * @typedef {{ id: string, origin?: string, parentSession?: string }} Header
 * @typedef {{ id: string, header: Header }} Session
 * @typedef {{ type: string, seq: number, data: { source?: { kind?: string, rpcId?: string } } }} SessionEvent
 * @typedef {{ name: string, arguments: unknown, callId: string, agent?: { session: Session }, signal: AbortSignal }} ToolCall
 * @typedef {{ agent: { session: Session }, callId?: string }} ApprovalRequest
 * @typedef {{ sessionId?: string, model: string, purpose?: string, signal?: AbortSignal }} ModelRequest
 * @typedef {{ type: string, usage?: Record<string, number | undefined>, reason?: object }} Chunk
 * @typedef {{ tools: boolean, models: boolean }} Wanted
 * @typedef {{ id: number, kind: 'allow' | 'ask' | 'deny', reason?: string, rule?: object }} Answer
 * @typedef {{ requestId: string, tokens: number, isTurnOpening: boolean }} Work A task, or a turn of someone else's.
 * @typedef {object} Context
 * @property {{ get(id: string): Session | undefined }} sessions
 * @property {{ fetch: { register(route: object): () => void } }} connection
 * @property {(event: string, listener: (...args: any[]) => unknown, options: object) => void} on
 * @property {(start: () => () => void) => void} effect
 */

class Checks {
  /**
   * Until the relay has said otherwise, everything waits for it.
   * @type {Wanted}
   */
  wanted = { tools: true, models: true };
  /** @type {Map<number, { check: object, settle: (answer?: Answer) => void }>} */
  #waiting = new Map();
  #lastId = 0;
  #endPoll = () => {};

  /**
   * @param {object} check
   * @param {AbortSignal} [signal]
   * @returns {Promise<Answer | undefined>} undefined if the call was aborted meanwhile
   */
  ask(check, signal) {
    return new Promise((resolve) => {
      const id = ++this.#lastId;
      const abort = () => settle();
      /** @param {Answer} [answer] */
      const settle = (answer) => {
        this.#waiting.delete(id);
        signal?.removeEventListener('abort', abort);
        resolve(answer);
      };
      if (signal?.aborted) return abort();
      signal?.addEventListener('abort', abort);
      this.#waiting.set(id, { check: { id, ...check }, settle });
      this.#endPoll();
    });
  }

  /**
   * A check is handed out again and again until it is answered, so a relay that dies loses none.
   * @param {{ wanted: Wanted, answers: Answer[], undecided: number[], waitMs: number }} poll
   */
  async poll({ wanted, answers, undecided, waitMs }) {
    this.wanted = wanted;
    this.#endPoll();
    for (const answer of answers) this.#waiting.get(answer.id)?.settle(answer);
    const unknown = () => [...this.#waiting].filter(([id]) => !undecided.includes(id)).map(([, { check }]) => check);
    if (unknown().length === 0 && waitMs > 0) {
      await new Promise((resolve) => {
        const timer = setTimeout(resolve, waitMs).unref();
        this.#endPoll = () => resolve(clearTimeout(timer));
      });
    }
    return unknown().slice(0, CHECKS_PER_POLL);
  }
}

/** Which task each session works for, and what that task has used, its subagents and side calls included. */
class Works {
  /** @type {WeakMap<Session, Work>} */
  #byRoot = new WeakMap();
  /** @type {WeakMap<Session, number>} */
  lastReply = new WeakMap();
  #sessions;

  /** @param {Context['sessions']} sessions */
  constructor(sessions) {
    this.#sessions = sessions;
  }

  /**
   * @param {Session} session
   * @returns {Session}
   */
  rootOf(session) {
    const { origin, parentSession = '' } = session.header;
    const parent = origin === 'subagent' && this.#sessions.get(parentSession);
    return parent ? this.rootOf(parent) : session;
  }

  /** @param {Session} session */
  of(session) {
    const root = this.rootOf(session);
    const work = this.#byRoot.get(root) ?? { requestId: '', tokens: 0, isTurnOpening: false };
    this.#byRoot.set(root, work);
    return work;
  }

  /**
   * The count begins again when a schedule or a prompt opens a turn, unless the prompt is of the same task.
   * @param {Session} session
   * @param {SessionEvent} event
   */
  notice(session, { type, seq, data }) {
    if (type === 'assistant/message') this.lastReply.set(session, seq);
    if (session.header.origin === 'subagent') return;
    if (type === 'turn/start' || type === 'assistant/message') this.of(session).isTurnOpening = type === 'turn/start';
    if (type !== 'user/message' || !['user', 'schedule'].includes(data.source?.kind ?? '')) return;
    const [work, requestId] = [this.of(session), data.source?.rpcId ?? ''];
    const task = requestId.match(/^relay:[^:]+:/)?.[0];
    if (work.isTurnOpening && !(task && work.requestId.startsWith(task))) Object.assign(work, { requestId, tokens: 0 });
    work.isTurnOpening = false;
  }

  /** @param {Session | undefined} session */
  describe(session) {
    return session && { rootId: this.rootOf(session).id, sessionId: session.id, requestId: this.of(session).requestId };
  }
}

/** The presented files that the relay has yet to copy, by the event that presented them. */
class Copies {
  /** @type {Map<string, { rootId: string, copied: Promise<void>, end: () => void }>} */
  #open = new Map();

  /**
   * @param {string} rootId
   * @param {string} place the event's seq, after a subagent's id
   */
  expect(rootId, place) {
    let end = () => {};
    /** @type {Promise<void>} */
    const copied = new Promise((resolve) => (end = resolve));
    const timer = setTimeout(end, COPY_MS).unref();
    this.#open.set(`${rootId} ${place}`, { rootId, copied, end });
    void copied.then(() => {
      clearTimeout(timer);
      this.#open.delete(`${rootId} ${place}`);
    });
  }

  /** @param {{ sessionId: string, places: string[] }} confirmation */
  confirm({ sessionId, places }) {
    for (const place of places) this.#open.get(`${sessionId} ${place}`)?.end();
    return {};
  }

  /**
   * @param {string} rootId
   * @param {AbortSignal} signal
   */
  async of(rootId, signal) {
    const open = [...this.#open.values()].filter((it) => it.rootId === rootId).map((it) => it.copied);
    if (open.length > 0 && !signal.aborted) await Promise.race([Promise.all(open), once(signal, 'abort')]);
  }
}

/** @param {ToolCall} call */
function argumentsOf(call) {
  return JSON.stringify(call.arguments ?? null).length <= MAX_ARGUMENT_CHARACTERS ? call.arguments : undefined;
}

/**
 * @param {Context} ctx
 * @param {Checks} checks
 * @param {Works} works
 */
function checkToolCalls(ctx, checks, works) {
  /** @type {Map<string, { call: ToolCall, rule?: object }>} */
  const open = new Map();
  /** @type {(call: ToolCall | ApprovalRequest) => string} */
  const keyOf = ({ agent, callId }) => `${agent?.session.id} ${callId}`;
  const first = { global: true, prepend: true };

  /** @type {(call: ToolCall, next: () => Promise<{ kind: string }>) => Promise<object>} */
  const beforeCall = async (call, next) => {
    open.set(keyOf(call), { call });
    if (!checks.wanted.tools) return next();
    const session = call.agent?.session;
    const tool = { name: call.name, callId: call.callId, arguments: argumentsOf(call), isSubagents: session?.header.origin === 'subagent' };
    const answer = await checks.ask({ ...works.describe(session), tool }, call.signal);
    if (!answer) return { kind: 'cancel' };
    const { kind, reason, rule } = answer;
    if (kind === 'deny') return { kind, reason };
    open.set(keyOf(call), { call, rule });
    // What dsh itself would refuse stays refused.
    const own = await next();
    return kind === 'ask' && ['allow', 'ask'].includes(own.kind) ? { kind, reason } : own;
  };
  ctx.on('tools/pre-execute', beforeCall, first);
  ctx.on('tools/result', (/** @type {ToolCall} */ call) => void open.delete(keyOf(call)), { global: true });

  // dsh's request names only the tool.
  /** @type {(request: ApprovalRequest, next: () => unknown) => unknown} */
  const beforeApproval = (request, next) => {
    const found = open.get(keyOf(request));
    const known = found && Object.entries({ arguments: argumentsOf(found.call), rule: found.rule });
    Object.assign(request, Object.fromEntries(known?.filter(([, value]) => value !== undefined) ?? []));
    return next();
  };
  ctx.on('approval/request', beforeApproval, first);
}

/**
 * @param {Context} ctx
 * @param {Checks} checks
 * @param {Works} works
 */
function checkModelCalls(ctx, checks, works) {
  /**
   * @param {ModelRequest} request
   * @param {() => AsyncIterable<Chunk>} next
   * @returns {AsyncIterable<Chunk>}
   */
  async function* checked({ sessionId = '', model, purpose, signal }, next) {
    const session = ctx.sessions.get(sessionId);
    const work = session && works.of(session);
    // dsh may compact before it logs the prompt, so the count may still be that of the task before.
    const taskTokens = purpose && work?.isTurnOpening ? 0 : (work?.tokens ?? 0);
    const call = { model, taskTokens, lastReply: session && works.lastReply.get(session) };
    const answer = await checks.ask({ ...works.describe(session), call }, signal);
    if (answer?.kind !== 'allow') {
      const failure = { message: answer?.reason ?? 'aborted', code: answer ? 'QUOTA' : 'ABORTED' };
      return yield { type: 'finish', reason: { kind: answer ? 'error' : 'aborted', failure } };
    }
    let counted = 0;
    for await (const chunk of next()) {
      if (work && chunk.usage) {
        const { inputTokens = 0, outputTokens = 0, cacheReadTokens = 0, cacheWriteTokens = 0 } = chunk.usage;
        const total = inputTokens + outputTokens + cacheReadTokens + cacheWriteTokens;
        [work.tokens, counted] = [work.tokens + total - counted, total];
      }
      yield chunk;
    }
  }
  /** @type {typeof checked} */
  const beforeCall = (request, next) => (checks.wanted.models ? checked(request, next) : next());
  ctx.on('llm/stream', beforeCall, { global: true, prepend: true });
}

/** @param {Context} ctx */
export function apply(ctx) {
  const [checks, works, copies] = [new Checks(), new Works(ctx.sessions), new Copies()];
  /** @type {(session: Session, event: SessionEvent) => void} */
  const notice = (session, event) => {
    works.notice(session, event);
    if (event.type !== 'deliverables/presented' || !works.of(session).requestId.startsWith('relay:')) return;
    const root = works.rootOf(session);
    copies.expect(root.id, root === session ? `${event.seq}` : `${session.id}-${event.seq}`);
  };
  ctx.on('session/event', notice, { global: true });
  /** @type {(call: ToolCall, next: () => unknown) => Promise<unknown>} */
  const afterCopies = async ({ agent, signal }, next) => {
    if (agent) await copies.of(works.rootOf(agent.session).id, signal);
    return next();
  };
  ctx.on('tools/pre-execute', afterCopies, { global: true, prepend: true });
  checkToolCalls(ctx, checks, works);
  checkModelCalls(ctx, checks, works);

  /** @type {(method: string, answer: (args: any) => unknown) => void} */
  const serve = (method, answer) => {
    /** @type {(request: Request) => Promise<Response>} */
    const fetch = async (request) => Response.json(await answer(await request.json()));
    const route = { path: `/api/dsh-relay/${method}`, methods: ['POST'], requestBody: 'buffered', fetch };
    ctx.effect(() => ctx.connection.fetch.register(route));
  };
  serve('checks', (poll) => checks.poll(poll));
  serve('copied', (confirmation) => copies.confirm(confirmation));
}
