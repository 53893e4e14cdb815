// The console's main path. SCRATCH is a folder outside the workspaces.

import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import fs from 'node:fs';

import { deliver, scenario, startTask } from './scenario.mjs';
import { answered, click, download, draft, guardedWrite, numbered, send, signIn, tool } from './support.mjs';

const { SCRATCH } = process.env;

scenario('an answer streams, resumes after a reload, and can be steered and stopped', 'ann', async (page) => {
  await send(page, '@stream 150 60');
  await draft(page, 'w0 w1 w2');
  await page.reload();
  await draft(page, 'w0 w1 w2');
  await page.getByRole('button', { name: 'Steer' }).waitFor();
  await send(page, 'this way');
  await page.locator('.queued', { hasText: 'this way' }).waitFor();
  await answered(page, 'echo: this way');
  assert.deepEqual(await page.locator('.entries .markdown').allInnerTexts(), [numbered(150), 'echo: this way']);

  await send(page, '@stream 100000 20');
  await draft(page, 'w3');
  await click(page, 'Stop');
  await page.getByText('Stopped.').waitFor();
  await send(page, '@fail 400');
  await page.locator('.failure', { hasText: 'The turn failed' }).waitFor();
});

scenario('an approval waits on its call across a reload and a lost connection', 'ann', async (page, proxy) => {
  const path = `${SCRATCH}/approved`;
  await send(page, guardedWrite(path));
  await page.locator('.tool .card').waitFor();
  await page.reload();
  await page.locator('.tool .card', { hasText: 'Allow write?' }).waitFor();
  await page.getByText('1 waiting').waitFor();

  proxy.cut();
  await page.getByText('The connection to the relay is down').waitFor();
  await click(page, 'Allow once');
  await page.locator('.card[data-state=pending]', { hasText: 'did not arrive' }).waitFor();
  assert.equal(fs.existsSync(path), false);
  proxy.mend();
  await page.locator('.banner').waitFor({ state: 'hidden' });
  await click(page, 'Allow once');
  await page.locator('.card[data-state=answered]').waitFor();
  await answered(page, 'tool said');
  assert.equal(fs.existsSync(path), true);
  assert.equal(await page.locator('.user').count(), 1);

  await send(page, guardedWrite(`${SCRATCH}/never`));
  await page.locator('.card[data-state=pending]').waitFor();
  await click(page, 'Stop');
  await page.locator('.card[data-state=cancelled]').waitFor();
});

scenario('several questions are answered by keyboard, at phone width', 'ann', async (page) => {
  const options = [{ label: 'red' }, { label: 'green' }, { label: 'blue' }];
  const questions = [
    { id: 'many', question: 'Which colours?', options, multi_select: true },
    { id: 'one', question: 'Which first?', options },
    { id: 'free', question: 'Why?' },
  ];
  await page.getByRole('link', { name: 'New' }).click();
  await send(page, tool('ask_user_question', { questions }));
  await page.locator('.tool .card').getByRole('checkbox').first().focus();
  for (const key of ['Space', 'Tab', 'Tab', 'Space', 'Tab', 'Tab', 'ArrowDown', 'Enter']) await page.keyboard.press(key);
  await page.getByText('Choose or write an answer to “Why?”').waitFor();
  for (const key of ['Tab', 'Tab', 'o', 'k', 'Enter']) await page.keyboard.press(key);
  assert.match(await (await answered(page, 'tool said')).innerText(), /\["red","blue"\].*\["green"\].*"ok"/s);
  assert.equal(await page.evaluate(() => [...document.querySelectorAll('html, .scroller')].some((box) => box.scrollWidth > box.clientWidth)), false);
}, { viewport: { width: 375, height: 700 } });

scenario('markup in a prompt or an answer stays text', 'ann', async (page) => {
  const markup = '<script>window.hit = 1</script> <img src=x onerror="window.hit = 1">';
  await send(page, `${markup}\n\n![far](http://127.0.0.1:9/x.png) [go](javascript:window.hit=1)\n\n\`\`\`sh\nls **\n\`\`\``);
  const answer = await answered(page, 'echo:');
  assert.ok((await answer.innerText()).includes(markup) && (await page.locator('.user').innerText()).includes(markup));
  assert.equal(await answer.locator('pre code').innerText(), 'ls **\n');
  await click(page, 'Rename');
  await page.getByLabel('Title').fill(markup);
  await page.keyboard.press('Enter');
  await page.locator('.session', { hasText: '<script>' }).waitFor();
  await answer.getByText('go').click();
  assert.equal(await page.locator('.panes :is(script, img)').count(), 0);
  assert.equal(await page.evaluate(() => window.hit), undefined);
});

