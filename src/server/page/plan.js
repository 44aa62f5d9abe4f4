// What saving a definition would do, and what it did.

import { badge, h, notice, prose } from "./dom.js";

/** @import { Change, Plan } from "./types.js" */

/** @type {Record<string, string>} */
const CASES = {
  events: "It changes nothing that is stored.",
  before_state: "It changes which events reach a stateful step, or adds such a step.",
  rows: "It changes a step on rows, or an output of rows.",
  stored: "It changes what a stateful step stores.",
  removal: "It removes a stateful step.",
  return: "It brings back a step whose state was kept.",
};
/** @type {Record<string, string>} */
const OUTCOMES = { unparked: "started its parked tasks, with no rebalance", rebalanced: "saved, with one rebalance", updated: "swapped in place, with no rebalance", unchanged: "saved; it behaves as before", pending: "saved; it takes effect with the next rebalance" };

/** @type {(names: string[]) => string} */
const listed = (names) => names.map((name) => `\`${name}\``).join(", ");

/** @type {(plan: Plan) => (HTMLElement | false)[]} */
export function describePlan({ refusal, changes_nothing: isSame, rebalances, rebuilds, cases, reads, publishes, renames, steps, drains, warnings }) {
  const rebuild = [
    reads.length ? `It reads ${listed(reads)} again, while the running version goes on.` : "It needs only the stored rows, and reads no input again.",
    publishes.length ? `Then only the rows that differ are written to ${listed(publishes)}.` : "",
  ];
  const headline = refusal ? notice("failed", "It would be refused", refusal)
    : isSame ? notice("removed", "No change", "It behaves exactly as the file that this instance has.")
    : rebuilds ? notice("rebuilding", "A rebuild", rebuild.join(" "))
    : rebalances ? notice("starting", "One rebalance", "Its layout is new, so its tasks are placed anew.")
    : notice("running", "No rebalance", "It takes effect in place.");
  const kinds = [...cases.flatMap((kind) => CASES[kind] ?? []), ...(renames ? [`It takes over the state and progress of \`${renames}\`.`] : [])];
  return [
    headline,
    !isSame && kinds.length > 0 && h("small", "muted", prose(kinds.join(" "))),
    !isSame && steps.length > 0 && h("ul", "fates", steps.map(({ id, fate, reason }) => h("li", {}, badge(fate), h("code", {}, id), h("small", "muted", prose(reason ?? ""))))),
    ...drains.map((id) => notice("starting", "Drained first", `The repartition topic of ${id}.`)),
    ...warnings.map((text) => notice("waiting", "Warning", text)),
  ];
}

/** @type {(plan: Plan) => boolean} Whether the plan holds something that should be read before saving. */
export const needsReading = ({ rebuilds, warnings, steps }) => rebuilds || warnings.length > 0 || steps.some(({ fate }) => fate === "lost");

/** @type {(change: Change) => HTMLElement[]} */
export function describeChange({ instances, outcome, error, waits_for: late = [] }) {
  const each = instances ?? [{ instance: "This instance", outcome, error }];
  const told = each.map((on) => notice(on.error ? "failed" : "running", on.instance, on.error?.message ?? OUTCOMES[on.outcome ?? ""] ?? on.outcome ?? ""));
  return late.length ? [...told, notice("waiting", "Not in effect yet", `The rebalance waits for ${listed(late)}.`)] : told;
}
