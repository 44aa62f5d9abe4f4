// What the overview, the tap and the state show, and what each role is offered.

import assert from "node:assert/strict";
import { test } from "node:test";

import { TOTALS, begin, button, isInSight, notice, openTab, photograph, until } from "./browser.js";

/** @import { Page } from "playwright-core" */

/** @type {(page: Page) => Promise<string[]>} */
const listed = (page) => page.locator(".grid tbody th a").allTextContents();

/** @type {(page: Page) => Promise<string[]>} What is wider than the room that it has. */
const overflowing = (page) => page.locator("html, .scroll, .records td, .verbatim, .grid td").evaluateAll((parts) =>
  parts.filter((part) => part.scrollWidth > part.clientWidth + 1).map((part) => `${part.nodeName} ${part.textContent?.slice(0, 60)}`));

test("a tap of an output shows every flow, keys are whole, choices are kept, and three instances fit", async (context) => {
  const [sandbox, page] = await begin(context);
  const names = ["a", "b", "c"].map((zone) => `anabranch-production-eu-west-1${zone}`);
  const count = (/** @type {string} */ id) => `[aggregate: {id: ${id}, fields: {n: count()}}]`;
  const text = `name: t
sources: {s: {topic: in}}
flows:
  small: {from: s, steps: [filter: value.n < 10], to: out}
  large: {from: s, steps: [filter: value.n >= 10], to: out}
  first: {from: s, steps: ${count("one")}}
  second: {from: s, steps: ${count("two")}}
`;
  const key = `  two  spaces ${"and-very-long-".repeat(12)}end `;
  const produce = () => sandbox.produce("in", [{ key, n: 1 }, { key: "other", n: 20 }], "--key", "value.key", "--partitions", "6");
  produce();
  names.forEach((name) => sandbox.save(`${name}/t.yaml`, text));
  const [url = ""] = await Promise.all(names.map((name) => sandbox.start(name)));
  await page.setViewportSize({ width: 1280, height: 800 });
  await page.goto(url);
  await until(async () => await page.locator("[data-topology=t] [data-instance]").count() === 3);
  assert.deepEqual(await overflowing(page), []);
  assert.ok(await isInSight(page.locator("[data-topology=t] [data-figure=share]")));
  await photograph(page, "three-overview");

  await page.getByLabel("Filter topologies").fill("t running");
  await button(page, "Lag").click();
  await page.locator("[data-topology=t] a").click();
  await page.getByRole("region", { name: "Instances" }).getByRole("row").nth(3).waitFor();
  assert.deepEqual(await overflowing(page), []);
  await photograph(page, "three-topology");
  for (const goBack of [() => page.goBack(), () => page.locator("#trail a").click()]) {
    await goBack();
    await page.locator("[aria-sort=descending]", { hasText: "Lag" }).waitFor();
    assert.equal(await page.getByLabel("Filter topologies").inputValue(), "t running");
    await page.locator("[data-topology=t] a").click();
  }

  await page.locator(".node.topic").click();
  const from = (/** @type {string} */ flow) => page.getByRole("cell", { name: flow, exact: true }).first().isVisible();
  await until(async () => (produce(), await from("small") && await from("large")));
  // Unlike the text content, this is the text as it is drawn.
  const drawnKey = () => page.locator(".verbatim", { hasText: "spaces" }).first().innerText();
  assert.equal(await drawnKey(), key);
  assert.deepEqual(await overflowing(page), []);
  await photograph(page, "tap");

  await openTab(page, "State");
  await page.getByLabel("State of").selectOption("one");
  await page.getByLabel("Key", { exact: true }).fill("  two");
  await openTab(page, "Tap");
  assert.equal(await page.getByLabel("Records from").inputValue(), "topic out");
  await openTab(page, "State");
  await page.reload();
  assert.equal(await drawnKey(), key);
  assert.equal(await page.getByLabel("State of").inputValue(), "one");
  assert.equal(await page.locator(".records tbody tr").count(), 1);
  assert.deepEqual(await overflowing(page), []);
  await photograph(page, "state");
});

