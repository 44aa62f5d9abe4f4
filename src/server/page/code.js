// YAML in CodeMirror: one text to edit, or two side by side.
//
// Each lives in a shadow root. There CodeMirror adopts its style sheet, where in the document it would add a <style>
// element, which the content security policy forbids.

import { completeFromSchema } from "./completion.js";
import { h } from "./dom.js";
import * as cm from "./vendor/codemirror.js";

/** @typedef {{ line: number, column: number, message: string }} Mistake Lines and columns count from 1. */

const { EditorState, EditorView, tags } = cm;

const UNFOLDED_LINES = 15;

const COLOURS = cm.tagHighlighter([
  { tag: tags.propertyName, class: "token-name" },
  { tag: tags.string, class: "token-text" },
  { tag: [tags.number, tags.bool, tags.null, tags.labelName], class: "token-literal" },
  { tag: tags.comment, class: "token-comment" },
]);

const THEME = EditorView.theme({
  "&": { background: "var(--sunk)", color: "var(--ink)", height: "100%" },
  "&.cm-focused": { outline: "none" },
  "&.cm-focused .cm-gutters": { boxShadow: "inset 2px 0 var(--accent)" },
  ".cm-scroller": { font: "12.5px/20px var(--mono)", fontVariantLigatures: "none" },
  ".cm-content": { padding: "10px 0" },
  ".cm-gutters": { border: "0", background: "var(--sunk)", color: "var(--muted)" },
  ".cm-lineNumbers .cm-gutterElement": { minWidth: "44px", padding: "0 10px 0 4px" },
  ".cm-activeLineGutter": { background: "none", color: "var(--ink)" },
  ".cm-cursor": { borderColor: "var(--ink)" },
  ".cm-selectionBackground, &.cm-focused > .cm-scroller > .cm-selectionLayer .cm-selectionBackground": {
    background: "color-mix(in srgb, var(--accent) 25%, transparent)",
  },
  ".token-name": { color: "var(--accent)" },
  ".token-text": { color: "var(--green)" },
  ".token-literal": { color: "var(--violet)" },
  ".token-comment": { color: "var(--muted)" },
  // CodeMirror's own underline is a data: image, which the policy forbids too.
  ".cm-lintRange-error": { backgroundImage: "none", textDecoration: "wavy underline var(--red)", textDecorationSkipInk: "none" },
  ".cm-line:has(.cm-lintRange-error, .cm-lintPoint)": { background: "color-mix(in srgb, var(--red) 11%, transparent)" },
  ".cm-tooltip, .cm-panels": { border: "1px solid var(--line)", background: "var(--card)", color: "var(--ink)", fontSize: "13px" },
  ".cm-tooltip.cm-tooltip-autocomplete > ul": { font: "12.5px/20px var(--mono)" },
  ".cm-tooltip-autocomplete ul li[aria-selected]": { background: "var(--accent)", color: "var(--card)" },
  ".cm-button, .cm-textfield": { border: "1px solid var(--line)", background: "var(--card)", color: "inherit", fontSize: "12px" },
  ".cm-panel.cm-search [name=close]": { color: "inherit" },
  "&.cm-merge-a .cm-changedLine": { background: "color-mix(in srgb, var(--red) 13%, transparent)" },
  "&.cm-merge-b .cm-changedLine": { background: "color-mix(in srgb, var(--green) 13%, transparent)" },
  ".cm-collapsedLines": { background: "var(--page) !important", color: "var(--muted) !important" },
});

/** @type {(label: string) => import("@codemirror/state").Extension} */
const basics = (label) => [
  cm.lineNumbers(), cm.highlightSpecialChars(), cm.yaml(), cm.syntaxHighlighting(COLOURS), THEME,
  EditorState.tabSize.of(2), EditorView.lineWrapping, EditorView.contentAttributes.of({ "aria-label": label }),
];

/** Typing over coloured text would make Chromium keep the colour in a style attribute, which the policy refuses. */
const PLAIN_TYPING = EditorView.domEventHandlers({
  beforeinput({ inputType, data }, view) {
    if (inputType !== "insertText" || !data || view.state.selection.main.empty) return false;
    view.dispatch(view.state.replaceSelection(data), { userEvent: "input.type", scrollIntoView: true });
    return true;
  },
});

