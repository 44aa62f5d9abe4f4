// What has happened on every instance, newest first.

import { follow } from "./api.js";
import { h, patch, prose, shortName } from "./dom.js";

/** @import { Happening } from "./types.js" */

const KEPT_EVENTS = 5000;
const SHOWN_EVENTS = 100;
/** A burst of events, as when 300 files arrive, is drawn a few times and not once for each. */
const DRAW_DELAY_MS = 100;
/** @type {[string, (event: Happening) => boolean][]} */
const FILTERS = [
  ["Everything", () => true],
  ["Trouble", ({ kind }) => ["failed", "rejected", "trouble", "left", "corrupted", "replaced", "recovered"].includes(kind)],
  ["What people did", ({ kind, by }) => Boolean(by) || kind === "steered" || kind === "saved"],
];

/**
 * @param {HTMLElement} parent
 * @param {() => void} onEvent
 * @returns {{ narrow(topology: string): void, reopen(): void }} `reopen` is for a new token, whose role may see more or less
 */
export function timeline(parent, onEvent) {
  const list = h("ol", { class: "timeline", tabindex: 0, "aria-label": "Events, newest first" });
  const filter = h("select", { "aria-label": "Events to show", onchange: render }, FILTERS.map(([title]) => h("option", {}, title)));
  parent.append(h("div", "bar", h("h2", {}, "Timeline"), filter), list);
  /** @type {Map<string, Happening>} A stream that is opened again repeats the latest. */
  const events = new Map();
  let [topology, isDue, stream] = ["", false, new AbortController()];

  function render() {
    isDue = false;
    const relevant = [...events.values()].filter((event) => (!topology || !event.topology || event.topology === topology) && FILTERS[filter.selectedIndex]?.[1](event));
    const latest = relevant.reverse().sort((a, b) => b.time - a.time).slice(0, SHOWN_EVENTS);
    patch(list, latest.length ? latest.map(entry) : h("li", "muted", "Nothing has happened yet."));
  }

  /** @param {Happening} event */
  function take(event) {
    events.set(`${event.instance} ${event.time} ${event.message}`, event);
    if (events.size > KEPT_EVENTS) {
      // Each instance sends its own past, so the order of arrival is not the order of age.
      [...events].sort(([, a], [, b]) => a.time - b.time).slice(0, KEPT_EVENTS / 5).forEach(([key]) => events.delete(key));
    }
    if (!isDue) setTimeout(render, DRAW_DELAY_MS);
    isDue = true;
    onEvent();
  }

  function reopen() {
    stream.abort();
    events.clear();
    render();
    follow("v1/events", { all: true, history: true }, (stream = new AbortController()).signal, take);
  }

  reopen();
  return {
    reopen,
    narrow(name) {
      topology = name;
      render();
    },
  };
}

/** @type {(event: Happening) => HTMLElement} */
function entry({ instance, time, kind, message, by }) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? "" : `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} `;
  const clock = h("time", { datetime: date.toISOString(), title: date.toString() }, day + date.toLocaleTimeString("en-GB"));
  const rest = message.replace(/^(\w+):? /, (start, word) => (word === kind ? "" : start)).replace(/(?<=revision \w{8})\w{8}\b/, "");
  return h("li", `event ${kind}`,
    h("div", "meta", h("strong", {}, kind), h("span", { title: instance }, shortName(instance)), clock),
    h("div", "message", prose(rest), by && h("span", "tag by", `by ${by}`)));
}
