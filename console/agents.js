// The caller's agents, and how each is reached from other programs.

import { Copyable, empty, muted, page } from './dom.js';
import { shellWord } from './format.js';
import { useApp } from './hooks.js';
import { go } from './router.js';
import { a2aCurl, chatCurl, mcpSettings, tokenHint } from './snippets.js';
import { h } from './vendor/preact.js';

/** @param {{id: string}} props */
export function AgentsView({ id }) {
  const { about, saved } = useApp();
  const agent = id ? about.agents.find((other) => other.id === id) : about.agents[0];
  const link = (/** @type {Agent} */ other) => h('a', { href: `#/agents/${other.id}`, 'aria-current': other === agent ? 'page' : undefined }, other.id);
  const tabs = about.agents.length > 1 && h('nav', { class: 'tabs', 'aria-label': 'Agents' }, about.agents.map(link));
  if (!agent) return page(tabs, empty('There is no such agent, or this token may not use it.'));

  const talk = () => [saved.set('start', { agent: agent.id, repo: '', ref: '' }), go('#/new')];
  const copyable = (/** @type {string} */ text) => h(Copyable, { text });
  const section = (/** @type {string} */ title, /** @type {Children[]} */ ...body) => h('section', { class: 'client', 'aria-label': title }, h('h2', null, title), ...body);
  const key = about.caller ? 'your token' : 'any text';
  return page(
    tabs,
    h('div', { class: 'row' }, h('h1', null, agent.name), h('button', { class: 'primary', onClick: talk }, 'Start a session')),
    h('p', null, agent.description),
    agent.repos.length > 0 && muted(`Repositories: ${agent.repos.join(', ')}`),
    tokenHint(about),
    section(
      'A2A',
      muted('A client finds the agent’s card at this URL.'),
      copyable(agent.url),
      copyable(a2aCurl(about, agent)),
      copyable(`dsh-relay send --url ${shellWord(agent.url)} 'Hello'`),
    ),
    about.mcpUrl &&
      section(
        'MCP',
        muted(about.caller && 'Put your token in the place of TOKEN. ', 'The tool ', h('code', null, 'ask'), ' reaches this agent with ', h('code', null, `agent: "${agent.id}"`), '.'),
        copyable(mcpSettings(about)),
      ),
    section(
      'OpenAI',
      muted('This is the base URL. The model is ', h('code', null, agent.id), `, and the API key is ${key}.`),
      copyable(`${about.url}/v1`),
      copyable(chatCurl(about, agent)),
    ),
  );
}
