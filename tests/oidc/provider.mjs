// A real OIDC provider on loopback. Each person is also a client of the same name, for tests without a browser.
// Its arguments are its port and the console's URL. Under /test/ it rotates its key, and signs what it never would.

import { createPrivateKey, generateKeyPairSync, randomUUID, sign } from 'node:crypto';
import { once } from 'node:events';
import http from 'node:http';
import { json } from 'node:stream/consumers';

import Provider from 'oidc-provider';
import { createMemoryAdapter } from 'oidc-provider/lib/adapters/memory_adapter.js';

const [port, consoleUrl] = process.argv.slice(2);
const issuer = `http://127.0.0.1:${port}`;
const GROUPS = { ann: ['staff'], bob: ['reviewers'], root: ['staff', 'ops'], stranger: [] };

function newKey(alg) {
  const { privateKey } = alg === 'RS256' ? generateKeyPairSync('rsa', { modulusLength: 2048 }) : generateKeyPairSync('ec', { namedCurve: 'P-256' });
  return { ...privateKey.export({ format: 'jwk' }), kid: randomUUID(), alg, use: 'sig' };
}

// A new key takes a new provider, which must still know the refresh tokens.
const adapter = createMemoryAdapter();
const forIdTokens = newKey('RS256');
const state = { key: newKey('RS256'), seconds: 600, keyReads: 0, isDown: false };

function provider() {
  const machine = { client_secret: 'secret', grant_types: ['client_credentials'], response_types: [], redirect_uris: [] };
  const page = { token_endpoint_auth_method: 'none', grant_types: ['authorization_code', 'refresh_token'], redirect_uris: [consoleUrl] };
  const { alg, kid } = state.key;
  return new Provider(issuer, {
    clients: [{ client_id: 'console', ...page }, ...Object.keys(GROUPS).map((name) => ({ client_id: name, ...machine }))],
    adapter,
    jwks: { keys: [state.key, forIdTokens] },
    cookies: { keys: ['a key for cookies'] },
    features: {
      clientCredentials: { enabled: true },
      resourceIndicators: {
        getResourceServerInfo: (_, audience) => ({ audience, scope: '', accessTokenFormat: 'jwt', jwt: { sign: { alg, kid } } }),
      },
    },
    ttl: { AccessToken: () => state.seconds, ClientCredentials: () => state.seconds },
    issueRefreshToken: () => true,
    extraTokenClaims: (_, token) => ({ groups: GROUPS[token.accountId ?? token.clientId] }),
  }).callback();
}

function signed({ claims, isForged }) {
  const part = (value) => Buffer.from(JSON.stringify(value)).toString('base64url');
  const { alg, kid } = state.key;
  const text = `${part({ alg, kid })}.${part(claims)}`;
  const key = createPrivateKey({ key: isForged ? newKey(alg) : state.key, format: 'jwk' });
  return `${text}.${sign('sha256', Buffer.from(text), { key, dsaEncoding: 'ieee-p1363' }).toString('base64url')}`;
}

let serve = provider();
const actions = {
  '/test/sign': signed,
  '/test/set': (changes) => Object.assign(state, changes).keyReads,
  '/test/rotate': ({ alg }) => {
    state.key = newKey(alg);
    serve = provider();
    return null;
  },
};

const server = http.createServer(async (request, response) => {
  if (actions[request.url]) return response.end(JSON.stringify(actions[request.url](await json(request))));
  if (state.isDown) return request.socket.destroy();
  if (request.url === '/jwks') state.keyReads += 1;
  return serve(request, response);
});
await once(server.listen(port, '127.0.0.1'), 'listening');
console.log(`issuer ${issuer}`);
