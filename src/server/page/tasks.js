// Tasks: where they are, and each one's numbers.

import { badge, duration, h, moment, number, prose, rate, shortName, table } from "./dom.js";

/** @import { Cluster, Topology } from "./cluster.js" */
/** @import { Member, Task } from "./types.js" */

const SQUARES_PER_INSTANCE = 48;
/** A row of the overview with more tasks, or in a larger cluster, counts them in words. */
const [SQUARES_PER_ROW, INSTANCES_PER_ROW] = [24, 4];
const LISTED_TASKS = 500;

/** @type {(tasks: Task[]) => string} */
function inWords(tasks) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  tasks.map(({ role, state }) => (role === "active" ? state : role)).forEach((word) => counts.set(word, 1 + (counts.get(word) ?? 0)));
  return [...counts].map(([word, count]) => `${number(count)} ${word}`).join(", ");
}

/** @type {(tasks: Task[]) => HTMLElement} */
const squares = (tasks) => h("span", { class: "squares", role: "img", "aria-label": inWords(tasks) }, tasks.slice(0, SQUARES_PER_INSTANCE).map(square));

/** @type {(cluster: Cluster, topology: Topology) => HTMLElement} Its tasks, small enough for a row of the overview. */
export function squaresByInstance({ instances }, { byInstance, tasks }) {
  if (tasks.length > SQUARES_PER_ROW || instances.length > INSTANCES_PER_ROW) return h("small", "where", inWords(tasks));
  const holders = [...byInstance].filter(([, status]) => status.tasks.length);
  return h("small", "where", holders.map(([instance, status]) =>
    h("span", { "data-instance": instance, title: instance }, instances.length > 1 && shortName(instance), squares(status.tasks))));
}

/** @type {(member: Member) => (HTMLElement | false)[]} */
const nameOf = ({ instance, leader, url }) => [h("strong", { title: url }, instance), leader && h("span", "tag", "leader")];

/** @type {(cluster: Cluster) => HTMLElement} */
export function instanceTable({ instances }) {
  const row = (/** @type {Member} */ it) => (it.reachable
    ? [nameOf(it), badge(it.troubles.length ? "trouble" : it.ready ? "ready" : "joining"), inWords(it.topologies.flatMap(({ tasks }) => tasks)) || "none", moment(it.started), it.workers, it.rebalances_requested]
    : [nameOf(it), badge("unreachable"), "unknown", "", "", ""]);
  return table(["Instance", "State", "Tasks", "Started", "#Workers", "#Rebalances asked for"], instances.map(row));
}

/** @type {(cluster: Cluster, topology: Topology) => HTMLElement} A row for each instance, so that any number of them fits. */
export function placement({ instances }, { byInstance }) {
  const row = (/** @type {Member} */ member) => {
    const status = byInstance.get(member.instance);
    if (!status) return [nameOf(member), badge(member.reachable ? "no file" : "unreachable"), "", "", "", ""];
    const tasks = h("div", { class: "placed", "data-instance": member.instance }, status.tasks.length > 0 && squares(status.tasks), h("small", "muted", inWords(status.tasks) || "no tasks"));
    return [nameOf(member), badge(status.state), tasks, h("code", {}, status.revision?.slice(0, 8) ?? "no file"), rate(status.measures.records_per_second), number(status.lag)];
  };
  return table(["Instance", "State", "Tasks", "Revision", "#Read", "#Lag"], instances.map(row));
}

/** @type {(task: Task) => HTMLElement} */
const square = ({ id, role, state }) => h("i", { class: `square ${state} ${role}`, title: `${id}: ${role}, ${state}` });

/** @type {() => HTMLElement} */
export function legend() {
  const kinds = ["running", "parked", "restoring", "paused", "failed", "standby"];
  return h("p", "legend", kinds.map((kind) => h("span", {}, h("i", `square ${kind}`), kind)));
}

/** @type {(cluster: Cluster, topology: Topology) => HTMLElement[]} */
export function taskTables(cluster, topology) {
  const tasks = topology.tasks.toSorted((a, b) => a.id.localeCompare(b.id, "en", { numeric: true }));
  if (!tasks.length) return [h("p", "empty", "It has no tasks.")];
  const rows = tasks.slice(0, LISTED_TASKS).map((task) => [
    h("code", {}, task.id), [task.instance, h("small", "muted worker", `worker ${task.worker}`)], task.role, [badge(task.state), task.error && h("small", "bad cause", prose(task.error))],
    rate(cluster.rate([task], (it) => it.records_in)), number(task.records_in), number(task.records_out),
    number(task.skipped + task.dead_lettered), task.restore_lag === null ? number(task.lag) : `${task.lag ? `${number(task.lag)}, and ` : ""}${number(task.restore_lag)} to restore`,
    duration(task.lag_seconds),
  ]);
  const slowest = new Map(tasks.flatMap(({ id, slowest_input: input }) => (input ? [[`task ${id}`, input]] : [])));
  const traced = (/** @type {string | null} */ holder) => (holder && slowest.has(holder) ? `${slowest.get(holder)}, through ${holder}` : holder ?? "all are idle");
  const clocks = tasks.flatMap((task) => Object.entries(task.steps).filter(([, step]) => step.clock !== null || step.held_by || step.waiting > 0)
    .map(([id, step]) => [id, h("code", {}, task.id), step.clock === null ? "not started" : moment(step.clock), [traced(step.held_by), step.waiting > 0 ? ` (${step.waiting} records wait)` : ""].join("")]));
  return [
    table(["Task", "Where", "Role", "State", "#Rate", "#Read", "#Written", "#Errors", "#Lag", "#Behind"], rows),
    ...(tasks.length > LISTED_TASKS ? [h("p", "empty", `These are the first ${LISTED_TASKS} of ${number(tasks.length)}.`)] : []),
    ...(clocks.length ? [table(["Step", "Task", "Clock", "Held back by"], clocks.slice(0, LISTED_TASKS))] : []),
  ];
}
