// A rebuild's progress, and what the last one did.

import { counted, duration, h, notice, prose } from "./dom.js";

/** @import { Topology } from "./cluster.js" */
/** @import { RebuildOutcome } from "./types.js" */

/** @type {Record<string, string>} */
const PHASES = {
  building: "The new version reads the input again, while the old one goes on writing.",
  switching: "The new version takes over from the old one.",
  rederiving: "The stored rows go through the new steps.",
  publishing: "The rows that differ are being written.",
  retiring: "The new version is about to write to its outputs directly.",
};

/** @type {(topology: Topology) => HTMLElement | false} */
export function rebuildProgress({ rebuild, byInstance }) {
  if (!rebuild) return false;
  const { phase, done, seconds_left: seconds, steps, reason } = rebuild;
  const errors = [...byInstance].flatMap(([instance, status]) => (status.rebuild?.error ? [notice("failed", `The new version has failed on ${instance}`, status.rebuild.error)] : []));
  const left = seconds === null || errors.length || reason ? "" : ` · ${duration(seconds)} left`;
  return h("section", { class: "card rebuild", "aria-label": "Rebuild" },
    h("div", "heading", h("h2", {}, prose(`Rebuilding ${steps.map((id) => `\`${id}\``).join(", ") || "the rows"}`)), h("span", "badge rebuilding", phase), h("span", "progress", `${Math.floor(done * 100)}%${left}`)),
    h("progress", { value: done, "aria-label": `Progress of ${phase}` }),
    h("p", "muted", PHASES[phase]),
    h("div", "notices", errors, reason && !errors.length && notice("waiting", "Held up", reason)));
}

/** @type {(topology: Topology) => HTMLElement | false} */
export function lastRebuild({ rebuild, byInstance }) {
  const last = [...byInstance.values()].flatMap((status) => status.last_rebuild ?? []).sort((a, b) => b.build - a.build)[0];
  return !rebuild && last !== undefined && notice(last.rows_left || last.new_failures ? "waiting" : "removed", "The last rebuild", summary(last));
}

/** @type {(outcome: RebuildOutcome) => string} */
function summary({ rows_written: written, rows_deleted: deleted, rows_left: left, new_failures: failures }) {
  return [
    `wrote ${counted(written, "row")}, and deleted ${counted(deleted, "row")}.`,
    left ? `It left ${counted(left, "row")} that another writer may have written.` : "",
    failures ? `It failed on ${counted(failures, "past record")}.` : "",
  ].join(" ");
}
