// What is shown before a session is chosen: how to begin one.

import { Composer } from './composer.js';
import { Copyable, muted, select } from './dom.js';
import { NEW_SESSION } from './drafts.js';
import { sessionLink, shellWord } from './format.js';
import { useApp } from './hooks.js';
import { go } from './router.js';
import { useState } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

/**
 * The scripted model's way to call a tool.
 * @param {string} name
 * @param {object} args
 */
const tool = (name, args) => `@tool ${name} ${JSON.stringify(args)}`;

const DEMOS = [
  ['Stream an answer', 'Reload the page while it runs, or steer it.', '@stream 200 50'],
  ['Call a tool', 'The agent writes a real file in its workspace.', tool('write', { file_path: 'hello.txt', content: 'Hello' })],
  [
    'Ask for approval',
    'A write that needs your permission.',
    tool('write', { file_path: 'approved.txt', content: 'Hello', sandbox_permissions: 'danger-full-access', justification: 'to show an approval' }),
  ],
  [
    'Ask a question',
    'The agent waits for your answer.',
    tool('ask_user_question', { questions: [{ id: 'colour', question: 'Which colour?', options: [{ label: 'Red' }, { label: 'Blue' }] }] }),
  ],
];

/** @typedef {import('./outbox.js').Start} Start */

export function Welcome() {
  const { about } = useApp();
  const body = about.agents.length ? h(NewSession, null) : about.hasDsh ? muted('This token may use no agent.') : connect(about);
  return h('section', { class: 'welcome' }, h('div', { class: 'column' }, body));
}

function NewSession() {
  const { about, outbox, saved } = useApp();
  const [chosen, setChosen] = useState(() => /** @type {Start | null} */ (saved.get('start')));
  const agent = about.agents.find(({ id }) => id === chosen?.agent) ?? about.agents[0];
  const start = chosen?.agent === agent.id ? chosen : { agent: agent.id, repo: '', ref: '' };
  /** @param {Start} choice */
  function choose(choice) {
    saved.set('start', choice);
    setChosen(choice);
  }
  const onSend = (/** @type {import('./drafts.js').Draft} */ draft) => go(sessionLink(outbox.begin({ ...start, repo: start.repo.trim(), ref: start.ref.trim() }, draft)));
  const demos = DEMOS.map(([title, hint, text]) => h('button', { onClick: () => onSend({ text, files: [] }) }, h('strong', null, title), h('span', { class: 'muted' }, hint)));
  const real = 'Send a message to start a session. Those that other agents and apps start appear in the list as they happen.';
  const demo = 'dsh and its tools are real. The model is a script that echoes what you write, so try one of these.';
  const agents = about.agents.map(({ id, name }) => /** @type {[string, string]} */ ([id, name === id ? id : `${name} (${id})`]));
  return [
    h('h1', null, `Talk to ${agent.name}`),
    muted(about.isDemo ? demo : real),
    about.isDemo && h('div', { class: 'demos' }, demos),
    h(
      'div',
      { class: 'choices' },
      agents.length > 1 && h('label', null, 'Agent', select('Agent', agent.id, agents, (id) => choose({ agent: id, repo: '', ref: '' }))),
      agent.takesRepo && repoFields(agent, start, choose),
    ),
    h(Composer, { sessionId: NEW_SESSION, placeholder: `Message ${agent.name}`, onSend }),
  ];
}

/**
 * @param {Agent} agent
 * @param {Start} start
 * @param {(start: Start) => void} choose
 */
function repoFields({ repos, defaultRepo }, start, choose) {
  const field = (/** @type {'repo' | 'ref'} */ name, /** @type {string} */ placeholder, /** @type {string | undefined} */ list = undefined) =>
    h('input', { value: start[name], placeholder, list, spellcheck: false, autocapitalize: 'off', onInput: ({ target }) => choose({ ...start, [name]: /** @type {HTMLInputElement} */ (target).value }) });
  return [
    h('label', null, 'Repository', field('repo', defaultRepo ?? (repos.length ? 'None. Pick one, or give a public https URL' : 'None. Give a public https URL'), 'repos')),
    h('datalist', { id: 'repos' }, repos.map((name) => h('option', { value: name }))),
    (start.repo || start.ref || defaultRepo) && h('label', null, 'Branch, tag or commit', field('ref', 'The default branch')),
  ];
}

/** @param {About} about */
function connect({ url, caller }) {
  const token = caller ? 'DSH_RELAY_WEBHOOK_TOKEN=TOKEN ' : '';
  return [
    h('h1', null, 'Connect a dsh'),
    muted('This relay runs no dsh of its own. Start yours with the relay’s plugin, and its sessions appear here.'),
    h(Copyable, { text: `${token}dsh --profile web --patch "$(dsh-relay hook --url ${shellWord(url)})"` }),
  ];
}