scenario('files go in and out, and thoughts, todos and subagents unfold', 'ann', async (page) => {
  const file = (name, mimeType, buffer) => ({ name, mimeType, buffer });
  const png = fs.readFileSync(new URL('../fixtures/images/dot.png', import.meta.url));
  await page.locator('input[type=file]').setInputFiles([
    file('scan.bmp', 'image/bmp', Buffer.from('BM....')),
    file('misnamed.jpg', 'image/jpeg', png),
    file('résumé & notes.txt', 'text/plain', Buffer.from('alpha')),
  ]);
  await page.getByText('scan.bmp is not a PNG, JPEG, WebP or GIF image.').waitFor();
  await send(page, 'look');
  await answered(page, 'notes.txt');
  await page.locator('.user img').waitFor();

  await send(page, tool('write', { file_path: 'out.html', content: '<b>beta</b>' }));
  await answered(page, 'out.html');
  await send(page, tool('present', { files: [{ path: 'out.html' }] }));
  assert.equal(fs.readFileSync(await download(page, page.getByRole('button', { name: 'Download' }), 'out.html'), 'utf8'), '<b>beta</b>');

  await page.getByRole('button', { name: 'Send' }).waitFor();
  await send(page, '@think');
  await answered(page, 'thought done');
  await page.locator('.entries').getByText('Thoughts').click();
  await page.getByText('pondering deeply').waitFor();
  await send(page, tool('todo_write', { todos: [{ content: 'First', status: 'completed' }, { content: 'Second', status: 'in_progress' }] }));
  await page.getByText('To do: 1 of 2 done').waitFor();
  await page.getByRole('button', { name: 'Send' }).waitFor();
  await send(page, tool('subagent', { description: 'Count', prompt: '@stream 80 60' }));
  await page.locator('.subagent > summary').click();
  await page.locator('.subagent .draft .markdown', { hasText: 'w1' }).waitFor();
  await page.locator('.subagent .entries .markdown', { hasText: 'w79' }).waitFor();
});

scenario("a token sees only its own, and another client's turn is live", undefined, async (page) => {
  await page.getByLabel('Token').fill('wrong');
  await click(page, 'Sign in');
  await page.getByText('does not know this token').waitFor();
  await signIn(page, 'bob');
  await page.getByText('No sessions yet').waitFor();
  assert.equal(await page.getByRole('link', { name: 'Health' }).count(), 0);

  await startTask('bob', '@stream 100000 30');
  await page.locator('.session', { hasText: /A2A.*running/ }).click();
  await draft(page, 'w5');
  await page.getByRole('link', { name: 'Tasks' }).click();
  await page.locator('tbody tr', { hasText: '@stream 100000 30' }).waitFor();
  assert.equal(await page.locator('tbody tr').count(), 1);
  await click(page, 'Cancel');
  await page.locator('tbody .badge', { hasText: 'canceled' }).waitFor();
  await page.getByLabel('State').selectOption('completed');
  await page.getByText('No task matches.').waitFor();

  const line = await page.locator('.command pre').innerText();
  execFile('bash', ['-c', line], { env: { ...process.env, DSH_RELAY_TOKEN: 'bob-secret', no_proxy: '*' } });
  await page.locator('tbody tr', { hasText: /Hello.*completed.*\d s/ }).waitFor();
});

scenario('an admin pages through 2,000 messages of a webhook session, and sees the health', 'admin', async (page) => {
  await deliver('from afar/1', [...Array(2000).keys()]);
  await page.getByLabel('Search sessions').fill('AFAR');
  await page.waitForFunction(() => document.querySelectorAll('.session').length === 1);
  await page.locator('.session', { hasText: 'Webhook' }).click();
  await page.getByText('so it is read-only').waitFor();
  const messages = page.locator('.entries > *');
  assert.ok((await messages.count()) <= 300);
  assert.equal(await page.locator('.composer').isVisible(), false);
  await deliver('from afar/1', [2000]);
  await page.getByText('number 2000').waitFor();

  await page.waitForFunction(() => {
    document.querySelector('.scroller').scrollTo(0, 0);
    return document.querySelector('.older').hidden;
  });
  assert.deepEqual((await messages.allTextContents()).map((text) => Number(text.slice(7))), [...Array(2001).keys()]);

  await page.getByRole('link', { name: 'Health' }).click();
  for (const [part, state] of [['dsh', 'up'], ['Task store', 'up'], ['Mirror', 'up'], ['Exporter', 'off']]) {
    await page.getByRole('article', { name: part, exact: true }).getByText(state, { exact: true }).waitFor();
  }
});
