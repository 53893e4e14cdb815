// The official TypeScript clients for MCP. Usage: client.mjs URL REVISION GUARDED_WRITE COLOUR_QUESTION
// With `sdk` for the revision it takes version 1, which knows only 2025-11-25.

import assert from 'node:assert/strict';

import * as current from '@modelcontextprotocol/client';
import { Client } from '@modelcontextprotocol/sdk/client/index.js';
import { StreamableHTTPClientTransport } from '@modelcontextprotocol/sdk/client/streamableHttp.js';
import { ElicitRequestSchema } from '@modelcontextprotocol/sdk/types.js';

const [url, revision, guardedWrite, colourQuestion] = process.argv.slice(2);
const isFirstVersion = revision === 'sdk';
const sdk = isFirstVersion ? { Client, StreamableHTTPClientTransport } : current;
const versionNegotiation = { mode: revision === '2026-07-28' ? 'auto' : 'legacy' };
const client = new sdk.Client({ name: 'test', version: '1' }, { capabilities: { elicitation: {} }, versionNegotiation });

const forms = [];
client.setRequestHandler(isFirstVersion ? ElicitRequestSchema : 'elicitation/create', ({ params }) => {
  forms.push(params.message);
  const isApproval = 'decision' in params.requestedSchema.properties;
  return { action: 'accept', content: isApproval ? { decision: 'allow' } : { colour: 'blue' } };
});
const requestInit = { headers: { authorization: 'Bearer ann-secret' } };
const transport = new sdk.StreamableHTTPClientTransport(new URL(url), { requestInit });
await client.connect(transport);
assert.equal(transport.protocolVersion, isFirstVersion ? '2025-11-25' : revision);
assert.equal((await client.listTools()).tools[0].name, 'ask');

const call = (name, given, options) =>
  client.callTool({ name, arguments: given }, ...(isFirstVersion ? [undefined, options] : [options]));
const first = await call('ask', { prompt: '@count' });
assert.equal(first.content[0].text, 'prompts seen: 1');
const { contextId } = first.structuredContent;
const ask = async (prompt, options) => (await call('ask', { prompt, contextId }, options)).content[0].text;
assert.equal(await ask('@count'), 'prompts seen: 2');
assert.match(await ask(guardedWrite), /^tool said: /);
assert.match(await ask(colourQuestion), /"selected":\["blue"\]/);
assert.match(forms.join(), /asks to run write.*Which colour\?/s);

let taskId;
const canceling = new AbortController();
const onprogress = ({ message }) => {
  taskId = message.match(/^task (.*?):/)[1];
  canceling.abort();
};
await assert.rejects(ask('@stream 100000 20', { onprogress, signal: canceling.signal }));
const ended = await call('wait', { taskId });
assert.deepEqual([ended.isError, ended.structuredContent.state], [true, 'canceled']);
await client.close();
console.log('passed');
