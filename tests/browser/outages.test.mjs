// What the console says when something around the relay has stopped. The relay has no dsh of its own.

import assert from 'node:assert/strict';

import { control, deliver, scenario } from './scenario.mjs';
import { follow, signIn } from './support.mjs';

scenario('a dsh that is killed in its turn is shown as silent, and a service that stops as down', 'admin', async (page) => {
  await control('start a headless dsh');
  await page.locator('.session', { hasText: 'running' }).waitFor();
  await control('kill that dsh');

  // Nothing is sent to either service meanwhile.
  await follow(page, 'Health');
  const shows = (part, state) => page.getByRole('article', { name: part, exact: true }).getByText(state, { exact: true }).waitFor();
  await page.getByRole('article', { name: 'Mirror' }).getByText('0 events behind').waitFor();
  await Promise.all([shows('Mirror', 'up'), shows('Exporter', 'up')]);
  await control('stop the database and the trace receiver');
  await Promise.all([shows('Mirror', 'down'), shows('Exporter', 'down')]);

  await follow(page, 'Sessions');
  await page.locator('.session', { hasText: 'silent since' }).click();
  await page.getByText(/Silent since .* its dsh may have been stopped/).waitFor();
  assert.equal(await page.locator('.working').count(), 0);
});

scenario('missing events are marked where they are missing', 'admin', async (page, proxy) => {
  await deliver('holes', [0, 1]);
  await page.goto(`${proxy.url}#/sessions/holes`);
  await page.getByText('number 1').waitFor();
  await deliver('holes', [5, 6]);
  await page.getByText('Events are missing here.').waitFor();
  await follow(page, 'Health');
  await page.getByText('1 session with missing events').waitFor();
  await page.goBack();
  await page.getByText('number 1').waitFor();
  await control('wait for gaps no longer');
  for (const isLive of [true, false]) {
    if (!isLive) await page.reload();
    await page.getByText('number 6').waitFor();
    assert.deepEqual(await page.locator('.entries > *').allTextContents().then((texts) => texts.map((text) => text.trim())), ['number 0', 'number 1', '3 events never arrived here.', 'number 5', 'number 6']);
    await page.getByText('Events are missing here.').waitFor({ state: 'hidden' });
  }
});

scenario('someone whose token is removed is told so', 'ann', async (page) => {
  await control('remove the token of ann');
  await page.getByRole('alert').getByText('You have been signed out. The relay does not know this token').waitFor();
  await signIn(page, 'admin');
});
