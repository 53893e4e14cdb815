// Runs scenarios against RELAY_URL, a relay with tokens and the scripted model, and acts on it from outside the page.

import assert from 'node:assert/strict';
import { once } from 'node:events';
import { after, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';

import { launch, proxyTo, signIn } from './support.mjs';

const { RELAY_URL } = process.env;
const browser = await launch();
after(() => [process.stdin.destroy(), browser.close()].at(-1));

/** Runs a scenario in a page of its own. A script error or a blocked resource fails it. */
export function scenario(name, caller, steps, options = {}) {
  test(name, async () => {
    const [context, proxy, errors] = [await browser.newContext(options), await proxyTo(RELAY_URL), []];
    const page = await context.newPage();
    page.setDefaultTimeout(60_000);
    // Firefox counts a socket that the proxy has cut among them.
    page.on('pageerror', (error) => /^Firefox can’t establish|^The connection to ws:/.test(error.message) || errors.push(error));
    page.on('console', (message) => /Content.Security.Policy/.test(message.text()) && errors.push(message.text()));
    try {
      await page.goto(proxy.url);
      if (caller) await signIn(page, caller);
      await steps(page, proxy);
      assert.deepEqual(errors, []);
    } catch (error) {
      console.log(`The page of "${name}":`, errors, await page.locator('body').innerText());
      throw error;
    } finally {
      await context.close();
    }
  });
}

/** Has the Rust test that started this one do something to the servers, and waits until it has. */
export async function control(command) {
  console.log(`control: ${command}`);
  await once(process.stdin, 'data');
}

export async function request(caller, path, body) {
  const headers = { authorization: `Bearer ${caller}-secret`, 'a2a-version': '1.0' };
  const response = await fetch(RELAY_URL + path, { method: body ? 'POST' : 'GET', headers, body: JSON.stringify(body) });
  assert.equal(response.status, 200, path);
  return response.json();
}

export async function startTask(caller, text, { waits = false, at = '/a2a', contextId } = {}) {
  const message = { messageId: crypto.randomUUID(), contextId, role: 'ROLE_USER', parts: [{ text }] };
  return (await request(caller, `${at}/rest/message:send`, { message, configuration: { returnImmediately: !waits } })).task;
}

/** Posts those of a webhook session's events. They are prompts and answers by turns. */
export function deliver(id, seqs) {
  const event = (seq) => {
    const message = { id: `m${seq}`, content: [{ type: 'text', text: `number ${seq}` }], source: { kind: seq % 2 ? 'model' : 'user' } };
    return { seq, time: Date.now(), ...(seq % 2 ? { type: 'assistant/message', data: { message } } : { type: 'user/message', data: message }) };
  };
  return request('hook', '/webhooks/dsh', { session: { id, createdAt: 1 }, events: seqs.map(event) });
}

/** While the steps run, one short task after another changes the lists of tasks and sessions. */
export async function whileBusy(steps) {
  let isDone = false;
  const tasks = (async () => {
    while (!isDone) await startTask('bob', 'meanwhile', { waits: true }).then(() => sleep(200));
  })();
  await steps().finally(() => (isDone = true));
  await tasks;
}
