// Drafts, kept in the browser from the first keystroke until they are saved or discarded.
//
// Each has an id of its own, so that two tabs on one topology do not write over each other.

import { linkTo } from "./address.js";
import { ask, button } from "./controls.js";
import { h, patch, table } from "./dom.js";

/**
 * `name` is empty for a new topology. `base` is the file that the draft began from, which a save may replace.
 * @typedef {{ version: 1, id: string, name: string, text: string, base: Base, time: number }} Draft
 * @typedef {{ text: string, tags: string[] }} Base
 */

const PREFIX = "draft ";

/** @type {(id: string) => Draft | undefined} */
function readDraft(id) {
  try {
    const draft = JSON.parse(localStorage.getItem(PREFIX + id) ?? "");
    return draft.version === 1 ? draft : undefined;
  } catch {
    return undefined;
  }
}

/** @type {() => Draft[]} The newest first. */
export function allDrafts() {
  const ids = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
  return ids.flatMap((id) => readDraft(id) ?? []).sort((a, b) => b.time - a.time);
}

/** @type {(id: string) => void} */
const discardDraft = (id) => localStorage.removeItem(PREFIX + id);

/** The draft that this tab has of one topology. */
export class OwnDraft {
  #name;
  /** @type {Draft | undefined} As this tab last read or wrote it. */
  stored;
  /** Whether the browser refused the latest text, as when its storage is full. */
  isAtRisk = false;

  /**
   * @param {string} name
   * @param {string} id of a draft to go on with, in place of the one that the tab had
   */
  constructor(name, id) {
    this.#name = name;
    const draft = readDraft(id) ?? readDraft(sessionStorage.getItem(PREFIX + name) ?? "");
    if (draft?.name !== name) return;
    this.stored = draft;
    sessionStorage.setItem(PREFIX + name, draft.id);
  }

  /** @returns {boolean} false if another tab has changed or discarded it */
  get isIntact() {
    return this.stored !== undefined && readDraft(this.stored.id)?.text === this.stored.text;
  }

  /** @type {(text: string, base: Base) => void} */
  keep(text, base) {
    const id = this.isIntact && this.stored ? this.stored.id : crypto.getRandomValues(new Uint32Array(2)).join("");
    /** @type {Draft} */
    const draft = { version: 1, id, name: this.#name, text, base, time: Date.now() };
    try {
      localStorage.setItem(PREFIX + id, JSON.stringify(draft));
      sessionStorage.setItem(PREFIX + this.#name, id);
      [this.stored, this.isAtRisk] = [draft, false];
    } catch {
      this.isAtRisk = true;
    }
  }

  /** @type {() => void} */
  discard() {
    if (this.isIntact && this.stored) discardDraft(this.stored.id);
    this.setAside();
  }

  /** @type {() => void} The draft stays stored, but is no longer this tab's. */
  setAside() {
    sessionStorage.removeItem(PREFIX + this.#name);
    [this.stored, this.isAtRisk] = [undefined, false];
  }
}

/** @type {(draft: Draft) => string} */
export const linkToDraft = ({ id, name }) => (name ? linkTo(name, "edit", id) : `#/new/${id}`);

/** @type {(draft: Draft) => string} */
export const writtenAt = ({ time }) => `on ${new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" })}`;

/** @type {(name: string, text: string) => void} */
export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/yaml" }));
  h("a", { href, download: `${name || "topology"}.yaml` }).click();
  URL.revokeObjectURL(href);
}

/** @type {() => import("./types.js").View} Every draft in this browser, whether or not its topology still exists. */
export function draftList() {
  const list = h("section", "card");
  /** @type {(draft: Draft) => Promise<void>} */
  const discard = async ({ id }) => {
    if (await ask("Discard the draft for good?", "Discard")) discardDraft(id);
    update();
  };
  const row = (/** @type {Draft} */ draft) => [
    h("a", { href: linkToDraft(draft) }, draft.name || "A new topology"), writtenAt(draft), h("code", "muted", draft.text.split("\n", 1)[0]?.slice(0, 60)),
    h("div", "actions", button("Download", () => download(draft.name, draft.text)), button("Discard", () => discard(draft))),
  ];
  function update() {
    const drafts = allDrafts();
    patch(list, drafts.length ? table(["Draft of", "Written", "First line", "Actions"], drafts.map(row)) : h("p", "empty", "This browser has no drafts."));
  }
  update();
  return { element: h("div", "stack", h("h1", {}, "Drafts"), list), update };
}
