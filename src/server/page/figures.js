// The figures of a topology: how each is read and written, and its last ten minutes as a small chart.

import { call } from "./api.js";
import { bytes, duration, h, number, percent, rate, svg } from "./dom.js";

/** @import { MeasureHistory, Measures } from "./types.js" */
/**
 * `id` names the figure in the address and in a filter. A count's chart shows its rate, which is the field `series`.
 * @typedef {{ id: string, title: string, about: string, field: keyof Measures, format(value: number): string, series?: keyof Measures }} Figure
 */

/** A lag that changes by fewer records a second counts as steady. */
const STEADY = 0.05;

/** @type {(perSecond: number) => string} */
export const trend = (perSecond) => (Math.abs(perSecond) < STEADY ? "steady" : `${perSecond > 0 ? "↑" : "↓"} ${rate(Math.abs(perSecond))}`);

/** @type {Figure[]} */
export const FIGURES = [
  { id: "read", title: "Read", about: "Records read a second", field: "records_per_second", format: rate },
  { id: "lag", title: "Lag", about: "Records that wait", field: "lag", format: number },
  { id: "behind", title: "Behind", about: "How long the oldest of them has waited", field: "lag_seconds", format: duration },
  { id: "trend", title: "Trend", about: "How fast the lag grows or shrinks", field: "lag_trend", format: trend },
  { id: "late", title: "Late", about: "Late records", field: "late", format: number, series: "late_per_second" },
  { id: "misses", title: "Misses", about: "Lookups that found no row", field: "misses", format: number, series: "misses_per_second" },
  { id: "dead", title: "Dead letters", about: "Records sent to the dead-letter topic", field: "dead_letters", format: number, series: "dead_letters_per_second" },
  { id: "size", title: "State size", about: "State on disk, with standbys", field: "state_bytes", format: bytes },
  { id: "share", title: "Workers' time", about: "Its share of the time of all workers", field: "worker_share", format: percent },
];

const HEIGHT = 20;
/** A chart is scaled to its own highest value. These least heights keep a ripple from looking like a wave. */
const FULL_HEIGHTS = /** @type {Partial<Measures>} */ ({ lag: 100, lag_seconds: 15, lag_trend: 5, worker_share: 0.25 });

/** The last ten minutes of one topology, or of all. */
export class Charts {
  #topology;
  /** @type {MeasureHistory | undefined} */
  #history;
  #dueAt = 0;

  /** @param {string} [topology] */
  constructor(topology) {
    this.#topology = topology;
  }

  /** @type {() => Promise<void>} Reads them again, if a step has passed. */
  async refresh() {
    if (performance.now() < this.#dueAt) return;
    this.#dueAt = Infinity;
    // The header tells when the instance does not answer, and the old charts are better than none.
    this.#history = await call("v1/measures", { all: true, topology: this.#topology }).catch(() => this.#history);
    this.#dueAt = performance.now() + (this.#history?.step_ms ?? 0);
  }

  /** @type {(name: string, measures: Measures, figure: Figure) => (HTMLElement | SVGElement)[]} The value now, and its chart. */
  show(name, measures, figure) {
    const [value, series] = [measures[figure.field], figure.series ?? figure.field];
    const points = this.#history?.points ?? 2;
    const all = this.#history?.topologies ?? {};
    const known = (Object.hasOwn(all, name) && all[name]?.[series]) || [];
    // The last point is the present step, for which the status is newer.
    const recent = [...known.slice(0, -1), measures[series]];
    // Most charts are flat, and two points draw those much faster.
    const values = recent.some(Boolean) ? [...Array(Math.max(0, points - recent.length)).fill(0), ...recent] : [0, 0];
    const [text, highest] = [figure.format(value), Math.max(...values)];
    const [low, high] = [Math.min(0, ...values), Math.max(highest, FULL_HEIGHTS[series] ?? Number.MIN_VALUE)];
    const y = (/** @type {number} */ it) => (HEIGHT - 1 - ((it - low) / (high - low)) * (HEIGHT - 2)).toFixed(1);
    const line = `M${values.map((it, at) => `${at} ${y(it)}`).join("L")}`;
    const label = `${figure.title}, at most ${(figure.series ? rate : figure.format)(highest)} in the last ten minutes`;
    const box = { viewBox: `0 0 ${values.length - 1} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
    return [
      h("span", text === figure.format(0) ? "value muted" : "value", text),
      svg("svg", { ...box, class: values.some(Boolean) ? "chart" : "chart flat" }, svg("title", {}, label),
        svg("path", { class: "area", d: `${line}V${y(0)}H0z` }), svg("path", { d: line })),
    ];
  }
}

/** @type {(topology: import("./cluster.js").Topology, figure: Figure) => string} The class that draws the eye to a figure. */
export function emphasis({ measures, isLagging, isBusy }, { id, series }) {
  if (id === "share") return isBusy ? "busy" : "";
  if (id === "lag" || id === "behind") return isLagging ? "lagging" : "";
  if (id === "trend") return isLagging && measures.lag_trend >= STEADY ? "lagging" : "";
  return series && measures[series] > 0 ? "lagging" : "";
}
