// Signs in, if the relay has tokens or OIDC, and starts the console.

import { Relay, SignInError } from './api.js';
import { attempt, button, fill, h, problemLine } from './dom.js';
import { comeBackFromIssuer, forgetRenewal, goToIssuer, renewToken, waysToSignIn } from './oidc.js';
import { showConsole } from './shell.js';

const TOKEN_KEY = 'dsh-relay:token';

/** @param {string} token */
async function signIn(token) {
  const relay = new Relay(token, async () => {
    const renewed = await renewToken();
    if (renewed) sessionStorage.setItem(TOKEN_KEY, (token = renewed));
    return renewed;
  });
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
async function askToSignIn(cause) {
  const { hasTokens, authorizationUrl, problem: issuerProblem } = await waysToSignIn();
  const input = h('input', { id: 'token', type: 'password', required: true, autocomplete: 'current-password' });
  const problem = problemLine();
  problem.textContent = cause || issuerProblem;
  const atIssuer = authorizationUrl && button('Sign in with SSO', () => attempt(problem, () => goToIssuer(authorizationUrl)), 'primary');
  const takesToken = hasTokens || !authorizationUrl;
  const form = h(
    'form',
    { className: 'sign-in' },
    h('img', { src: 'console/icon.svg', alt: '', width: 40, height: 40 }),
    h('h1', {}, 'dsh-relay'),
    atIssuer,
    takesToken && h('p', { className: 'muted' }, `${atIssuer ? 'Or enter' : 'Enter'} a client or admin token of this relay. It is kept until you close the tab.`),
    takesToken && h('label', { htmlFor: 'token' }, 'Token'),
    takesToken && input,
    problem,
    takesToken && h('button', { className: atIssuer ? '' : 'primary' }, 'Sign in'),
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
  (atIssuer || input).focus();
}

/** @param {string} [cause] why a sign-in at the issuer has just failed */
async function start(cause) {
  const token = sessionStorage.getItem(TOKEN_KEY) ?? '';
  try {
    await signIn(token).catch((error) => {
      if (!(error instanceof SignInError)) throw error;
      return askToSignIn(cause ?? (token && error.message));
    });
  } catch (error) {
    fill(document.body, h('main', { className: 'centred' }, h('p', { role: 'alert' }, `${/** @type {Error} */ (error).message} Trying again…`)));
    setTimeout(() => start(cause), 2000);
  }
}

comeBackFromIssuer()
  .then((token) => (token ? signIn(token) : start()))
  .catch((error) => {
    forgetRenewal();
    return start(error.message);
  });
