// Colours JSON and YAML, well enough to read. It splits text into spans and never changes it.

import { h } from "./dom.js";

const JSON_TOKENS = /(?<name>"(?:[^"\\]|\\.)*"(?=:))|(?<text>"(?:[^"\\]|\\.)*")|(?<literal>-?\d[\d.eE+-]*|true|false|null)|(?<gap>[,:])/g;
const YAML_TOKENS = /(?<comment>(?<=^|\s)#.*)|(?<name>(?<![\w.-])[\w.-]+(?=:(?:\s|$)))|(?<text>"[^"]*"|'[^']*')|(?<literal>(?<![\w.-])(?:\d[\w.]*|true|false|null)(?![\w-]))/g;
/** Longer text is shown plain. */
const MAX_CHARACTERS = 4000;

/** @type {(text: string, tokens: RegExp) => (HTMLElement | string)[]} */
function colour(text, tokens) {
  const parts = [];
  let end = 0;
  for (const match of text.length > MAX_CHARACTERS ? [] : text.matchAll(tokens)) {
    const kind = Object.entries(match.groups ?? {}).find(([, found]) => found)?.[0];
    parts.push(text.slice(end, match.index), h("span", `token-${kind}`, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

/** @type {(value: unknown) => HTMLElement} */
export const json = (value) => h("code", "json", colour(JSON.stringify(value) ?? "", JSON_TOKENS));

/** @type {(line: string) => (HTMLElement | string)[]} */
export const yaml = (line) => colour(line, YAML_TOKENS);
