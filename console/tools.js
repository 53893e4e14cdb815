// A session's tool calls. A result or a decision can be on another page of history than its call.

import { badge, fill, h } from './dom.js';

/** The arguments that say best what a call does. */
const TELLING = ['command', 'file_path', 'pattern', 'description', 'path', 'query', 'url'];
/** @type {Record<string, string>} */
const DECISIONS = { 'allowed-once': 'allowed' };

export class Tools {
  /** @type {Map<string, ToolCall>} */
  #calls = new Map();
  /** @type {Map<string, {text: string, isError: boolean}>} */
  #results = new Map();
  /** @type {Map<string, {callId?: string | null, outcome?: string}>} */
  #approvals = new Map();
  /** @type {Map<string, string>} */
  #decisions = new Map();

  /** @param {Call} call */
  add(call) {
    const view = new ToolCall(call);
    this.#calls.set(call.id, view);
    this.#update(call.id);
    return view.element;
  }

  /** @param {Entry & {kind: 'result' | 'asked' | 'decided'}} entry */
  note(entry) {
    if (entry.kind === 'result') {
      this.#results.set(entry.callId, entry);
      return this.#update(entry.callId);
    }
    const approval = { ...this.#approvals.get(entry.id), ...entry };
    this.#approvals.set(entry.id, approval);
    if (approval.callId && approval.outcome) {
      this.#decisions.set(approval.callId, DECISIONS[approval.outcome] ?? approval.outcome);
      this.#update(approval.callId);
    }
  }

  /**
   * Where a request's card goes. A question does not name its call, but repeats its ids.
   * @param {DshRequest['request']} request
   */
  slotFor({ callId, questions }) {
    if (callId) return this.#calls.get(callId)?.slot;
    const outline = (/** @type {unknown} */ list) => Array.isArray(list) && list.map((one) => `${one?.id} ${one?.question}`).join();
    const open = [...this.#calls].filter(([id]) => !this.#results.has(id)).map(([, call]) => call);
    return (open.findLast((call) => outline(call.args.questions) === outline(questions)) ?? (open.length === 1 ? open[0] : undefined))?.slot;
  }

  /** @param {string} callId */
  #update(callId) {
    this.#calls.get(callId)?.show(this.#results.get(callId), this.#decisions.get(callId));
  }
}

class ToolCall {
  slot = h('div', {});
  #marks = h('span', { className: 'marks' });
  #result = h('pre', { className: 'result', hidden: true });

  /** @param {Call} call */
  constructor(call) {
    this.args = parse(call.arguments);
    const subject = TELLING.map((name) => this.args[name]).find((value) => typeof value === 'string');
    const summary = h('summary', {}, h('code', {}, call.name), h('span', { className: 'subject muted' }, String(subject ?? '')), this.#marks);
    const shown = Object.keys(this.args).length ? JSON.stringify(this.args, null, 2) : call.arguments;
    this.element = h('div', { className: 'tool' }, h('details', {}, summary, h('pre', {}, shown), this.#result), this.slot);
  }

  /**
   * @param {{text: string, isError: boolean} | undefined} result
   * @param {string | undefined} decision
   */
  show(result, decision) {
    const state = result && (result.isError ? 'failed' : 'done');
    fill(this.#marks, decision && badge(decision), badge(state ?? 'running'));
    Object.assign(this.#result, { hidden: !result, textContent: result?.text || '(no output)' });
  }
}

/**
 * The model may have written anything.
 * @param {string} json
 * @returns {Record<string, unknown>}
 */
function parse(json) {
  try {
    const value = JSON.parse(json);
    return value && typeof value === 'object' ? value : {};
  } catch {
    return {};
  }
}
