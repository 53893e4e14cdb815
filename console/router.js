// The URL's fragment names the view and holds its filters, so that Back and a reload keep both.

/** `#/page/id/tab?query` */
export function currentRoute() {
  const [path, query] = location.hash.split('?');
  const [, page = '', id = '', tab = ''] = path.split('/');
  // Unlike `decodeURIComponent`, this takes any text.
  return { path, page, id: new URLSearchParams(`id=${id}`).get('id') ?? '', tab, query: new URLSearchParams(query) };
}

/**
 * Unlike a link, it has the new view drawn before the next key is handled.
 * @param {string} hash
 */
export function go(hash, { replaces = false } = {}) {
  history[replaces ? 'replaceState' : 'pushState'](null, '', hash);
  dispatchEvent(new Event('hashchange'));
}

/**
 * Follows a link to a view with `go`. The browser would change the view a moment later, and a key
 * pressed meanwhile would go into the draft of the session that was left.
 * @param {MouseEvent} event
 */
export function followLink(event) {
  const link = event.target instanceof Element ? event.target.closest('a[href^="#/"]:not([target])') : null;
  if (!(link instanceof HTMLAnchorElement) || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.hash, { replaces: link.hash === location.hash });
}

/**
 * Changes filters, and goes back to the first page unless `page` is among them.
 * @param {Record<string, string | string[]>} changes
 */
export function setFilters(changes) {
  const { path, query } = currentRoute();
  for (const [name, values] of Object.entries({ page: [], ...changes })) {
    query.delete(name);
    for (const value of [values].flat().filter(Boolean)) query.append(name, value);
  }
  go(query.size ? `${path}?${query}` : path, { replaces: true });
}

/** @param {string} name */
export const filter = (name) => currentRoute().query.get(name) ?? '';

/** The token of each page on the way to the one that is shown. */
export const pageTokens = () => currentRoute().query.getAll('page');
