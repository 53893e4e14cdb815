// Signs in, if the relay has tokens or OIDC, and starts the console.

import { Relay, SignInError } from './api.js';
import { button, muted, problemLine } from './dom.js';
import { messageOf } from './format.js';
import { useAction } from './hooks.js';
import { comeBackFromIssuer, forgetRenewal, goToIssuer, renewToken, waysToSignIn } from './oidc.js';
import { showConsole } from './shell.js';
import { useLayoutEffect, useRef } from './vendor/hooks.js';
import { h, render } from './vendor/preact.js';

const TOKEN_KEY = 'dsh-relay:token';

/** @param {string} token */
async function signIn(token) {
  const relay = new Relay(token, async () => {
    const renewed = await renewToken();
    if (renewed) sessionStorage.setItem(TOKEN_KEY, renewed);
    return renewed;
  });
  sessionStorage.setItem(TOKEN_KEY, token);
  const about = await relay.about().catch((error) => {
    if (error instanceof SignInError) sessionStorage.removeItem(TOKEN_KEY);
    throw error;
  });
  // The next start finds the token refused, and says so. What was being written is kept.
  relay.addEventListener('signedout', () => location.reload());
  showConsole(relay, about, signOut);
}

function signOut() {
  sessionStorage.clear();
  location.reload();
}

/** @param {{cause: string | null, hasTokens: boolean, authorizationUrl: string | null}} props */
function SignIn({ cause, hasTokens, authorizationUrl }) {
  const [form, { run, problem, isBusy }] = [useRef(/** @type {HTMLFormElement | null} */ (null)), useAction()];
  useLayoutEffect(() => /** @type {HTMLElement | undefined} */ (form.current?.elements[0])?.focus(), []);
  /** @param {Event} event */
  function onSubmit(event) {
    event.preventDefault();
    run(() => {
      const token = form.current?.querySelector('input')?.value.trim() ?? '';
      if (!/^[!-~]+$/.test(token)) throw new Error('A token has only ASCII characters, and no spaces.');
      return signIn(token);
    });
  }
  const takesToken = hasTokens || !authorizationUrl;
  return h(
    'form',
    { ref: form, class: 'sign-in', onSubmit },
    h('img', { src: 'console/icon.svg', alt: '', width: 40, height: 40 }),
    h('h1', null, 'dsh-relay'),
    authorizationUrl && button('Sign in with SSO', () => run(() => goToIssuer(authorizationUrl)), { class: 'primary' }),
    takesToken && [
      muted(`${authorizationUrl ? 'Or enter' : 'Enter'} a client or admin token of this relay. It is kept until you close the tab.`),
      h('label', { for: 'token' }, 'Token'),
      h('input', { id: 'token', type: 'password', required: true, autocomplete: 'current-password' }),
    ],
    problemLine(problem || (isBusy ? '' : cause)),
    takesToken && h('button', { class: authorizationUrl ? '' : 'primary' }, 'Sign in'),
  );
}

/** @param {Children} content */
function showAlone(content) {
  render(h('main', { class: 'centred' }, content), document.body);
}

/** @param {string} [cause] why a sign-in at the issuer has just failed */
async function start(cause) {
  const token = sessionStorage.getItem(TOKEN_KEY) ?? '';
  try {
    await signIn(token).catch(async (error) => {
      if (!(error instanceof SignInError)) throw error;
      const { problem, ...ways } = await waysToSignIn();
      showAlone(h(SignIn, { ...ways, cause: cause ?? (token ? `You have been signed out. ${error.message}` : problem) }));
    });
  } catch (error) {
    showAlone(h('p', { role: 'alert' }, `${messageOf(error)} Trying again…`));
    setTimeout(() => start(cause), 2000);
  }
}

document.body.replaceChildren();
comeBackFromIssuer()
  .then((token) => (token ? signIn(token) : start()))
  .catch((error) => {
    forgetRenewal();
    return start(error.message);
  });
