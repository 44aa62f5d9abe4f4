// One topology: what is wrong with it, its buttons, and a tab for its status, records, state, file or history.

import { may } from "./access.js";
import { lastAt, linkTo } from "./address.js";
import { call, topologyPath } from "./api.js";
import { failures, reasons } from "./attention.js";
import { Cluster } from "./cluster.js";
import { badge, h, notice, patch } from "./dom.js";
import { Editor } from "./editor.js";
import { Charts, FIGURES, emphasis } from "./figures.js";
import { Diagram, passedOver } from "./graph.js";
import { historyOf } from "./history.js";
import { lastRebuild, rebuildProgress } from "./rebuild.js";
import { stateBrowser, tap } from "./records.js";
import { Steering } from "./steering.js";
import { placement, taskTables } from "./tasks.js";

/** @import { Definition, Role, View } from "./types.js" */

/** @type {{ id: string, title: string, role: Role }[]} */
const TABS = [
  { id: "", title: "Status", role: "read" },
  { id: "tap", title: "Tap", role: "steer" },
  { id: "state", title: "State", role: "steer" },
  { id: "edit", title: "Edit", role: "edit" },
  { id: "history", title: "History", role: "read" },
];

export class TopologyView {
  #name;
  #steering;
  #charts;
  #cluster = new Cluster();
  /** @type {Definition | undefined} The last one that was read. It stays while an instance restarts. */
  #definition;
  /** @type {Diagram | undefined} */
  #diagram;
  /** @type {string | undefined} The instances and their revisions when the definition was read. */
  #revisions;
  #tab = "";
  /** @type {(View & { tapped?(): string }) | undefined} */
  #panel;
  /** @type {Editor | undefined} It outlives its tab, and so does its undo history. */
  #editor;
  #isClosed = false;
  #parts = {
    title: h("div", "title"), failure: h("div", "notices"), notices: h("div", "notices"), outcome: h("div", { class: "outcome", role: "status" }),
    tabs: h("nav", { class: "tabs", "aria-label": "Views of the topology" }), graph: h("section", { class: "card canvas", "aria-label": "Graph" }), panel: h("div", "stack"),
  };

  /**
   * @param {string} name
   * @param {() => void} refresh asks for a new status
   */
  constructor(name, refresh) {
    this.#name = name;
    this.#charts = new Charts(name);
    this.#steering = new Steering(name, () => {
      if (this.#isClosed) return;
      this.#drawTop();
      refresh();
    });
    const { title, failure, outcome, notices, tabs, panel } = this.#parts;
    // The failure comes first, so that no other notice moves it out of sight.
    this.element = h("div", "stack", title, failure, outcome, notices, tabs, panel);
  }

  /** @type {(tab: string, detail: string) => void} */
  open(tab, detail) {
    this.#tab = TABS.some(({ id, role }) => id === tab && may(role)) ? tab : "";
    if (this.#tab === "edit" && detail) this.#closeEditor();
    this.#fillPanel(detail);
  }

  /** @param {Cluster} cluster */
  update(cluster) {
    this.#cluster = cluster;
    const topology = cluster.topologies.get(this.#name);
    const revisions = `${cluster.lives} ${[...(topology?.byInstance ?? [])].map(([instance, { revision }]) => `${instance} ${revision}`)}`;
    if (revisions !== this.#revisions && topology?.revisions.length) this.#load(revisions);
    this.#steering.observe(topology, cluster.askedAt);
    this.#drawTop();
    const { graph } = this.#parts;
    if (graph.isConnected) {
      const room = { width: graph.clientWidth, height: parseFloat(getComputedStyle(graph).maxHeight) - 2 };
      patch(graph, this.#diagram?.render(cluster, topology, room, this.#panel?.tapped?.() ?? "") ?? h("p", "empty", "No instance has its definition."), topology && passedOver(topology));
    }
    this.#panel?.update(cluster);
  }

  /** @type {() => boolean} */
  isAtRisk() {
    return this.#editor?.isAtRisk() ?? false;
  }

  /** @type {() => void} */
  close() {
    this.#isClosed = true;
    this.#panel?.close?.();
    this.#closeEditor();
  }

  /** @type {() => void} */
  #closeEditor() {
    this.#editor?.close();
    this.#editor = undefined;
  }

  /** @type {() => void} What is above every tab. */
  #drawTop() {
    const [name, cluster, definition, steering] = [this.#name, this.#cluster, this.#definition, this.#steering];
    const { title, failure, outcome, notices, tabs } = this.#parts;
    const topology = cluster.topologies.get(name);
    patch(title,
      h("div", {}, h("h1", {}, name, topology?.words.map(badge)), h("p", "muted", definition?.description)),
      h("dl", "facts", [["Revision", topology?.revisions.map((it) => it.slice(0, 8)).join(", ")], ["Rebalances", cluster.generation]]
        .map(([fact, value]) => h("div", {}, h("dt", {}, fact), h("dd", {}, value || "none")))),
      h("div", "actions", steering.buttons(topology, definition)));
    patch(failure, topology && failures(topology, steering.remedies()));
    patch(outcome, steering.outcome());
    patch(notices, reasons(cluster, name), topology && rebuildProgress(topology), topology && lastRebuild(topology),
      topology?.state === "removed" && notice("removed", "Removed", "Its state and progress stay until it is purged. If its file returns, it goes on where it stopped."),
      !topology && cluster.instances.length > 0 && notice("removed", "There is no such topology"),
      this.#tab !== "edit" && definition?.warnings.map((text) => notice("waiting", "Warning", text)));
    patch(tabs, TABS.filter(({ role }) => may(role)).map(({ id, title: label }) => h("a", { href: lastAt(linkTo(name, id)), "aria-current": id === this.#tab && "page" }, label)));
  }

  /** @type {(revisions: string) => Promise<void>} */
  async #load(revisions) {
    this.#revisions = revisions;
    /** @type {Definition | undefined} */
    const definition = await call(topologyPath(this.#name), { all: true }).catch(() => undefined);
    if (this.#isClosed || revisions !== this.#revisions) return;
    // The next status tries again.
    if (!definition) return void (this.#revisions = undefined);
    const points = (/** @type {Definition | undefined} */ it) => it?.graph.nodes.map(({ id }) => id).join();
    const hasOtherSteps = points(this.#definition) !== points(definition);
    [this.#definition, this.#diagram] = [definition, new Diagram(this.#name, definition.graph)];
    if (hasOtherSteps && (this.#tab === "tap" || this.#tab === "state")) this.#fillPanel("");
    else this.update(this.#cluster);
  }

  /** @type {(detail: string) => void} */
  #fillPanel(detail) {
    const [name, tab, definition, { graph, panel }] = [this.#name, this.#tab, this.#definition, this.#parts];
    this.#panel?.close?.();
    if (tab === "") this.#panel = this.#status();
    else if (tab === "history") this.#panel = historyOf(name, detail);
    else if (tab === "edit") {
      const editor = (this.#editor ??= new Editor(name, detail));
      this.#panel = { element: editor.element, update: (cluster) => editor.update(cluster) };
    } else if (!definition) this.#panel = { element: h("p", "empty", "No instance has its definition."), update() {} };
    else this.#panel = (tab === "tap" ? tap : stateBrowser)(definition);
    panel.replaceChildren(...(tab === "tap" ? [graph] : []), tab === "" ? this.#panel.element : h("section", "card", this.#panel.element));
    if (this.#cluster.instances.length) this.update(this.#cluster);
  }

  /** @type {() => View} */
  #status() {
    const [figures, instances, tasks] = [h("dl", "card figures"), h("section", { class: "card", "aria-label": "Instances" }), h("section", { class: "card", "aria-label": "Tasks" })];
    return {
      element: h("div", "stack", figures, this.#parts.graph, instances, tasks),
      update: (cluster) => {
        const topology = cluster.topologies.get(this.#name);
        this.#charts.refresh();
        patch(figures, topology && FIGURES.map((figure) => h("div", { class: `figure ${emphasis(topology, figure)}`, "data-figure": figure.id },
          h("dt", { title: figure.about }, figure.title), h("dd", {}, this.#charts.show(this.#name, topology.measures, figure)))));
        patch(instances, topology && placement(cluster, topology));
        patch(tasks, topology && taskTables(cluster, topology));
      },
    };
  }
}
