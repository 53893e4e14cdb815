// The form for one approval or one set of questions.

import { diffLines, replacement } from './diff.js';
import { badge, button, problemLine } from './dom.js';
import { useApp, useKeptFocus } from './hooks.js';
import { isOpen } from './requests.js';
import { useState } from './vendor/hooks.js';
import { h } from './vendor/preact.js';

const LABELS = {
  pending: 'waiting for you',
  answering: 'answering…',
  answered: 'answered',
  cancelled: 'cancelled, or answered elsewhere',
};

/** @typedef {import('./requests.js').Card} Card */
/** @typedef {{selected: string[], custom: string}} Answer */

/** @param {{card: Card, callArguments?: Record<string, unknown>}} props */
export function RequestCard({ card, callArguments }) {
  const { requests, saved } = useApp();
  const { questions, toolName } = card.request.request;
  const key = `answers:${card.request.eventId}`;
  const [answers, setAnswers] = useState(() => /** @type {Answer[]} */ (saved.get(key) ?? questions?.map(() => ({ selected: [], custom: '' }))));
  const [hint, setHint] = useState('');

  /**
   * @param {number} index
   * @param {Answer} answer
   */
  function change(index, answer) {
    saved.set(key, answers.with(index, answer));
    setAnswers(answers.with(index, answer));
  }

  /** @param {Event} event */
  function onSubmit(event) {
    event.preventDefault();
    const given = (questions ?? []).map(({ id }, at) => ({ id, selected: answers[at].selected, custom: answers[at].custom.trim() || undefined }));
    const blank = questions?.[given.findIndex((answer) => !answer.selected.length && !answer.custom)];
    setHint(blank ? `Choose or write an answer to “${blank.question}”` : '');
    if (!blank) requests.answer(card, { answers: given });
  }

  const title = questions ? 'The agent asks' : `Allow ${toolName}?`;
  const body = questions?.map((question, at) => questionField(question, at, answers[at], (answer) => change(at, answer))) ?? approval(card.request.request, callArguments);
  const actions = questions
    ? h('button', { class: 'primary' }, 'Answer')
    : [button('Allow once', () => requests.answer(card, 'allowed-once'), { class: 'primary' }), button('Reject', () => requests.answer(card, 'rejected'))];
  return h(
    'form',
    { ref: useKeptFocus(), class: 'card', tabIndex: -1, 'aria-label': title, 'data-state': card.state, onSubmit },
    h('div', { class: 'row' }, h('strong', null, title), h('span', { role: 'status' }, badge(card.state, LABELS[card.state]))),
    h('fieldset', { disabled: card.state !== 'pending' }, body, isOpen(card) && h('div', { class: 'actions' }, actions)),
    problemLine(isOpen(card) ? hint || card.problem : ''),
  );
}

/**
 * Every argument is shown, since nobody should approve what they cannot see.
 * @param {DshRequest['request']} request
 * @param {Record<string, unknown>} [callArguments] for those that the request lacks, or has only in part
 */
function approval({ toolName, reason, rule, arguments: given }, callArguments) {
  const args = given && typeof given === 'object' ? given : (callArguments ?? given ?? {});
  const [subject, rest] = typeof args === 'string' ? [h('pre', null, args), {}] : subjectOf(toolName, args);
  const facts = Object.entries(rest ?? {}).map(([name, value]) => [h('dt', null, name), h('dd', null, typeof value === 'string' ? value : JSON.stringify(value))]);
  const asked = rule?.decision === 'ask' ? h('p', { class: 'rule' }, 'The rule on ', h('code', null, rule.rule), ' asks for this.', rule.message && ` ${rule.message}`) : null;
  // dsh repeats a rule as its reason.
  const isRepeat = asked && reason?.includes(rule?.rule ?? '');
  return [asked, reason && !isRepeat && h('p', null, reason), subject, facts.length > 0 && h('dl', null, facts)];
}

/**
 * @param {string | undefined} toolName
 * @param {Record<string, unknown>} args
 * @returns {[Children, Record<string, unknown>]} the command or the edit, and the arguments that it does not show
 */
function subjectOf(toolName, args) {
  const { command, content, old_string: before, new_string: after, file_path: path } = args;
  const without = (/** @type {string[]} */ ...names) => Object.fromEntries(Object.entries(args).filter(([name]) => !names.includes(name)));
  const edit = (/** @type {string} */ from, /** @type {string} */ to) => h('div', { class: 'edit' }, h('code', null, String(path)), diffLines(replacement(from, to)));
  if (toolName === 'bash' && typeof command === 'string') return [h('pre', null, command), without('command')];
  if (toolName === 'write' && typeof content === 'string') return [edit('', content), without('file_path', 'content')];
  if (toolName === 'edit' && typeof before === 'string' && typeof after === 'string') return [edit(before, after), without('file_path', 'old_string', 'new_string')];
  return [null, args];
}

/**
 * @param {Question} question
 * @param {number} index
 * @param {Answer} answer
 * @param {(answer: Answer) => void} change
 */
function questionField({ question, header, detail, options = [], multiSelect }, index, { selected, custom }, change) {
  const labels = options.map(({ label }) => label);
  const toggle = (/** @type {string} */ label) =>
    change(multiSelect ? { custom, selected: labels.filter((other) => selected.includes(other) !== (other === label)) } : { custom: '', selected: [label] });
  const choices = options.map(({ label, description }) =>
    h(
      'label',
      null,
      h('input', { type: multiSelect ? 'checkbox' : 'radio', name: `q${index}`, checked: selected.includes(label), onChange: () => toggle(label) }),
      h('span', null, label, description && h('span', { class: 'muted' }, ` ${description}`)),
    ),
  );
  const hint = options.length ? 'Or your own answer' : 'Your answer';
  const onInput = (/** @type {Event} */ { target }) => change({ selected: multiSelect ? selected : [], custom: /** @type {HTMLInputElement} */ (target).value });
  return h(
    'fieldset',
    { class: 'question' },
    h('legend', null, header ? `${header}: ${question}` : question),
    detail && h('pre', null, detail),
    choices,
    h('input', { type: 'text', value: custom, placeholder: hint, 'aria-label': hint, onInput }),
  );
}
