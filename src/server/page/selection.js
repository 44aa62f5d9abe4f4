// Which topologies the overview lists, and in what order.

import { FIGURES } from "./figures.js";

/** @import { Topology } from "./cluster.js" */

const COMPARISON = /^([a-z]+)([<>]=?)(-?\d+(?:\.\d+)?)([a-z%]*)$/;
/** @type {Record<string, Record<string, number>>} The units that a figure takes in a filter. */
const UNITS = {
  behind: { "": 1, s: 1, m: 60, min: 60, h: 3600, d: 86_400 },
  size: { "": 1, b: 1, kb: 1e3, mb: 1e6, gb: 1e9, kib: 2 ** 10, mib: 2 ** 20, gib: 2 ** 30 },
  share: { "": 0.01, "%": 0.01 },
};
/** @type {Record<string, number>} */
const COUNT_UNITS = { "": 1, k: 1e3, m: 1e6 };
/** From the worst. */
const CONCERNS = ["failed", "stuck", "rejected", "lagging"];

/**
 * Every word must fit: part of a name, a state, or a comparison such as `lag>1000`.
 * @type {(text: string) => { fits(topology: Topology): boolean, complaint: string }}
 */
export function parseFilter(text) {
  let complaint = "";
  const words = text.toLowerCase().replace(/\s*([<>]=?)\s*/g, "$1").split(/\s+/).filter(Boolean);
  /** @type {((topology: Topology) => boolean)[]} */
  const tests = words.map((word) => {
    if (!/[<>]/.test(word)) return ({ name, words: states, holdUp }) => name.toLowerCase().includes(word) || states.includes(word) || (word === "held" && holdUp !== "");
    const [, id = "", sign = "", amount = "", unit = ""] = COMPARISON.exec(word) ?? [];
    const figure = FIGURES.find((it) => it.id === id);
    const bound = figure ? Number(amount) * ((UNITS[id] ?? COUNT_UNITS)[unit] ?? NaN) : NaN;
    if (!figure || Number.isNaN(bound)) {
      complaint = `\`${word}\` is no comparison. Write one such as \`lag>1000\` or \`behind>5m\`, with ${FIGURES.map((it) => it.id).join(", ")}.`;
      return () => false;
    }
    return ({ measures: { [figure.field]: value } }) => (value === bound ? sign.endsWith("=") : value > bound === sign.startsWith(">"));
  });
  return { fits: (topology) => tests.every((test) => test(topology)), complaint };
}

/** @type {(topology: Topology) => number} Lower if it needs attention more. It changes seldom, so rows stay where they are. */
function urgency({ attention, isBusy, holdUp, state }) {
  const worst = CONCERNS.indexOf(attention?.kind ?? "");
  return worst >= 0 ? worst : CONCERNS.length + (isBusy ? 0 : holdUp ? 1 : state === "removed" ? 3 : 2);
}

/** @type {(order: string) => (a: Topology, b: Topology) => number} `order` is `name`, a figure or empty, with `-` before it to reverse. */
export function comparator(order) {
  const [sign, id] = order.startsWith("-") ? [-1, order.slice(1)] : [1, order];
  const field = FIGURES.find((it) => it.id === id)?.field;
  const byName = (/** @type {Topology} */ a, /** @type {Topology} */ b) => (a.name < b.name ? -1 : 1);
  if (field) return (a, b) => sign * (b.measures[field] - a.measures[field]) || byName(a, b);
  if (id === "name") return (a, b) => sign * byName(a, b);
  const waited = (/** @type {Topology} */ it) => (it.isLagging ? it.measures.lag_seconds : 0);
  return (a, b) => sign * (urgency(a) - urgency(b) || waited(b) - waited(a)) || byName(a, b);
}
