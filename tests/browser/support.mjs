// A real Chromium that can reach only loopback, and a proxy whose connections can be cut.

import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import net from 'node:net';

import { chromium } from 'playwright-core';

export function launch() {
  const executablePath = process.env.CHROMIUM ?? execFileSync('sh', ['-c', 'command -v chromium'], { encoding: 'utf8' }).trim();
  const args = ['--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1', '--no-proxy-server', '--disable-quic'];
  return chromium.launch({ executablePath, args });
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
