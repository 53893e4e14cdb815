// The list of sessions. Each node of a cluster sends its own.

import { badge, button, fill, h, problemLine } from './dom.js';
import { ORIGINS, count, sessionLink, when } from './format.js';

const PAGE = 100;
const TYPING_PAUSE = 200;

/** Fires `change`. */
export class Sessions extends EventTarget {
  /** @type {Map<string, SessionList>} */
  #byNode = new Map();
  /**
   * Also those that a search has since left out.
   * @type {Map<string, SessionLine>}
   */
  #known = new Map();
  /** @type {string | null} */
  #selected = null;
  #limit = PAGE;
  #stop = () => {};
  #search = h('input', { type: 'search', placeholder: 'Search sessions', maxLength: 200, 'aria-label': 'Search sessions' });
  #problem = problemLine();
  #list = h('div', { className: 'session-list' });
  #relay;
  #about;

  /**
   * @param {import('./api.js').Relay} relay
   * @param {About} about
   */
  constructor(relay, about) {
    super();
    this.#relay = relay;
    this.#about = about;
    const start = h('a', { className: 'button primary', href: '#/new' }, about.hasDsh ? 'New' : 'Connect');
    const tools = h('div', { className: 'row' }, this.#search, start);
    this.element = h('aside', { 'aria-label': 'Sessions' }, tools, this.#problem, this.#list);
    let typing = 0;
    this.#search.oninput = () => {
      clearTimeout(typing);
      typing = setTimeout(() => this.#subscribe(PAGE), TYPING_PAUSE);
    };
    this.#subscribe(PAGE);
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

  /** @param {string | null} sessionId */
  select(sessionId) {
    this.#selected = sessionId;
    this.#render();
  }

  /** @param {number} limit */
  #subscribe(limit) {
    this.#stop();
    this.#limit = limit;
    this.#byNode.clear();
    this.#stop = this.#relay.subscribe('sessions', { search: this.#search.value.trim(), limit }, {
      item: (/** @type {SessionList} */ list) => {
        this.#problem.textContent = '';
        this.#byNode.set(list.node, list);
        for (const line of list.sessions) this.#known.set(line.id, line);
        this.#render();
        this.dispatchEvent(new Event('change'));
      },
      error: (message) => (this.#problem.textContent = message),
    });
  }

  #render() {
    const lists = [...this.#byNode.values()];
    if (!lists.length) return;
    const rank = (/** @type {SessionLine} */ line) => Number(line.state === 'waiting');
    const lines = lists.flatMap((list) => list.sessions).sort((a, b) => rank(b) - rank(a) || b.activeAt - a.activeAt);
    const first = this.#about.hasDsh ? 'No sessions yet. Start one with New.' : 'No sessions yet. Connect a dsh to see its conversations.';
    const empty = this.#search.value.trim() ? 'No title or id has that text.' : first;
    fill(
      this.#list,
      ...lines.map((line) => this.#link(line)),
      !lines.length && h('p', { className: 'empty' }, empty),
      lists.some((list) => list.hasMore) && button('Show more', () => this.#subscribe(this.#limit + PAGE), 'quiet'),
    );
  }

  /** @param {SessionLine} line */
  #link(line) {
    const facts = [ORIGINS[line.origin], this.#about.hasAgents && line.agent, line.owner !== this.#about.caller && line.owner, `${count(line.tokens)} tokens`];
    return h(
      'a',
      { className: 'session', href: sessionLink(line.id), 'data-key': line.id, ariaCurrent: line.id === this.#selected ? 'page' : null },
      h('span', { className: 'title' }, line.title ?? line.id),
      h('span', { className: 'muted' }, when(line.activeAt)),
      h('span', { className: 'muted' }, facts.filter(Boolean).join(' · ')),
      badge(line.state),
    );
  }
}
