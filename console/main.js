// Signs in, if the relay has tokens, and starts the console.

import { Relay, SignInError } from './api.js';
import { attempt, fill, h, problemLine } from './dom.js';
import { showConsole } from './shell.js';

const TOKEN_KEY = 'dsh-relay:token';

/** @param {string} token */
async function signIn(token) {
  const relay = new Relay(token);
  const about = await relay.about();
  sessionStorage.setItem(TOKEN_KEY, token);
  relay.addEventListener('signedout', signOut);
  showConsole(relay, about, signOut);
}

function signOut() {
  sessionStorage.clear();
  location.reload();
}

/** @param {string} cause */
function askForToken(cause) {
  const input = h('input', { id: 'token', type: 'password', required: true, autocomplete: 'current-password' });
  const problem = problemLine();
  problem.textContent = cause;
  const form = h(
    'form',
    { className: 'sign-in' },
    h('img', { src: 'console/icon.svg', alt: '', width: 40, height: 40 }),
    h('h1', {}, 'dsh-relay'),
    h('p', { className: 'muted' }, 'Enter a client or admin token from this relay’s settings. It is kept until you close the tab.'),
    h('label', { htmlFor: 'token' }, 'Token'),
    input,
    problem,
    h('button', { className: 'primary' }, 'Sign in'),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(problem, async () => {
      const token = input.value.trim();
      if (!/^[!-~]+$/.test(token)) throw new Error('A token has only ASCII characters, and no spaces.');
      await signIn(token);
    });
  };
  fill(document.body, h('main', { className: 'centred' }, form));
  input.focus();
}

function start() {
  const token = sessionStorage.getItem(TOKEN_KEY) ?? '';
  signIn(token).catch((error) => {
    if (error instanceof SignInError) return askForToken(token && error.message);
    fill(document.body, h('main', { className: 'centred' }, h('p', { role: 'alert' }, `${error.message} Trying again…`)));
    setTimeout(start, 2000);
  });
}

start();
