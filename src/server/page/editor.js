// Edits a topology's file. Every instance checks each draft, so mistakes, conflicts and the plan show before saving.
//
// A save names the texts that it may replace: the one that the draft began from, and any that its author has been shown since.

import { linkTo, rewrite } from "./address.js";
import { ApiError, call, explain, failureOf, hasCode, isUnanswered, topologyPath } from "./api.js";
import { Cluster } from "./cluster.js";
import { Code, withNewlines } from "./code.js";
import { conflictView } from "./conflict.js";
import { ask, button } from "./controls.js";
import { difference } from "./difference.js";
import { h, notice, patch } from "./dom.js";
import { OwnDraft, allDrafts, download, linkToDraft, writtenAt } from "./drafts.js";
import { describeChange, describePlan, needsReading } from "./plan.js";

/** @import { Query } from "./api.js" */
/** @import { Base } from "./drafts.js" */
/** @import { Change, Failure, FileText, Plan } from "./types.js" */
/** @typedef {{ name: string, plan?: Plan, failure?: Failure }} Verdict A folder that is read-only gives both. */

const CHECK_DELAY_MS = 250;
/** A change of comments alone shows in no status, so the files are read on a timer. */
const REREAD_MS = 2000;
const SAVE_PATIENCE_MS = 30_000;
/** The failures that the text itself causes. After any other, the check is repeated. */
const LASTING = ["invalid", "refused", "changed", "conflict", "too_large"];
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

export class Editor {
  /** Empty for a new topology, whose name is in its text. */
  #name;
  #draft;
  /** @type {Base | undefined} There is none until the file has been read. */
  #base;
  /** @type {FileText[]} */
  #files = [];
  /** @type {Verdict | undefined} There is none from an edit until its check has ended. */
  #verdict;
  /** The name of the new topology for which `#base` holds. */
  #checkedName = "";
  #cluster = new Cluster();
  /** The label of the button that is saving. */
  #saving = "";
  /** @type {() => (HTMLElement | false)[]} What came of the last save. */
  #outcome = () => [];
  #checking = new AbortController();
  #timer = 0;
  #rereadAt = 0;
  #lives = "";
  /** @type {Date | undefined} When the editor last took over a change that someone else had made. */
  #followedOn;
  #isClosed = false;
  #code = new Code({ onEdit: () => this.#edited(), onSave: () => this.#saveByKey() });
  #conflict = conflictView({ keep: (conflicts) => this.#agree(conflicts), take: (file, conflicts) => this.#take(file, conflicts) });
  #difference = difference();
  #parts = { report: h("div", { id: "verdict", class: "notices", role: "status" }), buttons: h("div", "actions"), outcome: h("div", { class: "notices", role: "status" }), draft: h("div", "notices draft") };

  /**
   * @param {string} name
   * @param {string} draftId of a stored draft to go on with
   */
  constructor(name, draftId) {
    this.#name = name;
    this.#draft = new OwnDraft(name, draftId);
    // The tab remembers its draft from here on, and may give it another id.
    const place = name ? linkTo(name, "edit") : "#/new";
    if (draftId) rewrite(place, place);
    const { report, buttons, outcome, draft } = this.#parts;
    const side = h("div", "side", buttons, outcome, h("h3", {}, "Plan"), report, draft);
    this.element = h("div", {}, this.#conflict.element, h("div", "editor", this.#code.element, side), this.#difference.element);
    const { stored } = this.#draft;
    if (stored) this.#begin(stored.base, stored.text);
    else if (!name) this.#begin({ text: STARTER, tags: [] });
    else this.#draw();
  }

  /** @param {Cluster} cluster */
  update(cluster) {
    this.#cluster = cluster;
    // Another tab has saved or discarded the stored copy, while this one still shows it.
    if (this.#isDirty && !this.#draft.isIntact) this.#store();
    if (performance.now() >= this.#rereadAt && !this.#saving) this.#reread();
    this.#draw();
  }

  /** @type {() => boolean} */
  isAtRisk() {
    return this.#draft.isAtRisk;
  }

  /** @type {() => void} */
  close() {
    this.#isClosed = true;
    this.#forgetVerdict();
    this.#conflict.show([], "", false);
    this.#code.close();
  }

  /** @returns {boolean} */
  get #isDirty() {
    return this.#base !== undefined && this.#code.text !== withNewlines(this.#base.text);
  }

  /** @returns {string} The text, with the line ends that the file has. */
  get #text() {
    return this.#base?.text.includes("\r\n") ? this.#code.text.replaceAll("\n", "\r\n") : this.#code.text;
  }

  /** @returns {boolean} */
  get #maySave() {
    return Boolean(this.#verdict?.plan && !this.#verdict.plan.refusal);
  }

  /** @type {(base: Base, text?: string) => void} */
  #begin(base, text = base.text) {
    this.#base = base;
    this.#code.replace(text);
    this.#store();
    this.#forgetVerdict();
    this.#check();
  }

