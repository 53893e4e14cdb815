// What has been written or attached in each session's composer, and not sent.

import { attach } from './attachments.js';
import { messageOf } from './format.js';
import { Store } from './store.js';

/** In the place of a session's id. */
export const NEW_SESSION = '';

/** @typedef {{text: string, files: import('./attachments.js').Attached[], problem?: string}} Draft */

export class Drafts extends Store {
  /** @type {Map<string, Draft>} */
  #all = new Map();
  #saved;
  #limit;

  /**
   * @param {import('./saved.js').Saved} saved
   * @param {number} limit of a request, in bytes
   */
  constructor(saved, limit) {
    super();
    this.#saved = saved;
    this.#limit = limit;
  }

  /**
   * @param {string} sessionId
   * @returns {Draft}
   */
  of(sessionId) {
    return this.#all.get(sessionId) ?? this.#saved.get(`draft:${sessionId}`) ?? { text: '', files: [] };
  }

  /**
   * @param {string} sessionId
   * @param {Partial<Draft>} change
   */
  update(sessionId, change) {
    const draft = { ...this.of(sessionId), ...change };
    this.#all.set(sessionId, draft);
    this.#saved.set(`draft:${sessionId}`, (draft.text || draft.files.length) && { text: draft.text, files: draft.files });
    this.changed();
  }

  /**
   * Leaves the composer empty.
   * @param {string} sessionId
   */
  take(sessionId) {
    const { text, files } = this.of(sessionId);
    this.update(sessionId, { text: '', files: [], problem: '' });
    return { text, files };
  }

  /**
   * Puts messages back in front of what has been written since.
   * @param {string} sessionId
   * @param {Draft[]} messages
   * @param {string} [problem]
   */
  restore(sessionId, messages, problem) {
    const all = [...messages, this.of(sessionId)];
    const files = all.flatMap((draft) => draft.files).map((attached) => ({ ...attached, progress: undefined }));
    this.update(sessionId, { text: all.map((draft) => draft.text).filter(Boolean).join('\n\n'), files, problem });
  }

  /**
   * @param {string} sessionId
   * @param {File[]} files
   */
  async attach(sessionId, files) {
    const problems = [];
    for (const file of files) {
      try {
        const added = await attach(file, this.of(sessionId).files, this.#limit);
        const others = this.of(sessionId).files.filter((other) => other.file || other.name !== added.name);
        this.update(sessionId, { files: [...others, added] });
      } catch (error) {
        problems.push(messageOf(error));
      }
    }
    if (files.length) this.update(sessionId, { problem: problems.join(' ') });
  }
}
