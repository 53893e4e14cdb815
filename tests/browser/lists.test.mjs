// The lists of tasks and sessions, while they change.

import assert from 'node:assert/strict';

import { request, scenario, startTask, whileBusy } from './scenario.mjs';
import { answered, click, follow, send } from './support.mjs';

const rowOf = (page, { id }) => page.locator('tbody tr', { hasText: id });
const cancelOf = (page, task) => rowOf(page, task).getByRole('button', { name: 'Cancel' });
const shows = (page, task, state) => rowOf(page, task).locator(`.badge[data-state=${state}]`).waitFor();
const isCanceled = async ({ id, caller }) => (await request(caller, `/a2a/rest/tasks/${id}`)).status.state === 'TASK_STATE_CANCELED';
const startLong = async (caller) => ({ ...(await startTask(caller, '@stream 100000 1000')), caller });

/** Starts a task that goes on for each caller, and shows them all working. */
async function showLong(page, callers) {
  const tasks = [];
  await follow(page, 'Tasks');
  for (const caller of callers) {
    tasks.push(await startLong(caller));
    await shows(page, tasks.at(-1), 'working');
  }
  return tasks;
}

/** As a hand does: it comes to rest on the list, and then goes by what it has seen. */
async function aimAt(page, target) {
  await target.hover();
  await page.waitForTimeout(600);
  await target.scrollIntoViewIfNeeded();
  const { x, y, width, height } = await target.boundingBox();
  await page.mouse.move(x + width / 2, y + height / 2);
}

/** The list changes between press and release. */
async function clickSlowly(page, rows) {
  await page.mouse.down();
  const before = await rows.allTextContents();
  await startTask('bob', 'meanwhile', { waits: true });
  await rows.nth(before.length).waitFor();
  await page.mouse.up();
}

scenario('a double click, or a click as another task arrives, cancels only the task that was meant', 'admin', async (page) => {
  const [first, second, third] = await showLong(page, ['ann', 'bob', 'ann']);
  await aimAt(page, cancelOf(page, second));
  await page.mouse.down();
  await page.mouse.up();
  await shows(page, second, 'canceled');
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
  assert.equal(await rowOf(page, second).evaluate((row) => row === document.activeElement), true);

  await aimAt(page, cancelOf(page, first));
  const late = await startLong('bob');
  await shows(page, late, 'working');
  await page.mouse.down();
  await page.mouse.up();
  await shows(page, first, 'canceled');
  assert.deepEqual(await Promise.all([first, second, third, late].map(isCanceled)), [true, true, false, false]);

  // Here the pointer is not over the list, and comes in the instant after it has moved.
  await page.mouse.move(0, 0);
  await page.locator('.held').waitFor({ state: 'hidden' });
  await page.locator('tbody').evaluate((body) => {
    const watcher = new MutationObserver(() => [watcher.disconnect(), body.querySelector('button').click()]);
    watcher.observe(body, { childList: true });
  });
  const [dialog, last] = await Promise.all([page.waitForEvent('dialog'), startLong('bob')]);
  assert.match(dialog.message(), /The list has just changed.*of bob/);
  await dialog.dismiss();
  for (const task of [third, late, last]) await request(task.caller, `/a2a/rest/tasks/${task.id}:cancel`, {});
});

scenario('every click on a busy list counts', 'admin', async (page) => {
  const tasks = await showLong(page, ['ann', 'bob', 'ann', 'bob']);
  await whileBusy(async () => {
    for (const task of tasks) {
      await aimAt(page, cancelOf(page, task));
      await clickSlowly(page, page.locator('tbody tr'));
      await shows(page, task, 'canceled');
    }
    await follow(page, 'Sessions');
    for (const at of [3, 0, 5, 1]) {
      const row = page.locator('.session').nth(at);
      await aimAt(page, row);
      const href = await row.getAttribute('href');
      await clickSlowly(page, page.locator('.session'));
      await page.waitForFunction((hash) => location.hash === hash, href);
    }
  });
});

scenario('a cancel that fails says so at its row, through later updates', 'admin', async (page) => {
  const [task] = await showLong(page, ['ann']);
  for (let count = 0; count < 12; count++) await startTask('bob', 'above it', { waits: true });
  await page.route('**/console/api/cancel?*', (route) => route.abort(), { times: 1 });
  await whileBusy(async () => {
    await aimAt(page, cancelOf(page, task));
    assert.ok((await page.locator('.page').evaluate((box) => box.scrollTop)) > 0);
    await clickSlowly(page, page.locator('tbody tr'));
    const problem = rowOf(page, task).getByRole('alert');
    await problem.waitFor();
    await page.locator('tbody tr').nth(await page.locator('tbody tr').count()).waitFor();
    assert.equal(await problem.innerText(), 'The relay cannot be reached.');
    const { y, height } = await problem.boundingBox();
    assert.ok(y > 0 && y + height <= 500, `at ${y}`);
  });
  await cancelOf(page, task).click();
  await shows(page, task, 'canceled');
  assert.equal(await rowOf(page, task).getByRole('alert').count(), 0);
}, { viewport: { width: 1100, height: 500 } });

scenario('tasks are found by any of their ids, and Back keeps the filters', 'ann', async (page) => {
  const [task] = [await startTask('ann', 'the wanted one', { waits: true, contextId: 'my chat/7' }), await startTask('ann', 'another', { waits: true })];
  await follow(page, 'Tasks');
  const search = page.getByLabel('Task, context or session id');
  const href = await rowOf(page, task).getByRole('link').getAttribute('href');
  assert.ok((await rowOf(page, task).innerText()).includes(task.contextId));
  await page.getByLabel('State').selectOption('completed');
  const sessionId = decodeURIComponent(href.split('/').at(-1));
  assert.notEqual(sessionId, task.contextId);
  for (const id of [task.id, task.contextId, sessionId]) {
    await search.fill('nothing');
    await page.getByText('No task matches.').waitFor();
    await search.fill(id);
    await page.getByText('1 in all', { exact: true }).waitFor();
    await rowOf(page, task).waitFor();
  }
  await follow(page, 'the wanted one');
  await answered(page, 'echo: the wanted one');
  await page.goBack();
  await page.getByText('1 in all', { exact: true }).waitFor();
  assert.deepEqual([await search.inputValue(), await page.getByLabel('State').inputValue()], [sessionId, 'completed']);
});

scenario('the sessions are one tab stop, and are found by the title that they have now', 'ann', async (page) => {
  await send(page, 'about gooseberries');
  await page.locator('.session', { hasText: 'about gooseberries' }).waitFor();
  await answered(page, 'echo: about');
  const search = page.getByLabel('Search sessions');
  await search.focus();
  for (const key of ['Tab', 'Tab', 'ArrowDown']) await page.keyboard.press(key);
  assert.equal(await page.locator('.session').nth(1).evaluate((row) => row === document.activeElement), true);
  assert.equal(await page.locator('.session[tabindex="0"]').count(), 1);

  await search.fill('gooseberries');
  await page.waitForFunction(() => document.querySelectorAll('.session').length === 1);
  await click(page, 'Rename');
  await page.getByLabel('Title').fill('é'.repeat(41));
  await page.keyboard.press('Enter');
  await page.getByText('A title may have 80 bytes, and this one has 82.').waitFor();
  await page.getByLabel('Title').fill('On currants');
  await page.keyboard.press('Enter');
  await page.getByText('No title or id has that text.').waitFor();
  await search.fill('currants');
  await page.locator('.session', { hasText: 'On currants' }).waitFor();
});
