// The official JavaScript client for A2A 1.0, held to one binding. Usage: js_1.mjs URL PUSH_URL BINDING

import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';

import { ListTasksRequest, SendMessageRequest, TaskPushNotificationConfig, TaskState } from 'a2a-1';
import { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } from 'a2a-1/client';

const request = (text) =>
  SendMessageRequest.fromJSON({ message: { messageId: randomUUID(), role: 'ROLE_USER', parts: [{ text }] } });

async function payloads(stream) {
  const all = [];
  for await (const event of stream) all.push(event.payload);
  return all;
}

const [url, pushUrl, binding] = process.argv.slice(2);
const transport = binding === 'JSONRPC' ? new JsonRpcTransportFactory() : new RestTransportFactory();
const client = await new ClientFactory({ transports: [transport] }).createFromUrl(url);
assert.equal((await client.getAgentCard()).name, 'dsh');

const events = await payloads(client.sendMessageStream(request('@stream 3 50')));
const chunks = events.filter((event) => event.$case === 'artifactUpdate');
assert.equal(chunks.map((chunk) => chunk.value.artifact.parts[0].content.value).join(''), 'w0 w1 w2 ');
assert.equal(events.at(-1).value.status.state, TaskState.TASK_STATE_COMPLETED);
const task = await client.getTask({ id: events[0].value.id });
assert.equal(task.artifacts[0].parts[0].content.value, 'w0 w1 w2 ');
assert.equal((await client.sendMessage(request('hi'))).artifacts[0].parts[0].content.value, 'echo: hi');

const listed = await client.listTasks(ListTasksRequest.fromJSON({ contextId: task.contextId }));
assert.deepEqual([listed.tasks.length, listed.tasks[0].id], [1, task.id]);
await assert.rejects(client.cancelTask({ id: task.id }), { name: 'TaskNotCancelableError' });

const config = TaskPushNotificationConfig.fromJSON({ taskId: task.id, url: pushUrl, token: 't' });
const made = await client.createTaskPushNotificationConfig(config);
const named = { taskId: task.id, id: made.id };
assert.deepEqual(await client.getTaskPushNotificationConfig(named), made);
assert.deepEqual((await client.listTaskPushNotificationConfig({ taskId: task.id })).configs, [made]);

const stream = client.sendMessageStream(request('@stream 100000 50'));
const running = (await stream.next()).value.payload.value;
const subscription = client.resubscribeTask({ id: running.id });
assert.equal((await subscription.next()).value.payload.value.id, running.id);
assert.equal((await client.cancelTask({ id: running.id })).status.state, TaskState.TASK_STATE_CANCELED);
for (const rest of [stream, subscription]) {
  assert.equal((await payloads(rest)).at(-1).value.status.state, TaskState.TASK_STATE_CANCELED);
}

await client.deleteTaskPushNotificationConfig(named);
await assert.rejects(client.getTaskPushNotificationConfig(named), { name: 'TaskNotFoundError' });
await assert.rejects(client.resubscribeTask({ id: 'absent' }).next(), { name: 'TaskNotFoundError' });
console.log('passed');
