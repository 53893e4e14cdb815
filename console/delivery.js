// The calls that take a message to dsh.

import { Refusal } from './api.js';
import { base64, explainRefusal } from './attachments.js';
import { messageOf } from './format.js';

/** @typedef {import('./outbox.js').Outgoing} Outgoing */

/** One try. Its uploads are not repeated when it starts over without a file. */
export class Delivery {
  /** @type {Map<string, object>} */
  #blocks = new Map();
  #aborter = new AbortController();
  #relay;
  #message;
  #changed;

  /**
   * @param {import('./api.js').Relay} relay
   * @param {Outgoing} message
   * @param {() => void} changed
   */
  constructor(relay, message, changed) {
    this.#relay = relay;
    this.#message = message;
    this.#changed = changed;
  }

  /** Call it when the message has lost a file, or is withdrawn. */
  startOver() {
    this.#aborter.abort();
  }

  /**
   * @param {'steer' | 'queue'} mode
   * @param {() => boolean} isWanted
   */
  async run(mode, isWanted) {
    while (isWanted()) {
      const { signal } = (this.#aborter = new AbortController());
      try {
        return await this.#prompt(mode, await this.#content(signal), signal);
      } catch (error) {
        if (!signal.aborted) throw error;
      }
    }
  }

  /** @param {AbortSignal} signal */
  async #content(signal) {
    const { sessionId, text, files } = this.#message;
    for (const attached of files.filter(({ id }) => !this.#blocks.has(id))) {
      const { id, name, file, imageType } = attached;
      if (!file) throw new Error(`${name} was lost in a reload. Edit the message, and attach it again.`);
      if (imageType) {
        this.#blocks.set(id, { type: 'image', mediaType: imageType, name, data: await base64(file) });
        continue;
      }
      const uploading = this.#relay.upload(sessionId, file, { signal, onProgress: (share) => this.#progress([attached], share) });
      const { receiptId } = await uploading.catch((error) => {
        throw Object.assign(error, { message: `${name}: ${messageOf(error)}` });
      });
      this.#blocks.set(id, { type: 'file', receiptId });
    }
    signal.throwIfAborted();
    return [...(text.trim() ? [{ type: 'text', text }] : []), ...files.map(({ id }) => this.#blocks.get(id))];
  }

  /**
   * @param {'steer' | 'queue'} mode
   * @param {unknown[]} content
   * @param {AbortSignal} signal
   */
  async #prompt(mode, content, signal) {
    const message = this.#message;
    const images = message.files.filter(({ imageType }) => imageType);
    // While the body is incomplete, the relay cannot act on it.
    const onProgress = (/** @type {number} */ share) => {
      if (message.state === 'preparing' && (share === 1 || !images.length)) message.state = 'sending';
      this.#progress(images, share);
    };
    onProgress(0);
    const request = { sessionId: message.sessionId, requestId: message.id, mode, content };
    await this.#relay.call('session/prompt', { request }, { transfer: { signal, onProgress } }).catch(async (error) => {
      const isForImages = error instanceof Refusal && error.code === 'session/attachment-invalid' && images.length;
      if (isForImages) error.message += ` ${await explainRefusal(images.flatMap(({ file }) => file ?? []))}`;
      throw error;
    });
  }

  /**
   * @param {Outgoing['files']} files
   * @param {number} share
   */
  #progress(files, share) {
    for (const attached of files) attached.progress = share;
    this.#changed();
  }
}
