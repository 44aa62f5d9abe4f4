// The buttons that steer a topology, and what came of the last press.

import { may } from "./access.js";
import { call, explain, hasCode, isUnanswered, topologyPath } from "./api.js";
import { ask, button } from "./controls.js";
import { counted, h, notice, number, table } from "./dom.js";

/** @import { Query } from "./api.js" */
/** @import { Topology } from "./cluster.js" */
/** @import { Change, Definition, Redrive, ResetPlan } from "./types.js" */
/** @typedef {(HTMLElement | false)[]} Parts */

const OUTCOME_MS = 20_000;
/** A button stays busy for at least this long, so that a key that is pressed twice acts once. */
const LEAST_BUSY_MS = 500;
/** A redrive answers within 60 s, and a run of skips within 30 s. */
const PATIENCE_MS = 70_000;
/** @type {Record<string, (name: string) => string>} What to ask before an action is forced. */
const FORCING = {
  rebuild: (name) => `Replace the state of \`${name}\` for good, by one that is built from only a part of its input?`,
  redrive: (name) => `Give up for good the dead letters of \`${name}\` whose step is gone?`,
};

export class Steering {
  #name;
  #onChange;
  /** @type {{ label: string, endsAfter: number } | undefined} The button that is busy, until a status from after `endsAfter` is shown. */
  #busy;
  /** @type {{ render(): Parts, until: number, isSetback: boolean } | undefined} */
  #outcome;
  #situation = "";

  /**
   * @param {string} name
   * @param {() => void} onChange asks to be drawn again, and for a new status
   */
  constructor(name, onChange) {
    this.#name = name;
    this.#onChange = onChange;
  }

  /** @type {(topology: Topology | undefined, askedAt: number) => void} Ends what a status that was asked for at `askedAt` outdates. */
  observe(topology, askedAt) {
    if (this.#busy && askedAt > this.#busy.endsAfter) this.#busy = undefined;
    const situation = JSON.stringify([topology?.state, topology?.paused, topology?.revisions, topology?.error]);
    const isOutdated = this.#outcome && (performance.now() > this.#outcome.until || (this.#outcome.isSetback && situation !== this.#situation));
    if (isOutdated) this.#outcome = undefined;
    this.#situation = situation;
  }

  /** @type {() => Parts} */
  outcome() {
    const dismiss = () => {
      this.#outcome = undefined;
      this.#onChange();
    };
    return this.#outcome ? [h("div", "notices", this.#outcome.render()), button("Dismiss", dismiss, { kind: "plain" })] : [];
  }

  /** @type {(topology: Topology | undefined, definition: Definition | undefined) => Parts} */
  buttons(topology, definition) {
    const name = `\`${this.#name}\``;
    if (!topology || !may("steer")) return [];
    if (topology.state === "removed") return [this.#button("Purge", () => this.#confirm("Purge", "purge", `Delete the state and progress of ${name} for good?`))];
    // The button keeps its meaning while it is busy, whatever the status says meanwhile.
    const toggle = ["Pause", "Resume"].find((label) => label === this.#busy?.label) ?? (topology.paused ? "Resume" : "Pause");
    return [
      this.#button(toggle, () => this.#send(toggle, toggle.toLowerCase())),
      this.#button("Restart", () => this.#send("Restart", "restart")),
      !topology.rebuild && this.#button("Rebuild", () => this.#confirm("Rebuild", "rebuild", `Compute the state of ${name} again from its input?`, "It runs on meanwhile. Only the rows that differ are written.")),
      Boolean(definition?.dead_letters) && this.#button("Redrive", () => this.#confirm("Redrive", "redrive", `Feed the dead letters of ${name} to it again?`)),
      this.#button("Reset", () => this.#reset()),
      may("edit") && this.#button("Remove", () => this.#confirm("Remove", "", `Delete the file of ${name} on every instance?`, "Its state stays until it is purged.")),
    ];
  }

  /** @type {() => Parts} What can be done about a failed task. */
  remedies() {
    const run = "Each failed task passes over records until one succeeds or its input ends, for at most 30 s. No flow gets those records.";
    return may("steer") ? [
      this.#button("Skip record", () => this.#confirm("Skip record", "skip", "Pass over the record at which each task failed?", "No flow gets it.")),
      this.#button("Skip while failing", () => this.#confirm("Skip while failing", "skip", "Pass over a run of bad records?", run, { while_failing: true })),
    ] : [];
  }

  /** @type {(label: string, act: () => unknown) => HTMLElement} */
  #button(label, act) {
    return button(label, () => !this.#busy && act(), { busy: this.#busy?.label === label, blocked: this.#busy !== undefined });
  }

  /** @type {(label: string, action: string, question: string, detail?: string, query?: Query) => Promise<void>} */
  async #confirm(label, action, question, detail = "", query = {}) {
    if (await ask(question, query.force ? `Force ${action}` : label, detail)) await this.#send(label, action, query);
  }

  /** @type {() => Promise<void>} */
  async #reset() {
    /** @type {ResetPlan | undefined} */
    const plan = await this.#request("Reset", "reset", { dry_run: true });
    if (!plan) return;
    const inputs = plan.inputs.map(({ topic, again, passed_over: passed }) => [h("code", {}, topic), number(again), number(passed)]);
    const outputs = plan.outputs.map(({ topic, rows }) => [h("code", {}, topic), rows ? "Every row, with partial results until it has caught up" : "Every event, so its readers get each twice"]);
    const isAgreed = await ask(`Reset \`${this.#name}\`?`, plan.refusal ? "Force reset" : "Reset", plan.refusal && notice("failed", "It loses state for good", plan.refusal), plan.summary,
      inputs.length > 0 && table(["Input", "#Read again", "#Never read"], inputs),
      outputs.length > 0 && plan.inputs.some(({ again }) => again > 0) && table(["Output", "Written again"], outputs));
    if (isAgreed) await this.#send("Reset", "reset", { force: plan.refusal ? true : undefined });
  }

  /** @type {(label: string, action: string, query?: Query) => Promise<void>} With no action, it removes the topology. */
  async #send(label, action, query = {}) {
    /** @type {Change & Redrive | undefined} */
    const done = await this.#request(label, action, query);
    const failed = done?.instances?.filter(({ error }) => error) ?? [];
    if (failed.length) this.#tell(() => failed.map(({ instance, error }) => notice("failed", `Not done on ${instance}`, error?.message)));
    else if (done && action === "redrive") this.#tell(() => describeRedrive(done));
    else if (done && query.while_failing) this.#tell(() => [notice("running", `Skipped ${counted(done.skipped ?? 0, "record")}`)]);
  }

