// Every topology, the worst first. Only one page of rows is in the document, however many there are.

import { may } from "./access.js";
import { address, linkTo, rewrite } from "./address.js";
import { concern } from "./attention.js";
import { Cluster } from "./cluster.js";
import { button } from "./controls.js";
import { badge, counted, duration, h, number, patch, percent, prose, rate, sum } from "./dom.js";
import { Charts, FIGURES, emphasis, trend } from "./figures.js";
import { comparator, parseFilter } from "./selection.js";
import { instanceTable, legend, squaresByInstance } from "./tasks.js";

/** @import { Topology } from "./cluster.js" */
/** @import { Child } from "./dom.js" */
/** @import { Measures, View } from "./types.js" */

const PAGE_ROWS = 50;
const SHOWN_CONCERNS = 3;
/** Rows keep their places for this long after the pointer has moved over them, so that a click hits the one meant. */
const STILL_MS = 3000;
const PRESETS = {
  held: "Held up", "lag>0": "With lag", "behind>1m": "Over a minute behind", "trend>0": "Falling behind", "late>0": "With late records",
  "misses>0": "With lookup misses", "dead>0": "With dead letters", "size>1MiB": "With over 1 MiB of state", "share>5%": "With over 5% of the workers' time",
};

/** @type {() => View} */
export function overview() {
  const [{ query }, charts] = [address(), new Charts()];
  let [cluster, order, page] = [new Cluster(), query.get("sort") ?? "", Math.floor(Number(query.get("page")) - 1) || 0];
  let [showsAllConcerns, pointedAt] = [false, -Infinity];
  /** @type {Map<string, number>} Where each topology was last listed. */
  let places = new Map();

  const search = h("input", { type: "search", placeholder: "Name, state or lag>1000  ( / )", "aria-label": "Filter topologies", oninput: () => choose(order, 0) });
  search.value = query.get("filter") ?? "";
  /** @type {HTMLSelectElement} */
  const presets = h("select", { "aria-label": "Common filters", onchange: () => filterBy(presets.value) },
    h("option", { value: "" }, "All"), Object.entries(PRESETS).map(([value, title]) => h("option", { value }, title)), h("option", { hidden: true }, "Filtered"));
  const [tiles, concerns, pager, instances] = [h("dl", "tiles"), h("div", "notices concerns"), h("div", "pager"), h("section", { class: "card", "aria-label": "Instances" })];
  const rows = h("div", { onpointermove: () => (pointedAt = performance.now()) });
  const element = h("div", "stack", h("h1", "unseen", "Cluster"), tiles, concerns,
    h("section", "card", h("div", "bar", h("h2", {}, "Topologies"), search, presets), rows, h("div", "bar foot", legend(), pager)), instances);

  /** @param {string} text */
  function filterBy(text) {
    search.value = text;
    choose(order, 0);
  }

  /** @type {(order: string, page: number) => void} */
  function choose(wantedOrder, wantedPage) {
    [order, page, places] = [wantedOrder, wantedPage, new Map()];
    rewrite("#/", "#/", { filter: search.value, sort: order, page: page > 0 ? String(page + 1) : "" });
    presets.selectedIndex = ["", ...Object.keys(PRESETS), search.value].indexOf(search.value);
    if (cluster.instances.length) list();
  }

  /** @type {(id: string, title: string, about: string, kind?: string) => HTMLElement} */
  function heading(id, title, about, kind) {
    const isAscending = (order === id) === (id === "name");
    const sort = order.replace(/^-/, "") === id && (isAscending ? "ascending" : "descending");
    return h("th", { scope: "col", class: kind, "aria-sort": sort }, h("button", { title: about, onclick: () => choose(order === id ? `-${id}` : id, 0) }, title));
  }

  /** @type {(topology: Topology) => HTMLElement} */
  const row = (topology) => h("tr", { "data-topology": topology.name },
    h("th", { scope: "row" }, h("a", { href: linkTo(topology.name) }, topology.name), squaresByInstance(cluster, topology)),
    h("td", "states", topology.words.map(badge)),
    FIGURES.map((figure) => h("td", { class: `figure ${emphasis(topology, figure)}`, "data-figure": figure.id }, charts.show(topology.name, topology.measures, figure))));

  function list() {
    const { fits, complaint } = parseFilter(search.value);
    const found = [...cluster.topologies.values()].filter(fits).sort(comparator(order));
    if (performance.now() - pointedAt < STILL_MS || rows.querySelector("tbody:focus-within")) {
      found.sort((a, b) => (places.get(a.name) ?? places.size) - (places.get(b.name) ?? places.size));
    }
    places = new Map(found.map(({ name }, at) => [name, at]));
    const shownPage = Math.max(0, Math.min(page, Math.ceil(found.length / PAGE_ROWS) - 1));
    const [first, end] = [shownPage * PAGE_ROWS, Math.min(found.length, (shownPage + 1) * PAGE_ROWS)];
    const nothing = ["Nothing runs yet. Save a file into the watched folder", ...(may("edit") ? [", or ", h("a", { href: "#/new" }, "write one here")] : []), "."];
    const titles = [heading("name", "Topology", "Sort by name"), heading("", "State", "The worst first"), ...FIGURES.map(({ id, title, about }) => heading(id, title, about, "figure"))];
    patch(rows, h("div", "scroll", h("table", "grid", h("thead", {}, h("tr", {}, titles)), h("tbody", {}, found.slice(first, end).map(row)))),
      !found.length && h("p", "empty", cluster.topologies.size ? prose(complaint || "No topology matches.") : nothing));
    patch(pager, found.length > PAGE_ROWS && [
      h("span", "muted", `${first + 1}–${end} of ${number(found.length)}`),
      h("button", { disabled: first === 0, onclick: () => choose(order, shownPage - 1) }, "Previous"),
      h("button", { disabled: end === found.length, onclick: () => choose(order, shownPage + 1) }, "Next"),
    ]);
  }

  function tell() {
    const { attention } = cluster;
    const toggle = () => {
      showsAllConcerns = !showsAllConcerns;
      tell();
    };
    patch(concerns, (showsAllConcerns ? attention : attention.slice(0, SHOWN_CONCERNS)).map((it) => concern(cluster, it)),
      attention.length > SHOWN_CONCERNS && button(showsAllConcerns ? "Show fewer" : `Show ${number(attention.length - SHOWN_CONCERNS)} more`, toggle, { kind: "plain" }));
  }

  choose(order, page);
  return {
    element,
    update(latest) {
      cluster = latest;
      charts.refresh();
      patch(tiles, summary(cluster));
      tell();
      list();
      patch(instances, instanceTable(cluster));
    },
  };
}

