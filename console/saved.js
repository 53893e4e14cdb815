// What outlasts a reload, for one caller in one tab.

export class Saved {
  #prefix;

  /** @param {string} caller */
  constructor(caller) {
    this.#prefix = `dsh-relay:${caller}:`;
  }

  /** @param {string} key */
  get(key) {
    return JSON.parse(sessionStorage.getItem(this.#prefix + key) ?? 'null');
  }

  /**
   * A file's content is left out.
   * @param {string} key
   * @param {unknown} [value] without one, it is removed
   */
  set(key, value) {
    sessionStorage.removeItem(this.#prefix + key);
    try {
      if (value) sessionStorage.setItem(this.#prefix + key, JSON.stringify(value, (_, part) => (part instanceof File ? undefined : part)));
    } catch {
      // What is over the browser's quota lasts only as long as the page.
    }
  }
}
