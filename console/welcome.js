// What is shown before a session is chosen: how to begin one.

import { Composer } from './composer.js';
import { commandBox, h } from './dom.js';
import { sessionLink, shellWord } from './format.js';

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

/**
 * @param {App} app
 * @returns {View}
 */
export function welcomeView(app) {
  const body = app.about.hasDsh ? talk(app) : connect(app.about);
  return { element: h('section', { className: 'welcome' }, h('div', { className: 'column' }, ...body)), dispose() {} };
}

/** @param {App} app */
function talk(app) {
  const { agent, isDemo } = app.about;
  const composer = new Composer(app);
  composer.onSent = (sessionId) => (location.hash = sessionLink(sessionId));
  const demos = DEMOS.map(([title, about, prompt]) =>
    h('button', { onclick: () => composer.say(prompt) }, h('strong', {}, title), h('span', { className: 'muted' }, about)),
  );
  const real = 'Send a message to start a session. Those that other agents and apps start appear in the list as they happen.';
  const demo = 'dsh and its tools are real. The model is a script that echoes what you write, so try one of these.';
  return [h('h1', {}, `Talk to ${agent}`), h('p', { className: 'muted' }, isDemo ? demo : real), isDemo && h('div', { className: 'demos' }, ...demos), composer.element];
}

/** @param {About} about */
function connect({ url, caller }) {
  const token = caller ? 'DSH_RELAY_WEBHOOK_TOKEN=TOKEN ' : '';
  return [
    h('h1', {}, 'Connect a dsh'),
    h('p', { className: 'muted' }, 'This relay runs no dsh of its own. Start yours with the relay’s plugin, and its sessions appear here.'),
    commandBox(`${token}dsh --profile web --patch "$(dsh-relay hook --url ${shellWord(url)})"`),
  ];
}
