// A real browser that can reach only loopback, a proxy whose connections can be cut, and a person's steps.

import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import net from 'node:net';

import { chromium, firefox } from 'playwright-core';

const { IN_FIREFOX, SCRATCH } = process.env;
const find = (program) => execFileSync('sh', ['-c', `command -v ${program}`], { encoding: 'utf8' }).trim();

export function launch() {
  if (IN_FIREFOX) {
    const firefoxUserPrefs = {
      // Loopback alone is exempt from this proxy, which is not there.
      'network.proxy.type': 1,
      'network.proxy.socks': '127.0.0.1',
      'network.proxy.socks_port': 9,
      'network.proxy.allow_bypass': false,
      'network.proxy.failover_direct': false,
      'network.dns.forceResolve': '127.0.0.1',
      'network.trr.mode': 5,
      'browser.download.dir': SCRATCH,
      'browser.download.folderList': 2,
    };
    return firefox.launch({ channel: 'moz-firefox', executablePath: find('firefox-esr'), firefoxUserPrefs, downloadsPath: SCRATCH });
  }
  const args = ['--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost', '--no-proxy-server', '--disable-quic'];
  return chromium.launch({ executablePath: process.env.CHROMIUM ?? find('chromium'), args });
}

export async function proxyTo(url) {
  const open = new Set();
  let isCut = false;
  const server = net.createServer((near) => {
    if (isCut) return near.destroy();
    const far = net.connect(new URL(url).port, '127.0.0.1');
    for (const [from, to] of [[near, far], [far, near]]) {
      open.add(from);
      from.on('error', () => to.destroy()).pipe(to);
    }
  });
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');
  return {
    url: `http://127.0.0.1:${server.address().port}/`,
    cut() {
      isCut = true;
      for (const socket of open) socket.destroy();
    },
    mend: () => (isCut = false),
  };
}

export const tool = (name, args) => `@tool ${name} ${JSON.stringify(args)}`;

export const numbered = (count) => Array.from({ length: count }, (_, n) => `w${n}`).join(' ');

export const click = (page, name) => page.getByRole('button', { name, exact: true }).click();

export async function signIn(page, name) {
  await page.getByLabel('Token').fill(`${name}-secret`);
  await page.keyboard.press('Enter');
  await page.getByRole('button', { name: 'Sign out' }).waitFor();
}

export async function send(page, text) {
  await page.getByLabel('Message', { exact: true }).fill(text);
  await page.keyboard.press('Enter');
  await page.waitForFunction(() => location.hash.startsWith('#/sessions/') && !document.querySelector('textarea').value);
}

/** Waits for a finished answer with that text, and for the end of its turn. */
export async function answered(page, text) {
  const answer = page.locator('.entries > .assistant > .markdown', { hasText: text }).last();
  await answer.waitFor();
  await page.getByRole('button', { name: 'Send' }).waitFor();
  return answer;
}

export const draft = (page, text) => page.locator('.draft .markdown', { hasText: text }).waitFor();

export const guardedWrite = (path) => tool('write', { file_path: path, content: 'x', sandbox_permissions: 'danger-full-access', justification: 'a test' });

export const follow = (page, name) => page.getByRole('link', { name, exact: true }).click();

export const composer = (page) => page.getByLabel('Message', { exact: true });

export const prompts = (page) => page.locator('.entries > .user').allInnerTexts();

export const sessionOf = (page) => decodeURIComponent(new URL(page.url()).hash.split('/')[2]);

export const attach = (page, name, content, mimeType = 'text/plain') => page.locator('input[type=file]').setInputFiles({ name, mimeType, buffer: Buffer.from(content) });

/** Returns the path of what the button saves under that name. */
export async function download(page, button, name) {
  if (IN_FIREFOX) {
    // Playwright misses its event for a blob.
    await button.click();
    for (let tries = 0; tries < 600 && !fs.statSync(`${SCRATCH}/${name}`, { throwIfNoEntry: false })?.size; tries++) await page.waitForTimeout(100);
    return `${SCRATCH}/${name}`;
  }
  const [saved] = await Promise.all([page.waitForEvent('download'), button.click()]);
  assert.equal(saved.suggestedFilename(), name);
  return saved.path();
}