  /** @type {() => void} */
  #store() {
    if (this.#base && this.#isDirty) this.#draft.keep(this.#code.text, this.#base);
    else this.#draft.discard();
  }

  /** @type {() => void} */
  #edited() {
    // Typing may come before the file has. A save then meets the file as a conflict.
    this.#base ??= { text: "", tags: [] };
    this.#store();
    this.#outcome = () => [];
    this.#forgetVerdict();
    this.#timer = window.setTimeout(() => this.#check(), CHECK_DELAY_MS);
  }

  /** @type {() => void} */
  #forgetVerdict() {
    clearTimeout(this.#timer);
    this.#checking.abort();
    this.#verdict = undefined;
    this.#difference.outdate();
    this.#draw();
  }

  /** @type {() => Promise<void>} Follows the file while there is no draft, and checks again if anything has changed. */
  async #reread() {
    const base = this.#base;
    this.#rereadAt = Infinity;
    /** @type {{ files: FileText[] } | undefined} */
    const answer = this.#name ? await call(topologyPath(this.#name, "file"), { all: true }).catch(() => undefined) : { files: [] };
    this.#rereadAt = performance.now() + REREAD_MS;
    // What was read may be older than a save or a choice that came meanwhile.
    if (!answer || this.#isClosed || this.#saving || base !== this.#base) return;
    const hasChanged = JSON.stringify(answer.files) !== JSON.stringify(this.#files);
    const isInDoubt = this.#lives !== this.#cluster.lives || (this.#verdict?.failure && !LASTING.includes(this.#verdict.failure.code));
    [this.#files, this.#lives] = [answer.files, this.#cluster.lives];
    const onDisk = this.#onDisk();
    if (hasChanged && onDisk && (!this.#isDirty || withNewlines(onDisk.text) === this.#code.text)) {
      if (base && withNewlines(onDisk.text) !== this.#code.text) this.#followedOn = new Date();
      this.#begin(onDisk);
    } else if (!this.#base) await this.#beginWithNoFile();
    else if ((hasChanged || isInDoubt) && this.#verdict) await this.#check();
  }

  /** @type {() => Base | undefined} The file of this instance, or else of the first that has one. */
  #onDisk() {
    const { text, etag } = this.#files.find((file) => file.text !== null) ?? {};
    return typeof text === "string" && etag ? { text, tags: [etag] } : undefined;
  }

  /** @type {() => Promise<void>} A program added the topology, or it was removed. Its history may still have its text. */
  async #beginWithNoFile() {
    const history = await call(topologyPath(this.#name, "history"), { diff: true }).catch(() => undefined);
    if (!this.#base && !this.#isClosed) this.#begin({ text: history?.revisions[0]?.text ?? `name: ${this.#name}\n`, tags: [] });
  }

  /** @type {(name: string, query: Query, signal?: AbortSignal) => Promise<any>} */
  #put(name, query, signal) {
    // The text may have come from another instance, while this one has no file to replace.
    const tags = !query.all && this.#files[0]?.text === null ? [] : this.#base?.tags ?? [];
    const headers = new Headers(tags.length ? { "if-match": tags.join(", ") } : { "if-none-match": "*" });
    return call(topologyPath(name), query, { method: "PUT", body: this.#text, headers, signal });
  }

  /** @type {() => Promise<void>} */
  async #check() {
    clearTimeout(this.#timer);
    this.#checking.abort();
    const { signal: ended } = (this.#checking = new AbortController());
    const signal = AbortSignal.any([ended, AbortSignal.timeout(SAVE_PATIENCE_MS)]);
    /** @type {Verdict} */
    const verdict = { name: this.#name };
    try {
      verdict.name ||= await this.#nameInText(signal);
      // An instance that does not answer must not keep the plan from showing. A save tells of it.
      verdict.plan = await this.#put(verdict.name, { all: true, dry_run: true, partial: true }, signal);
    } catch (error) {
      verdict.failure = failureOf(error);
      if (hasCode(error, "io")) verdict.plan = await call(topologyPath(verdict.name), { dry_run: true }, { method: "PUT", body: this.#text, signal }).catch(() => undefined);
    }
    if (!ended.aborted) this.#conclude(verdict);
  }

  /** @type {(signal: AbortSignal) => Promise<string>} Only the instance's own parser knows it for sure. */
  async #nameInText(signal) {
    /** @type {{ name: string | null, error: Failure | null }} */
    const { name, error } = await call("v1/outline", {}, { method: "POST", body: this.#text, signal });
    if (name === null) throw new ApiError(error ?? { code: "invalid", message: "it has no `name`", line: null, column: null });
    // Leave to replace one topology is no leave to replace another.
    if (this.#base && name !== this.#checkedName) this.#base = { ...this.#base, tags: [] };
    return (this.#checkedName = name);
  }

  /** @type {(verdict: Verdict) => void} */
  #conclude(verdict) {
    const { name, plan, failure } = (this.#verdict = verdict);
    this.#code.mark(mistakeOf(failure));
    this.#conflict.show(failure?.conflicts ?? [], this.#code.text, !this.#name);
    this.#difference.show(plan && !plan.changes_nothing ? { name, text: this.#text } : undefined);
    this.#draw();
  }

  /** @type {(conflicts: FileText[], text?: string) => void} From now on a save may replace the texts that were shown. */
  #agree(conflicts, text) {
    const tags = conflicts.flatMap(({ etag }) => etag ?? []);
    this.#outcome = () => [];
    this.#conflict.show([], "", false);
    this.#begin({ text: text ?? this.#base?.text ?? "", tags: tags.length ? [...(this.#base?.tags ?? []), ...tags] : [] }, text ?? this.#code.text);
    this.#code.focus();
  }

  /** @type {(file: FileText, conflicts: FileText[]) => void} The draft is set aside, and stays among the drafts. */
  #take({ text }, conflicts) {
    this.#draft.setAside();
    this.#agree(conflicts, text ?? "");
  }

  /** @type {() => Promise<void>} */
  async #discard() {
    if (!await ask("Discard the draft?", "Discard", "Ctrl+Z in the editor brings it back, until you leave.")) return;
    this.#outcome = () => [];
    this.#begin(this.#onDisk() ?? { text: this.#base?.text ?? "", tags: [] });
  }

  /** @type {(label: string, query: Query) => Promise<void>} */
  async #save(label, query) {
    if (!this.#verdict || !this.#maySave || this.#saving) return;
    const [{ name }, text] = [this.#verdict, this.#text];
    [this.#saving, this.#outcome] = [label, () => [notice("starting", "Saving", query.all ? "Every instance checks the file first." : "")]];
    this.#draw();
    try {
      /** @type {Change} */
      const change = await this.#put(name, query, AbortSignal.timeout(SAVE_PATIENCE_MS));
      this.#outcome = () => describeChange(change);
      // Without a tag this instance has not saved it, and the draft stays a draft.
      if (change.etag && !this.#isClosed) {
        [this.#base, this.#followedOn] = [{ text, tags: [change.etag] }, undefined];
        this.#store();
        if (!this.#name && !change.error) location.hash = linkTo(name);
      }
    } catch (error) {
      const rest = "Save on those that answer";
      const offer = () => hasCode(error, "unreachable") && button(rest, () => this.#save(rest, { all: true, partial: true }));
      const [label, why] = isUnanswered(error) ? ["Not confirmed", `${explain(error)} It may have saved the file.`] : ["Not saved", explain(error)];
      this.#outcome = () => [notice("failed", label, why, offer())];
    }
    this.#saving = "";
    this.#draw();
    if (!this.#isClosed) await this.#check();
  }

  /** @type {() => Promise<void>} The key may come before the plan. Then it saves only if the plan holds nothing that should be read first. */
  async #saveByKey() {
    if (this.#saving) return;
    const isUnseen = !this.#verdict;
    if (isUnseen) {
      this.#outcome = () => [notice("starting", "Checking")];
      this.#draw();
      await this.#check();
    }
    const plan = this.#verdict?.plan;
    if (!plan || !this.#maySave) this.#outcome = () => [notice("failed", "Not saved", "The plan does not allow it.")];
    else if (isUnseen && needsReading(plan)) this.#outcome = () => [notice("waiting", "Not saved yet", "Read the plan, and press Ctrl+S again.")];
    else await this.#save(this.#saveLabel, { all: true });
    this.#draw();
  }

  /** @returns {string} */
  get #saveLabel() {
    return this.#cluster.instances.length > 1 ? "Save on every instance" : "Save";
  }

  /** @type {() => void} */
  #draw() {
    const { report, buttons, outcome, draft } = this.#parts;
    const { plan, failure } = this.#verdict ?? {};
    const mistake = mistakeOf(failure);
    patch(report, !this.#verdict && h("p", "muted", "Checking…"),
      mistake ? notice("failed", `Line ${mistake.line}`, mistake.message, button("Go there", () => this.#code.reveal(mistake)))
        : failure && notice("failed", "Cannot be saved", failure.code === "changed" ? "First settle the conflict above." : failure.message),
      plan && describePlan(plan));
    /** @type {(label: string, query: Query, kind?: string) => HTMLElement} */
    const save = (label, query, kind) => button(label, () => this.#save(label, query), { kind, busy: this.#saving === label, blocked: !this.#maySave || this.#saving !== "", title: kind && "Ctrl+S" });
    patch(buttons, save(this.#saveLabel, { all: true }, "primary"), this.#cluster.instances.length > 1 && save("Only on this one", {}));
    patch(outcome, this.#outcome());
    patch(draft, this.#aboutTheDraft());
  }

  /** @type {() => (HTMLElement | false)[]} */
  #aboutTheDraft() {
    const { stored, isAtRisk } = this.#draft;
    const rejected = this.#files.find((file) => file.rejected && file.text === this.#base?.text);
    const others = allDrafts().filter(({ id, name, text }) => name === this.#name && id !== stored?.id && text !== this.#code.text);
    const actions = h("div", "actions", button("Download", () => download(this.#verdict?.name || this.#name, this.#text)), button("Discard", () => this.#discard()));
    return [
      this.#followedOn !== undefined && notice("waiting", "The file was changed", `The editor took its new text at ${this.#followedOn.toLocaleTimeString("en-GB")}.`),
      rejected !== undefined && notice("rejected", `The file on ${rejected.instance} was rejected`, "You are editing that file. History has the text that runs."),
      this.#isDirty && (isAtRisk ? notice("failed", "The browser could not store this draft", "Download it, or it is lost when you leave.", actions)
        : notice("removed", "Draft", "This browser keeps it until it is saved or discarded.", actions)),
      ...others.map((it) => notice("waiting", "Another draft", `It was written ${writtenAt(it)}.`, h("a", { href: linkToDraft(it) }, "Open that draft"))),
    ];
  }
}

/** @type {(failure?: Failure) => import("./code.js").Mistake | undefined} */
function mistakeOf(failure) {
  return failure?.line ? { line: failure.line, column: failure.column ?? 1, message: failure.message.replace(/^.*?:\d+:\d+: /, "") } : undefined;
}
