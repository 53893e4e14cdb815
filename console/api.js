// Calls to the relay, and streams that come back by themselves after a lost connection.

const LONGEST_WAIT = 5000;
/** The relay's pulse comes every 5 seconds. */
const SILENCE = 15_000;
const PASSING = ['gateway/unavailable', 'gateway/rate-limited'];
const ABOUT = 'console/api/about';
/** The code with which the relay closes a socket whose token has expired. */
const POLICY_VIOLATION = 1008;

export class SignInError extends Error {}

/** The relay has answered, and has not done it. After any other error, it may have. */
export class Refusal extends Error {
  /** @param {{message: string, code?: unknown}} error */
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

/**
 * @typedef {object} Transfer
 * @property {AbortSignal} signal
 * @property {(share: number) => void} onProgress of the request's body, from 0 to 1
 */

/**
 * @template Item
 * @typedef {object} Listener
 * @property {(item: Item) => void} item
 * @property {(message: string, code: string) => void} [error] the stream is opened again if waiting may mend it
 */

/** @typedef {{endpoint: string, args: object, listener: Listener<any>, failures: number}} Stream */

/** Fires `connection` when `isConnected` changes, and `signedout` when the token stops working. */
export class Relay extends EventTarget {
  isConnected = false;
  /** The first attempt to connect has ended. */
  hasTried = false;
  #token;
  /** @type {WebSocket | undefined} */
  #socket;
  /** @type {Map<string, Stream>} */
  #streams = new Map();
  #lastId = 0;
  #failures = 0;
  #watchdog = 0;
  #renew;
  /** @type {Promise<string | undefined> | undefined} */
  #renewal;

  /**
   * @param {string} token
   * @param {() => Promise<string | undefined>} renew gets another for one that has stopped working, if it can
   */
  constructor(token, renew) {
    super();
    this.#token = token;
    this.#renew = renew;
  }

