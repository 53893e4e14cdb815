// One session: its title, its transcript, what waits in it, and the composer.

import { Composer } from './composer.js';
import { attempt, badge, button, fill, h, problemLine } from './dom.js';
import { ORIGINS, count } from './format.js';
import { Transcript } from './transcript.js';

/** In pixels: how near the end counts as reading along, and how near the top as wanting more. */
const [NEAR_END, NEAR_TOP] = [60, 1200];
const READ_ONLY = {
  notInDsh: 'This session is not in the relay’s own dsh, so it is read-only.',
  dshIsDown: 'dsh is down. This is the conversation as the relay has stored it.',
};

/**
 * @param {App} app
 * @param {string} sessionId
 * @returns {View}
 */
export function conversationView(app, sessionId) {
  const header = new Header(app, sessionId);
  const composer = new Composer(app, sessionId);
  const [todos, queued, strays] = [new Todos(), h('div', { className: 'queued' }), h('div', { className: 'strays' })];
  const hint = h('p', { className: 'empty', hidden: true }, 'Nothing has been said in this session yet.');
  const readOnly = h('p', { className: 'read-only muted' });
  const scroller = h('div', { className: 'scroller', tabIndex: 0, role: 'region', 'aria-label': 'Conversation' });
  let isAtEnd = true;
  /**
   * What the reader has just unfolded. Keeping up with the end stops before this would leave the view.
   * @type {Element | null | undefined}
   */
  let unfolded;

  const transcript = new Transcript(app, { sessionId }, { edit });
  const column = h('div', { className: 'column' }, transcript.element, hint, strays, queued);
  scroller.append(column);
  const dock = h('div', { className: 'dock column' }, todos.element, readOnly, composer.element);

  /** @type {import('./transcript.js').Host['edit']} */
  function edit(change, where) {
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    change();
    refresh();
    if (where === 'top') scroller.scrollTop = scroller.scrollHeight - fromEnd;
    keepUp();
    setTimeout(loadIfNearTop);
  }

  function keepUp() {
    if (!isAtEnd) return;
    scroller.scrollTop = scroller.scrollHeight;
    const overshoot = unfolded?.isConnected ? scroller.getBoundingClientRect().top - unfolded.getBoundingClientRect().top : 0;
    if (overshoot <= 0) return;
    scroller.scrollTop -= overshoot;
    [isAtEnd, unfolded] = [false, undefined];
  }

  function loadIfNearTop() {
    if (scroller.isConnected && scroller.scrollTop < NEAR_TOP) transcript.loadOlder();
  }

  function refresh() {
    const { status, opening } = transcript;
    header.show(transcript);
    todos.show(status.todos);
    composer.setRunning(status.running);
    composer.element.hidden = Boolean(opening?.readOnly);
    readOnly.textContent = opening?.readOnly ? READ_ONLY[opening.readOnly] : '';
    hint.hidden = !opening || !transcript.isEmpty;
    fill(queued, ...status.queued.map((text) => h('p', { className: 'user' }, text, h('span', { className: 'muted' }, 'Not read yet'))));
    placeCards();
  }

  /** A card whose call is not on the page, as in a folded subagent, goes to the end. */
  function placeCards() {
    for (const { request, element } of app.requests.cards.values()) {
      if (!transcript.opening || app.sessions.homeOf(request) !== sessionId) continue;
      const place = transcript.slotFor(request) ?? strays;
      if (element.parentElement === place) continue;
      place.append(element);
      // Nobody should approve what they cannot see.
      if (!request.request.questions) place.closest('.tool')?.querySelector('details')?.setAttribute('open', '');
    }
    for (const card of strays.querySelectorAll('.card:is([data-state="answered"], [data-state="cancelled"])')) card.remove();
  }

  let lastTop = 0;
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    // Growth alone moves the end away, so only scrolling up leaves it.
    isAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_END || (isAtEnd && scrollTop >= lastTop);
    lastTop = scrollTop;
    loadIfNearTop();
  };
  scroller.onclick = ({ target }) => {
    unfolded = isAtEnd && target instanceof Element ? target.closest('details:not([open]) > summary') : undefined;
  };
  composer.onSent = () => {
    [isAtEnd, unfolded] = [true, undefined];
    keepUp();
  };
  const sizes = new ResizeObserver(keepUp);
  for (const watched of [column, scroller]) sizes.observe(watched);
  for (const source of [app.requests, app.sessions]) source.addEventListener('change', refresh);
  refresh();
  return {
    element: h('section', { className: 'conversation' }, header.element, scroller, dock),
    dispose() {
      for (const source of [app.requests, app.sessions]) source.removeEventListener('change', refresh);
      sizes.disconnect();
      transcript.dispose();
    },
  };
}