/** @type {(text: string) => string} The text as the editor holds it. */
export const withNewlines = (text) => text.replace(/\r\n?/g, "\n");

export class Code {
  element = h("div", "code");
  #view;

  /** @param {{ onEdit(): void, onSave(): void }} listeners `onEdit` is not called for `replace`. */
  constructor({ onEdit, onSave }) {
    const root = this.element.attachShadow({ mode: "open" });
    // Tab only accepts a completion, so that the keyboard can leave the text.
    const keys = [{ key: "Mod-s", run: () => (onSave(), true) }, { key: "Tab", run: cm.acceptCompletion }];
    const extensions = [
      basics("Definition"), PLAIN_TYPING, cm.history(), cm.drawSelection(), cm.highlightActiveLineGutter(), cm.indentOnInput(), cm.bracketMatching(),
      cm.search({ top: true }), cm.autocompletion({ override: [completeFromSchema], icons: false }),
      cm.keymap.of([...keys, ...cm.defaultKeymap, ...cm.historyKeymap, ...cm.searchKeymap]),
      EditorView.updateListener.of(({ transactions }) => transactions.some((it) => it.docChanged && !it.isUserEvent("load")) && onEdit()),
    ];
    this.#view = new EditorView({ root, parent: root, extensions });
  }

  /** @returns {string} */
  get text() {
    return this.#view.state.doc.toString();
  }

  /** @param {string} text Undo brings the old text back, unless there was none. */
  replace(text) {
    const { length } = this.#view.state.doc;
    if (withNewlines(text) === this.text) return;
    this.#view.dispatch({ changes: { from: 0, to: length, insert: text }, userEvent: "load", annotations: cm.Transaction.addToHistory.of(length > 0) });
  }

  /** @param {Mistake} [mistake] */
  mark(mistake) {
    const diagnostics = mistake ? [{ ...this.#wordAt(mistake), severity: /** @type {const} */ ("error"), message: mistake.message }] : [];
    this.#view.dispatch(cm.setDiagnostics(this.#view.state, diagnostics));
  }

  /** @param {Mistake} mistake */
  reveal(mistake) {
    const { from } = this.#wordAt(mistake);
    this.#view.dispatch({ selection: { anchor: from }, effects: EditorView.scrollIntoView(from, { y: "center" }) });
    this.#view.focus();
  }

  /** @type {() => void} */
  focus() {
    this.#view.focus();
  }

  /** @type {() => void} */
  close() {
    this.#view.destroy();
  }

  /** @type {(mistake: Mistake) => { from: number, to: number }} */
  #wordAt({ line, column }) {
    const { doc } = this.#view.state;
    const { from, text } = doc.line(Math.max(1, Math.min(line, doc.lines)));
    // The instance counts characters, and CodeMirror counts UTF-16 units.
    const start = [...text].slice(0, column - 1).join("").length;
    const word = /^(?:[\w.-]+|.?)/u.exec(text.slice(start))?.[0] ?? "";
    return { from: from + start, to: from + start + word.length };
  }
}

/**
 * Two texts that cannot be edited, with their differences marked.
 * @type {(left: { label: string, text: string, action: HTMLElement | false }, right: { label: string, text: string }) => { element: HTMLElement, close(): void }}
 */
export function sideBySide(left, right) {
  const host = h("div", "compared");
  const root = host.attachShadow({ mode: "open" });
  const side = (/** @type {typeof right} */ { label, text }) => ({ doc: text, extensions: [basics(label), EditorState.readOnly.of(true)] });
  // A long text folds its equal lines away, so that no difference is out of sight.
  const collapseUnchanged = left.text.split("\n").length > UNFOLDED_LINES ? { margin: 2, minSize: 3 } : undefined;
  const view = new cm.MergeView({ a: side(left), b: side(right), root, parent: root, collapseUnchanged });
  return { element: h("div", {}, h("div", "halves", h("div", {}, h("h4", {}, left.label), left.action), h("div", {}, h("h4", {}, right.label))), host), close: () => view.destroy() };
}
