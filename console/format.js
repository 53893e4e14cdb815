// Numbers, times and names as people read them.

const COMPACT = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 });

export const ORIGINS = { a2a: 'A2A', gateway: 'Gateway', dsh: "dsh's UI", webhook: 'Webhook' };

/** @param {number} number */
export const count = (number) => COMPACT.format(number);

/**
 * @param {number} number
 * @param {string} noun
 */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? '' : 's'}`;

/** @param {string} name the anonymous caller's is empty */
export const nameOf = (name) => name || '(unnamed)';

/** @param {number} usd */
export const dollars = (usd) => usd.toLocaleString('en', { style: 'currency', currency: 'USD', maximumFractionDigits: usd < 1 ? 4 : 2 });

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toLocaleString('en', { maximumFractionDigits: 1 })} ${['B', 'KiB', 'MiB', 'GiB'][power]}`;
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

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

/** @param {number | string} time */
export const exactly = (time) => new Date(time).toLocaleString([], { dateStyle: 'medium', timeStyle: 'medium' });

/** @param {string} sessionId */
export const sessionLink = (sessionId) => `#/sessions/${encodeURIComponent(sessionId)}`;

/** @param {string} text */
export const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** `crypto.randomUUID` is missing on a page that is not secure. */
export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, '0')).join('');
}
