// Loaded into each dsh that the relay launches. It tells the relay what keeps dsh busy, and unloads the
// sessions that the relay names: dsh's own API does neither.
import { setTimeout as sleep } from 'node:timers/promises';

export const name = 'dsh-relay-worker';
export const inject = ['agents', 'connection', 'sessions'];

/** The relay's watcher kills dsh two seconds after it has asked it to stop. */
const CANCEL_MS = 1000;

/**
 * @typedef {{ id: string, origin?: string, parentSession?: string }} Header
 * @typedef {{ header: Header, seq: number, snapshotEvents(from: number): { time: number }[] }} Session
 * @typedef {{ id: string, status: string, session: Session, cancel(cause: object, options: object): void, whenIdle(): Promise<void> }} Agent
 * @typedef {{ agent: Agent, dispose(): Promise<void> }} Handle
 * @typedef {{ path: string, methods: string[], requestBody: string, fetch(request: Request): Promise<Response> }} Route
 * @typedef {object} Context
 * @property {{ list(): Agent[], get(id: string): Agent | undefined }} agents
 * @property {{ flush(session: Session): Promise<unknown> }} sessions
 * @property {{ fetch: { register(route: Route): () => void } }} connection
 * @property {(service: string) => any} get
 * @property {(start: () => () => void) => void} effect
 */

/**
 * dsh drops the handle that could dispose of an agent, so this keeps it on its way there.
 * @param {Context} ctx
 * @param {(handle: Handle) => void} keep
 */
function keepHandles(ctx, keep) {
  const registry = Object.getPrototypeOf(ctx.agents);
  for (const method of ['create', 'resume']) {
    ctx.effect(() => {
      const original = registry[method];
      /** @param {unknown[]} args */
      registry[method] = async function (...args) {
        const handle = await original.apply(this, args);
        keep(handle);
        return handle;
      };
      return () => void (registry[method] = original);
    });
  }
}

/**
 * On SIGTERM dsh closes its logs before its turns, and so loses the text that it was streaming. This ends the
 * turns first.
 * @param {Context} ctx
 */
function endTurnsBeforeExit(ctx) {
  /** @type {(agent: Agent) => Promise<unknown>} */
  const end = async (agent) => {
    agent.cancel({ kind: 'disposed' }, { keepInbox: true });
    await agent.whenIdle();
    return ctx.sessions.flush(agent.session);
  };
  ctx.effect(() => {
    const others = process.listeners('SIGTERM');
    const first = async () => {
      const running = ctx.agents.list().filter((agent) => agent.status === 'running');
      await Promise.race([Promise.allSettled(running.map(end)), sleep(CANCEL_MS, undefined, { ref: false })]);
      others.forEach((listener) => listener('SIGTERM'));
    };
    others.forEach((listener) => process.off('SIGTERM', listener));
    process.on('SIGTERM', first);
    return () => {
      others.forEach((listener) => process.on('SIGTERM', listener));
      process.off('SIGTERM', first);
    };
  });
}

/**
 * The loaded agents, by the id of the session that is nobody's subagent.
 * @param {Context} ctx
 */
function families(ctx) {
  /** @type {(header: Header) => string} */
  const rootOf = ({ id, origin, parentSession }) => {
    if (origin !== 'subagent' || !parentSession) return id;
    return rootOf(ctx.agents.get(parentSession)?.session.header ?? { id: parentSession });
  };
  /** @type {Map<string, Agent[]>} */
  const found = new Map();
  for (const agent of ctx.agents.list()) {
    const root = rootOf(agent.session.header);
    found.set(root, [...(found.get(root) ?? []), agent]);
  }
  return found;
}

/**
 * The length of each agent's log when it was last found without a job or a goal. Neither begins without an event,
 * and asking dsh's services about every agent each second would cost more than a task does.
 * @type {WeakMap<Agent, number>}
 */
const foundQuietAt = new WeakMap();

/**
 * A job or a goal can go on for any length of time, which makes it `background`.
 * @param {Context} ctx
 * @param {Agent[]} family
 * @returns {'background' | 'turn' | 'quiet'}
 */
