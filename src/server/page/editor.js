// Edits a definition. The instance checks each draft, so mistakes, the plan and the difference show before saving.

import { ApiError, call, explain, topologyPath } from "./api.js";
import { Cluster, linkTo } from "./cluster.js";
import { difference } from "./difference.js";
import { h, notice, patch, prose } from "./dom.js";
import { yaml } from "./highlight.js";
import { describeChange, describePlan, needsReading } from "./plan.js";

/** @import { Change, Definition, Failure, Plan, View } from "./types.js" */

const CHECK_DELAY_MS = 250;
const STARTER = `name: hello
description: Counts made-up visits by page.
sources:
  visits:
    generate:
      every: 100ms
      partitions: 4
      value:
        page: "['home', 'search', 'cart'][sequence % 3]"
flows:
  counted:
    from: visits
    steps:
      - aggregate:
          id: per_page
          by: value.page
          fields:
            visits: count()
    to: hello-counts
`;

/**
 * @param {Definition} [saved] without one, it writes a new topology
 * @returns {View & { follow(definition: Definition): void }}
 */
export function editor(saved) {
  let [cluster, turn, timer, isSaving, isOvertaken, rejections] = [new Cluster(), 0, 0, false, false, ""];
  /** @type {{ plan?: Plan, failure?: Failure }} */
  let verdict = {};
  const area = h("textarea", { spellcheck: "false", wrap: "off", autocapitalize: "off", "aria-label": "Definition", "aria-describedby": "verdict", oninput: edited, onkeydown: pressed });
  area.value = saved?.text ?? STARTER;
  let clean = area.value;
  const [lines, report, buttons] = [h("pre", { "aria-hidden": "true" }), h("div", { id: "verdict", class: "notices", role: "status" }), h("div", "actions")];
  const outcome = h("div", { class: "notices", role: "status" });
  const compared = difference();
  const body = h("div", {}, h("div", "editor", h("div", "sheet", h("div", "layers", lines, area)), h("div", "side", h("h3", {}, "Plan"), report, buttons, outcome)), compared.element);
  const name = () => saved?.name ?? /(?:^|[{,]\s*)"?name"?:\s*["']?([\w-]+)/m.exec(area.value)?.[1] ?? "unnamed";
  const maySave = () => !isSaving && verdict.plan !== undefined && !verdict.plan.refusal && !isTaken();
  const isTaken = () => !saved && Boolean(cluster.topologies.get(name())?.revisions.length);

  function paint() {
    const { plan, failure } = verdict;
    if (!plan && !failure) compared.outdate();
    else compared.show(plan && !plan.changes_nothing && !isTaken() ? { name: name(), text: area.value } : undefined);
    patch(lines, area.value.split("\n").map((text, at) => (failure?.line === at + 1 ? mistake(text, failure) : h("div", {}, yaml(text)))));
    area.setAttribute("aria-invalid", String(Boolean(failure)));
    offer();
  }

  function offer() {
    const { plan, failure } = verdict;
    patch(report, failure && notice("failed", failure.line ? `Line ${failure.line}` : "Cannot be saved", cause(failure), failure.line && h("button", { onclick: () => reveal(failure) }, "Go there")),
      isTaken() ? notice("failed", "The name is taken", "Choose another.", h("a", { href: linkTo(name(), "edit") }, `Edit ${name()} instead`)) : plan && describePlan(plan),
      isOvertaken && notice("waiting", "The file has changed", "Saving replaces what was written since this draft began."));
    const isShared = cluster.instances.length > 1;
    patch(buttons, h("button", { class: "primary", disabled: !maySave(), onclick: () => save(true), title: "Ctrl+S" }, isShared ? "Save on every instance" : "Save"),
      isShared && h("button", { disabled: !maySave(), onclick: () => save(false) }, "Only on this one"));
  }

  /** @param {Failure} failure */
  function reveal({ line, column }) {
    const at = area.value.split("\n").slice(0, (line ?? 1) - 1).join("\n").length + Number(line !== 1) + (column ?? 1) - 1;
    area.setSelectionRange(at, at);
    area.focus({ preventScroll: true });
    lines.querySelector("mark")?.scrollIntoView({ block: "center", inline: "nearest" });
  }

  function edited() {
    [verdict, turn] = [{}, turn + 1];
    paint();
    patch(outcome);
    clearTimeout(timer);
    timer = window.setTimeout(check, CHECK_DELAY_MS);
  }

  async function check() {
    const mine = ++turn;
    const found = await call(topologyPath(name()), { dry_run: true }, { method: "PUT", body: area.value }).then(
      (plan) => ({ plan }),
      (error) => ({ failure: error instanceof ApiError ? error.failure : { code: "", message: explain(error), line: null, column: null } }));
    if (mine !== turn) return;
    verdict = found;
    paint();
  }

  /** @param {boolean} all */
  async function save(all) {
    if (!maySave()) return;
    const [text, topology] = [area.value, name()];
    isSaving = true;
    offer();
    try {
      /** @type {Change} */
      const change = await call(topologyPath(topology), { all }, { method: "PUT", body: text });
      [clean, isOvertaken] = [text, false];
      patch(outcome, describeChange(change));
      if (!saved && !change.instances?.some(({ error }) => error)) location.hash = linkTo(topology);
    } catch (error) {
      patch(outcome, notice("failed", "Not saved", explain(error)));
    }
    isSaving = false;
    await check();
  }

  /** The key may come before the plan. Then it saves only if the plan holds nothing that should be read first. */
  async function saveByKey() {
    if (isSaving) return;
    const isUnseen = !verdict.plan;
    clearTimeout(timer);
    if (isUnseen) await check();
    if (!maySave()) patch(outcome, notice("failed", "Not saved", "The plan does not allow it."));
    else if (isUnseen && verdict.plan && needsReading(verdict.plan)) patch(outcome, notice("waiting", "Not saved yet", "Read the plan, and press Ctrl+S again."));
    else await save(true);
  }

  /** @param {KeyboardEvent} event Tab is left alone, so that the keyboard can leave the text. */
  function pressed(event) {
    if (event.key === "s" && (event.ctrlKey || event.metaKey)) saveByKey();
    else if (event.key === "Enter" && !event.isComposing) {
      const before = area.value.slice(0, area.selectionStart);
      // Unlike setting the value, this can be undone.
      document.execCommand("insertText", false, `\n${/^ */.exec(before.slice(before.lastIndexOf("\n") + 1))?.[0]}`);
    } else return;
    event.preventDefault();
  }

  paint();
  check();
  return {
    element: saved ? body : h("div", "stack", h("div", "title", h("h1", {}, "New topology")), h("section", "card", body)),
    update(latest) {
      cluster = latest;
      // The plan warns of a rejected edit on disk, which changes no revision.
      const now = cluster.instances.flatMap(({ rejected }) => rejected.map(({ error }) => error)).join();
      if (now !== rejections) check();
      rejections = now;
      offer();
    },
    hasDraft: () => area.value !== clean,
    follow(definition) {
      const text = definition.text.replace(/\r\n?/g, "\n");
      if (area.value === clean && text !== clean) area.value = text;
      isOvertaken ||= text !== clean && text !== area.value;
      clean = text;
      check();
    },
  };
}

/** @type {(failure: Failure) => string} The message without its place. */
const cause = ({ message, line }) => (line ? message.replace(/^.*?:\d+:\d+: /, "") : message);

/** @type {(text: string, failure: Failure) => HTMLElement} */
function mistake(text, failure) {
  const characters = [...text];
  const [before, rest] = [characters.slice(0, (failure.column ?? 1) - 1).join(""), characters.slice((failure.column ?? 1) - 1).join("")];
  const word = /^(?:[\w.-]+|.?)/u.exec(rest)?.[0] ?? "";
  return h("div", "mistake", before, h("mark", {}, word || " "), rest.slice(word.length), h("span", "hint", prose(cause(failure))));
}
