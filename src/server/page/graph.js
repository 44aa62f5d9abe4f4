// A topology's graph: a card for each source, flow and output, laid out once and redrawn with the latest numbers.

import { may } from "./access.js";
import { linkTo } from "./address.js";
import { counted, h, moment, number, rate, sum, svg } from "./dom.js";
import { Graph, layout } from "./vendor/dagre.js";

/** @import { Cluster, Copy, Topology } from "./cluster.js" */
/** @import { Graph as Description, GraphNode } from "./types.js" */
/** @import { Point } from "./vendor/dagre.js" */
/** @typedef {{ flow: string | null, nodes: GraphNode[], left: number, top: number, width: number, height: number }} Card */

const [FLOW_WIDTH, HEADING, ROW, NOTE, MARGIN] = [272, 30, 50, 20, 20];
const SMALLEST_ZOOM = 0.7;

/** @type {(node: GraphNode) => boolean} */
const hasNote = ({ state, kind }) => state !== null || kind === "source" || kind === "lookup";
/** @type {(node: GraphNode) => number} */
const heightOf = (node) => ROW + (hasNote(node) ? NOTE : 0);
/** @type {(node: GraphNode) => number} */
const widthOf = ({ flow, name, detail }) => (flow ? FLOW_WIDTH : Math.min(FLOW_WIDTH, Math.max(124 + 7 * (name ?? "").length, 24 + 7 * detail.length)));
/** @type {(node: GraphNode) => string} */
const cardOf = ({ flow, id }) => (flow === null ? id : `flow ${flow}`);

export class Diagram {
  #name;
  /** @type {Map<string, Card>} */
  #cards = new Map();
  /** @type {{ from: string, side: boolean, path: string }[]} */
  #links = [];
  /** @type {Map<string, string[]>} What feeds each node. */
  #feeders = new Map();
  #size;

  /**
   * @param {string} name
   * @param {Description} description
   */
  constructor(name, { nodes, edges }) {
    this.#name = name;
    /** @type {Map<string, { id: string, card: Card, middle: number }>} */
    const places = new Map();
    for (const node of nodes) {
      const [id, { flow }] = [cardOf(node), node];
      const card = this.#cards.get(id) ?? { flow, nodes: [], left: 0, top: 0, width: widthOf(node), height: flow ? HEADING : 0 };
      places.set(node.id, { id, card, middle: card.height + heightOf(node) / 2 });
      card.nodes.push(node);
      card.height += heightOf(node);
      this.#cards.set(id, card);
    }
    const graph = new Graph({ multigraph: true });
    graph.setGraph({ rankdir: "LR", ranksep: 56, nodesep: 22, marginx: MARGIN, marginy: MARGIN });
    this.#cards.forEach(({ width, height }, id) => graph.setNode(id, { width, height }));
    const crossings = edges.flatMap((edge, at) => {
      const [from, to] = [places.get(edge.from), places.get(edge.to)];
      this.#feeders.set(edge.to, [...(this.#feeders.get(edge.to) ?? []), edge.from]);
      return from && to && from.id !== to.id ? [{ edge, from, to, key: String(at) }] : [];
    });
    crossings.forEach(({ from, to, key }) => graph.setEdge(from.id, to.id, {}, key));
    layout(graph);
    this.#size = graph.graph();
    this.#cards.forEach((card, id) => Object.assign(card, { left: graph.node(id).x - card.width / 2, top: graph.node(id).y - card.height / 2 }));
    for (const { edge, from, to, key } of crossings) {
      // The layout joins the cards' centres. A link joins two steps, and keeps only the bends that avoid other cards.
      const bends = graph.edge(from.id, to.id, key).points.slice(1, -1);
      const start = { x: from.card.left + from.card.width, y: from.card.top + from.middle };
      const end = { x: to.card.left - 7, y: to.card.top + to.middle };
      this.#links.push({ from: edge.from, side: edge.side, path: curve([start, ...(bends.length > 1 ? level(bends) : []), end]) });
    }
  }

