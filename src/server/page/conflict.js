// A text that a save would replace though its author has not seen it, beside the draft.

import { sideBySide } from "./code.js";
import { button } from "./controls.js";
import { h, notice } from "./dom.js";

/** @import { FileText } from "./types.js" */

/**
 * @param {{ keep(conflicts: FileText[]): void, take(file: FileText, conflicts: FileText[]): void }} choices
 * @returns {{ element: HTMLElement, show(conflicts: FileText[], draft: string, isNew: boolean): void }}
 */
export function conflictView({ keep, take }) {
  const element = h("section", { class: "conflict", "aria-label": "Conflict", hidden: true });
  /** @type {{ close(): void }[]} */
  let views = [];
  let shown = "";

  /** @type {(same: FileText[], conflicts: FileText[], draft: string, isNew: boolean) => HTMLElement[]} `same` all have one text. */
  function compare(same, conflicts, draft, isNew) {
    const [file] = same;
    if (!file || file.text === null) return [];
    const where = same.map(({ instance }) => instance).join(", ");
    const action = !isNew && button("Use this text", () => take(file, conflicts));
    const view = sideBySide({ label: `${file.file} on ${where}`, text: file.text, action }, { label: "Your draft", text: draft });
    views.push(view);
    return [...(file.rejected ? [h("div", "bar", notice("rejected", "That file was rejected", file.rejected))] : []), view.element];
  }

  return {
    element,
    show(conflicts, draft, isNew) {
      const wanted = conflicts.length ? JSON.stringify([conflicts, draft]) : "";
      if (wanted === shown) return;
      views.forEach((view) => view.close());
      [shown, views, element.hidden] = [wanted, [], !wanted];
      const tags = [...new Set(conflicts.flatMap(({ etag }) => etag ?? []))];
      const [title, advice] = !tags.length ? ["The file has been removed", "Saving would create it again."]
        : isNew ? ["The name is taken", "Choose another name, or replace that topology with your draft."]
        : ["Saving would replace another text", "Copy what you need from it into your draft, and then choose which text to go on with."];
      element.replaceChildren(...(wanted ? [
        h("div", "bar", notice("waiting", title, advice), button("Go on with my draft", () => keep(conflicts))),
        ...tags.flatMap((tag) => compare(conflicts.filter(({ etag }) => etag === tag), conflicts, draft, isNew)),
      ] : []));
    },
  };
}
