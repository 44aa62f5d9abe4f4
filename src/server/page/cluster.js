// The cluster as it was last read, arranged by topology, with rates from the readings before.

import { sum } from "./dom.js";

/** @import { Attention, ClusterStatus, Member, Rebuild, Task, TopologyStatus, TopologySummary } from "./types.js" */
/** @typedef {Task & { instance: string }} Copy */

const RATE_WINDOW_MS = 5000;
/** As in the instance's own `lagging`, which a worse kind of attention hides. */
const LAGGING_SECONDS = 15;
/** The share of the workers' time from which a topology is pointed out. */
const BUSY_SHARE = 0.1;

/** One topology, on every instance that has heard of it. */
export class Topology {
  /** @param {TopologySummary} summary */
  constructor({ name, state, paused, attention, error, reason, measures }) {
    this.name = name;
    this.state = state;
    this.paused = paused;
    this.attention = attention;
    this.error = error;
    this.reason = reason;
    this.measures = measures;
    /** @type {Map<string, TopologyStatus>} */
    this.byInstance = new Map();
    /** @type {Copy[]} */
    this.tasks = [];
  }

  /** @returns {boolean} */
  get isLagging() {
    return this.state !== "removed" && this.measures.lag_seconds >= LAGGING_SECONDS;
  }

  /** @returns {boolean} */
  get isBusy() {
    return this.measures.worker_share >= BUSY_SHARE;
  }

  /** @returns {string} the worst that keeps it from simply running, or nothing */
  get holdUp() {
    const { state, attention } = this;
    if (state === "removed") return "";
    return state === "parked" && attention?.kind === "waiting" ? state : attention?.kind ?? (state === "running" ? "" : state);
  }

  /** @returns {string[]} its state, and all else that holds for it */
  get words() {
    const others = [this.paused && this.state !== "removed" && "paused", this.holdUp, this.isLagging && "lagging", this.rebuild && "rebuilding", this.revisions.length > 1 && "differs"];
    return [...new Set([this.state, ...others.flatMap((word) => word || [])])];
  }

  /** @returns {string[]} */
  get revisions() {
    return [...new Set([...this.byInstance.values()].flatMap(({ revision }) => revision ?? []))];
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
  /** @type {Attention[]} The worst first. */
  attention = [];
  /** Changes when an instance comes, goes, restarts or stops answering. */
  lives = "";
  /** When this status was asked for, by `performance.now()`. */
  askedAt = 0;
  readOn = new Date();
  /** @type {{ time: number, tasks: Map<string, Task> }[]} */
  #readings = [];

  /** @type {(status: ClusterStatus, askedAt: number) => boolean} Tells whether `lives` has changed since the last status. */
  take({ instances: members, topologies: summaries, attention }, askedAt) {
    const before = this.lives;
    this.lives = members.map(({ process, started }) => `${process} ${started}`).join();
    [this.attention, this.askedAt, this.readOn] = [attention, askedAt, new Date()];
    // Two data directories on one host give two instances the same name, by which everything here is found.
    const isShared = (/** @type {string} */ name) => members.filter(({ instance }) => instance === name).length > 1;
    const instances = members.map((it) => (isShared(it.instance) ? { ...it, instance: `${it.instance} (${it.process.slice(-6)})` } : it));
    this.instances = instances;
    this.topologies = new Map(summaries.map((summary) => [summary.name, new Topology(summary)]));
    const [time, tasks] = [performance.now(), new Map()];
    for (const { instance, topologies } of instances) {
      for (const status of topologies) {
        const topology = this.topologies.get(status.name);
        if (!topology) continue;
        topology.byInstance.set(instance, status);
        for (const task of status.tasks) {
          topology.tasks.push({ ...task, instance });
          tasks.set(`${instance} ${task.id}`, task);
        }
      }
    }
    const recent = this.#readings.filter((old, at, all) => time - old.time < RATE_WINDOW_MS || at === all.length - 1);
    this.#readings = [...recent, { time, tasks }];
    return before !== "" && before !== this.lives;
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

  /** @returns {number} */
  get generation() {
    return Math.max(0, ...this.instances.map(({ generation }) => generation));
  }
}
