// Nothing that is typed or attached is lost, and nothing runs twice. The relay has launched its dsh.

import assert from 'node:assert/strict';
import fs from 'node:fs';

import { control, request, scenario, startTask } from './scenario.mjs';
import { answered, attach, click, composer, draft, follow, prompts, send, sessionOf, tool } from './support.mjs';

const PROMPT = '**/session/prompt';
const unread = (page, text) => page.locator('.pending .user', { hasText: text });

async function begin(page, text) {
  await send(page, text);
  await answered(page, `echo: ${text}`);
  return sessionOf(page);
}

async function steer(page, text) {
  await send(page, '@stream 100000 50');
  await draft(page, 'w0 w1 w2');
  await send(page, text);
  await unread(page, text).getByText('Not read yet').waitFor();
}

const visit = (page, id) => page.locator(`.session[href$="${id}"]`).click();

for (const way of ['stop', 'kill']) {
  scenario(`a steer and the answer so far outlast a ${way} of the relay`, 'ann', async (page) => {
    await steer(page, 'turn left');
    await control(`${way} the relay`);
    await page.getByText('The connection to the relay is down').waitFor();
    await control('start the relay');
    await unread(page, 'turn left').getByRole('button', { name: /Send (now|again)/ }).click();
    await answered(page, 'echo: turn left');
    assert.deepEqual(await prompts(page), ['@stream 100000 50', 'turn left']);
    assert.equal(await page.locator('.entries .markdown', { hasText: 'w0 w1 w2' }).count(), 1);
  });
}

scenario('after Stop, a steer can be sent or removed', 'ann', async (page) => {
  await steer(page, 'not this');
  await send(page, 'but this');
  await unread(page, 'but this').getByText('Not read yet').waitFor();
  await click(page, 'Stop');
  await unread(page, 'not this').getByText('It goes with the next message.').waitFor();
  await unread(page, 'not this').getByRole('button', { name: 'Remove' }).click();
  await unread(page, 'not this').waitFor({ state: 'detached' });
  await click(page, 'Send now');
  await answered(page, 'echo: but this');
  assert.deepEqual(await prompts(page), ['@stream 100000 50', 'but this']);
  assert.equal(await page.locator('.pending .user').count(), 0);
});

scenario('typing goes on through Enter, from the first message on', 'ann', async (page) => {
  await composer(page).focus();
  await page.keyboard.type('first\nsecond one\nthird and unsent', { delay: 5 });
  await answered(page, 'second one');
  assert.deepEqual([await prompts(page), await composer(page).inputValue()], [['first', 'second one'], 'third and unsent']);
});

scenario('a message runs once on a slow link, and when its reply is lost', 'ann', async (page) => {
  const id = await begin(page, 'hello');
  const held = new Promise((resolve) => page.route(PROMPT, resolve, { times: 1 }));
  await send(page, 'slow');
  const route = await held;
  await follow(page, 'Tasks');
  await follow(page, 'Sessions');
  await visit(page, id);
  await unread(page, 'slow').getByText('Sending…').waitFor();
  assert.equal(await composer(page).inputValue(), '');
  await composer(page).press('Enter');
  await route.continue();
  await answered(page, 'echo: slow');

  const lost = new Promise((resolve) => page.route(PROMPT, (route) => route.fetch().then(resolve), { times: 1 }));
  await send(page, 'reply lost');
  await lost;
  await page.reload();
  await answered(page, 'echo: reply lost');
  assert.equal(await composer(page).inputValue(), '');

  const late = new Promise((resolve) => page.route(PROMPT, (route) => route.abort().then(() => resolve(route.request().postDataJSON())), { times: 1 }));
  await send(page, 'request lost');
  await late;
  await page.reload();
  await unread(page, 'request lost').getByText('Not delivered.').waitFor();
  await click(page, 'Send again');
  await answered(page, 'echo: request lost');
  await request('ann', '/dsh/api/session/prompt', await late);
  await begin(page, 'the end');
  assert.deepEqual(await prompts(page), ['hello', 'slow', 'reply lost', 'request lost', 'the end']);
  assert.equal(await page.locator('.pending .user').count(), 0);
});

scenario('a first message whose reply is lost is found on an older page', 'ann', async (page) => {
  const lost = new Promise((resolve) => page.route(PROMPT, (route) => route.fetch().then(resolve), { times: 1 }));
  await send(page, 'long ago');
  await lost;
  const id = sessionOf(page);
  const address = page.url();
  await page.goto('about:blank');
  for (let count = 0; count < 40; count++) await startTask('ann', `later ${count}\n${'.\n'.repeat(20)}`, { waits: true, contextId: id });
  await page.goto(address);
  await answered(page, 'later 39');
  await page.locator('.pending .user').waitFor({ state: 'detached' });
  assert.equal((await prompts(page))[0], 'long ago');
});

