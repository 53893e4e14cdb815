// The files of a prompt that is being written.

import { button, fill, h } from './dom.js';

/** The images that dsh takes, by how their bytes begin. A file's name often lies. */
const IMAGES = /** @type {const} */ ([
  ['image/png', /^\x89PNG/],
  ['image/jpeg', /^\xff\xd8\xff/],
  ['image/gif', /^GIF8[79]a/],
  ['image/webp', /^RIFF.{4}WEBP/s],
]);

export class Attachments {
  element = h('div', { className: 'chips' });
  /** @type {{file: File, imageType: string | undefined}[]} */
  #all = [];
  #limit;

  /** @param {number} limit of a request, in bytes */
  constructor(limit) {
    this.#limit = limit;
  }

  get isEmpty() {
    return !this.#all.length;
  }

  /**
   * Throws for a file that could not be sent.
   * @param {File} file
   */
  async add(file) {
    const head = await file.slice(0, 12).arrayBuffer().catch(() => {
      throw new Error(`${file.name} cannot be read. A folder cannot be attached.`);
    });
    const start = String.fromCharCode(...new Uint8Array(head));
    const imageType = IMAGES.find(([, signature]) => signature.test(start))?.[0];
    if (!file.size) throw new Error(`${file.name} is empty.`);
    if (!imageType && file.type.startsWith('image/') && file.type !== 'image/svg+xml') {
      throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
    }
    // Images travel in the prompt itself, as base64.
    const images = this.#all.filter((other) => other.imageType).reduce((sum, other) => sum + other.file.size, file.size);
    if ((imageType ? (images * 4) / 3 : file.size) > this.#limit) {
      throw new Error(`${file.name} is too large: a request may have ${this.#limit.toLocaleString('en')} bytes.`);
    }
    this.#set([...this.#all, { file, imageType }]);
  }

  clear() {
    this.#set([]);
  }

  /**
   * The prompt's blocks for them.
   * @param {import('./api.js').Relay} relay
   * @param {string} sessionId
   */
  blocks(relay, sessionId) {
    return Promise.all(
      this.#all.map(async ({ file, imageType }) =>
        imageType
          ? { type: 'image', mediaType: imageType, name: file.name, data: await base64(file) }
          : { type: 'file', receiptId: (await relay.upload(sessionId, file)).receiptId },
      ),
    );
  }

  /** @param {{file: File, imageType: string | undefined}[]} all */
  #set(all) {
    this.#all = all;
    const chips = all.map((attached) => {
      const remove = button('×', () => this.#set(all.filter((other) => other !== attached)), 'quiet');
      remove.ariaLabel = `Remove ${attached.file.name}`;
      return h('span', { className: 'chip' }, attached.file.name, remove);
    });
    fill(this.element, ...chips);
  }
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result).split(',')[1]);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
