// Signing in at the OIDC issuer, by authorization code with PKCE.

const PATH = 'console/api/sign-in';
const ATTEMPT_KEY = 'dsh-relay:sign-in';
const REFRESH_KEY = 'dsh-relay:refresh-token';

/** The issuer will not give a token for this, however often it is asked. */
class RefusedError extends Error {}

/** @returns {Promise<{hasTokens: boolean, authorizationUrl: string | null, problem: string | null}>} */
export async function waysToSignIn() {
  return (await fetch(PATH)).json();
}

/** @param {string} authorizationUrl */
export async function goToIssuer(authorizationUrl) {
  if (!isSecureContext) throw new Error('Signing in needs the console on https.');
  const [state, verifier] = [0, 1].map(() => base64Url(crypto.getRandomValues(new Uint8Array(32))));
  const challenge = base64Url(new Uint8Array(await crypto.subtle.digest('SHA-256', new TextEncoder().encode(verifier))));
  sessionStorage.setItem(ATTEMPT_KEY, JSON.stringify({ state, verifier, hash: location.hash }));
  const url = new URL(authorizationUrl);
  const own = { redirect_uri: redirectUri(), state, code_challenge: challenge, code_challenge_method: 'S256' };
  for (const [name, value] of Object.entries(own)) url.searchParams.set(name, value);
  location.assign(url);
}

/** @returns {Promise<string | undefined>} the token, if the issuer has just sent the browser back */
export async function comeBackFromIssuer() {
  const query = new URLSearchParams(location.search);
  if (!query.has('state')) return undefined;
  const { state, verifier, hash = '' } = JSON.parse(sessionStorage.getItem(ATTEMPT_KEY) ?? '{}');
  sessionStorage.removeItem(ATTEMPT_KEY);
  history.replaceState(null, '', redirectUri() + hash);
  // Otherwise a link could sign someone in as its sender.
  if (query.get('state') !== state) throw new Error('That sign-in was not begun in this tab. Try again.');
  if (query.has('error')) throw new Error(`The issuer refuses the sign-in: ${query.get('error_description') ?? query.get('error')}`);
  return redeem({ code: query.get('code') ?? '', verifier, redirectUri: redirectUri() });
}

/** @returns {Promise<string | undefined>} undefined if the person has to sign in again */
export async function renewToken() {
  const refreshToken = sessionStorage.getItem(REFRESH_KEY);
  if (!refreshToken) return undefined;
  return redeem({ refreshToken }).catch((error) => {
    if (error instanceof RefusedError) return void forgetRenewal();
    throw error;
  });
}

export function forgetRenewal() {
  sessionStorage.removeItem(REFRESH_KEY);
}

/**
 * @param {object} grant
 * @returns {Promise<string>}
 */
async function redeem(grant) {
  const response = await fetch(PATH, { method: 'POST', body: JSON.stringify(grant) });
  const { token, refreshToken, error } = await response.json();
  if (!response.ok) throw new ([401, 404].includes(response.status) ? RefusedError : Error)(error.message);
  if (refreshToken) sessionStorage.setItem(REFRESH_KEY, refreshToken);
  return token;
}

function redirectUri() {
  return location.origin + location.pathname;
}

/** @param {Uint8Array} bytes */
function base64Url(bytes) {
  return btoa(String.fromCharCode(...bytes)).replaceAll('+', '-').replaceAll('/', '_').replaceAll('=', '');
}
