// One topology: where it runs, its graph, and a tab for its tasks, records, state, file or history.

import { ApiError, call, explain, topologyPath } from "./api.js";
import { Cluster, linkTo } from "./cluster.js";
import { badge, counted, h, notice, patch } from "./dom.js";
import { editor } from "./editor.js";
import { Diagram, passedOver } from "./graph.js";
import { historyOf } from "./history.js";
import { lastRebuild, rebuildProgress } from "./rebuild.js";
import { stateBrowser, tap } from "./records.js";
import { grid, reasons, taskTables, troubles } from "./tasks.js";

/** @import { Change, Definition, Redrive, View } from "./types.js" */

const TABS = { tasks: "Tasks", tap: "Tap", state: "State", edit: "Edit", history: "History" };
/** @type {Record<string, (name: string) => string>} What to ask before an action is forced. */
const FORCING = {
  reset: (name) => `Empty the state of ${name} for good, though it cannot be built again in full?`,
  rebuild: (name) => `Replace the state of ${name} for good, by one that is built from only a part of its input?`,
  redrive: (name) => `Give up for good the dead letters of ${name} whose step is gone?`,
};

export class TopologyView {
  #name;
  #cluster = new Cluster();
  /** @type {Definition | undefined} */
  #definition;
  /** @type {Diagram | undefined} */
  #diagram;
  /** @type {string | undefined} Each instance's revision when the definition was read. */
  #revisions;
  #tab = "tasks";
  #detail = "";
  /** @type {View | undefined} */
  #panel;
  /** @type {ReturnType<typeof editor> | undefined} It outlives its tab, so that a draft does. */
  #editor;
  #isClosed = false;
  #parts = { title: h("div", "title"), outcome: h("div", { class: "notices", role: "status" }), rebuild: h("div", "notices pinned"), notices: h("div", "notices"), placement: h("section", "card"),
    graph: h("section", { class: "card canvas", "aria-label": "Graph" }), tabs: h("nav", { class: "tabs", "aria-label": "Details" }), panel: h("div") };

  /** @param {string} name */
  constructor(name) {
    this.#name = name;
    const { title, outcome, rebuild, notices, placement, graph, tabs, panel } = this.#parts;
    this.element = h("div", "stack", title, outcome, rebuild, placement, notices, graph, h("section", "card", tabs, panel));
  }

  /** @type {(tab: string, detail: string) => void} */
  open(tab, detail) {
    [this.#tab, this.#detail] = [Object.hasOwn(TABS, tab) ? tab : "tasks", detail];
    patch(this.#parts.tabs, Object.entries(TABS).map(([id, title]) => h("a", { href: linkTo(this.#name, id), "aria-current": id === this.#tab && "page" }, title)));
    this.#fillPanel();
    // An edit of comments alone leaves the revision as it is.
    if (tab === "edit") this.#revisions = undefined;
    if (detail) this.#parts.tabs.scrollIntoView({ block: "nearest" });
  }

  /** @param {Cluster} cluster */
  update(cluster) {
    this.#cluster = cluster;
    const topology = cluster.topologies.get(this.#name);
    const revisions = cluster.instances.map(({ instance }) => topology?.byInstance.get(instance)?.revision).join();
    if (revisions !== this.#revisions) this.#load(revisions);
    const { title, rebuild, notices, placement, graph } = this.#parts;
    const definition = this.#definition;
    patch(title,
      h("div", {}, h("h1", {}, this.#name, topology && badge(topology.state)), h("p", "muted", definition?.description)),
      h("dl", "facts", [["Revision", topology?.revisions.map((it) => it.slice(0, 8)).join(", ")], ["Rebalances", cluster.generation]]
        .map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value || "none")))),
      h("div", "actions", this.#actions(topology?.state)));
    patch(rebuild, topology && rebuildProgress(topology));
    patch(notices, topology && reasons(topology), topology && lastRebuild(topology), troubles(cluster, (file) => file === definition?.file), definition?.warnings.map((text) => notice("waiting", "Warning", text)));
    patch(placement, topology ? grid(cluster, [topology]) : h("p", "empty", "There is no such topology."));
    patch(graph, this.#diagram?.render(cluster, topology, graph.clientWidth, this.#tab === "tap" ? this.#detail : "") ?? h("p", "empty", "No instance has its definition."),
      topology && passedOver(topology));
    this.#panel?.update(cluster);
  }

  /** @type {() => boolean} */
  hasDraft() {
    return this.#editor?.hasDraft?.() ?? false;
  }

  /** @type {() => void} */
  close() {
    this.#isClosed = true;
    this.#panel?.close?.();
  }

  /** @type {(revisions: string) => Promise<void>} */
  async #load(revisions) {
    this.#revisions = revisions;
    const old = this.#definition;
    try {
      /** @type {Definition | undefined} */
      const definition = revisions.replaceAll(",", "") ? await call(topologyPath(this.#name), { all: true }) : undefined;
      if (this.#isClosed || revisions !== this.#revisions) return;
      this.#definition = definition;
      this.#diagram = definition && new Diagram(this.#name, definition.graph);
      if (definition) this.#editor?.follow(definition);
    } catch (error) {
      if (!(error instanceof ApiError)) this.#revisions = undefined;
      return;
    }
    const points = (/** @type {Definition | undefined} */ it) => it?.graph.nodes.map(({ id }) => id).join();
    const showsSteps = this.#tab === "tap" || this.#tab === "state";
    if ((!old && this.#tab !== "history") || (showsSteps && points(old) !== points(this.#definition))) this.#fillPanel();
    this.update(this.#cluster);
  }

  /** @type {() => void} */
  #fillPanel() {
    const [name, definition, element] = [this.#name, this.#definition, h("div")];
    this.#panel?.close?.();
    if (this.#tab === "history") this.#panel = historyOf(name, this.#detail);
    else if (!definition || this.#tab === "tasks") {
      this.#panel = { element, update: (cluster) => patch(element, taskTables(cluster, cluster.topologies.get(name))) };
    } else if (this.#tab === "edit") this.#panel = this.#editor ??= editor(definition);
    else this.#panel = (this.#tab === "tap" ? tap : stateBrowser)(definition, this.#detail);
    this.#parts.panel.replaceChildren(this.#panel.element);
    this.#panel.update(this.#cluster);
  }

  /** @type {(state?: string) => (HTMLElement | false)[]} */
  #actions(state) {
    /** @type {(label: string, action: string, question?: string) => HTMLElement} */
    const button = (label, action, question) => h("button", { class: question && "danger", onclick: () => (!question || confirm(question)) && this.#act(action) }, label);
    const name = this.#name;
    if (!state) return [];
    if (state === "removed") return [button("Purge", "purge", `Delete the state and progress of ${name} for good?`)];
    const isPaused = [...(this.#cluster.topologies.get(name)?.byInstance.values() ?? [])].some((it) => it.state === "paused");
    return [
      isPaused ? button("Resume", "resume") : button("Pause", "pause"),
      button("Restart", "restart"),
      !this.#cluster.topologies.get(name)?.rebuild && button("Rebuild", "rebuild", `Compute the state of ${name} again from its input, and write the rows that differ? It runs on meanwhile.`),
      Boolean(this.#definition?.dead_letters) && button("Redrive", "redrive", `Feed the dead letters of ${name} to it again?`),
      button("Reset", "reset", `Empty the state of ${name}, and read its input again from its start?`),
      button("Remove", "", `Delete the file of ${name} on every instance? Its state stays until it is purged.`),
      state === "failed" && button("Skip record", "skip", "Pass over the records at which tasks failed?"),
    ];
  }

  /** @type {(action: string, force?: true) => Promise<void>} With no action, it removes the topology. */
  async #act(action, force) {
    const { outcome } = this.#parts;
    try {
      if (action === "redrive") {
        patch(outcome, notice("starting", "Redriving", "This ends once the results are committed."));
        return patch(outcome, describeRedrive(await call(topologyPath(this.#name, action), { force }, { method: "POST" })));
      }
      /** @type {Change} */
      const change = await (action ? call(topologyPath(this.#name, action), { force }, { method: "POST" }) : call(topologyPath(this.#name), { all: true }, { method: "DELETE" }));
      patch(outcome, change.instances?.map(({ instance, error }) => error && notice("failed", `Not done on ${instance}`, error.message)));
    } catch (error) {
      const why = explain(error);
      const question = FORCING[action]?.(this.#name);
      const insist = () => confirm(question) && this.#act(action, true);
      const mayForce = question !== undefined && !force && why.includes("--force");
      patch(outcome, notice("failed", "Not done", why), mayForce && h("div", "actions", h("button", { class: "danger", onclick: insist }, `Force ${action}`)));
    }
  }
}

/** @type {(done: Redrive) => (HTMLElement | false)[]} */
function describeRedrive({ redriven, passed_over: passed, left }) {
  return [
    notice("running", `Redrove ${counted(redriven, "dead letter")}`, redriven ? "Any that failed again are new dead letters." : ""),
    passed > 0 && notice("removed", `Passed over ${counted(passed, "dead letter")}`, "A rebuild has read their records again."),
    ...left.map(({ count, cause }) => notice("waiting", `Left ${counted(count, "dead letter")}`, cause)),
  ];
}
