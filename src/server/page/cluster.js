// The cluster as it was last read, arranged by topology, with rates from the readings before.

import { sum } from "./dom.js";

/** @import { Member, Rebuild, Task, TopologyStatus } from "./types.js" */
/** @typedef {Task & { instance: string }} Copy */

const RATE_WINDOW_MS = 5000;
/** From the one that most needs attention. */
const STATES = ["failed", "waiting", "outdated", "parked", "starting", "paused", "unknown", "running", "removed"];

/** One topology, on every instance that has heard of it. */
export class Topology {
  /** @param {string} name */
  constructor(name) {
    this.name = name;
    /** @type {Map<string, TopologyStatus>} */
    this.byInstance = new Map();
    /** @type {Copy[]} */
    this.tasks = [];
  }

  /** @returns {number} lower if it needs attention more */
  get rank() {
    return Math.min(STATES.length - 1, ...[...this.byInstance.values()].map(({ state }) => STATES.indexOf(state)));
  }

  /** @returns {string} */
  get state() {
    return STATES[this.rank] ?? "starting";
  }

  /** @returns {string[]} */
  get revisions() {
    return [...new Set([...this.byInstance.values()].flatMap(({ revision }) => revision ?? []))];
  }

  /** @returns {number} */
  get lag() {
    return sum([...this.byInstance.values()].map(({ lag }) => lag));
  }

  /** @returns {Rebuild | undefined} as the first instance that has heard of it tells it */
  get rebuild() {
    return [...this.byInstance.values()].find(({ rebuild }) => rebuild)?.rebuild ?? undefined;
  }

  /** @returns {Copy[]} */
  get active() {
    return this.tasks.filter(({ role }) => role === "active");
  }
}

export class Cluster {
  /** @type {Member[]} */
  instances = [];
  /** @type {Map<string, Topology>} */
  topologies = new Map();
  /** @type {{ time: number, tasks: Map<string, Task> }[]} */
  #readings = [];

  /** @param {Member[]} members */
  take(members) {
    // Two data directories on one host give two instances the same name, by which everything here is found.
    const isShared = (/** @type {string} */ name) => members.filter(({ instance }) => instance === name).length > 1;
    const instances = members.map((it) => (isShared(it.instance) ? { ...it, instance: `${it.instance} (${it.process.slice(-6)})` } : it));
    this.instances = instances;
    this.topologies = new Map();
    const [time, tasks] = [performance.now(), new Map()];
    for (const { instance, topologies } of instances) {
      for (const status of topologies) {
        const topology = this.topologies.get(status.name) ?? new Topology(status.name);
        this.topologies.set(status.name, topology);
        topology.byInstance.set(instance, status);
        for (const task of status.tasks) {
          topology.tasks.push({ ...task, instance });
          tasks.set(`${instance} ${task.id}`, task);
        }
      }
    }
    const recent = this.#readings.filter((old, at, all) => time - old.time < RATE_WINDOW_MS || at === all.length - 1);
    this.#readings = [...recent, { time, tasks }];
  }

  /**
   * How fast a count grows over `tasks`, per second. A count starts again when its task moves or is edited.
   * @param {Copy[]} tasks
   * @param {(task: Task) => number | undefined} count
   * @returns {number}
   */
  rate(tasks, count) {
    const now = this.#readings.at(-1)?.time ?? 0;
    return sum(tasks.map((task) => {
      const latest = count(task) ?? 0;
      for (const { time, tasks: earlier } of this.#readings) {
        const old = earlier.get(`${task.instance} ${task.id}`);
        const before = old && count(old);
        if (before !== undefined && before <= latest && time < now) return ((latest - before) * 1000) / (now - time);
      }
      return 0;
    }));
  }

  /** @type {(tasks: Copy[]) => number} Records a second from sources. Those that cross a repartition count once. */
  intake(tasks) {
    return this.rate(tasks, ({ lags, emitted }) => sum(Object.keys(lags).map((source) => emitted[source] ?? 0)));
  }

  /** @returns {number} */
  get generation() {
    return Math.max(0, ...this.instances.map(({ generation }) => generation));
  }
}

/** @type {(name: string, ...rest: string[]) => string} */
export const linkTo = (name, ...rest) => `#/t/${[name, ...rest].map(encodeURIComponent).join("/")}`;
