// What is wrong, and why: one line for each topology in the overview, and the whole story on a topology's own page.

import { may } from "./access.js";
import { linkTo } from "./address.js";
import { counted, h, moment, notice, prose, shortName, verbatim } from "./dom.js";

/** @import { Cluster, Copy, Topology } from "./cluster.js" */
/** @import { Attention, InputSample } from "./types.js" */

const SHOWN_FAILURES = 3;

/** @type {(cluster: Cluster, attention: Attention) => HTMLElement} */
export function concern(cluster, { kind, topology: name, instance, message }) {
  const member = cluster.instances.find((it) => it.instance === instance);
  const topology = cluster.topologies.get(name ?? "");
  const rejections = member?.rejected.filter((it) => it.topology === name && (name || message.includes(it.file))).map(({ error }) => error);
  const causes = kind === "rejected" ? rejections : name ? [topology?.error ?? topology?.reason] : [member?.error, ...(member?.troubles ?? [])];
  const known = (causes ?? []).flatMap((cause) => (cause && !message.includes(cause) ? cause : []));
  // An error's own text says all that the message does. A reader gets no such text.
  const isRepeated = known.length > 0 && (kind === "failed" || kind === "rejected") && may("steer");
  const text = (isRepeated ? known : [message, ...known]).join(" · ");
  const subject = name ? h("a", { href: kind === "rejected" && may("edit") ? linkTo(name, "edit") : linkTo(name) }, name) : instance;
  return h("p", { class: `notice ${kind}`, title: text }, h("strong", {}, kind), h("strong", "subject", subject), name && kind !== "lagging" && cluster.instances.length > 1 && h("small", "muted", `on ${shortName(instance)}`), h("span", {}, prose(text)));
}

/** @type {(topology: Topology, remedies: (HTMLElement | false)[]) => HTMLElement | false} Each failed task, with its record. */
export function failures({ tasks }, remedies) {
  const failed = tasks.filter(({ error }) => error).toSorted((a, b) => a.id.localeCompare(b.id, "en", { numeric: true }));
  return failed.length > 0 && h("section", { class: "card failure", "aria-label": "Failure" },
    h("div", "heading", h("h2", {}, `${counted(failed.length, "task")} ${failed.length > 1 ? "have" : "has"} failed`), h("div", "actions", remedies)),
    failed.slice(0, SHOWN_FAILURES).map(failure),
    failed.length > SHOWN_FAILURES && h("p", "muted", `The table of tasks has the other ${failed.length - SHOWN_FAILURES}.`));
}

/** @type {(task: Copy) => HTMLElement} */
function failure({ id, instance, error, record }) {
  return h("div", {}, h("p", "cause", h("strong", {}, `${id} on ${instance}: `), prose(error ?? "")), record && sample(record));
}

/** @type {(record: InputSample) => HTMLElement} */
function sample({ topic, partition, offset, time, key, value, headers, is_cut: isCut }) {
  /** @type {[string, import("./dom.js").Child][]} */
  const parts = [["Record", `${topic}, partition ${partition}, offset ${offset}, of ${moment(time)}${isCut ? ". Only its start is shown." : ""}`], ["Key", verbatim(key)], ["Value", verbatim(value)]];
  if (headers.length) parts.push(["Headers", headers.map(([name, text]) => h("div", {}, verbatim(name), ": ", verbatim(text)))]);
  return h("dl", { class: "record", tabindex: 0, "aria-label": "The record" }, parts.map(([title, part]) => [h("dt", {}, title), h("dd", {}, part)]));
}

/** @type {(cluster: Cluster, name: string) => HTMLElement[]} All else that keeps a topology from simply running. Each is said once. */
export function reasons(cluster, name) {
  const topology = cluster.topologies.get(name);
  /** @type {Map<string, { tone: string, label: string, text: string, where: string[] }>} */
  const said = new Map();
  /** @type {(tone: string, label: string, text: string | null, instance: string) => void} */
  const say = (tone, label, text, instance) => {
    const key = `${label} ${text}`;
    if (text) said.set(key, { tone, label, text, where: [...(said.get(key)?.where ?? []), instance] });
  };
  for (const { instance, error, troubles, rejected } of cluster.instances) {
    const status = topology?.byInstance.get(instance);
    const label = (status?.state ?? "").replace(/^./, (first) => first.toUpperCase());
    if (status && !status.tasks.some((task) => task.error)) say(status.state, label, status.error, instance);
    if (status) say(status.state, label, status.reason, instance);
    rejected.filter((file) => file.topology === name).forEach((file) => say("rejected", "Rejected", file.error, instance));
    say("stuck", "No answer", error, instance);
    troubles.forEach((text) => say("stuck", "Trouble", text, instance));
  }
  const notices = [...said.values()].map(({ tone, label, text, where }) => notice(tone, `${label} on ${where.join(", ")}`, text));
  const { kind = "", message = "" } = topology?.attention ?? {};
  // Only the attention tells of these two.
  const isUntold = kind === "lagging" || (kind === "stuck" && topology?.state === "running" && !topology.rebuild);
  return isUntold ? [notice(kind, kind === "stuck" ? "Stuck" : "Lagging", message), ...notices] : notices;
}
