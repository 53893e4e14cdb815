// Commands and settings to copy into clients. None holds the caller's token.

import { muted } from './dom.js';
import { randomId, shellWord } from './format.js';
import { h } from './vendor/preact.js';

const PREFIX = randomId().slice(0, 8);

/** @param {About} about */
export const tokenHint = ({ caller }) => caller && muted('First put your token into the shell: ', h('code', null, 'export DSH_RELAY_TOKEN=…'));

/**
 * @param {About} about
 * @param {string} url
 * @param {object} body
 * @param {string[]} headers
 */
function curl({ caller }, url, body, headers = []) {
  const plain = [...headers, 'Content-Type: application/json'].map((header) => `-H '${header}'`).join(' ');
  const token = caller && '-H "Authorization: Bearer ${DSH_RELAY_TOKEN:?set it to your token}"';
  return [`curl -N ${shellWord(url)}`, plain, token, `-d '${JSON.stringify(body)}'`].filter(Boolean).join(' \\\n  ');
}

/**
 * The shell adds the time to the id, since the relay runs a message only once.
 * @param {About} about
 * @param {Agent} agent
 */
export function a2aCurl(about, { url }) {
  const message = { messageId: `${PREFIX}-'$(date +%s)'`, role: 'ROLE_USER', parts: [{ text: 'Hello' }] };
  return curl(about, `${url}/rest/message:stream`, { message }, ['A2A-Version: 1.0']);
}

/**
 * @param {About} about
 * @param {Agent} agent
 */
export const chatCurl = (about, { id }) => curl(about, `${about.url}/v1/chat/completions`, { model: id, messages: [{ role: 'user', content: 'Hello' }] });

/** @param {About} about */
export function mcpSettings({ mcpUrl, caller }) {
  const headers = caller ? { Authorization: 'Bearer TOKEN' } : undefined;
  return JSON.stringify({ mcpServers: { dsh: { type: 'http', url: mcpUrl, headers } } }, null, 2);
}