  /**
   * Paths are relative, so that the console works under a proxy's prefix.
   * @param {string} path
   * @param {{method?: string, body?: string | Blob, transfer?: Transfer}} [options]
   */
  async fetch(path, { method, body, transfer } = {}) {
    const send = () => {
      /** @type {Record<string, string>} */
      const headers = this.#token ? { authorization: `Bearer ${this.#token}` } : {};
      return (transfer ? postWithProgress(path, headers, body, transfer) : fetch(path, { method, body, headers })).catch(() => {
        throw new Error('The relay cannot be reached.');
      });
    };
    const used = this.#token;
    let response = await send();
    if (response.status === 401 && (await this.#replaceToken(used))) response = await send();
    if (response.ok) return response;
    const reply = await response.json().catch(() => ({}));
    const message = (reply.result ?? reply).error?.message ?? `The relay answered ${response.status}.`;
    // An issuer's token can be wrong in many ways, which the relay names.
    if (response.status === 401) throw new SignInError(this.#token.startsWith('ey') ? message : 'The relay does not know this token, or it has expired.');
    if (response.status === 403 && path === ABOUT) throw new SignInError(message);
    throw response.status < 500 ? new Refusal({ message }) : new Error(message);
  }

  /**
   * All calls share one renewal, since an issuer may take each refresh token only once.
   * @param {string} refused
   */
  async #replaceToken(refused) {
    if (this.#token === refused) {
      this.#renewal ??= this.#renew().finally(() => (this.#renewal = undefined));
      this.#token = (await this.#renewal) ?? this.#token;
    }
    return this.#token !== refused;
  }

  /** @param {string} path */
  async json(path) {
    return (await this.fetch(path)).json();
  }

  /** @returns {Promise<About>} */
  about() {
    return this.json(ABOUT);
  }

  /**
   * Calls dsh through the gateway.
   * @param {string} method
   * @param {object} args
   * @param {{agent?: string, transfer?: Transfer}} [options]
   */
  call(method, args, { agent, transfer } = {}) {
    const body = JSON.stringify({ type: 'client-request', rpcId: 'console', method, payload: { args } });
    return this.#post(`${agent ? `agents/${agent}/` : ''}dsh/api/${method}`, body, transfer);
  }

  /**
   * @param {string} sessionId
   * @param {File} file
   * @param {Transfer} transfer
   * @returns {Promise<{receiptId: string}>}
   */
  upload(sessionId, file, transfer) {
    return this.#post(`dsh/api/session/uploadFileBinary?${new URLSearchParams({ sessionId, name: file.name })}`, file, transfer);
  }

  /**
   * @param {string} path
   * @param {string | Blob} body
   * @param {Transfer} [transfer]
   */
  async #post(path, body, transfer) {
    const reply = await (await this.fetch(path, { method: 'POST', body, transfer })).json();
    const { ok, value, error } = reply.result ?? reply;
    if (!ok) throw new Refusal(error);
    return value;
  }

  connect() {
    this.subscribe('pulse', {}, { item() {} });
    this.#dial();
  }

  /**
   * @template Item
   * @param {string} endpoint
   * @param {object} args
   * @param {Listener<Item>} listener
   * @returns {() => void} ends the stream
   */
  subscribe(endpoint, args, listener) {
    const streamId = String(++this.#lastId);
    this.#streams.set(streamId, { endpoint, args, listener, failures: 0 });
    this.#open(streamId);
    return () => this.#streams.delete(streamId) && this.#send({ type: 'cancel', streamId });
  }

  /**
   * A stream's first item.
   * @template Item
   * @param {string} endpoint
   * @param {object} args
   * @returns {Promise<Item>}
   */
  first(endpoint, args) {
    let stop = () => {};
    return new Promise((resolve, reject) => {
      stop = this.subscribe(endpoint, args, { item: resolve, error: (message) => reject(new Error(message)) });
    }).finally(() => stop());
  }

  #dial() {
    const url = new URL('console/api/remote.mux', location.href);
    url.protocol = url.protocol.replace('http', 'ws');
    // A subprotocol stays out of proxies' logs, but cannot hold every character.
    const fits = /^[\w.~+-]+$/.test(this.#token);
    if (this.#token && !fits) url.searchParams.set('token', this.#token);
    const socket = (this.#socket = new WebSocket(url, fits ? ['bearer', this.#token] : []));
    socket.onopen = () => {
      this.#failures = 0;
      this.#setConnected(true);
      for (const streamId of this.#streams.keys()) this.#open(streamId);
    };
    socket.onmessage = ({ data }) => this.#take(JSON.parse(data));
    socket.onclose = ({ code }) => this.#lose(code === POLICY_VIOLATION);
    this.#expectMore();
  }

  #expectMore() {
    clearTimeout(this.#watchdog);
    this.#watchdog = setTimeout(() => this.#lose(), SILENCE);
  }

  async #lose(mayHaveExpired = false) {
    clearTimeout(this.#watchdog);
    if (this.#socket) Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#setConnected(false);
    // At once, since each use of the old one would be logged as a failed sign-in.
    if (mayHaveExpired) await this.#replaceToken(this.#token).catch(() => {});
    setTimeout(() => this.#dial(), pause(this.#failures++));
    // A socket does not say why it was refused.
    this.about().catch((error) => error instanceof SignInError && this.dispatchEvent(new Event('signedout')));
  }

  /** @param {boolean} isConnected */
  #setConnected(isConnected) {
    [this.isConnected, this.hasTried] = [isConnected, true];
    this.dispatchEvent(new Event('connection'));
  }

  /** @param {{type: string, streamId: string, value?: unknown, error?: {code: string, message: string}}} frame */
  #take({ type, streamId, value, error }) {
    this.#expectMore();
    const stream = this.#streams.get(streamId);
    if (!stream) return;
    if (type === 'item') {
      stream.failures = 0;
      return stream.listener.item(value);
    }
    if (error) stream.listener.error?.(error.message, error.code);
    if (error && !PASSING.includes(error.code)) return void this.#streams.delete(streamId);
    // A new socket opens every stream by itself.
    const socket = this.#socket;
    setTimeout(() => socket === this.#socket && this.#open(streamId), pause(stream.failures++));
  }

  /** @param {string} streamId */
  #open(streamId) {
    const stream = this.#streams.get(streamId);
    if (stream) this.#send({ type: 'open', streamId, endpoint: stream.endpoint, payload: { args: stream.args } });
  }

  /** @param {object} frame */
  #send(frame) {
    if (this.isConnected) this.#socket?.send(JSON.stringify(frame));
  }
}

/**
 * `fetch` does not say how much it has sent.
 * @param {string} path
 * @param {Record<string, string>} headers
 * @param {string | Blob | undefined} body
 * @param {Transfer} transfer
 * @returns {Promise<Response>}
 */
function postWithProgress(path, headers, body, { signal, onProgress }) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open('POST', path);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    request.onloadend = () => (request.status ? resolve(new Response(request.response, { status: request.status })) : reject());
    signal.addEventListener('abort', () => request.abort());
    request.send(body);
  });
}

/** @param {number} failures */
function pause(failures) {
  return Math.min(500 * 2 ** failures, LONGEST_WAIT);
}
