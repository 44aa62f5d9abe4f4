// What has happened on every instance, newest first.

import { follow } from "./api.js";
import { h, patch, prose } from "./dom.js";

/** @import { Happening } from "./types.js" */

const KEPT_EVENTS = 1000;
const SHOWN_EVENTS = 100;

/**
 * @param {HTMLElement} parent
 * @param {() => void} onEvent
 * @returns {{ narrow(topology: string): void }}
 */
export function timeline(parent, onEvent) {
  const list = h("ol", { class: "timeline", tabindex: 0, "aria-label": "Events, newest first" });
  parent.append(h("h2", {}, "Timeline"), list);
  /** @type {Map<string, Happening>} A stream that is opened again repeats the latest. */
  const events = new Map();
  let [topology, isDue] = ["", false];

  const render = () => {
    isDue = false;
    const relevant = [...events.values()].filter((event) => !topology || !event.topology || event.topology === topology);
    const latest = relevant.reverse().sort((a, b) => b.time - a.time).slice(0, SHOWN_EVENTS);
    patch(list, latest.length ? latest.map(entry) : h("li", "muted", "Nothing has happened yet."));
  };

  follow("v1/events", { all: true, history: true }, new AbortController().signal, (/** @type {Happening} */ event) => {
    events.set(`${event.instance} ${event.time} ${event.message}`, event);
    if (events.size > KEPT_EVENTS) events.delete(events.keys().next().value ?? "");
    if (!isDue) requestAnimationFrame(render);
    isDue = true;
    onEvent();
  });
  return {
    narrow(name) {
      topology = name;
      render();
    },
  };
}

/** @type {(event: Happening) => HTMLElement} */
function entry({ instance, time, kind, message }) {
  const date = new Date(time);
  const clock = h("time", { datetime: date.toISOString(), title: date.toLocaleString() }, date.toLocaleTimeString("en-GB"));
  const rest = message.replace(new RegExp(`^${kind}:? `), "").replace(/(?<=revision \w{8})\w{8}\b/, "");
  return h("li", `event ${kind}`,
    h("div", "meta", h("strong", {}, kind), h("span", {}, instance), clock),
    h("div", "message", prose(rest)));
}
