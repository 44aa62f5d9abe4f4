// Chooses the view from the address, and keeps it up to date.

import { access, may, readAccess } from "./access.js";
import { address, lastAt } from "./address.js";
import { call, explain, hasCode } from "./api.js";
import { Cluster } from "./cluster.js";
import { h, patch } from "./dom.js";
import { allDrafts, draftList } from "./drafts.js";
import { Editor } from "./editor.js";
import { overview } from "./overview.js";
import { timeline } from "./timeline.js";
import { TopologyView } from "./topology.js";

/** @import { ClusterStatus, View } from "./types.js" */

const POLL_MS = 1000;
const EVENT_DELAY_MS = 80;

/** @type {(selector: string) => HTMLElement} */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

const main = find("main");
const dialog = /** @type {HTMLDialogElement} */ (find("#token"));
const events = timeline(find("aside"), () => schedule(EVENT_DELAY_MS));
let cluster = new Cluster();
/** @type {View | undefined} There is none until the role is known. */
let view;
/** The topology that is shown, if one is. */
let shown = "";
let shownAt = location.hash;
/** Whether the role must be asked for. An instance that comes back may have other tokens. */
let isAccessStale = true;
let [timer, dueAt, rest, isReading] = [0, Infinity, 0, false];

/** @type {() => void} */
function navigate() {
  const [section = "", name = "", tab = "", detail = ""] = address().segments;
  const wanted = section === "t" ? name : "";
  if (!view || !wanted || wanted !== shown) {
    if (view?.isAtRisk?.() && !confirm("The browser could not store the draft. Leave, and lose it?")) return history.replaceState(null, "", shownAt);
    view?.close?.();
    view = wanted ? new TopologyView(wanted, () => schedule(0)) : section === "new" ? newTopology(name) : section === "drafts" ? draftList() : overview();
    [shown, cluster] = [wanted, new Cluster()];
    const isFirst = !main.firstChild;
    main.replaceChildren(view.element);
    if (!isFirst) main.focus();
    document.title = wanted ? `${wanted} · anabranch` : "anabranch";
    events.narrow(wanted);
  }
  shownAt = location.hash;
  if (view instanceof TopologyView) view.open(tab, detail);
  schedule(0);
}

/** @type {(draft: string) => View} */
function newTopology(draft) {
  const within = (/** @type {HTMLElement} */ body) => h("div", "stack", h("h1", {}, "New topology"), h("section", "card", body));
  if (!may("edit")) return { element: within(h("p", "empty", "This needs a token with the role edit.")), update() {} };
  const editor = new Editor("", draft);
  return { element: within(editor.element), update: (latest) => editor.update(latest), close: () => editor.close(), isAtRisk: () => editor.isAtRisk() };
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
  const began = performance.now();
  isReading = true;
  try {
    if (isAccessStale) await learnRole();
    const reader = view;
    /** @type {ClusterStatus} */
    const status = await call("v1/cluster", shown ? { topology: shown } : { brief: true });
    if (reader !== view) return schedule(0);
    isAccessStale = cluster.take(status, began);
    show("");
  } catch (error) {
    isAccessStale = true;
    show(explain(error));
    if (hasCode(error, "unauthorized")) askForToken(sessionStorage.getItem("token") ? "That token is wrong." : "");
  } finally {
    // The time spent waiting for a hung instance is no load, and then is when the page must be fresh.
    const isWhole = !isAccessStale && cluster.instances.every(({ reachable }) => reachable);
    [isReading, rest] = [false, isWhole ? Math.min(5 * POLL_MS, 3 * (performance.now() - began)) : 0];
    schedule(POLL_MS);
  }
}

/** @type {() => Promise<void>} */
async function learnRole() {
  const { role } = access;
  await readAccess();
  if (view && role === access.role) return;
  view?.close?.();
  view = undefined;
  navigate();
}

/** @type {(trouble: string) => void} */
function show(trouble) {
  document.body.classList.toggle("offline", trouble !== "");
  const since = cluster.instances.length ? ` This is how it was at ${cluster.readOn.toLocaleTimeString("en-GB")}.` : "";
  patch(find("#connection"), trouble ? trouble + since : "Live");
  if (trouble) return;
  view?.update(cluster);
  const app = cluster.instances.find(({ reachable }) => reachable)?.app;
  patch(find("#trail"), h("a", { href: lastAt("#/") }, app === "anabranch" ? "cluster" : app), shown && h("span", { "aria-current": "page" }, shown));
  const drafts = may("edit") ? allDrafts().length : 0;
  patch(find("#offers"),
    access.name !== null && h("button", { id: "access", title: "Use another token", onclick: () => askForToken("") }, access.name, h("span", "tag", access.role)),
    drafts > 0 && h("a", { class: "button", href: "#/drafts" }, `Drafts (${drafts})`),
    may("edit") && h("a", { class: "button", href: "#/new" }, "New topology"));
}

/** @type {(complaint: string) => void} */
function askForToken(complaint) {
  patch(find("#token [role=alert]"), complaint);
  dialog.showModal();
}

find("#token form").onsubmit = (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (find("#token input"));
  sessionStorage.setItem("token", input.value.trim());
  [input.value, isAccessStale] = ["", true];
  dialog.close();
  events.reopen();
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
  const isTyping = event.target instanceof Element && event.target.matches("input, select, .code");
  if (event.key === "/" && !isTyping && search instanceof HTMLElement) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("beforeunload", (event) => view?.isAtRisk?.() && event.preventDefault());
addEventListener("hashchange", () => view && navigate());
schedule(0);