scenario('text and files wait while another session is visited', 'ann', async (page) => {
  const other = await begin(page, 'the other');
  await follow(page, 'New');
  const id = await begin(page, 'this one');
  await attach(page, 'kept.txt', 'alpha');
  await composer(page).fill('half a thought');
  await visit(page, other);
  await answered(page, 'echo: the other');
  assert.deepEqual([await composer(page).inputValue(), await page.locator('.composer .chip').count()], ['', 0]);
  await visit(page, id);
  await page.locator('.composer .chip', { hasText: 'kept.txt' }).waitFor();
  await composer(page).press('Enter');
  await answered(page, 'kept.txt');
  assert.match((await prompts(page))[1], /half a thought\s+kept.txt/);
});

scenario('the chips show what is sent, and how far it is', 'ann', async (page) => {
  await begin(page, 'hello');
  const devTools = await page.context().newCDPSession(page);
  await devTools.send('Network.enable');
  await devTools.send('Network.emulateNetworkConditions', { offline: false, latency: 0, downloadThroughput: -1, uploadThroughput: 200_000 });
  await attach(page, 'removed.txt', 'x'.repeat(20e6));
  await attach(page, 'sent.txt', 'beta');
  await page.locator('.composer .chip').nth(1).waitFor();
  await send(page, 'with files');
  await page.waitForFunction(() => document.querySelector('.outgoing progress')?.value > 0);
  await attach(page, 'next.txt', 'gamma');
  await click(page, 'Remove removed.txt');
  await answered(page, 'sent.txt');
  assert.deepEqual(await page.locator('.entries .chip').allInnerTexts(), ['sent.txt']);
  await send(page, 'and more');
  await answered(page, 'next.txt');
  assert.deepEqual(await page.locator('.entries .chip').allInnerTexts(), ['sent.txt', 'next.txt']);
});

scenario('a refused first message names its file and the limit, and leaves no session', 'bob', async (page) => {
  const wide = await page.evaluate(() => Object.assign(document.createElement('canvas'), { width: 9000, height: 1 }).toDataURL());
  await attach(page, 'wide.png', Buffer.from(wide.split(',')[1], 'base64'), 'image/png');
  await page.locator('.composer .chip').waitFor();
  await composer(page).fill('@images');
  await page.keyboard.press('Enter');
  await page.getByText('wide.png has 9000 × 1 pixels, and the limit is 8192').waitFor();
  assert.equal(await composer(page).inputValue(), '@images');
  await page.getByText('No sessions yet').waitFor();

  await click(page, 'Remove wide.png');
  await attach(page, 'dot.png', fs.readFileSync(new URL('../fixtures/images/dot.png', import.meta.url)), 'image/png');
  await page.locator('.composer .chip').waitFor();
  await composer(page).press('Enter');
  await answered(page, /^images: 1/);
  await page.reload();
  await page.locator('.session').waitFor();
  assert.equal(await page.locator('.session').count(), 1);
});

scenario('a selection outlasts a streaming answer, and a half-typed answer a reload', 'ann', async (page) => {
  await send(page, '@stream 100000 30');
  await draft(page, 'w0 w1 w2');
  const text = page.locator('.draft .markdown p');
  await text.dblclick({ position: { x: 8, y: 10 } });
  await draft(page, `w${(await text.innerText()).split(' ').length + 20}`);
  assert.equal(await page.evaluate(() => String(getSelection()).trim()), 'w0');
  await click(page, 'Stop');
  await page.getByText('Stopped.').waitFor();

  await send(page, tool('ask_user_question', { questions: [{ id: 'why', question: 'Why?' }] }));
  await page.getByLabel('Your answer').fill('because of');
  await page.reload();
  await page.locator('.tool .card').waitFor();
  await page.getByLabel('Your answer').press('End');
  await page.keyboard.type(' this\n');
  await answered(page, 'because of this');
});

scenario('a deleted or unknown session is a plain notice, without a composer', 'ann', async (page, proxy) => {
  const id = await begin(page, 'short-lived');
  await composer(page).fill('never sent');
  page.once('dialog', (dialog) => dialog.accept());
  await click(page, 'Delete');
  await page.getByRole('heading', { name: /^Talk to/ }).waitFor();
  for (const missing of ['never-was', '%zz', id]) {
    await page.goto(`${proxy.url}#/tasks`);
    await page.getByRole('heading', { name: 'Tasks' }).waitFor();
    await page.goto(`${proxy.url}#/sessions/${missing}`);
    await page.getByRole('heading', { name: 'No such session' }).waitFor();
    assert.equal(await page.locator('main :is(.composer, .problem)').count(), 0);
  }
  await click(page, 'Move what is unsent to a new session');
  assert.equal(await composer(page).inputValue(), 'never sent');
});
