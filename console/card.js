// The form for one approval or one set of questions.

import { attempt, badge, button, fill, h, problemLine } from './dom.js';

const LABELS = {
  pending: 'waiting for you',
  answering: 'answering…',
  answered: 'answered',
  cancelled: 'cancelled, or answered elsewhere',
};

export class Card {
  #state = h('span', { role: 'status' });
  #controls = h('fieldset', {});
  #problem = problemLine();
  #send;

  /**
   * @param {DshRequest} request
   * @param {(value: unknown) => Promise<void>} send
   */
  constructor(request, send) {
    this.request = request;
    this.#send = send;
    const { questions, toolName, reason, arguments: input } = request.request;
    const title = questions ? 'The agent asks' : `Allow ${toolName}?`;
    const head = h('div', { className: 'row' }, h('strong', {}, title), this.#state);
    this.element = h('form', { className: 'card', tabIndex: -1, 'aria-label': title }, head, this.#controls, this.#problem);
    if (questions) {
      this.#ask(questions);
    } else {
      const [allow, reject] = [button('Allow once', () => this.#answer('allowed-once'), 'primary'), button('Reject', () => this.#answer('rejected'))];
      const subject = toolName === 'bash' && typeof input?.command === 'string' ? input.command : JSON.stringify(input, null, 2);
      fill(this.#controls, reason && h('p', {}, reason), subject && h('pre', {}, subject), h('div', { className: 'actions' }, allow, reject));
    }
    this.setState('pending');
  }

  /** @param {keyof LABELS} state */
  setState(state) {
    // The focus would be lost with the control that has it.
    if (this.#controls.contains(document.activeElement)) this.element.focus({ preventScroll: true });
    this.element.dataset.state = state;
    this.#controls.disabled = state !== 'pending';
    fill(this.#state, badge(state, LABELS[state]));
  }

  /** @param {Question[]} questions */
  #ask(questions) {
    const fields = questions.map(questionField);
    const submit = h('button', { className: 'primary' }, 'Answer');
    fill(this.#controls, ...fields.map((field) => field.element), h('div', { className: 'actions' }, submit));
    this.element.onsubmit = (event) => {
      event.preventDefault();
      const answers = fields.map((field) => field.read());
      const blank = answers.findIndex((answer) => !answer.selected.length && !answer.custom);
      if (blank < 0) this.#answer({ answers });
      else this.#problem.textContent = `Choose or write an answer to “${questions[blank].question}”`;
    };
  }

  /** @param {unknown} value */
  async #answer(value) {
    this.setState('answering');
    const arrived = await attempt(this.#problem, () => this.#send(value));
    if (!arrived && this.element.dataset.state === 'answering') {
      this.#problem.prepend('The answer did not arrive, so try again. ');
      this.setState('pending');
    }
  }
}

/**
 * @param {Question} question
 * @param {number} index
 */
function questionField({ id, question, header, detail, options = [], multiSelect }, index) {
  const boxes = options.map(({ label }) => h('input', { type: multiSelect ? 'checkbox' : 'radio', name: `q${index}`, value: label }));
  const hint = options.length ? 'Or your own answer' : 'Your answer';
  const custom = h('input', { type: 'text', placeholder: hint, 'aria-label': hint });
  if (!multiSelect) {
    custom.oninput = () => boxes.forEach((box) => (box.checked = false));
    for (const box of boxes) box.onchange = () => (custom.value = '');
  }
  const choices = options.map(({ label, description }, at) =>
    h('label', {}, boxes[at], h('span', {}, label, description && h('span', { className: 'muted' }, ` ${description}`))),
  );
  const legend = h('legend', {}, header ? `${header}: ${question}` : question);
  return {
    element: h('fieldset', { className: 'question' }, legend, detail && h('pre', {}, detail), ...choices, custom),
    read: () => ({ id, selected: boxes.filter((box) => box.checked).map((box) => box.value), custom: custom.value.trim() || undefined }),
  };
}
