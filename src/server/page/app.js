// Chooses the view from the address, and keeps it up to date.

import { ApiError, call, explain } from "./api.js";
import { Cluster } from "./cluster.js";
import { editor } from "./editor.js";
import { h, patch } from "./dom.js";
import { overview } from "./overview.js";
import { timeline } from "./timeline.js";
import { TopologyView } from "./topology.js";

/** @import { Member, View } from "./types.js" */

const POLL_MS = 1000;
const EVENT_DELAY_MS = 80;
const PATIENCE_MS = 15_000;

/** @type {(selector: string) => HTMLElement} */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

const main = find("main");
const dialog = /** @type {HTMLDialogElement} */ (find("#token"));
const events = timeline(find("aside"), () => schedule(EVENT_DELAY_MS));
let cluster = new Cluster();
/** @type {View} */
let view = overview();
/** The topology that is shown, if one is. */
let shown = "";
let address = location.hash;
let [timer, dueAt, rest, isReading] = [0, Infinity, 0, false];

/** @type {() => void} */
function navigate() {
  const [section, name = "", tab = "", detail = ""] = location.hash.split("/").slice(1).map(decode);
  const wanted = section === "t" ? name : "";
  if (!wanted || wanted !== shown) {
    if (view.hasDraft?.() && !confirm("Leave, and lose the draft that is not saved?")) return history.replaceState(null, "", address);
    view.close?.();
    view = wanted ? new TopologyView(wanted) : section === "new" ? editor() : overview();
    [shown, cluster] = [wanted, new Cluster()];
    const isFirst = !main.firstChild;
    main.replaceChildren(view.element);
    if (!isFirst) main.focus();
    document.title = wanted ? `${wanted} · anabranch` : "anabranch";
    events.narrow(wanted);
  }
  address = location.hash;
  if (view instanceof TopologyView) view.open(tab, detail);
  schedule(0);
}

/** @type {(segment: string) => string} */
function decode(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

/** @type {(delay: number) => void} A large cluster is read less often, so that watching costs it little. */
function schedule(delay) {
  const at = performance.now() + (delay && Math.max(delay, rest));
  if (at >= dueAt) return;
  clearTimeout(timer);
  [dueAt, timer] = [at, window.setTimeout(read, at - performance.now())];
}

/** @type {() => Promise<void>} */
async function read() {
  dueAt = Infinity;
  if (isReading || document.hidden || dialog.open) return schedule(POLL_MS / 4);
  const [reader, began] = [view, performance.now()];
  isReading = true;
  try {
    const query = shown ? { topology: shown } : { brief: true };
    /** @type {{ instances: Member[] }} */
    const { instances } = await call("v1/cluster", query, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (reader !== view) return schedule(0);
    cluster.take(instances);
    show("");
  } catch (error) {
    show(explain(error));
    if (error instanceof ApiError && error.failure.code === "unauthorized") askForToken();
  } finally {
    [isReading, rest] = [false, Math.min(5 * POLL_MS, 3 * (performance.now() - began))];
    schedule(POLL_MS);
  }
}

/** @type {(trouble: string) => void} */
function show(trouble) {
  document.body.classList.toggle("offline", trouble !== "");
  patch(find("#connection"), trouble || "Live");
  if (trouble) return;
  const app = cluster.instances.find(({ reachable }) => reachable)?.app;
  patch(find("#trail"), h("a", { href: "#/" }, app === "anabranch" ? "cluster" : app), shown && h("span", { "aria-current": "page" }, shown));
  view.update(cluster);
}

/** @type {() => void} */
function askForToken() {
  patch(find("#token [role=alert]"), sessionStorage.getItem("token") && "That token is wrong.");
  dialog.showModal();
}

find("#token form").onsubmit = (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (find("#token input"));
  sessionStorage.setItem("token", input.value.trim());
  input.value = "";
  dialog.close();
  schedule(0);
};

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
find("#theme").onclick = () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
};

addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  const isTyping = event.target instanceof Element && event.target.matches("input, textarea, select");
  if (event.key === "/" && !isTyping && search instanceof HTMLElement) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("beforeunload", (event) => view.hasDraft?.() && event.preventDefault());
addEventListener("hashchange", navigate);
navigate();
