// State that outlives the views which show it.

export class Store extends EventTarget {
  /** Has the views drawn again. */
  changed() {
    this.dispatchEvent(new Event('change'));
  }
}
