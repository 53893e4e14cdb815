// The plugin against relays that misbehave. Run with `node --test plugin/webhook.test.mjs`.

import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';

import { apply } from './webhook.mjs';

// Well under the plugin's own timeout for a request.
const options = { timeout: 20_000 };

/**
 * Loads the plugin, with a session of `length` events to send.
 * @param {import('node:test').TestContext} t
 * @param {number} length
 * @param {(seqs: number[], response: import('node:http').ServerResponse) => void} answer
 */
async function start(t, length, answer) {
  const server = createServer(async (request, response) => {
    const batches = /** @type {{ events: { seq: number }[] }[]} */ (await json(request));
    answer(batches.flatMap((batch) => batch.events.map((event) => event.seq)), response);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.after(() => server.close().closeAllConnections());
  const { port } = /** @type {import('node:net').AddressInfo} */ (server.address());

  const listeners = new Map();
  let flush = async () => {};
  apply(
    { on: (event, listener) => listeners.set(event, listener), effect: (setup) => (flush = setup()) },
    { url: `http://127.0.0.1:${port}`, tokenEnv: 'NO_TOKEN', events: true },
  );
  const log = Array.from({ length }, (_, seq) => ({ type: 'x', seq, time: 1 }));
  const session = { id: 's', header: { id: 's' }, seq: length, snapshotEvents: log.slice.bind(log) };
  listeners.get('session/event')(session, log[0]);
  return flush;
}

test('a silent relay is given up on at exit', options, async (t) => {
  /** @type {Promise<unknown>[]} */
  const closings = [];
  const flush = await start(t, 1, (_, response) => closings.push(once(response, 'close')));
  await flush();
  await Promise.all(closings);
  await sleep(1000);
  assert.equal(closings.length, 1);
});

test('a blanket 400 loses nothing, and a bad event is left out alone', options, async (t) => {
  /** @type {number[]} */
  const taken = [];
  let refusals = 6;
  const flush = await start(t, 4, (seqs, response) => {
    if (refusals-- > 0 || seqs.includes(2)) response.statusCode = 400;
    else taken.push(...seqs);
    response.end('{}');
  });
  await flush();
  assert.deepEqual(taken, [0, 1, 3]);
});

test('a session is sent again once, however often the relay asks', options, async (t) => {
  /** @type {number[]} */
  const taken = [];
  const flush = await start(t, 2, (seqs, response) => {
    taken.push(...seqs);
    response.end('{"resend":["s"]}');
  });
  await flush();
  assert.deepEqual(taken, [0, 1, 0, 1]);
});