/** @type {(cluster: Cluster) => HTMLElement[]} The tiles. They name the worst, however many rows come before it. */
function summary(cluster) {
  const topologies = [...cluster.topologies.values()].filter(({ state }) => state !== "removed");
  const total = (/** @type {keyof Measures} */ field) => sum(topologies.map(({ measures }) => measures[field]));
  const link = (/** @type {Topology} */ { name }) => h("a", { href: linkTo(name) }, name);
  /** @type {(title: string, value: string, tone: string, ...note: Child[]) => HTMLElement} */
  const tile = (title, value, tone, ...note) => h("div", { class: `card ${tone}`, "data-tile": title }, h("dt", {}, title), h("dd", "value", value), h("dd", "note", ...note));

  const holdUps = topologies.toSorted(comparator("")).flatMap(({ holdUp }) => holdUp || []);
  const kinds = [...new Set(holdUps)].map((kind) => h("a", { class: `word ${kind}`, href: `#/?filter=${kind}` }, `${number(holdUps.filter((it) => it === kind).length)} ${kind}`));
  const [size, reached] = [cluster.instances.length, cluster.instances.filter(({ reachable }) => reachable).length];
  const behind = topologies.filter(({ measures }) => measures.lag > 0).sort(comparator("behind"));
  // A failed topology falls ever further behind, and would hide the one that runs and cannot keep up.
  const furthest = behind.find(({ state, isLagging }) => state === "running" && isLagging) ?? behind[0];
  const [busiest, lag] = [topologies.toSorted(comparator("share"))[0], total("lag")];
  const calm = reached < size ? "on those that answer" : cluster.attention.length ? "but see below" : lag > 0 ? "none is 15 s behind" : "none is held up";
  return [
    tile("Topologies", number(topologies.length), reached < size ? "failed" : "", reached < size ? `${reached} of ${size} instances answer` : `on ${counted(size, "instance")}`),
    tile("Held up", number(holdUps.length), holdUps[0] ?? "", kinds.length ? kinds : calm),
    tile("Lag", number(lag), furthest?.isLagging ? "lagging" : "", furthest ? [link(furthest), ` is ${furthest.measures.lag_seconds < 1 ? "under 1 s" : duration(furthest.measures.lag_seconds)} behind`] : "nothing waits"),
    tile("Workers' time", percent(total("worker_share")), busiest?.isBusy ? "busy" : "",
      busiest && busiest.measures.worker_share >= 0.01 ? [link(busiest), ` takes ${percent(busiest.measures.worker_share)}`] : "none takes 1%"),
    tile("Records read", rate(total("records_per_second")), "", `lag: ${trend(total("lag_trend"))}`),
    tile("Rebalances", number(cluster.generation), "", "so far"),
  ];
}