  /** @type {(label: string, action: string, query: Query) => Promise<any>} Gives nothing if it fails, and then tells why. */
  async #request(label, action, query) {
    const busy = { label, endsAfter: Infinity };
    [this.#busy, this.#outcome] = [busy, undefined];
    this.#onChange();
    const least = new Promise((resolve) => setTimeout(resolve, query.dry_run ? 0 : LEAST_BUSY_MS));
    const signal = AbortSignal.timeout(PATIENCE_MS);
    try {
      return await (action ? call(topologyPath(this.#name, action), query, { method: "POST", signal }) : call(topologyPath(this.#name), { all: true }, { method: "DELETE", signal }));
    } catch (error) {
      const [why, question] = [explain(error), FORCING[action]?.(this.#name)];
      const mayForce = question !== undefined && !query.force && why.includes("--force");
      const force = () => mayForce && button(`Force ${action}`, () => this.#confirm(label, action, question, why, { force: true }));
      // Such a request may still take effect.
      const isOpen = !query.dry_run && (isUnanswered(error) || hasCode(error, "unavailable"));
      this.#tell(() => [notice(isOpen ? "waiting" : "failed", `${label}: ${isOpen ? "not confirmed" : "not done"}`, why, force())], true);
      return undefined;
    } finally {
      await least;
      busy.endsAfter = performance.now();
      if (query.dry_run) this.#busy = undefined;
      this.#onChange();
    }
  }

  /** @type {(render: () => Parts, isSetback?: boolean) => void} A setback is told only while the topology stays as it was. */
  #tell(render, isSetback = false) {
    this.#outcome = { render, until: performance.now() + OUTCOME_MS, isSetback };
    this.#onChange();
  }
}

/** @type {(done: Redrive) => Parts} */
function describeRedrive({ redriven, passed_over: passed, left }) {
  return [
    notice("running", `Redrove ${counted(redriven, "dead letter")}`, redriven ? "Any that failed again are new dead letters." : ""),
    passed > 0 && notice("removed", `Passed over ${counted(passed, "dead letter")}`, "A rebuild has read their records again."),
    ...left.map(({ count, cause }) => notice("waiting", `Left ${counted(count, "dead letter")}`, cause)),
  ];
}
