// Buttons that show when they are busy, and questions that come before an action.

import { h, prose } from "./dom.js";

/** @import { Child } from "./dom.js" */

/**
 * A button that acts once for a double click. One that is blocked keeps the focus, which a disabled one would lose.
 * @type {(label: string, act: () => unknown, state?: { kind?: string, busy?: boolean, blocked?: boolean, title?: string }) => HTMLElement}
 */
export function button(label, act, { kind, busy = false, blocked = false, title } = {}) {
  const onclick = (/** @type {MouseEvent} */ event) => !busy && !blocked && event.detail < 2 && act();
  return h("button", { type: "button", class: kind, title, "aria-busy": busy && "true", "aria-disabled": (busy || blocked) && "true", onclick }, label);
}

/** @type {(question: string, verb: string, ...details: Child[]) => Promise<boolean>} Cancel has the focus, so Enter does no harm. */
export function ask(question, verb, ...details) {
  const paragraphs = details.map((detail) => (typeof detail === "string" ? detail && h("p", {}, prose(detail)) : detail));
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { class: "question", "aria-labelledby": "question" }, h("div", {},
    h("h2", { id: "question" }, prose(question)), ...paragraphs,
    h("div", "actions",
      h("button", { autofocus: true, onclick: (/** @type {MouseEvent} */ event) => event.detail < 2 && dialog.close() }, "Cancel"),
      button(verb, () => dialog.close("yes"), { kind: "primary" }))));
  document.body.append(dialog);
  dialog.showModal();
  // After Back, the question would seem to be about another topology.
  const cancel = () => dialog.close();
  addEventListener("hashchange", cancel);
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    removeEventListener("hashchange", cancel);
    dialog.remove();
    resolve(dialog.returnValue === "yes");
  }));
}
