// The official JavaScript client for A2A 0.3, with its default settings. Usage: js_03.mjs URL PUSH_URL

import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';

import { ClientFactory } from 'a2a-03/client';

const request = (text) => ({
  message: { kind: 'message', messageId: randomUUID(), role: 'user', parts: [{ kind: 'text', text }] },
});

async function collect(stream) {
  const all = [];
  for await (const event of stream) all.push(event);
  return all;
}

const client = await new ClientFactory().createFromUrl(process.argv[2]);

const events = await collect(client.sendMessageStream(request('@stream 3 50')));
const chunks = events.filter((event) => event.kind === 'artifact-update');
assert.equal(chunks.map((chunk) => chunk.artifact.parts[0].text).join(''), 'w0 w1 w2 ');
assert.deepEqual([events.at(-1).status.state, events.at(-1).final], ['completed', true]);
assert.equal((await client.getTask({ id: events[0].id })).artifacts[0].parts[0].text, 'w0 w1 w2 ');
assert.equal((await client.sendMessage(request('hi'))).artifacts[0].parts[0].text, 'echo: hi');

const config = { taskId: events[0].id, pushNotificationConfig: { id: 'p', url: process.argv[3] } };
assert.deepEqual(await client.setTaskPushNotificationConfig(config), config);
assert.deepEqual(await client.listTaskPushNotificationConfig({ id: events[0].id }), [config]);

const stream = client.sendMessageStream(request('@stream 100000 50'));
const running = (await stream.next()).value;
assert.equal((await client.cancelTask({ id: running.id })).status.state, 'canceled');
assert.equal((await collect(stream)).at(-1).status.state, 'canceled');

await assert.rejects(client.resubscribeTask({ id: 'absent' }).next(), /-32001/);
console.log('passed');
