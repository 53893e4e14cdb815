// The console's sign-in at a real OIDC provider. RELAY_URL is a relay that trusts ISSUER.

import assert from 'node:assert/strict';
import { after, test } from 'node:test';

import { answered, click, launch, send, tool } from './support.mjs';

const { RELAY_URL, ISSUER } = process.env;
const browser = await launch();
after(() => browser.close());

const control = (action, body) => fetch(`${ISSUER}/test/${action}`, { method: 'POST', body: JSON.stringify(body) });
const tokenOf = (page) => page.evaluate(() => sessionStorage.getItem('dsh-relay:token'));

async function open(address) {
  const page = await (await browser.newContext()).newPage();
  page.setDefaultTimeout(60_000);
  await page.goto(`${RELAY_URL}/${address}`);
  return page;
}

async function signInAs(page, name) {
  const asked = page.waitForRequest((request) => request.url().startsWith(`${ISSUER}/auth?`));
  await click(page, 'Sign in with SSO');
  assert.equal(new URL((await asked).url()).searchParams.get('code_challenge_method'), 'S256');
  await page.locator('[name=login]').fill(name);
  await page.locator('[name=password]').fill('any');
  await click(page, 'Sign-in');
  await click(page, 'Continue');
}

test('a person signs in, and stays so over the end of a token and a new key', async () => {
  await control('set', { seconds: 5 });
  const page = await open('#/tasks');
  await page.getByRole('button', { name: 'Sign in with SSO' }).waitFor();
  assert.equal(await page.getByLabel('Token').count(), 0);
  await signInAs(page, 'ann');
  await page.getByText('oidc:ann').first().waitFor();
  assert.equal(page.url(), `${RELAY_URL}/#/tasks`);

  const first = await tokenOf(page);
  await control('rotate', { alg: 'ES256' });
  await control('set', { seconds: 600 });
  await page.waitForFunction((old) => (sessionStorage.getItem('dsh-relay:token') ?? old) !== old, first);
  await page.goto(`${RELAY_URL}/#/`);
  await send(page, tool('bash', { command: 'echo <b>hi</b> >/dev/null || echo asked', description: 'd' }));
  assert.equal(await page.locator('.card pre').innerText(), 'echo <b>hi</b> >/dev/null || echo asked');
  await click(page, 'Allow once');
  await answered(page, 'asked');

  await click(page, 'Sign out');
  await page.getByRole('button', { name: 'Sign in with SSO' }).waitFor();
});

test('someone without a role is told so, and can try again', async () => {
  const page = await open('');
  await signInAs(page, 'stranger');
  await page.getByText('no entry of auth.oidc.roles').waitFor();
  await page.getByRole('button', { name: 'Sign in with SSO' }).waitFor();
});

test('a code that this tab has not asked for is not redeemed', async () => {
  const page = await open('?code=planted&state=planted');
  await page.getByText('was not begun in this tab').waitFor();
  assert.equal(page.url(), `${RELAY_URL}/`);
});
