// Tasks: where they are, why they are stuck, and each one's numbers.

import { linkTo } from "./cluster.js";
import { badge, counted, h, moment, notice, number, rate, table } from "./dom.js";

/** @import { Cluster, Topology } from "./cluster.js" */
/** @import { Member, Task, TopologyStatus } from "./types.js" */

const SQUARES_PER_CELL = 48;
const LISTED_TASKS = 500;

/** @type {(cluster: Cluster, topologies: Topology[]) => HTMLElement} */
export function grid(cluster, topologies) {
  const row = (/** @type {Topology} */ topology) => h("tr", { "data-topology": topology.name },
    h("th", { scope: "row" }, h("a", { href: linkTo(topology.name) }, topology.name)),
    h("td", {}, badge(topology.state), topology.rebuild && h("span", "badge rebuilding", "rebuilding"), topology.revisions.length > 1 && h("span", "badge outdated", "revisions differ")),
    cluster.instances.map((member) => cell(member, topology.byInstance.get(member.instance))),
    h("td", "number", rate(cluster.intake(topology.active))),
    h("td", "number", number(topology.lag)));
  const title = (/** @type {string} */ text, kind = "") => h("th", { scope: "col", class: kind }, text);
  const titles = [title("Topology"), title("State"), ...cluster.instances.map(heading), title("Read", "number"), title("Lag", "number")];
  return h("div", "scroll", h("table", "grid", h("thead", {}, h("tr", {}, titles)), h("tbody", {}, topologies.map(row))));
}

/** @type {(member: Member) => HTMLElement} */
function heading({ instance, reachable, ready, leader, workers, rebalances_requested: asked, url }) {
  const about = `${counted(workers, "worker")} · asked for ${counted(asked, "rebalance")}`;
  return h("th", { scope: "col", class: "instance", title: url },
    h("span", "name", instance, leader && h("span", "tag", "leader")),
    h("small", reachable ? "" : "bad", !reachable ? "unreachable" : ready ? about : "joining"));
}

/** @type {(member: Member, status?: TopologyStatus) => HTMLElement} */
function cell({ instance, reachable }, status) {
  const tasks = status?.tasks ?? [];
  /** @type {Map<string, number>} */
  const counts = new Map();
  tasks.map(({ role, state }) => (role === "active" ? state : role)).forEach((word) => counts.set(word, 1 + (counts.get(word) ?? 0)));
  const words = [...counts].map(([word, count]) => `${count} ${word}`).join(", ");
  const idle = !reachable ? "unknown" : status?.revision ? "no tasks" : "no file";
  return h("td", { class: "cell", "data-instance": instance, title: status?.error ?? status?.reason },
    h("div", {}, h("span", { class: "squares", "aria-hidden": "true" }, tasks.slice(0, SQUARES_PER_CELL).map(square)), h("small", {}, words || idle)));
}

/** @type {(task: Task) => HTMLElement} */
const square = ({ id, role, state }) => h("i", { class: `square ${state} ${role}`, title: `${id}: ${role}, ${state}` });

/** @type {() => HTMLElement} */
export function legend() {
  const kinds = ["running", "parked", "restoring", "paused", "failed", "standby"];
  return h("p", "legend", kinds.map((kind) => h("span", {}, h("i", `square ${kind}`), kind)));
}

/** @type {(topology: Topology) => HTMLElement[]} Why `topology` does not simply run. */
export function reasons({ name, byInstance }) {
  return [...byInstance].flatMap(([instance, { state, error, reason, tasks }]) => {
    const failures = tasks.filter((task) => task.error).map((task) => `${task.id}: ${task.error}`);
    const texts = new Set([...failures.slice(0, 3), ...[error ?? [], reason ?? []].flat()]);
    return [...texts].map((text) => notice(state, `${name} ${state === "failed" ? "has" : "is"} ${state} on ${instance}`, text));
  });
}

/** @type {(cluster: Cluster, isOfInterest?: (file: string) => boolean) => HTMLElement[]} */
export function troubles({ instances }, isOfInterest = () => true) {
  return instances.flatMap(({ instance, error, troubles: own, rejected }) => [
    ...(error ? [notice("failed", `${instance} is unreachable`, error)] : []),
    ...own.map((text) => notice("failed", `${instance} is in trouble`, text)),
    ...rejected.filter(({ file }) => isOfInterest(file)).map((file) => notice("failed", `${instance} rejected a file`, file.error)),
  ]);
}

/** @type {(cluster: Cluster, topology?: Topology) => HTMLElement[]} */
export function taskTables(cluster, topology) {
  const tasks = (topology?.tasks ?? []).toSorted((a, b) => a.id.localeCompare(b.id, "en", { numeric: true }));
  if (!tasks.length) return [h("p", "empty", "It has no tasks.")];
  const rows = tasks.slice(0, LISTED_TASKS).map((task) => [
    h("code", {}, task.id), `${task.instance} · worker ${task.worker}`, task.role, badge(task.state),
    rate(cluster.rate([task], (it) => it.records_in)), number(task.records_in), number(task.records_out),
    number(task.skipped + task.dead_lettered), task.restore_lag === null ? number(task.lag) : `${task.lag ? `${number(task.lag)}, and ` : ""}${number(task.restore_lag)} to restore`,
  ]);
  const slowest = new Map(tasks.flatMap(({ id, slowest_input: input }) => (input ? [[`task ${id}`, input]] : [])));
  const traced = (/** @type {string | null} */ holder) => (holder && slowest.has(holder) ? `${slowest.get(holder)}, through ${holder}` : holder ?? "all are idle");
  const clocks = tasks.flatMap((task) => Object.entries(task.steps).filter(([, step]) => step.clock !== null || step.held_by || step.waiting > 0)
    .map(([id, step]) => [id, h("code", {}, task.id), step.clock === null ? "not started" : moment(step.clock), [traced(step.held_by), step.waiting > 0 ? ` (${step.waiting} records wait)` : ""].join("")]));
  return [
    table(["Task", "Where", "Role", "State", "#Rate", "#Read", "#Written", "#Errors", "#Lag"], rows),
    ...(tasks.length > LISTED_TASKS ? [h("p", "empty", `These are the first ${LISTED_TASKS} of ${number(tasks.length)}.`)] : []),
    ...(clocks.length ? [table(["Step", "Task", "Clock", "Held back by"], clocks.slice(0, LISTED_TASKS))] : []),
  ];
}
