// The frame around the views, and the choice of view by the URL's fragment.

import { conversationView } from './conversation.js';
import { button, fill, h } from './dom.js';
import { healthView } from './health.js';
import { Requests } from './requests.js';
import { Sessions } from './sessions.js';
import { tasksView } from './tasks.js';
import { welcomeView } from './welcome.js';

/**
 * @param {import('./api.js').Relay} relay
 * @param {About} about
 * @param {() => void} signOut
 */
export function showConsole(relay, about, signOut) {
  const app = { relay, about, sessions: new Sessions(relay, about), requests: new Requests(relay, about) };
  // It runs from the start, so that its charts have a past when they are first seen.
  const health = about.isAdmin && healthView(app);
  const waiting = h('span', { className: 'waiting-count', role: 'status' });
  const tabs = {
    sessions: h('a', { href: '#/' }, 'Sessions', waiting),
    tasks: h('a', { href: '#/tasks' }, 'Tasks'),
    health: h('a', { href: '#/health', hidden: !health }, 'Health'),
  };
  const banner = h('p', { className: 'banner', role: 'alert' });
  const main = h('main', { tabIndex: -1 });
  fill(
    document.body,
    button('Skip to the content', () => main.focus(), 'skip'),
    h(
      'header',
      { className: 'top' },
      h('a', { className: 'brand', href: '#/', 'aria-label': 'dsh-relay' }, h('img', { src: 'console/icon.svg', alt: '' }), h('span', {}, 'dsh-relay')),
      h('nav', { 'aria-label': 'Views' }, ...Object.values(tabs)),
      about.isDemo && h('span', { className: 'demo muted' }, 'Demo: the model is a script'),
      about.caller && h('span', { className: 'caller muted' }, about.caller),
      about.caller && button('Sign out', signOut, 'quiet'),
    ),
    banner,
    h('div', { className: 'panes' }, app.sessions.element, main),
  );

  /** @type {View | undefined} */
  let view;
  function route() {
    const [, page = '', id] = location.hash.split('/');
    const sessionId = page === 'sessions' && id ? new URLSearchParams(`id=${id}`).get('id') : null;
    const tab = page === 'tasks' || (page === 'health' && health) ? page : 'sessions';
    view?.dispose();
    if (tab === 'tasks') view = tasksView(app);
    else if (tab === 'health' && health) view = health;
    else view = sessionId ? conversationView(app, sessionId) : welcomeView(app);
    for (const [name, link] of Object.entries(tabs)) link.ariaCurrent = name === tab ? 'page' : null;
    document.body.dataset.page = tab === 'sessions' && (sessionId || page === 'new') ? 'conversation' : tab;
    app.sessions.select(sessionId);
    fill(main, view.element);
    if (matchMedia('(hover: hover)').matches) main.querySelector('textarea')?.focus();
  }

  function showState() {
    const count = app.requests.waitingCount;
    waiting.textContent = count ? `${count} waiting` : '';
    document.title = count ? `(${count}) dsh-relay` : 'dsh-relay';
    const lost = 'The connection to the relay is down. Reconnecting; the agent goes on meanwhile.';
    banner.textContent = relay.isConnected ? app.requests.trouble : lost;
  }

  addEventListener('hashchange', route);
  relay.addEventListener('connection', showState);
  app.requests.addEventListener('change', showState);
  relay.connect();
  route();
}
