// Completes keys and values in the editor, from the JSON Schema of a topology file.

import { call } from "./api.js";
import { yamlLanguage } from "./vendor/codemirror.js";

/** @import { Completion, CompletionContext, CompletionResult } from "@codemirror/autocomplete" */
/** @import { SyntaxNode } from "@lezer/common" */
/** @import { Schema } from "./types.js" */
/** @typedef {(string | null)[]} Path The keys that lead to a place. `null` stands for an item of a list. */

/** Stands for the word that is being typed, which may be empty, so that the parser has something to place. */
const PLACEHOLDER = "x";

/** @type {Schema | undefined} */
let loaded;

/** @type {(context: CompletionContext) => Promise<CompletionResult | null>} */
export async function completeFromSchema(context) {
  const from = context.matchBefore(/[\w-]*/)?.from ?? context.pos;
  const typed = context.state.sliceDoc(from, context.pos);
  // A lone dash begins an item of a list, and is no word.
  if (!/^\w/.test(typed) && (typed || !context.explicit)) return null;
  const place = placeAfter(context.state.sliceDoc(0, from));
  const root = (loaded ??= await call("v1/schema").catch(() => undefined));
  if (!place || !root) return null;

  let schemas = alternatives(root, root);
  for (const key of place.path) schemas = schemas.flatMap((schema) => alternatives(root, child(schema, key)));
  const hasColon = /^[\w-]*\s*:/.test(context.state.sliceDoc(context.pos, context.state.doc.lineAt(context.pos).to));
  const options = [
    ...(place.mayBeKey ? schemas.flatMap((schema) => keysOf(root, schema, hasColon)).filter(({ label }) => !place.taken.includes(label)) : []),
    ...(place.mayBeValue ? schemas.flatMap(valuesOf) : []),
  ];
  return { from, options: options.filter(({ label }, at) => options.findIndex((it) => it.label === label) === at), validFor: /^\w[\w-]*$/ };
}

/**
 * Where a word that follows `before` would be. Only the text before it is parsed, since the rest may not fit it yet.
 * @type {(before: string) => { path: Path, mayBeKey: boolean, mayBeValue: boolean, taken: string[] } | undefined}
 */
function placeAfter(before) {
  const isValue = /:[ \t]+$/.test(before);
  const text = before + PLACEHOLDER + (isValue ? "" : ": ");
  const word = yamlLanguage.parser.parse(text).resolveInner(before.length, 1);
  // Otherwise it is in a comment, a quoted text, or the middle of an expression.
  if (word.name !== "Literal" || word.from !== before.length) return undefined;
  const keyOf = (/** @type {SyntaxNode} */ pair) => text.slice(pair.firstChild?.from, pair.firstChild?.to).replace(/^["']|["']$/g, "");
  const own = word.parent?.name === "Key" ? word.parent.parent : null;
  /** @type {Path} */
  const path = [];
  for (let node = (own ?? word).parent; node; node = node.parent) {
    if (node.name === "Pair") path.unshift(keyOf(node));
    else if (node.name === "Item") path.unshift(null);
  }
  const taken = own?.parent?.getChildren("Pair").slice(0, -1).map(keyOf) ?? [];
  return { path, mayBeKey: !isValue, mayBeValue: isValue || (path.at(-1) === null && !taken.length), taken };
}

/** @type {(root: Schema, schema?: Schema | boolean) => Schema[]} `schema`, and all that it refers to or allows. */
function alternatives(root, schema) {
  if (typeof schema !== "object") return [];
  const referred = schema.$ref ? [root.definitions?.[schema.$ref.replace("#/definitions/", "")]] : [];
  return [schema, ...[...referred, ...(schema.allOf ?? []), ...(schema.anyOf ?? [])].flatMap((it) => alternatives(root, it))];
}

/** @type {(schema: Schema, key: string | null) => Schema | boolean | undefined} */
function child({ items, properties = {}, additionalProperties }, key) {
  if (key === null) return items;
  return Object.hasOwn(properties, key) ? properties[key] : additionalProperties;
}

/** @type {(root: Schema, schema: Schema, hasColon: boolean) => Completion[]} */
function keysOf(root, { properties = {}, required = [] }, hasColon) {
  return Object.entries(properties).map(([label, schema]) => ({
    label,
    apply: hasColon ? label : `${label}: `,
    info: alternatives(root, schema).find(({ description }) => description)?.description,
    boost: required.includes(label) ? 1 : 0,
  }));
}

/** @type {(schema: Schema) => Completion[]} */
function valuesOf(schema) {
  return [...(schema.enum ?? []), schema.const, ...(schema.examples ?? [])].filter((it) => typeof it === "string").map((label) => ({ label }));
}