test("among 300 topologies, those that lag, fail and take the CPU are on the first screen, and each figure sorts and filters", async (context) => {
  const [sandbox, page] = await begin(context);
  /** @type {(name: string, topic: string, steps: string, more?: string) => void} */
  const add = (name, topic, steps, more = "") => sandbox.save(`only/${name}.yaml`, `name: ${name}\nsources: {s: {topic: ${topic}, time: value.at}}\nflows: {f: {from: s, steps: [${steps}]}}\n${more}`);
  const now = Date.now();
  sandbox.produce("few", [now, now - 3_600_000].map((at) => ({ at, n: "x" })), "--key", "value.n");
  sandbox.produce("many", Array.from({ length: 20_000 }, (_, n) => ({ at: now, n })), "--key", "value.n");
  sandbox.command("topics", "create", "empty", "--compact");
  // The notable ones come last by name.
  for (let number = 100; number < 393; number++) add(`calm-${number}`, "few", "filter: value.n != ''");
  add("x-lags", "many", "filter: true", "settings: {max_records_per_second: 5}");
  add("x-fails", "few", "map: int(value.n)");
  add("x-late", "few", "aggregate: {id: a, window: {tumbling: 1s, grace: 0s}, fields: {n: count()}}");
  add("x-misses", "few", "lookup: {table: rows, as: row}", "tables: {rows: {topic: empty}}");
  add("x-dead", "few", "map: int(value.n)", "errors: {dead_letter: letters}");
  add("x-stores", "many", "aggregate: {id: a, fields: {n: count()}}");
  const digits = "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]";
  sandbox.save("only/x-works.yaml", `name: x-works
sources: {s: {generate: {every: 5ms, value: sequence}}}
flows: {f: {from: s, steps: [map: "${digits}.map(a, ${digits}.map(b, ${digits}.map(c, string(a * b * c + value))))"]}}`);
  const url = await sandbox.start("only");
  await page.goto(url);

  const row = (/** @type {string} */ name) => page.locator(`[data-topology=${name}]`);
  await row("x-fails").locator(".badge.failed").waitFor();
  await row("x-lags").locator(".badge.lagging").waitFor();
  await page.locator("[data-tile=\"Workers' time\"]", { hasText: "x-works takes" }).waitFor();
  await until(async () => (await listed(page)).slice(0, 3).sort().join() === "x-fails,x-lags,x-works");
  for (const name of ["x-fails", "x-lags", "x-works"]) assert.ok(await isInSight(row(name)), name);
  assert.equal(await page.locator("[data-tile=Topologies] .value").textContent(), "300");
  assert.equal((await listed(page)).length, 50);
  await photograph(page, "overview");

  const filter = page.getByLabel("Filter topologies");
  await filter.fill("share>5%");
  await until(async () => (await listed(page)).join() === "x-works");
  await filter.fill("");
  await button(page, "Workers' time").click();
  await until(async () => (await listed(page))[0] === "x-works");
  // On a slow machine it would lag too.
  assert.equal((await fetch(`${url}/v1/topologies/x-works`, { method: "DELETE" })).status, 200);

  const firsts = { Lag: "x-lags", Late: "x-late", Misses: "x-misses", "Dead letters": "x-dead", "State size": "x-stores", Topology: "calm-100" };
  for (const [title, name] of Object.entries(firsts)) {
    await button(page, title).press("Enter");
    await until(async () => (await listed(page))[0] === name, title);
  }
  await button(page, "Next").click();
  assert.equal((await listed(page))[0], "calm-150");
  await button(page, "Behind").click();
  await until(async () => (await listed(page)).slice(0, 2).sort().join() === "x-fails,x-lags");
  await button(page, "Trend").click();
  await button(page, "Trend").click();
  await page.locator("[aria-sort=ascending]", { hasText: "Trend" }).waitFor();

  const filters = {
    "lag>1k": "x-lags", "behind >= 15s running": "x-lags", "trend<-1 lag>0": "x-lags", "late>0": "x-late", "misses>0": "x-misses", "dead>0": "x-dead",
    "size>20KiB": "x-stores", failed: "x-fails", "calm-392": "calm-392",
  };
  for (const [text, name] of Object.entries(filters)) {
    await filter.fill(text);
    await until(async () => (await listed(page)).join() === name, text);
  }
  await filter.fill("lga>0");
  await page.getByText("is no comparison").waitFor();
  await page.getByLabel("Common filters").selectOption("With dead letters");
  assert.deepEqual(await listed(page), ["x-dead"]);
  // The letters were written at the start, so only the chart's past can show them.
  await row("x-dead").locator("[data-figure=dead]:not(.lagging) .chart:not(.flat)").waitFor();
});

