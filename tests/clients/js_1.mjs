// The official JavaScript client for A2A 1.0, with its default settings. Usage: js_1.mjs URL

import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';

import { SendMessageRequest, TaskState } from 'a2a-1';
import { ClientFactory } from 'a2a-1/client';

const request = (text) =>
  SendMessageRequest.fromJSON({ message: { messageId: randomUUID(), role: 'ROLE_USER', parts: [{ text }] } });

async function payloads(stream) {
  const all = [];
  for await (const event of stream) all.push(event.payload);
  return all;
}

const client = await new ClientFactory().createFromUrl(process.argv[2]);

const events = await payloads(client.sendMessageStream(request('@stream 3 50')));
const chunks = events.filter((event) => event.$case === 'artifactUpdate');
assert.equal(chunks.map((chunk) => chunk.value.artifact.parts[0].content.value).join(''), 'w0 w1 w2 ');
assert.equal(events.at(-1).value.status.state, TaskState.TASK_STATE_COMPLETED);
const task = await client.getTask({ id: events[0].value.id });
assert.equal(task.artifacts[0].parts[0].content.value, 'w0 w1 w2 ');
assert.equal((await client.sendMessage(request('hi'))).artifacts[0].parts[0].content.value, 'echo: hi');

const stream = client.sendMessageStream(request('@stream 100000 50'));
const running = (await stream.next()).value.payload.value;
assert.equal((await client.cancelTask({ id: running.id })).status.state, TaskState.TASK_STATE_CANCELED);
assert.equal((await payloads(stream)).at(-1).value.status.state, TaskState.TASK_STATE_CANCELED);

await assert.rejects(client.resubscribeTask({ id: 'absent' }).next(), { name: 'TaskNotFoundError' });
console.log('passed');
