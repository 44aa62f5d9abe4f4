// Every topology on every instance. Only one page of rows is in the document, however many there are.

import { Cluster } from "./cluster.js";
import { h, number, patch, rate, sum } from "./dom.js";
import { grid, legend, reasons, troubles } from "./tasks.js";

/** @import { View } from "./types.js" */

const PAGE_ROWS = 50;
const SHORT_GRID_ROWS = 8;
const SHOWN_NOTICES = 5;

/** @type {() => View} */
export function overview() {
  let [cluster, page] = [new Cluster(), 0];
  const turnTo = (/** @type {number} */ wanted) => {
    page = wanted;
    render();
  };
  const search = h("input", { type: "search", placeholder: "Filter by name or state ( / )", "aria-label": "Filter topologies", oninput: () => turnTo(0) });
  const order = h("select", { "aria-label": "Order", onchange: () => turnTo(0) }, h("option", {}, "By name"), h("option", {}, "Trouble first"));
  const [tiles, notices, rows, pager] = [h("dl", "tiles"), h("div", "notices"), h("div"), h("div", "pager")];
  const element = h("div", "stack", h("h1", "unseen", "Cluster"), tiles,
    h("section", "card", h("div", "bar", h("h2", {}, "Topologies"), search, order), rows, h("div", "bar foot", legend(), pager)), notices);

  function render() {
    const all = [...cluster.topologies.values()].sort((a, b) => (a.name < b.name ? -1 : 1));
    const wanted = search.value.trim().toLowerCase();
    const found = all.filter(({ name, state }) => name.toLowerCase().includes(wanted) || state === wanted);
    if (order.selectedIndex) found.sort((a, b) => a.rank - b.rank);
    page = Math.max(0, Math.min(page, Math.ceil(found.length / PAGE_ROWS) - 1));
    const [first, end] = [page * PAGE_ROWS, Math.min(found.length, (page + 1) * PAGE_ROWS)];
    const empty = all.length ? "No topology matches." : ["Nothing runs yet. Save a file into the watched folder, or ", h("a", { href: "#/new" }, "write one here"), "."];
    patch(rows, grid(cluster, found.slice(first, end)), !found.length && h("p", "empty", empty));
    patch(pager, found.length > PAGE_ROWS && [
      h("span", "muted", `${first + 1}–${end} of ${number(found.length)}`),
      h("button", { disabled: first === 0, onclick: () => turnTo(page - 1) }, "Previous"),
      h("button", { disabled: end === found.length, onclick: () => turnTo(page + 1) }, "Next"),
    ]);
    const said = [...troubles(cluster), ...found.toSorted((a, b) => a.rank - b.rank).slice(0, SHOWN_NOTICES).flatMap(reasons)];
    patch(notices, said.slice(0, SHOWN_NOTICES), said.length > SHOWN_NOTICES && h("p", "muted", "There is more. Filter the list to see it."));
    // Below a short grid they do not move it as they come and go. Below a long one nobody would see them.
    element.classList.toggle("long", all.length > SHORT_GRID_ROWS);
    patch(tiles, summary(cluster));
  }

  return {
    element,
    update(latest) {
      cluster = latest;
      render();
    },
  };
}

/** @type {(cluster: Cluster) => HTMLElement[]} */
function summary(cluster) {
  const topologies = [...cluster.topologies.values()].filter(({ state }) => state !== "removed");
  const tasks = topologies.flatMap(({ active }) => active);
  const count = (/** @type {string} */ wanted) => tasks.filter(({ state }) => state === wanted).length;
  const others = ["failed", "parked", "restoring", "created", "paused"].filter(count).map((state) => h("span", `word ${state}`, `${number(count(state))} ${state}`));
  const reached = cluster.instances.filter(({ reachable }) => reachable).length;
  /** @type {(title: string, value: string, ...note: (HTMLElement | string)[]) => HTMLElement} */
  const tile = (title, value, ...note) => h("div", { class: "card", "data-tile": title }, h("dt", {}, title), h("dd", "value", value), h("dd", "note", note));
  return [
    tile("Topologies", number(topologies.length), `on ${reached < cluster.instances.length ? `${reached} of ` : ""}${cluster.instances.length} instance${cluster.instances.length > 1 ? "s" : ""}`),
    tile("Running tasks", `${number(count("running"))} of ${number(tasks.length)}`, ...(others.length ? others : ["none is held up"])),
    tile("Records read", rate(cluster.intake(tasks)), `${number(sum(topologies.map(({ lag }) => lag)))} behind`),
    tile("Rebalances", number(cluster.generation), "the group's generation"),
  ];
}
