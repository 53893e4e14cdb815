// Loaded into each dsh that the relay launches. It writes a session out for an archive, and makes a session
// from one. `docs/task-stores.md` has the format.
import { mkdir, readFile, rename, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { createInterface } from 'node:readline';
import { Readable } from 'node:stream';

export const name = 'dsh-relay-history';
export const inject = ['agents', 'attachments', 'connection', 'sessions'];

const VERSION = 1;

/**
 * @typedef {{ type: string, seq: number, time: number, data: unknown }} SessionEvent
 * @typedef {{ id: string, agentPreset?: string }} Header
 * @typedef {{ header: Header, snapshotEvents(): SessionEvent[] }} Session
 * @typedef {{ attachmentId: string, name?: string }} Attachment
 * @typedef {{ type: 'image' | 'file', attachment: Attachment }} Block
 * @typedef {{ path: string, methods: string[], requestBody: string, fetch(request: Request): Promise<Response> }} Route
 * @typedef {object} Context
 * @property {{ create(options: object): Promise<{ agent: { session: Session }, dispose(): Promise<void> }> }} agents
 * @property {{ get(id: string): Session | undefined, flush(session: Session): Promise<unknown> }} sessions
 * @property {{ imageHostPath(it: Attachment): string, fileHostPath(it: Attachment): string }} attachments
 * @property {{ fetch: { register(route: Route): () => void } }} connection
 * @property {(start: () => () => void) => void} effect
 */

/**
 * dsh checks the id and the name, so the path stays among its attachments.
 * @param {Context} ctx
 * @param {Block} block
 */
function pathOf({ attachments }, { type, attachment }) {
  return type === 'image' ? attachments.imageHostPath(attachment) : attachments.fileHostPath(attachment);
}

/**
 * Up to the end of the last turn: one that has begun since would arrive cut off.
 * @param {Context} ctx
 * @param {Session} session
 */
async function* exportLines(ctx, session) {
  const events = session.snapshotEvents();
  /** @type {Map<string, Block>} */
  const blocks = new Map();
  /** @type {(key: string, value: any) => unknown} */
  const noteBlock = (_, value) => {
    if (['image', 'file'].includes(value?.type) && value.attachment?.attachmentId) {
      blocks.set(JSON.stringify(value.attachment), { type: value.type, attachment: value.attachment });
    }
    return value;
  };
  yield `${JSON.stringify({ version: VERSION, header: session.header })}\n`;
  for (const event of events.slice(0, events.findLastIndex(({ type }) => type === 'turn/end') + 1)) {
    yield `${JSON.stringify({ event }, noteBlock)}\n`;
  }
  for (const block of blocks.values()) {
    // One that is gone is missing here too, and the conversation is still worth having.
    const read = async () => readFile(pathOf(ctx, block), 'base64');
    const data = await read().catch(() => undefined);
    if (data !== undefined) yield `${JSON.stringify({ block, data })}\n`;
  }
}

/**
 * It becomes a fork of the archived session, so that its events count as inherited and not as new ones.
 * @param {Context} ctx
 * @param {AsyncIterable<string>} lines
 * @param {URLSearchParams} target `sessionId` and `cwd`
 */
async function importLines(ctx, lines, target) {
  /** @type {Header | undefined} */
  let source;
  /** @type {SessionEvent[]} */
  const events = [];
  for await (const line of lines) {
    const { version, header, event, block, data } = JSON.parse(line);
    if (header && version !== VERSION) throw new Error(`it has the unknown version ${version}`);
    source ??= header;
    if (event) events.push(event);
    if (block) {
      const path = pathOf(ctx, block);
      await mkdir(dirname(path), { recursive: true, mode: 0o700 });
      await writeFile(`${path}.import`, data, { encoding: 'base64', mode: 0o600 });
      await rename(`${path}.import`, path);
    }
  }
  const last = events.at(-1);
  if (!source || !last) throw new Error('it has no finished turn');
  const sessionId = target.get('sessionId');
  const { agent, dispose } = await ctx.agents.create({
    sessionId,
    seed: [...events, { type: 'session/end-seed', seq: events.length, time: last.time, data: { inherited: true } }],
    inheritedEventCount: events.length,
    meta: {
      cwd: target.get('cwd'),
      isSeeded: true,
      ...(source.id !== sessionId && { parentSession: source.id }),
      ...(source.agentPreset && { agentPreset: source.agentPreset }),
    },
  });
  // This agent has no preset mounted. dsh loads the session again, in full, when it is opened.
  await ctx.sessions.flush(agent.session);
  await dispose();
}

/** @param {Context} ctx */
export function apply(ctx) {
  /**
   * @param {string} method
   * @param {(query: URLSearchParams, request: Request) => Promise<Response>} answer
   */
  const serve = (method, answer) => {
    /** @type {Route['fetch']} */
    const fetch = (request) =>
      answer(new URL(request.url).searchParams, request).catch((error) => new Response(`${error.message}`, { status: 422 }));
    const route = { path: `/api/dsh-relay/${method}`, methods: ['POST'], requestBody: 'streaming', fetch };
    ctx.effect(() => ctx.connection.fetch.register(route));
  };

  serve('export', async (query) => {
    const session = ctx.sessions.get(query.get('sessionId') ?? '');
    if (!session) throw new Error('the session is not loaded');
    const bytes = Readable.from(exportLines(ctx, session), { objectMode: false });
    return new Response(/** @type {ReadableStream} */ (Readable.toWeb(bytes)));
  });

  serve('import', async (query, request) => {
    const input = Readable.fromWeb(/** @type {import('node:stream/web').ReadableStream} */ (request.body));
    await importLines(ctx, createInterface({ input }), query);
    return Response.json({});
  });
}