test("the page knows its token, offers only what the role may do, and tells who did what", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.save("tokens", "wall read read-token-0123456789\nsam steer steer-token-0123456789\nerin edit edit-token-0123456789\n");
  sandbox.save("only/t.yaml", TOTALS);
  sandbox.produce("in", [{ country: "FR", net: "private" }]);
  await page.goto(`${await sandbox.start("only", { "token-file": "tokens" })}/#/t/t/edit`);
  /** @type {string[]} */
  const forbidden = [];
  page.on("response", (response) => response.status() === 403 && forbidden.push(response.url()));
  const enter = async (/** @type {string} */ token) => {
    await page.getByLabel("Token", { exact: true }).fill(token);
    await page.keyboard.press("Enter");
  };
  /** @type {(name: string, role: string) => Promise<string>} */
  const offeredTo = async (name, role) => {
    await enter(`${role}-token-0123456789`);
    await page.locator("#access", { hasText: name + role }).waitFor();
    await page.getByRole("region", { name: "Failure" }).waitFor();
    return (await page.locator("#offers a, .title button, .failure button, .tabs a").allTextContents()).join(", ");
  };
  await enter("wrong");
  await page.getByText("That token is wrong.").waitFor();

  assert.equal(await offeredTo("wall", "read"), "Status, History");
  await page.locator(".node.aggregate.failed:not([href])").waitFor();
  await page.locator(".event.failed").waitFor();
  await photograph(page, "reader");
  assert.doesNotMatch(await page.content(), /private/);
  await openTab(page, "History");
  await page.getByRole("cell", { name: "Revision 1" }).waitFor();

  await page.locator("#access").click();
  assert.equal(await offeredTo("sam", "steer"), "Pause, Restart, Rebuild, Reset, Skip record, Skip while failing, Status, Tap, State, History");
  await page.getByLabel("The record").getByText("private").waitFor();
  await button(page, "Pause").click();
  await page.locator(".event.steered", { hasText: /paused.*by sam/ }).waitFor();

  await page.locator("#access").click();
  assert.equal(await offeredTo("erin", "edit"), "New topology, Resume, Restart, Rebuild, Reset, Remove, Skip record, Skip while failing, Status, Tap, State, Edit, History");
  await page.getByRole("link", { name: "New topology" }).click();
  await notice(page, "One rebalance").waitFor();
  await button(page, "Save").click();
  await page.locator("h1", { hasText: "hellorunning" }).waitFor();
  await page.locator(".event.saved", { hasText: "by erin" }).waitFor();

  await sandbox.kill("only");
  await sandbox.startAgain("only");
  await page.locator("#trail a").click();
  await page.reload();
  await page.getByLabel("Events to show").selectOption("What people did");
  await until(async () => (await page.locator(".event .by").allTextContents()).join() === "by erin,by sam");
  assert.deepEqual(forbidden, []);
});
