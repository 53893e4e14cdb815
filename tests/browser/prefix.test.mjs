// The console behind a proxy with TLS, under a path. RELAY_URL has no final slash, as people type it.

import assert from 'node:assert/strict';
import { test } from 'node:test';

import { answered, composer, follow, launch, send } from './support.mjs';

const { RELAY_URL, TOKEN } = process.env;

test('the page, its calls and its socket stay under the path', async (context) => {
  const browser = await launch();
  context.after(() => browser.close());
  const [page, urls] = [await browser.newPage({ ignoreHTTPSErrors: true }), []];
  page.setDefaultTimeout(60_000);
  page.on('request', (request) => urls.push(request.url()));
  await page.goto(RELAY_URL);
  await page.getByLabel('Token').fill(TOKEN);
  await page.keyboard.press('Enter');
  await composer(page).waitFor();
  await send(page, 'hello');
  await answered(page, 'echo: hello');
  await follow(page, 'Usage');
  await page.getByText('deepseek').or(page.getByRole('cell', { name: 'default' })).first().waitFor();
  await follow(page, 'Agents');
  await page.getByText(`${RELAY_URL}/agents/default`).first().waitFor();
  assert.deepEqual(urls.filter((url) => !url.startsWith(RELAY_URL)), []);
});
