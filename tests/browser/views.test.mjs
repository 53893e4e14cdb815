// Changes, files, approvals, agents, usage, workers and the audit log. With SCREENSHOTS, each is saved to that folder.

import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import fs from 'node:fs';
import { promisify } from 'node:util';

import { request, scenario, startTask } from './scenario.mjs';
import { answered, click, composer, download, follow, send, signIn, tool } from './support.mjs';

const { SCREENSHOTS, ORIGIN, SCRATCH, RELAY_URL } = process.env;
const run = promisify(execFile);
const bash = (command) => tool('bash', { command, description: 'd' });
const cells = (row) => row.waitFor().then(() => row.locator('td').allInnerTexts());

/** Nothing may scroll sideways, down to 320 pixels. */
async function inspect(page, name) {
  const wide = page.viewportSize();
  for (const viewport of [{ width: 320, height: 700 }, wide]) {
    await page.setViewportSize(viewport);
    const overflows = (boxes) => boxes.filter((box) => box.scrollWidth > box.clientWidth).map((box) => `${box.tagName} ${box.className}`);
    assert.deepEqual(await page.locator('html, .top, .page, .scroller, .welcome, .conversation > header').evaluateAll(overflows), [], `${name} at ${viewport.width}`);
    for (const colorScheme of SCREENSHOTS ? ['dark', 'light'] : []) {
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: `${SCREENSHOTS}/${name}-${viewport.width}-${colorScheme}.png` });
    }
  }
}

scenario('a session on a repository shows what is asked, what has changed, and its files', undefined, async (page) => {
  await page.getByLabel('Token').waitFor();
  await inspect(page, 'sign-in');
  await signIn(page, 'ann');
  await follow(page, 'New');
  await page.getByLabel('Agent', { exact: true }).selectOption('coder');
  await page.getByLabel('Repository').fill('app');
  await page.getByLabel('Branch, tag or commit').fill('no-such-branch');
  await composer(page).fill(tool('read', { file_path: 'greet.py' }));
  await inspect(page, 'new');
  await composer(page).press('Enter');
  await page.locator('.composer').getByText(/no-such-branch/).and(page.getByRole('alert')).waitFor();
  await page.getByLabel('Branch, tag or commit').fill('');
  await composer(page).press('Enter');
  await answered(page, 'def greet');

  await send(page, tool('edit', { file_path: 'greet.py', old_string: '"Hi " + name', new_string: 'f"Hello, <{name}>"' }));
  const card = page.locator('.card[data-state=pending]');
  assert.deepEqual([await card.locator('del').innerText(), await card.locator('ins').innerText()], ['"Hi " + name', 'f"Hello, <{name}>"']);
  assert.match(await card.locator('.rule').innerText(), /edit.*Edits need a second look/);
  await inspect(page, 'edit');
  await click(page, 'Allow once');
  await answered(page, 'greet.py has been');

  const command = 'git mv notes.txt "nötes v2.txt" && mkdir img && printf "\\0\\1" > img/dot.bin';
  await send(page, bash(command));
  assert.equal(await card.locator('pre').innerText(), command);
  assert.match(await card.locator('.rule').innerText(), /git mv/);
  await inspect(page, 'command');
  await click(page, 'Allow once');
  await page.locator('.entries > .assistant > .markdown').nth(2).waitFor();

  await follow(page, 'Changes');
  await page.getByRole('heading', { name: '3 files changed' }).waitFor();
  const summaries = (await page.locator('.file > summary').allInnerTexts()).map((text) => text.replace(/\s+/g, ' '));
  assert.deepEqual(summaries, ['greet.py +1 −1', 'img/dot.bin new binary', 'nötes v2.txt renamed from notes.txt']);
  assert.deepEqual(await page.locator('.diff :is(del, ins)').allTextContents(), ['    return "Hi " + name', '    return f"Hello, <{name}>"']);
  await inspect(page, 'changes');
  const patch = await download(page, page.getByRole('button', { name: 'Download patch' }), 'changes.diff');
  await run('git', ['clone', '--quiet', ORIGIN, `${SCRATCH}/clone`]);
  await run('git', ['-C', `${SCRATCH}/clone`, 'apply', patch]);
  assert.equal(fs.readFileSync(`${SCRATCH}/clone/img/dot.bin`, 'latin1'), '\0\x01');

  await follow(page, 'Files');
  const file = await download(page, page.locator('tbody tr', { hasText: 'nötes v2.txt' }).getByRole('button'), 'nötes v2.txt');
  assert.equal(fs.readFileSync(file, 'utf8'), 'Some notes\n');
  await inspect(page, 'files');
  await page.getByLabel('Folder').fill('img');
  await page.locator('tbody tr', { hasText: 'greet.py' }).waitFor({ state: 'detached' });
  assert.deepEqual((await cells(page.locator('tbody tr', { hasText: 'dot.bin' }))).slice(0, 2), ['img/dot.bin', '2 B']);
});

