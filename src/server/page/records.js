// Records: those that go by, and those that a step keeps.

import { address, linkTo, rewrite } from "./address.js";
import { call, explain, follow, hasCode, parseExactly, topologyPath } from "./api.js";
import { h, moment, notice, patch, table, verbatim } from "./dom.js";
import { json } from "./highlight.js";

/** @import { Definition, Rows, Sample, View } from "./types.js" */

const TAP_RATE = 5;
const TAPPED_RECORDS = 25;
const PAGE_ROWS = 25;
const REFRESH_MS = 1500;
/** A page of a large table is slow to find, and holds its lookups up. It is read for at most this share of the time. */
const BUSY_SHARE = 0.02;
const MAX_REFRESH_MS = 30_000;
/** The end of a windowed row's key, which a prefix does not see. */
const WINDOW = /@\d{4}-\d\d-\d\dT[\d:.]+Z$/;

/** @type {(label: string, choices: string[], chosen: string, choose: (choice: string) => void) => HTMLElement} */
function picker(label, choices, chosen, choose) {
  /** @type {HTMLSelectElement} */
  const select = h("select", { onchange: () => choose(select.value) }, choices.map((choice) => h("option", { value: choice, selected: choice === chosen }, choice)));
  return h("label", {}, label, select);
}

/** @type {(definition: Definition) => View & { tapped(): string }} */
export function tap({ name, graph }) {
  const [points, wanted] = [[...graph.flows, ...graph.nodes.map(({ id }) => id)], address().segments[3] ?? ""];
  let point = points.includes(wanted) ? wanted : graph.flows.at(-1) ?? points[0] ?? "";
  /** @type {Sample[]} */
  let samples = [];
  let [stop, trouble, isHeld, isDue] = [new AbortController(), "", false, false];
  const list = h("div", "records");
  const render = () => {
    isDue = false;
    const rows = samples.map(({ time, task, flow, key, value, omitted }) =>
      [moment(time), h("code", "muted", task.slice(name.length + 1)), flow, verbatim(key), omitted ? h("em", "muted", omitted) : json(value)]);
    patch(list, trouble && notice("waiting", "Trying again", trouble), rows.length ? table(["Time", "Task", "From", "Key", "Value"], rows) : h("p", "empty", "Waiting for a record…"));
  };
  const take = (/** @type {Sample} */ sample) => {
    if (isHeld) return;
    samples = [sample, ...samples].slice(0, TAPPED_RECORDS);
    if (!isDue) requestAnimationFrame(render);
    isDue = true;
  };
  const listen = (/** @type {string} */ flow) => {
    stop.abort();
    [stop, samples, point] = [new AbortController(), [], flow];
    rewrite(linkTo(name, "tap"), linkTo(name, "tap", flow));
    follow(topologyPath(name, "tap"), { flow, rate: TAP_RATE }, stop.signal, take, (text) => {
      [trouble, list.dataset.open] = [text, text ? "" : flow];
      render();
    });
  };
  /** @type {HTMLButtonElement} */
  const hold = h("button", { "aria-pressed": "false", onclick: () => hold.setAttribute("aria-pressed", String((isHeld = !isHeld))) }, "Hold");
  listen(point);
  const hint = h("span", "muted", `Up to ${TAP_RATE} a second from each instance, before they are committed.`);
  return { element: h("div", {}, h("div", "bar", picker("Records from", points, point, listen), hold, hint), list), update() {}, close: () => stop.abort(), tapped: () => point };
}

/** @type {(definition: Definition) => View} */
export function stateBrowser({ name, graph }) {
  const { segments: [, , , wanted = ""], query: given } = address();
  const ids = [...new Set(graph.nodes.flatMap(({ state }) => state ?? []))];
  if (!ids.length) return { element: h("p", "empty", "This topology keeps no state."), update() {} };
  let [id, turn, dueAt] = [ids.includes(wanted) ? wanted : ids.at(-1) ?? "", 0, 0];
  /** @type {string[]} The cursor of each page after the first, up to the one that is shown. */
  let cursors = [];
  const [list, pager] = [h("div", "records"), h("div", "pager")];
  const go = async (/** @type {string[]} */ trail) => {
    const [mine, began] = [++turn, performance.now()];
    [cursors, dueAt] = [trail, Infinity];
    try {
      const query = { [WINDOW.test(search.value) ? "key" : mode.value]: search.value, limit: PAGE_ROWS, cursor: trail.at(-1) };
      /** @type {Rows} */
      const { rows, cursor } = await call(topologyPath(name, "state", id), query, {}, parseExactly);
      if (mine !== turn) return;
      const empty = cursor ? "No row so far. There may be some on the next page." : "No committed row matches.";
      patch(list, rows.length ? table(["Key", "Value"], rows.map(({ key, value }) => [verbatim(key), json(value)])) : h("p", "empty", empty));
      patch(pager, h("button", { disabled: !trail.length, onclick: () => go(trail.slice(0, -1)) }, "Previous"),
        h("button", { disabled: !cursor, onclick: () => go([...trail, cursor ?? ""]) }, "Next"));
      // Only the scan of a table is costly. A slow answer from a step has waited for a task that moved.
      const isTable = graph.nodes.some(({ kind, state }) => kind === "table" && state === id);
      dueAt = performance.now() + Math.max(REFRESH_MS, isTable ? Math.min(MAX_REFRESH_MS, (performance.now() - began) / BUSY_SHARE) : 0);
    } catch (error) {
      if (mine !== turn) return;
      patch(list, notice("waiting", "Trying again", explain(error)));
      // The time that a failure took says nothing of the table's size. A cursor may not outlive an edit.
      [cursors, dueAt] = [hasCode(error, "invalid") ? [] : trail, performance.now() + REFRESH_MS];
    }
  };
  const mode = h("select", { "aria-label": "How to match", onchange: () => choose(id) }, h("option", { value: "prefix" }, "Key starts with"), h("option", { value: "key" }, "Key is"));
  const search = h("input", { type: "search", "aria-label": "Key", placeholder: "any", oninput: () => choose(id) });
  [mode.value, search.value] = [given.get("match") === "key" ? "key" : "prefix", given.get("key") ?? ""];
  const choose = (/** @type {string} */ chosen) => {
    id = chosen;
    rewrite(linkTo(name, "state"), linkTo(name, "state", id), { key: search.value, match: mode.value === "key" ? "key" : "" });
    go([]);
  };
  choose(id);
  return {
    element: h("div", {}, h("div", "bar", picker("State of", ids, id, choose), mode, search, pager), list),
    update() {
      if (performance.now() > dueAt) go(cursors);
    },
  };
}
