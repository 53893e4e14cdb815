// The frame around the views, and the choice of view by the URL's fragment.

import { AgentsView } from './agents.js';
import { AuditView } from './audit.js';
import { SessionView } from './conversation.js';
import { button } from './dom.js';
import { Drafts, NEW_SESSION } from './drafts.js';
import { sessionLink } from './format.js';
import { HealthReports, HealthView } from './health.js';
import { AppContext, useApp, useChanges } from './hooks.js';
import { Outbox } from './outbox.js';
import { Requests } from './requests.js';
import { currentRoute, followLink } from './router.js';
import { Saved } from './saved.js';
import { Sidebar } from './session-list.js';
import { Sessions } from './sessions.js';
import { TasksView } from './tasks.js';
import { UsageView } from './usage.js';
import { useEffect, useRef } from './vendor/hooks.js';
import { h, render } from './vendor/preact.js';
import { Welcome } from './welcome.js';
import { WorkersView } from './workers.js';

/** @typedef {Map<string, {label: string, view: (id: string) => Children}>} Pages */

/**
 * @param {import('./api.js').Relay} relay
 * @param {About} about
 * @param {() => void} signOut
 */
export function showConsole(relay, about, signOut) {
  const saved = new Saved(about.caller);
  const base = { relay, about, saved, drafts: new Drafts(saved, about.bodyBytes) };
  const app = { ...base, sessions: new Sessions(relay), requests: new Requests(base), outbox: new Outbox(base) };
  /** @type {Pages} */
  const pages = new Map([['tasks', { label: 'Tasks', view: () => h(TasksView, null) }]]);
  if (about.hasDsh) {
    pages.set('agents', { label: 'Agents', view: (id) => h(AgentsView, { id }) });
    pages.set('usage', { label: 'Usage', view: () => h(UsageView, null) });
  }
  if (about.isAdmin) {
    const reports = new HealthReports(relay);
    if (about.hasDsh) pages.set('workers', { label: 'Workers', view: () => h(WorkersView, null) });
    pages.set('audit', { label: 'Audit', view: () => h(AuditView, null) });
    pages.set('health', { label: 'Health', view: () => h(HealthView, { reports }) });
  }
  relay.connect();
  document.addEventListener('click', followLink);
  render(h(AppContext.Provider, { value: app }, h(Shell, { pages, signOut })), document.body);
}

/** @param {{pages: Pages, signOut: () => void}} props */
function Shell({ pages, signOut }) {
  const { relay, about } = useApp();
  useChanges(window, 'hashchange');
  useChanges(relay, 'connection');
  const main = useRef(/** @type {HTMLElement | null} */ (null));
  const { page, id, tab } = currentRoute();
  const [chosen, sessionId] = [pages.get(page), page === 'sessions' ? id : ''];
  const view = chosen?.view(id) ?? (sessionId ? h(SessionView, { key: sessionId, sessionId, tab }) : h(Welcome, null));
  const current = (/** @type {unknown} */ isCurrent) => (isCurrent ? 'page' : undefined);
  const links = [...pages].map(([name, { label }]) => h('a', { href: `#/${name}`, 'aria-current': current(name === page) }, label));
  return [
    button('Skip to the content', () => main.current?.focus(), { class: 'skip' }),
    h(
      'header',
      { class: 'top' },
      h('a', { class: 'brand', href: '#/', 'aria-label': 'dsh-relay' }, h('img', { src: 'console/icon.svg', alt: '' }), h('span', null, 'dsh-relay')),
      h('nav', { 'aria-label': 'Views' }, h('a', { href: '#/', 'aria-current': current(!chosen) }, 'Sessions', h(WaitingCount, null)), links),
      about.isDemo && h('span', { class: 'demo muted' }, 'Demo: the model is a script'),
      about.caller && [h('span', { class: 'caller muted' }, about.caller), button('Sign out', signOut, { class: 'quiet' })],
    ),
    h(
      'div',
      { class: 'panes', 'data-page': chosen ? page : sessionId || page === 'new' ? 'conversation' : 'sessions' },
      !chosen && h(Sidebar, { selected: sessionId }),
      h('main', { ref: main, tabIndex: -1 }, view),
    ),
    h(Banner, { shown: chosen ? undefined : sessionId }),
  ];
}

function WaitingCount() {
  const { requests } = useApp();
  useChanges(requests);
  const count = requests.open.length;
  useEffect(() => void (document.title = count ? `(${count}) dsh-relay` : 'dsh-relay'), [count]);
  return h('span', { class: 'waiting-count', role: 'status' }, count > 0 && `${count} waiting`);
}

/**
 * It is at the bottom, where its coming and going moves no row.
 * @param {{shown: string | undefined}} props the session whose composer is on the page
 */
function Banner({ shown }) {
  const { relay, requests, outbox, drafts } = useApp();
  for (const store of [requests, outbox, drafts]) useChanges(store);
  const lost = 'The connection to the relay is down. Reconnecting; the agent goes on meanwhile.';
  const trouble = relay.isConnected ? requests.trouble : relay.hasTried && lost;
  const failed = outbox.messages.find(({ state, sessionId }) => ['failed', 'unconfirmed'].includes(state) && sessionId !== shown);
  const href = failed ? sessionLink(failed.sessionId) : shown !== NEW_SESSION && drafts.of(NEW_SESSION).problem && '#/new';
  return h('p', { class: 'banner', role: 'alert' }, trouble || (href && ['A message may not have been delivered. ', h('a', { href }, 'Show it')]) || null);
}
