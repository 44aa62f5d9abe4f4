// Records: those that go by, and those that a step keeps.

import { call, explain, follow, parseExactly, topologyPath } from "./api.js";
import { linkTo } from "./cluster.js";
import { h, moment, notice, patch, table } from "./dom.js";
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

/** @type {(definition: Definition, wanted: string) => View} */
export function tap({ name, graph }, wanted) {
  const steps = graph.nodes.filter(({ kind }) => !kind.startsWith("topic")).map(({ id }) => id);
  const points = [...graph.flows, ...steps];
  /** @type {Sample[]} */
  let samples = [];
  let [stop, trouble, isHeld, isDue] = [new AbortController(), "", false, false];
  const list = h("div", "records");
  const render = () => {
    isDue = false;
    const rows = samples.map(({ time, task, key, value, omitted }) =>
      [moment(time), h("code", "muted", task.slice(name.length + 1)), h("code", {}, key ?? "null"), omitted ? h("em", "muted", omitted) : json(value)]);
    patch(list, trouble && notice("failed", "No tap", trouble), rows.length ? table(["Time", "Task", "Key", "Value"], rows) : h("p", "empty", "Waiting for a record…"));
  };
  const take = (/** @type {Sample} */ sample) => {
    if (isHeld) return;
    samples = [sample, ...samples].slice(0, TAPPED_RECORDS);
    if (!isDue) requestAnimationFrame(render);
    isDue = true;
  };
  const listen = (/** @type {string} */ flow) => {
    stop.abort();
    [stop, samples] = [new AbortController(), []];
    follow(topologyPath(name, "tap"), { flow, rate: TAP_RATE }, stop.signal, take, (text) => {
      [trouble, list.dataset.open] = [text, text ? "" : flow];
      render();
    });
  };
  /** @type {HTMLButtonElement} */
  const hold = h("button", { "aria-pressed": "false", onclick: () => hold.setAttribute("aria-pressed", String((isHeld = !isHeld))) }, "Hold");
  const first = points.includes(wanted) ? wanted : graph.flows.at(-1) ?? points[0] ?? "";
  const choose = (/** @type {string} */ point) => {
    history.replaceState(null, "", linkTo(name, "tap", point));
    listen(point);
  };
  listen(first);
  const hint = h("span", "muted", `Up to ${TAP_RATE} a second from each instance, before they are committed.`);
  return { element: h("div", {}, h("div", "bar", picker("Records leaving", points, first, choose), hold, hint), list), update() {}, close: () => stop.abort() };
}

/** @type {(definition: Definition, wanted: string) => View} */
export function stateBrowser({ name, graph }, wanted) {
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
      patch(list, rows.length ? table(["Key", "Value"], rows.map(({ key, value }) => [h("code", {}, key), json(value)])) : h("p", "empty", empty));
      patch(pager, h("button", { disabled: !trail.length, onclick: () => go(trail.slice(0, -1)) }, "Previous"),
        h("button", { disabled: !cursor, onclick: () => go([...trail, cursor ?? ""]) }, "Next"));
    } catch (error) {
      if (mine === turn) patch(list, notice("failed", "No rows", explain(error)));
    } finally {
      if (mine === turn) dueAt = performance.now() + Math.max(REFRESH_MS, Math.min(MAX_REFRESH_MS, (performance.now() - began) / BUSY_SHARE));
    }
  };
  const mode = h("select", { "aria-label": "How to match", onchange: () => go([]) }, h("option", { value: "prefix" }, "Key starts with"), h("option", { value: "key" }, "Key is"));
  const search = h("input", { type: "search", "aria-label": "Key", placeholder: "any", oninput: () => go([]) });
  const choose = (/** @type {string} */ chosen) => {
    id = chosen;
    history.replaceState(null, "", linkTo(name, "state", id));
    go([]);
  };
  go([]);
  return {
    element: h("div", {}, h("div", "bar", picker("State of", ids, id, choose), mode, search, pager), list),
    update() {
      if (performance.now() > dueAt) go(cursors);
    },
  };
}
