// Numbers, times and names as people read them.

const COMPACT = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 });

export const ORIGINS = { a2a: 'A2A', gateway: 'Gateway', dsh: "dsh's UI", webhook: 'Webhook' };

/** @param {number} number */
export const count = (number) => COMPACT.format(number);

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const [whole, minutes] = [Math.round(seconds), Math.floor(Math.round(seconds) / 60)];
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/**
 * The time of day for today, and else the date.
 * @param {number | string} time
 */
export function when(time) {
  const [date, now] = [new Date(time), new Date()];
  if (date.toDateString() === now.toDateString()) return date.toLocaleTimeString([], { timeStyle: 'short' });
  const year = date.getFullYear() === now.getFullYear() ? undefined : 'numeric';
  return date.toLocaleDateString([], { day: 'numeric', month: 'short', year });
}

/** @param {string} sessionId */
export const sessionLink = (sessionId) => `#/sessions/${encodeURIComponent(sessionId)}`;

/** @param {string} text */
export const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** `crypto.randomUUID` is missing on a page that is not secure. */
export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, '0')).join('');
}