  /**
   * @param {Cluster} cluster
   * @param {Topology | undefined} topology
   * @param {{ width: number, height: number }} room
   * @param {string} tapped
   * @returns {HTMLElement}
   */
  render(cluster, topology, room, tapped) {
    const [tasks, mayTap] = [topology?.active ?? [], may("steer")];
    const rateOf = (/** @type {string} */ id) => cluster.rate(tasks, (task) => task.emitted[id]);
    const row = (/** @type {GraphNode} */ node) => {
      const isOutput = node.kind === "topic" || node.kind === "topic_from";
      const flowing = isOutput ? sum((this.#feeders.get(node.id) ?? []).map(rateOf)) : rateOf(node.id);
      const error = tasks.find((task) => task.failed_at === node.id || node.writers.some((flow) => task.failed_at === `${flow}/to`))?.error;
      const classes = ["node", node.kind, error && "failed", tapped === node.id && "tapped"].filter(Boolean).join(" ");
      return h("a", { class: classes, href: mayTap && linkTo(this.#name, "tap", node.id), style: `height:${heightOf(node)}px`, title: error ?? (mayTap && `${node.detail}\nLine ${node.line}. Click to tap it.`) },
        h("span", "head", h("span", "kind", node.kind), h("strong", {}, node.name), node.repartitions && h("span", { class: "tag", title: "Records are repartitioned here" }, "⇄"), h("span", "rate", error ? "failed" : rate(flowing))),
        h("code", {}, node.detail), hasNote(node) && h("small", {}, note(node, tasks)));
    };
    const card = (/** @type {Card} */ { flow, nodes, left, top, width }) =>
      h("div", { class: "box", style: `left:${left}px;top:${top}px;width:${width}px` }, flow && h("div", { class: "flow", style: `height:${HEADING}px` }, flow), nodes.map(row));
    const { width, height } = this.#size;
    const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 1, refY: 4, markerWidth: 8, markerHeight: 8, markerUnits: "userSpaceOnUse" }, svg("path", { d: "M0 0L8 4L0 8z" }));
    const links = this.#links.map(({ from, side, path }) => svg("path", { d: path, "marker-end": "url(#arrow)", class: `link ${side ? "side" : ""} ${rateOf(from) > 0 ? "flowing" : ""}` }));
    const zoom = Math.min(1, Math.max(SMALLEST_ZOOM, Math.floor(100 * Math.min(room.width / width, room.height / height)) / 100));
    return h("div", { class: "diagram", style: `width:${width}px;height:${height}px;zoom:${zoom}` },
      svg("svg", { width, height, "aria-hidden": "true" }, arrow, links), [...this.#cards.values()].map(card));
  }
}

/** @type {(topology: Topology) => HTMLElement | false} The records that failed and stopped no task. */
export function passedOver({ active }) {
  const [skipped, letters] = [sum(active.map((task) => task.skipped)), sum(active.map((task) => task.dead_lettered))];
  const counts = [skipped && `${counted(skipped, "record")} skipped`, letters && counted(letters, "dead letter")].filter(Boolean);
  return counts.length > 0 && h("p", "errors bad", counts.join(" · "));
}

/** @type {(node: GraphNode, tasks: Copy[]) => string} The lag of a source, and the clock and counts of a step. */
function note({ id, name, kind }, tasks) {
  if (kind === "source" || kind === "table") return `lag ${number(sum(tasks.map((task) => task.lags[id] ?? 0)))}`;
  const steps = tasks.flatMap((task) => task.steps[name ?? ""] ?? []);
  const timed = steps.filter((step) => step.clock !== null || step.held_by);
  const slowest = timed.toSorted((a, b) => (a.clock ?? -Number.MAX_VALUE) - (b.clock ?? -Number.MAX_VALUE))[0];
  const clock = slowest && (slowest.clock === null ? `waits for ${slowest.held_by}` : `clock ${moment(slowest.clock)}`);
  const late = slowest && `${number(sum(steps.map((step) => step.late)))} late`;
  const misses = kind === "lookup" && `${number(sum(steps.map((step) => step.misses)))} missed`;
  return [clock, late, misses].filter(Boolean).join(" · ") || `${number(sum(steps.map((step) => step.memory_bytes ?? 0)) / 1024)} KiB in memory`;
}

/** @type {(bends: Point[]) => Point[]} Bends alternate between gaps and columns. A link is level all across a column. */
function level(bends) {
  return bends.flatMap(({ y }, at) => {
    const [before, after] = [bends[at - 1], bends[at + 1]];
    return at % 2 && before && after ? [{ x: before.x + 24, y }, { x: after.x - 24, y }] : [];
  });
}

/** @type {(points: Point[]) => string} */
function curve(points) {
  return points.map(({ x, y }, at) => {
    const last = points[at - 1];
    return last ? `C${(last.x + x) / 2} ${last.y} ${(last.x + x) / 2} ${y} ${x} ${y}` : `M${x} ${y}`;
  }).join("");
}
