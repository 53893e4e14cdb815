// The approvals and questions that wait for a person, and the last few that have.

import { messageOf } from './format.js';
import { Store } from './store.js';

/** A new stream offers again, within this time, each request that still stands. */
const OFFER_TIME = 3000;
const CLOSED_KEPT = 50;

/**
 * @typedef {object} Card
 * @property {DshRequest} request
 * @property {'pending' | 'answering' | 'answered' | 'cancelled'} state
 * @property {string} [problem]
 * @property {string} [callId] of the call that it is shown on
 */

/** @param {Card} card */
export const isOpen = ({ state }) => state === 'pending' || state === 'answering';

export class Requests extends Store {
  /** Why dsh cannot be heard, if it cannot. */
  trouble = '';
  /** @type {Map<string, Card>} */
  cards = new Map();
  /** @type {Set<Card>} */
  #unconfirmed = new Set();
  #clientId = '';
  #timer = 0;
  #app;

  /** @param {Pick<App, 'relay' | 'about' | 'saved'>} app */
  constructor(app) {
    super();
    this.#app = app;
    if (!app.about.hasDsh) return;
    app.relay.subscribe('$events', {}, {
      item: (/** @type {HostItem} */ item) => this.#take(item),
      error: (message) => {
        this.trouble = `The relay has no link to dsh: ${message}`;
        this.changed();
      },
    });
  }

  get open() {
    return [...this.cards.values()].filter(isOpen);
  }

  /**
   * @param {Card} card
   * @param {unknown} value
   */
  async answer(card, value) {
    this.#set(card, 'answering');
    try {
      await this.#app.relay.call('$events/result', { clientId: this.#clientId, eventId: card.request.eventId, outcome: { kind: 'result', value } });
      this.#set(card, 'answered');
    } catch (error) {
      if (card.state === 'answering') this.#set(card, 'pending', `The answer did not arrive, so try again. ${messageOf(error)}`);
    }
  }

  /** @param {HostItem} item */
  #take(item) {
    if (item.type === 'emit') return;
    if (item.type === 'ready') {
      [this.#clientId, this.trouble, this.#unconfirmed] = [item.clientId, '', new Set(this.open)];
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#unconfirmed.forEach((card) => isOpen(card) && this.#set(card, 'cancelled')), OFFER_TIME);
      return this.changed();
    }
    const known = this.cards.get(item.eventId);
    if (item.type === 'cancel') return known && isOpen(known) ? this.#set(known, 'cancelled') : undefined;
    if (known) this.#unconfirmed.delete(known);
    if (!known || known.state === 'cancelled') this.cards.set(item.eventId, { request: item, state: 'pending' });
    this.changed();
  }

  /**
   * @param {Card} card
   * @param {Card['state']} state
   * @param {string} [problem]
   */
  #set(card, state, problem) {
    Object.assign(card, { state, problem });
    if (!isOpen(card)) this.#app.saved.set(`answers:${card.request.eventId}`);
    const closed = [...this.cards.values()].filter((other) => !isOpen(other));
    for (const { request } of closed.slice(0, -CLOSED_KEPT)) this.cards.delete(request.eventId);
    this.changed();
  }
}
