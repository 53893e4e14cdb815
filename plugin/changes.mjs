// Loaded into each dsh that the relay launches. For its UI's list of changed files, dsh runs git in the workspace at
// each turn, outside the sandbox of its tools and with the hooks and filters that the agent may have set there.
// This stands in for `subprocess` in that one plugin, which then finds no git and lists only the file tools' edits.

export const name = 'dsh-relay-changes';

/** @param {{ provide(name: string, service: object): void }} ctx */
export function apply(ctx) {
  ctx.provide('subprocess', { resolveExecutable: () => Promise.reject(new Error('the relay gives this plugin no program')) });
}
