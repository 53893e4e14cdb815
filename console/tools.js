// A session's tool calls. A result or a decision can be on another page of history than its call.

/** @type {Record<string, string>} */
const DECISIONS = { 'allowed-once': 'allowed' };

export class Tools {
  /** @type {Map<string, Record<string, unknown>>} */
  arguments = new Map();
  /** @type {Map<string, {text: string, isError: boolean}>} */
  results = new Map();
  /** @type {Map<string, string>} */
  decisions = new Map();
  /** @type {Map<string, {callId?: string | null, outcome?: string}>} */
  #approvals = new Map();

  /** @param {Entry} entry */
  note(entry) {
    if (entry.kind === 'assistant') for (const call of entry.calls) this.arguments.set(call.id, parse(call.arguments));
    if (entry.kind === 'result') this.results.set(entry.callId, entry);
    if (entry.kind !== 'asked' && entry.kind !== 'decided') return;
    const approval = { ...this.#approvals.get(entry.id), ...entry };
    this.#approvals.set(entry.id, approval);
    if (approval.callId && approval.outcome) this.decisions.set(approval.callId, DECISIONS[approval.outcome] ?? approval.outcome);
  }

  /**
   * The call that a request is about, if it is here. A question does not name its call, but repeats its ids.
   * @param {DshRequest['request']} request
   */
  callOf({ callId, questions }) {
    if (callId) return this.arguments.has(callId) ? callId : undefined;
    const outline = (/** @type {unknown} */ list) => Array.isArray(list) && list.map((one) => `${one?.id} ${one?.question}`).join();
    const open = [...this.arguments].filter(([id]) => !this.results.has(id));
    return (open.findLast(([, args]) => outline(args.questions) === outline(questions)) ?? (open.length === 1 ? open[0] : undefined))?.[0];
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
