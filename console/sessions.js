// The sessions that the caller may see. Each node of a cluster sends its own.

import { Store } from './store.js';

const PAGE = 100;

export class Sessions extends Store {
  /**
   * Those that wait for a person come first. It is missing until a node has answered.
   * @type {{search: string, lines: SessionLine[], hasMore: boolean} | undefined}
   */
  found;
  search = '';
  problem = '';
  /** @type {Map<string, SessionList>} */
  #byNode = new Map();
  /**
   * Also those that a search has since left out.
   * @type {Map<string, SessionLine>}
   */
  #known = new Map();
  #limit = PAGE;
  #stop = () => {};
  #relay;

  /** @param {import('./api.js').Relay} relay */
  constructor(relay) {
    super();
    this.#relay = relay;
    this.look('');
  }

  /** @param {string} sessionId */
  find(sessionId) {
    return this.#known.get(sessionId);
  }

  /**
   * A subagent's request is shown in the session that started it.
   * @param {DshRequest} request
   */
  homeOf({ eventId, agentId }) {
    return [...this.#byNode.values()].map((list) => list.requests[eventId]).find(Boolean) ?? agentId;
  }

  showMore() {
    this.look(this.search, this.#limit + PAGE);
  }

  /** @param {string} search */
  look(search, limit = PAGE) {
    this.#stop();
    [this.search, this.#limit] = [search, limit];
    this.#byNode.clear();
    this.#stop = this.#relay.subscribe('sessions', { search, limit }, {
      item: (/** @type {SessionList} */ list) => this.#take(list),
      error: (message) => {
        this.problem = message;
        this.changed();
      },
    });
  }

  /** @param {SessionList} list */
  #take(list) {
    this.#byNode.set(list.node, list);
    for (const line of list.sessions) this.#known.set(line.id, line);
    const lists = [...this.#byNode.values()];
    const rank = (/** @type {SessionLine} */ line) => Number(line.state === 'waiting');
    const lines = lists.flatMap(({ sessions }) => sessions).sort((a, b) => rank(b) - rank(a) || b.activeAt - a.activeAt);
    [this.found, this.problem] = [{ search: this.search, lines, hasMore: lists.some(({ hasMore }) => hasMore) }, ''];
    this.changed();
  }
}