function activity(ctx, family) {
  /** @type {(agent: Agent) => boolean} */
  const hasBackground = (agent) => {
    if (foundQuietAt.get(agent) === agent.session.seq) return false;
    const goal = ctx.get('goals')?.get(agent);
    /** @type {{ owner?: string, status: string }[]} */
    const jobs = ctx.get('jobs')?.list(agent.id) ?? [];
    const found =
      (goal?.phase === 'active' && goal.activation === 'armed') ||
      jobs.some((job) => job.owner === agent.id && ['running', 'stopping'].includes(job.status));
    if (!found && agent.status !== 'running') foundQuietAt.set(agent, agent.session.seq);
    return found;
  };
  if (family.some(hasBackground)) return 'background';
  return family.some((agent) => agent.status === 'running') ? 'turn' : 'quiet';
}

/**
 * The sessions that a schedule will wake.
 * @param {Context} ctx
 */
async function scheduled(ctx) {
  /** @type {{ sessionId: string, status: string }[]} */
  const catalog = (await ctx.get('schedule')?.catalog()) ?? [];
  return [...new Set(catalog.filter((entry) => entry.status === 'active').map((entry) => entry.sessionId))];
}

/**
 * Stops all that the sessions do or will do.
 * @param {Context} ctx
 * @param {Set<string>} rootIds
 * @param {WeakMap<Agent, Handle>} handles
 */
async function end(ctx, rootIds, handles) {
  const schedule = ctx.get('schedule');
  for (const { id, sessionId } of (await schedule?.catalog()) ?? []) {
    if (rootIds.has(sessionId)) await schedule.delete({ id, sessionId });
  }
  const agents = [...families(ctx)].filter(([id]) => rootIds.has(id)).flatMap(([, family]) => family);
  for (const agent of agents.reverse()) await handles.get(agent)?.dispose();
}

/** @param {Context} ctx */
export function apply(ctx) {
  /** @type {WeakMap<Agent, Handle>} */
  const handles = new WeakMap();
  let loads = 0;
  keepHandles(ctx, (handle) => {
    handles.set(handle.agent, handle);
    loads += 1;
  });
  endTurnsBeforeExit(ctx);

  /**
   * @param {string} method
   * @param {(args: any) => Promise<object>} answer
   */
  const serve = (method, answer) => {
    /** @type {Route['fetch']} */
    const fetch = async (request) => Response.json(await answer(await request.json()));
    const route = { path: `/api/dsh-relay/${method}`, methods: ['POST'], requestBody: 'buffered', fetch };
    ctx.effect(() => ctx.connection.fetch.register(route));
  };

  serve('status', async () => ({
    scheduled: await scheduled(ctx),
    sessions: Object.fromEntries([...families(ctx)].map(([id, family]) => [id, activity(ctx, family)])),
    loads,
    memoryBytes: process.memoryUsage.rss(),
  }));

  // A session is kept if it is busy, or has had an event at or after `quietSince`, unless this `ends` it.
  serve('unload', async (/** @type {{ sessionIds: string[], quietSince: number | null, ends?: boolean }} */ args) => {
    const { sessionIds, quietSince } = args;
    if (args.ends) await end(ctx, new Set(sessionIds), handles);
    /** @type {(agent: Agent) => boolean} */
    const isRecent = ({ session }) =>
      session.snapshotEvents(Math.max(session.seq - 1, 0)).some(({ time }) => time >= (quietSince ?? Infinity));
    for (const id of sessionIds) {
      const root = ctx.agents.get(id);
      if (!root) continue;
      await ctx.sessions.flush(root.session);
      // Nothing is awaited between this look and the disposal, so no turn can open in between.
      const family = families(ctx).get(id) ?? [];
      if (activity(ctx, family) === 'quiet' && !family.some(isRecent)) await handles.get(root)?.dispose();
    }
    // dsh caches a session as it unloads it. This deletes nothing, and waits in line behind those writes.
    await ctx.get('sessionProjectionCache')?.table?.delete('');
    const loaded = families(ctx);
    return { kept: sessionIds.filter((id) => loaded.has(id)), scheduled: await scheduled(ctx) };
  });
}
