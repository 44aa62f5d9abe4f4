// A topology's last revisions, each with its text, and going back to one.

import { may } from "./access.js";
import { linkTo } from "./address.js";
import { call, explain, isUnanswered, topologyPath } from "./api.js";
import { ask, button } from "./controls.js";
import { h, moment, notice, patch, table } from "./dom.js";
import { yaml } from "./highlight.js";
import { describeChange, describePlan } from "./plan.js";

/** @import { Change, Plan, Revision, View } from "./types.js" */

/** A revision is recorded a moment after status shows it, so the list is read on a timer. */
const REFRESH_MS = 2000;
const PATIENCE_MS = 30_000;
/** @type {Record<string, string>} */
const CHANNELS = { file: "a file", api: "the API", library: "the library" };

/** @type {(name: string, chosen: string) => View} `chosen` is the number of the revision to show, or else it is the newest. */
export function historyOf(name, chosen) {
  const [list, shown, outcome] = [h("div", "revisions"), h("div"), h("div", { class: "notices padded", role: "status" })];
  /** @type {Revision[]} */
  let entries = [];
  /** @type {{ plan?: Plan, trouble?: string }} What rolling back to the chosen revision would do. */
  let verdict = {};
  let [readAt, newest, isBusy] = [-Infinity, -1, false];
  const selected = () => entries.find(({ number }) => String(number) === chosen) ?? entries[0];

  async function read() {
    readAt = performance.now();
    try {
      /** @type {{ revisions: Revision[] }} */
      const brief = await call(topologyPath(name, "history"));
      if ((brief.revisions[0]?.number ?? 0) === newest) return;
      entries = may("edit") ? (await call(topologyPath(name, "history"), { diff: true })).revisions : brief.revisions;
      [newest, verdict] = [entries[0]?.number ?? 0, {}];
    } catch (error) {
      if (!entries.length) patch(list, h("p", "empty", explain(error)));
      return;
    }
    render();
    const entry = selected();
    if (!entry || entry === entries[0] || !may("edit")) return;
    verdict = await call(topologyPath(name, "rollback"), { revision: entry.number, dry_run: true }, { method: "POST" })
      .then((plan) => ({ plan }), (error) => {
        // The next read asks again.
        if (isUnanswered(error)) newest = -1;
        return { trouble: explain(error) };
      });
    render();
  }

  /** @param {Revision} entry */
  async function rollBack({ number }) {
    if (!await ask(`Roll \`${name}\` back to revision ${number}?`, "Roll back", "Its text replaces the file on every instance, whatever that file holds now.")) return;
    isBusy = true;
    render();
    try {
      /** @type {Change} */
      const change = await call(topologyPath(name, "rollback"), { revision: number }, { method: "POST", signal: AbortSignal.timeout(PATIENCE_MS) });
      patch(outcome, describeChange(change));
    } catch (error) {
      patch(outcome, notice("failed", "Not rolled back", explain(error)));
    }
    isBusy = false;
    render();
    await read();
  }

  function render() {
    const entry = selected();
    if (!entry) return patch(list, h("p", "empty", "No revision has been recorded yet."));
    const row = (/** @type {Revision} */ it) => [
      may("edit") ? h("a", { href: linkTo(name, "history", String(it.number)), "aria-current": it === entry && "true" }, `Revision ${it.number}`) : `Revision ${it.number}`,
      h("code", {}, it.revision.slice(0, 8)), moment(it.time), `${CHANNELS[it.via] ?? it.via}${it.has_token ? ", with a token" : ""}`, it.instance,
      Object.entries(it.offsets).map(([topic, offsets]) => `${topic}: ${offsets.map((offset) => offset ?? "-").join(" ")}`).join("; "),
    ];
    patch(list, table(["Number", "Digest", "Arrived", "Through", "At", "From offsets"], entries.map(row)));
    if (!may("edit")) return;
    const { plan, trouble } = verdict;
    const side = entry === entries[0] ? [h("p", "muted", "This is the newest revision. Choose an earlier one to roll back to it.")] : [
      h("h3", {}, "Plan"),
      h("div", "notices", trouble && notice("failed", "Cannot be rolled back", trouble), plan && describePlan(plan)),
      h("div", "actions", button("Roll back", () => rollBack(entry), { kind: "primary", busy: isBusy, blocked: !plan || Boolean(plan.refusal) })),
    ];
    patch(shown, h("div", "editor", h("div", { class: "sheet", tabindex: 0, role: "region", "aria-label": `Text of revision ${entry.number}` }, text(entry, entry === entries.at(-1))), h("div", "side", side)));
  }

  return {
    element: h("div", {}, list, outcome, shown),
    update() {
      if (performance.now() - readAt >= REFRESH_MS) read();
    },
  };
}

/** @type {(entry: Revision, isOldest: boolean) => HTMLElement} The whole text, with the lines that this revision added and removed. */
function text({ text: whole, diff }, isOldest) {
  if (whole === undefined) return h("p", "empty", "Its text was too long to keep.");
  const [added, removed] = [new Set(), /** @type {Map<number, string[]>} */ (new Map())];
  let at = -1;
  for (const line of isOldest ? [] : diff?.split("\n") ?? []) {
    const hunk = /^@@ -\S+ \+(\d+)/.exec(line);
    if (hunk) at = Math.max(0, Number(hunk[1]) - 1);
    else if (at < 0) continue;
    else if (line.startsWith("-")) removed.set(at, [...removed.get(at) ?? [], line.slice(1)]);
    else if (line.startsWith("+")) added.add(at++);
    else if (line.startsWith(" ")) at++;
  }
  const lines = whole.replace(/\r?\n$/, "").split(/\r?\n/);
  const gone = (/** @type {number} */ before) => (removed.get(before) ?? []).map((line) => h("div", "gone", h("del", {}, line)));
  return h("div", "layers", h("pre", {}, lines.flatMap((line, number) => [...gone(number), h("div", added.has(number) ? "fresh" : "", yaml(line))]), gone(lines.length)));
}
