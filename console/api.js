// Calls to the relay, and streams that come back by themselves after a lost connection.

const LONGEST_WAIT = 5000;
/** The relay's pulse comes every 5 seconds. */
const SILENCE = 15_000;
const PASSING = ['gateway/unavailable', 'gateway/rate-limited'];
const ABOUT = 'console/api/about';
/** The code with which the relay closes a socket whose token has expired. */
const POLICY_VIOLATION = 1008;

export class SignInError extends Error {}

/**
 * @template Item
 * @typedef {object} Listener
 * @property {(item: Item) => void} item
 * @property {(message: string) => void} [error] the stream is opened again if waiting may mend it
 */

/** @typedef {{endpoint: string, args: object, listener: Listener<any>, failures: number}} Stream */

/** Fires `connection` when `isConnected` changes, and `signedout` when the token stops working. */
export class Relay extends EventTarget {
  isConnected = false;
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
   * @param {RequestInit} [options]
   */
  async fetch(path, options = {}) {
    const send = () => {
      const headers = this.#token ? { authorization: `Bearer ${this.#token}` } : undefined;
      return fetch(path, { ...options, headers }).catch(() => {
        throw new Error('The relay cannot be reached.');
      });
    };
    const used = this.#token;
    let response = await send();
    if (response.status === 401 && (await this.#replaceToken(used))) response = await send();
    if (response.ok) return response;
    const body = await response.json().catch(() => ({}));
    const message = (body.result ?? body).error?.message ?? `The relay answered ${response.status}.`;
    // An issuer's token can be wrong in many ways, which the relay names.
    if (response.status === 401) throw new SignInError(this.#token.startsWith('ey') ? message : 'The relay does not know this token, or it has expired.');
    throw new (response.status === 403 && path === ABOUT ? SignInError : Error)(message);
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

  /** @returns {Promise<About>} */
  async about() {
    return (await this.fetch(ABOUT)).json();
  }

  /**
   * Calls dsh through the gateway.
   * @param {string} method
   * @param {object} args
   */
  call(method, args) {
    return this.#post(method, JSON.stringify({ type: 'client-request', rpcId: 'console', method, payload: { args } }));
  }

  /**
   * @param {string} sessionId
   * @param {File} file
   * @returns {Promise<{receiptId: string}>}
   */
  upload(sessionId, file) {
    return this.#post(`session/uploadFileBinary?${new URLSearchParams({ sessionId, name: file.name })}`, file);
  }

  /**
   * @param {string} path
   * @param {BodyInit} body
   */
  async #post(path, body) {
    const reply = await (await this.fetch(`dsh/api/${path}`, { method: 'POST', body })).json();
    const { ok, value, error } = reply.result ?? reply;
    if (!ok) throw new Error(error.message);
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
    this.isConnected = isConnected;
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
    if (error) stream.listener.error?.(error.message);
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

/** @param {number} failures */
function pause(failures) {
  return Math.min(500 * 2 ** failures, LONGEST_WAIT);
}
