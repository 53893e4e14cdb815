// A minimal streaming agent on the official JavaScript SDK. It answers `@stream COUNT PAUSE_MS` with that many
// appends of 16 bytes.

import { setTimeout as sleep } from 'node:timers/promises';

import { AgentCard, TaskState } from 'a2a-1';
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from 'a2a-1/server';
import { UserBuilder, jsonRpcHandler } from 'a2a-1/server/express';
import express from 'express';

/** @param {TaskState} state */
const status = (state) => ({ state, message: undefined, timestamp: undefined });

/** @param {string} value */
function answer(value) {
  const part = { content: { $case: /** @type {const} */ ('text'), value }, filename: '', mediaType: '', metadata: undefined };
  return { artifactId: 'answer', name: '', description: '', parts: [part], metadata: undefined, extensions: [] };
}

/** @type {import('a2a-1/server').AgentExecutor} */
const counter = {
  async execute({ taskId, contextId, userMessage }, bus) {
    const [count = 1, pause = 0] = String(userMessage.parts[0].content?.value).split(' ').slice(1).map(Number);
    const working = status(TaskState.TASK_STATE_WORKING);
    bus.publish(AgentEvent.task({ id: taskId, contextId, status: working, artifacts: [], history: [userMessage], metadata: undefined }));
    const about = { taskId, contextId, metadata: undefined };
    for (let n = 0; n < count; n++) {
      if (pause && n) await sleep(pause);
      const artifact = answer(`w${String(n).padStart(14, '0')} `);
      bus.publish(AgentEvent.artifactUpdate({ ...about, artifact, append: n > 0, lastChunk: n + 1 === count }));
    }
    bus.publish(AgentEvent.statusUpdate({ ...about, status: status(TaskState.TASK_STATE_COMPLETED) }));
    bus.finished();
  },
  async cancelTask() {
    throw new Error('the benchmarks cancel nothing');
  },
};

const card = AgentCard.fromJSON({
  name: 'peer',
  capabilities: { streaming: true },
  supportedInterfaces: [{ url: 'http://127.0.0.1/a2a', protocolBinding: 'JSONRPC', protocolVersion: '1.0' }],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), counter);
const server = express()
  .use('/a2a', jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }))
  .listen(0, '127.0.0.1', () => {
    const { port } = /** @type {import('node:net').AddressInfo} */ (server.address());
    console.log(`listening on http://127.0.0.1:${port}`);
  });
// Under load its timer fires late, and closes connections that already carry the next request.
server.keepAliveTimeout = 0;