scenario("an agent's page has lines that work as they are", 'bob', async (page) => {
  await follow(page, 'Agents');
  await follow(page, 'coder');
  await page.getByText('Repositories: app').waitFor();
  await page.getByText('export DSH_RELAY_TOKEN=').waitFor();
  await inspect(page, 'agent');
  const lines = (name) => page.getByRole('region', { name }).locator('pre').allInnerTexts();
  const [[url, a2a], [mcp], [base, chat]] = [await lines('A2A'), await lines('MCP'), await lines('OpenAI')];
  const shell = (line, token) => run('sh', ['-c', line], { env: { PATH: process.env.PATH, no_proxy: '*', DSH_RELAY_TOKEN: token } });
  await assert.rejects(shell(a2a, ''), /set it to your token/);
  assert.match((await shell(a2a, 'bob-secret')).stdout, /TASK_STATE_COMPLETED/);
  const completion = JSON.parse((await shell(chat, 'bob-secret')).stdout);
  assert.deepEqual([completion.model, completion.choices[0].message.content], ['coder', 'echo: Hello']);
  const paths = [url, JSON.parse(mcp).mcpServers.dsh.url, base].map((address) => new URL(address).pathname);
  assert.deepEqual(paths, ['/agents/coder', '/mcp', '/v1']);
  await click(page, 'Start a session');
  assert.equal(await page.getByLabel('Agent', { exact: true }).inputValue(), 'coder');
  await send(page, 'no repository');
  await answered(page, 'echo: no repository');
  await follow(page, 'Changes');
  await page.getByText('did not begin with a repository').waitFor();
});

scenario('a client sees their spending against their budget, and no view of an admin', 'ann', async (page) => {
  const { rows, you } = await request('ann', '/usage');
  await follow(page, 'Usage');
  const meter = page.getByRole('meter', { name: 'Today' });
  const { spent, limit } = you.budgets.find(({ budget }) => budget === 'tokens_per_day');
  assert.deepEqual(await meter.evaluate(({ value, max }) => [value, max]), [spent, limit]);
  assert.deepEqual((await cells(page.locator('tbody tr'))).slice(0, 3), ['coder', String(rows[0].calls), rows[0].totalTokens.toLocaleString('en')]);
  await inspect(page, 'own-usage');
  assert.deepEqual(await page.locator('.top nav a').allInnerTexts(), ['Sessions', 'Tasks', 'Agents', 'Usage']);
});

scenario('an admin sees what everyone has used, stops a worker, and finds that in the audit log', 'admin', async (page) => {
  await startTask('bob', 'at the default agent', { waits: true });
  const running = await startTask('bob', '@stream 100000 500', { at: '/agents/coder' });
  await inspect(page, 'sessions');
  await follow(page, 'Usage');
  const names = () => page.locator('tbody td:first-child').allInnerTexts();
  for (const [by, expected] of [['caller', ['ann', 'bob']], ['agent', ['coder', 'default']], ['day', undefined]]) {
    await page.getByLabel('Group').selectOption(by);
    await page.getByRole('columnheader', { name: by }).waitFor();
    await page.locator('tbody tr').nth(expected ? 1 : 0).waitFor();
    if (!expected) assert.match((await names())[0], /^\d{4}-\d\d-\d\d$/);
    else assert.deepEqual([await names(), await page.locator('.legend li').allInnerTexts()].map((list) => list.sort()), [expected, expected]);
    assert.ok((await page.locator('.daily rect').count()) >= (expected?.length ?? 1));
    if (by === 'caller') await inspect(page, 'usage');
  }
  await follow(page, 'Tasks');
  await page.locator('tbody tr', { hasText: running.id }).getByText('working').waitFor();
  await inspect(page, 'tasks');

  await follow(page, 'Workers');
  const worker = page.locator('tbody tr', { hasText: /^bob.*MiB/ });
  await worker.getByText('busy').waitFor();
  assert.deepEqual((await cells(worker)).slice(0, 4), ['bob', 'coder', 'busy', 'sandboxed']);
  await page.locator('tbody tr', { hasText: /All callers.*default.*no sandbox/ }).waitFor();
  await inspect(page, 'workers');
  page.once('dialog', (dialog) => dialog.accept());
  await worker.getByRole('button', { name: 'Stop' }).click();
  await follow(page, 'Tasks');
  await page.locator('tbody tr', { hasText: running.id }).getByText('failed').waitFor();

  await fetch(`${RELAY_URL}/usage`, { headers: { authorization: 'Bearer wrong' } });
  await follow(page, 'Audit');
  await page.locator('tbody tr', { hasText: /admin.*coder.*stop-worker/ }).getByText('bob').waitFor();
  await inspect(page, 'audit');
  // The launched dsh has posted to the relay too, with a token of its own.
  assert.match((await page.locator('tbody tr', { hasText: 'sign-in-failure' }).allInnerTexts()).join('|'), /^[^|]*GET \/usage\s*$/);
  await page.getByLabel('Action').selectOption('approve');
  await page.getByLabel('Caller', { exact: true }).fill('ann');
  await page.waitForFunction(() => location.hash.includes('caller=ann') && document.querySelectorAll('tbody tr').length === 2);
  await page.locator('tbody').getByRole('link', { name: 'Session' }).first().click();
  await follow(page, 'Changes');
  await page.getByRole('heading', { name: '3 files changed' }).waitFor();
  await follow(page, 'Health');
  await page.getByRole('article', { name: 'Mirror' }).waitFor();
  await inspect(page, 'health');
});