class Header {
  #title = h('h1', {});
  #facts = h('p', { className: 'muted' });
  #problem = problemLine();
  #rename = button('Rename', () => this.#edit(), 'quiet');
  #delete = button('Delete', () => this.#remove(), 'quiet');
  #app;
  #sessionId;

  /**
   * @param {App} app
   * @param {string} sessionId
   */
  constructor(app, sessionId) {
    this.#app = app;
    this.#sessionId = sessionId;
    const back = h('a', { className: 'back button quiet', href: '#/', 'aria-label': 'Back to the sessions' }, '‹');
    const heading = h('div', { className: 'heading' }, this.#title, this.#facts, this.#problem);
    this.element = h('header', { className: 'row' }, back, heading, this.#rename, this.#delete);
  }

  /** @param {Transcript} transcript */
  show({ status, opening }) {
    const line = this.#app.sessions.find(this.#sessionId);
    this.#title.textContent = status.title ?? line?.title ?? this.#sessionId;
    this.#rename.hidden = this.#delete.hidden = !opening || Boolean(opening.readOnly);
    const facts = line && [ORIGINS[line.origin], line.owner, `${count(line.tokens)} tokens`, line.id].filter(Boolean).join(' · ');
    fill(this.#facts, line && badge(line.state), facts);
  }

  #edit() {
    if (!this.#title.isConnected) return;
    const input = h('input', { value: this.#title.textContent, required: true, 'aria-label': 'Title' });
    const form = h('form', { className: 'row' }, input, h('button', {}, 'Save'));
    const close = () => {
      form.replaceWith(this.#title);
      this.#rename.focus();
    };
    input.onkeydown = ({ key }) => (key === 'Escape' ? close() : undefined);
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (await this.#call('session/rename', { title: input.value })) close();
    };
    this.#title.replaceWith(form);
    input.select();
  }

  async #remove() {
    const sure = confirm('Delete this session? It is stopped and hidden, and its rows in the mirror are marked as deleted.');
    if (sure && (await this.#call('session/delete', {}))) location.hash = '#/';
  }

  /**
   * @param {string} method
   * @param {object} request
   */
  #call(method, request) {
    return attempt(this.#problem, () => this.#app.relay.call(method, { request: { sessionId: this.#sessionId, ...request } }));
  }
}

class Todos {
  #summary = h('summary', {});
  #list = h('ul', {});
  element = h('details', { className: 'todos' }, this.#summary, this.#list);

  /** @param {Status['todos']} given */
  show(given) {
    const todos = Array.isArray(given) ? given.filter(Boolean) : [];
    const done = todos.filter((todo) => todo.status === 'completed').length;
    const current = todos.find((todo) => todo.status === 'in_progress');
    this.element.hidden = !todos.length;
    fill(this.#summary, h('strong', {}, `To do: ${done} of ${todos.length} done`), h('span', { className: 'subject muted' }, String(current?.content ?? '')));
    fill(this.#list, ...todos.map((todo) => h('li', { 'data-state': todo.status }, String(todo.content))));
  }
}
