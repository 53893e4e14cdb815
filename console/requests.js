// The approvals and questions that wait for a person.

import { Card } from './card.js';

/** A new stream offers again, within this time, each request that still stands. */
const OFFER_TIME = 3000;

/** Fires `change`. */
export class Requests extends EventTarget {
  /** Why dsh cannot be heard, if it cannot. */
  trouble = '';
  /**
   * Those that wait.
   * @type {Map<string, Card>}
   */
  cards = new Map();
  /** @type {Set<string>} */
  #unconfirmed = new Set();
  #clientId = '';
  #timer = 0;
  #relay;

  /**
   * @param {import('./api.js').Relay} relay
   * @param {About} about
   */
  constructor(relay, about) {
    super();
    this.#relay = relay;
    if (!about.hasDsh) return;
    relay.subscribe('$events', {}, {
      item: (/** @type {HostItem} */ item) => this.#take(item),
      error: (message) => {
        this.trouble = `The relay has no link to dsh: ${message}`;
        this.#changed();
      },
    });
  }

  get waitingCount() {
    return this.cards.size;
  }

  /** @param {HostItem} item */
  #take(item) {
    if (item.type === 'emit') return;
    if (item.type === 'ready') {
      [this.#clientId, this.trouble, this.#unconfirmed] = [item.clientId, '', new Set(this.cards.keys())];
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#unconfirmed.forEach((eventId) => this.#close(eventId, 'cancelled')), OFFER_TIME);
    } else if (item.type === 'cancel') {
      this.#close(item.eventId, 'cancelled');
    } else if (!this.#unconfirmed.delete(item.eventId) && !this.cards.has(item.eventId)) {
      this.cards.set(item.eventId, new Card(item, (value) => this.#answer(item.eventId, value)));
    }
    this.#changed();
  }

  /**
   * @param {string} eventId
   * @param {unknown} value
   */
  async #answer(eventId, value) {
    await this.#relay.call('$events/result', { clientId: this.#clientId, eventId, outcome: { kind: 'result', value } });
    this.#close(eventId, 'answered');
  }

  /**
   * @param {string} eventId
   * @param {'answered' | 'cancelled'} state
   */
  #close(eventId, state) {
    this.cards.get(eventId)?.setState(state);
    this.cards.delete(eventId);
    this.#changed();
  }

  #changed() {
    this.dispatchEvent(new Event('change'));
  }
}
