// Loaded into each dsh that the relay launches. It adds the agent's instructions to the system prompt, and
// prints the problems that dsh would keep in its own log.
import { format } from 'node:util';

export const name = 'dsh-relay-agent';

/** After the sections of dsh's presets. */
const ORDER = 9000;
/** The level of dsh's logger. */
const WARNINGS = 2;
/** Each retry of an MCP server follows a line that has the cause. */
const WORTH_PRINTING = /^(mcp-client\((?!.*retrying in )|patch: )/;

/**
 * @typedef {{ type: string, args: unknown[] }} LogMessage
 * @typedef {{ name: string, order: number, text: string, interpolate: boolean }} Section
 * @typedef {object} Context
 * @property {{ exporter(exporter: { levels: { default: number }, export(message: LogMessage): void }): void }} logger
 * @property {{ section(it: Section): () => void, context(it: Section & { required: boolean }): () => void }} systemPrompt
 * @property {(services: string[], use: (ctx: Context) => void) => void} inject
 * @property {(start: () => () => void) => void} effect
 */

/**
 * @param {Context} ctx
 * @param {{ instructions: string, minimal: boolean, prefix: string }} config
 */
export function apply(ctx, { instructions, minimal, prefix }) {
  ctx.logger.exporter({
    levels: { default: WARNINGS },
    export({ type, args }) {
      const [line] = format(...args).split('\n');
      if (type !== 'info' && WORTH_PRINTING.test(line)) console.error(prefix + line);
    },
  });
  if (!instructions) return;
  // Without `interpolate: false`, dsh would read {{name}} as one of its variables.
  const section = { name, order: ORDER, text: instructions, interpolate: false };
  ctx.inject(['systemPrompt'], (inner) => {
    // The minimal preset drops every other section. A required context still reaches the model, as a message.
    inner.effect(() =>
      minimal ? inner.systemPrompt.context({ ...section, required: true }) : inner.systemPrompt.section(section),
    );
  });
}
