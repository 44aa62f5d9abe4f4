// What a draft would write differently from the running version, on the latest real input.

import { call, explain, topologyPath } from "./api.js";
import { badge, counted, h, moment, notice, number, patch, prose, table, verbatim } from "./dom.js";

/** @import { Diff, Example, FailedRecord } from "./types.js" */

/** @type {[string, import("./api.js").Query][]} */
const RANGES = [["The last 10,000 records", { last: 10_000 }], ["The last 100 records", { last: 100 }], ["All records", { all: true }]];

/**
 * `show` with no draft hides it. `outdate` dims it until the next `show`, so that the page does not jump while one types.
 * @type {() => { element: HTMLElement, show(draft?: { name: string, text: string }): void, outdate(): void }}
 */
export function difference() {
  let [request, hasFailed] = [new AbortController(), false];
  /** @type {{ name: string, text: string } | undefined} */
  let draft;
  const range = h("select", { "aria-label": "Input to compare on", onchange: compare }, RANGES.map(([title]) => h("option", {}, title)));
  const result = h("div");
  const element = h("section", { class: "difference", "aria-label": "Difference", hidden: true }, h("div", "bar", h("h3", {}, "Difference on real data"), range), result);

  function outdate() {
    // The instance gives a diff up when its request ends, so that an old draft does not delay the new one.
    request.abort();
    result.setAttribute("aria-busy", "true");
  }

  async function compare() {
    outdate();
    const { signal } = (request = new AbortController());
    if (element.hidden) patch(result, h("p", "empty", "Running both versions…"));
    element.hidden = !draft;
    if (!draft) return;
    hasFailed = false;
    const shown = await call(topologyPath(draft.name, "diff"), RANGES[range.selectedIndex]?.[1], { method: "POST", body: draft.text, signal })
      .then(describe, (error) => {
        hasFailed = !signal.aborted;
        return h("div", "notices", notice("waiting", "Not compared", explain(error)));
      });
    if (signal.aborted) return;
    patch(result, shown);
    result.removeAttribute("aria-busy");
  }

  return {
    element,
    outdate,
    show(next) {
      if (next?.text === draft?.text && !request.signal.aborted && !hasFailed) return;
      draft = next;
      compare();
    },
  };
}

/** @type {(diff: Diff) => (HTMLElement | false)[]} */
function describe({ inputs, outputs, failures, notes }) {
  const read = Object.entries(inputs).map(([topic, { records, whole }]) => `${whole ? "all" : "the last"} ${counted(records, "record")} of \`${topic}\``);
  const count = (/** @type {number} */ value, /** @type {string} */ tone) => h("span", value ? `count ${tone}` : "muted", number(value));
  const totals = Object.entries(outputs).map(([topic, { rows, added, changed, dropped, same }]) =>
    [h("code", {}, topic), rows ? "rows" : "events", count(added, "added"), count(changed, "changed"), count(dropped, "dropped"), number(same)]);
  const examples = Object.entries(outputs).flatMap(([topic, output]) => output.examples.map((example) => exampleRow(topic, example)));
  const stops = failures.stops ? " Under `errors: fail`, the first one stops its task." : "";
  return [
    totals.length ? h("div", "totals", table(["Output", "Of", "#Added", "#Changed", "#Dropped", "#Same"], totals)) : h("p", "empty", "Neither version writes to a topic."),
    h("div", "notices",
      failures.count > 0 && notice("failed", `It would fail ${counted(failures.count, "time")}`, `The running version processes ${number(failures.new)} of those records.${stops}`),
      failures.fixed > 0 && notice("running", `It fixes ${counted(failures.fixed, "failure")}`),
      h("p", "muted", prose([read.length ? `Read ${read.join(", and ")}.` : "", ...notes.map((note) => `Note: ${note}.`)].join(" ")))),
    failures.examples.length > 0 && h("div", "records failures", table(["Fails at", "Key", "Cause and value"], failures.examples.map(failureRow))),
    examples.length > 0 && h("div", "records examples", table(["Example", "Output", "From", "Key", "Fields"], examples)),
  ];
}

/** @type {(topic: string, example: Example) => (HTMLElement | HTMLElement[])[]} */
function exampleRow(topic, { change, key, time, input, fields }) {
  const lines = fields.map((it) => h("div", {}, h("code", {}, h("span", "token-name", it.field), " ", it.old !== null && h("del", {}, it.old), it.old !== null && it.new !== null && " ", it.new !== null && h("ins", {}, it.new))));
  return [badge(change), h("code", {}, topic), h("code", "muted", input ?? (time !== null && moment(time))), verbatim(key), lines];
}

/** @type {(failed: FailedRecord) => (HTMLElement | HTMLElement[])[]} */
const failureRow = ({ input, key, message, value }) => [h("code", {}, input ?? "after a repartition"), verbatim(key), [h("div", {}, prose(message)), h("code", "muted", value)]];
