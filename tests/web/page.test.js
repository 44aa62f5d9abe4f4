// The web page in a real browser, against real instances.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";

import { chromium } from "playwright-core";

import { Sandbox } from "./instances.js";

/** @import { Page } from "playwright-core" */
/** @import { TestContext } from "node:test" */

const MARKUP = "<img src=x onerror=document.title='run'><b>bold</b>";
const [ORDERS = "", REVENUE = ""] = ["orders", "revenue"].map((name) => readFileSync(`topologies/${name}.yaml`, "utf8"));

const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
after(() => browser.close());

/** @type {(context: TestContext) => Promise<[Sandbox, Page]>} The test fails if the page throws, or asks another host. */
async function begin(context) {
  const [sandbox, page] = [new Sandbox(), await browser.newPage({ viewport: { width: 1440, height: 900 }, deviceScaleFactor: process.env.SCREENSHOTS ? 1.5 : 1 })];
  /** @type {string[]} */
  const faults = [];
  page.setDefaultTimeout(90_000);
  page.on("pageerror", (error) => faults.push(String(error.stack)));
  page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => new URL(request.url()).hostname !== "127.0.0.1" && faults.push(request.url()));
  context.after(async () => {
    await page.close();
    await sandbox.close();
    assert.deepEqual(faults, []);
  });
  return [sandbox, page];
}

/** @type {(page: Page, name: string) => Promise<void>} */
async function photograph(page, name) {
  if (!process.env.SCREENSHOTS) return;
  // So that rates have settled.
  await page.waitForTimeout(6000);
  await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`) });
}

test("parked tasks start while the rebalance count stands still, and an edit shows its plan first", async (context) => {
  const [sandbox, page] = await begin(context);
  const url = await sandbox.start("east");
  await sandbox.start("west");
  await page.goto(url);
  await page.getByText("Nothing runs yet").waitFor();
  await fetch(`${url}/v1/topologies/orders?all=true`, { method: "PUT", body: ORDERS });
  await page.locator("[data-topology=orders] .badge.running").waitFor();
  sandbox.save("east/revenue.yaml", REVENUE);
  const west = page.locator("[data-topology=revenue] [data-instance=west]");
  await west.locator(".square.parked").first().waitFor();
  await page.locator("[data-topology=revenue] [data-instance=east] .square.running").first().waitFor();
  const rebalances = page.locator("[data-tile=Rebalances] .value");
  const before = await rebalances.textContent();
  await photograph(page, "parked");

  sandbox.save("west/revenue.yaml", REVENUE);
  await page.locator("[data-topology=revenue] .badge.running").waitFor();
  await page.locator(".event.unparked", { hasText: "revenue" }).waitFor();
  assert.equal(await west.locator(".square.parked").count(), 0);
  assert.equal(await rebalances.textContent(), before);

  await page.keyboard.press("/");
  await page.keyboard.type("rev");
  await page.locator("[data-topology=orders]").waitFor({ state: "detached" });
  for (const key of ["Tab", "Tab", "Enter"]) await page.keyboard.press(key);
  await page.locator(".node.aggregate", { hasText: /clock \d{4}/ }).waitFor();
  await page.locator(".link.flowing").first().waitFor({ state: "attached" });
  await page.getByRole("link", { name: "Edit", exact: true }).click();
  const [text, save] = [page.getByLabel("Definition"), page.getByRole("button", { name: "Save on every instance" })];
  await text.fill(REVENUE.replace("- filter", "- fitler"));
  await page.locator(".mistake mark", { hasText: "fitler" }).waitFor();
  assert.ok(await save.isDisabled());
  await page.getByRole("button", { name: "Go there" }).click();
  assert.equal(await text.evaluate((/** @type {HTMLTextAreaElement} */ area) => area.value.slice(area.selectionStart).split(":")[0]), "fitler");
  await photograph(page, "mistake");
  await text.fill(REVENUE.replace(">= vars.minimum", "> 50"));
  await page.locator(".fates li", { hasText: "changedby_country" }).waitFor();
  await text.press("Control+s");
  await page.locator(".notice", { hasText: "westswapped in place" }).waitFor();
  await page.locator(".node.filter", { hasText: "value.total > 50" }).waitFor();
  assert.equal(await page.locator(".facts dd").last().textContent(), before);
  await photograph(page, "edited");

  await page.getByRole("link", { name: "State", exact: true }).click();
  await page.getByLabel("State of").selectOption("by_country");
  await page.getByRole("cell", { name: "FR", exact: true }).waitFor();
  await page.evaluate(() => scrollTo(0, 0));
  await photograph(page, "topology");
  await page.getByLabel("Switch between light and dark").click();
  assert.equal(await page.evaluate(() => getComputedStyle(document.documentElement).colorScheme), "dark");
  await page.locator(".node.filter").click();
  await page.locator(".records td", { hasText: '"country"' }).first().waitFor();
  await photograph(page, "dark");
});

const TOTALS = `name: t
sources: {s: {topic: in}}
flows:
  f:
    from: s
    steps: [aggregate: {id: totals, by: value.country, fields: {total: sum(value.net)}}]
    to: out
`;

/** @type {(url: string, values: object[]) => Promise<void>} */
async function produce(url, values) {
  const response = await fetch(`${url}/v1/topologies/t/sources/s`, { method: "POST", body: values.map((value) => JSON.stringify(value)).join("\n") });
  assert.equal(response.status, 200);
}

/** @type {(page: Page, total: number) => Promise<void>} */
async function awaitTotal(page, total) {
  await page.getByRole("link", { name: "State", exact: true }).click();
  await page.getByRole("cell", { name: `{"total":${total}}` }).waitFor();
}

test("the editor shows the plan and the difference before saving, and the rebuild shows its progress", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.save("only/t.yaml", TOTALS);
  const url = await sandbox.start("only");
  await produce(url, Array.from({ length: 200 }, (_, at) => (at % 2 ? { country: MARKUP, net: 10, gross: 12 } : { country: "DE", net: 1, gross: 1 })));
  await page.goto(`${url}/#/t/t`);
  await awaitTotal(page, 1000);
  await page.getByRole("link", { name: "Edit", exact: true }).click();
  const [text, difference] = [page.getByLabel("Definition"), page.getByRole("region", { name: "Difference" })];
  await page.getByText("No change").waitFor();
  assert.ok(await difference.isHidden());

  await text.fill(TOTALS.replace("value.net", "value.tax"));
  await difference.getByText("It would fail 200 times").waitFor();
  await difference.locator(".failures td", { hasText: "<img src=x" }).first().waitFor();
  await photograph(page, "would-fail");
  // The limit makes the rebuild last long enough to be watched.
  await text.fill(`${TOTALS.replace("value.net", "value.gross")}settings: {max_records_per_second: 10}\n`);
  await page.locator("#verdict .notice", { hasText: "A rebuildIt reads in again" }).waitFor();
  await page.locator(".fates li", { hasText: "rebuilttotals" }).waitFor();
  await difference.locator(".examples tr", { hasText: "value.total 1000 1200" }).waitFor();
  assert.deepEqual(await difference.locator(".totals td").allTextContents(), ["out", "rows", "0", "1", "0", "1"]);
  assert.equal(await page.locator("main img, main b").count(), 0);
  await page.getByLabel("Input to compare on").selectOption("The last 100 records");
  await difference.locator(".examples tr", { hasText: "value.total 500 600" }).waitFor();
  await photograph(page, "difference");

  await page.getByRole("button", { name: "Save" }).click();
  const rebuild = page.getByRole("region", { name: "Rebuild" });
  await rebuild.locator(".badge", { hasText: "building" }).waitFor();
  await rebuild.getByText(/^[1-9]\d?% · \d+ s left$/).waitFor();
  const done = Number(await rebuild.getByRole("progressbar").getAttribute("value"));
  assert.ok(done > 0 && done <= 1, String(done));
  await photograph(page, "rebuilding");
  await page.locator(".notice", { hasText: "The last rebuildwrote 1 row, and deleted 0 rows." }).waitFor();
  assert.equal(await rebuild.count(), 0);
  await awaitTotal(page, 1200);
});

test("Rebuild computes the past again, and History shows each text and rolls back", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.save("only/t.yaml", TOTALS);
  const url = await sandbox.start("only");
  await produce(url, [1, 20].map((net) => ({ country: "FR", net })));
  page.on("dialog", (dialog) => dialog.accept());
  await page.goto(`${url}/#/t/t`);
  await awaitTotal(page, 21);

  // A new filter leaves the past as it is, until the button is pressed.
  await fetch(`${url}/v1/topologies/t`, { method: "PUT", body: `${TOTALS.replace("steps: [", "steps: [filter: value.net > 5, ")}# ${MARKUP}\n` });
  await page.locator(".node.filter").waitFor();
  await page.getByRole("button", { name: "Rebuild" }).click();
  await page.locator(".notice", { hasText: "The last rebuildwrote 1 row" }).waitFor();
  await page.getByRole("link", { name: "History" }).click();
  const newest = page.getByRole("region", { name: "Text of revision 2" });
  await newest.locator(".fresh", { hasText: "filter: value.net > 5" }).waitFor();
  assert.match(await newest.locator(".gone").textContent() ?? "", /steps: \[aggregate/);
  assert.ok((await newest.textContent())?.includes(MARKUP));
  assert.equal(await page.getByRole("button", { name: "Roll back" }).count(), 0);
  await photograph(page, "history");
  await awaitTotal(page, 20);

  await page.getByRole("link", { name: "History" }).click();
  await page.getByRole("link", { name: "Revision 1" }).click();
  assert.equal(await page.getByRole("region", { name: "Text of revision 1" }).textContent(), TOTALS.replaceAll("\n", ""));
  await page.locator(".fates li", { hasText: "totals" }).waitFor();
  await photograph(page, "rollback");
  await page.getByRole("button", { name: "Roll back" }).click();
  await page.getByRole("link", { name: "Revision 3" }).waitFor();
  await page.locator(".node.filter").waitFor({ state: "detached" });
  assert.equal((await (await fetch(`${url}/v1/topologies/t`)).json()).text, TOTALS);
});

test("Redrive appears with a dead-letter topic, and feeds the letters back", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.save("only/t.yaml", TOTALS);
  const url = await sandbox.start("only");
  await produce(url, [{ country: "FR", net: 1, ok: true }]);
  await page.goto(`${url}/#/t/t`);
  await awaitTotal(page, 1);
  const redrive = page.getByRole("button", { name: "Redrive" });
  assert.equal(await redrive.count(), 0);

  const save = (/** @type {string} */ condition) => fetch(`${url}/v1/topologies/t`, { method: "PUT", body: `${TOTALS.replace("steps: [", `steps: [filter: ${condition}, `)}errors: {dead_letter: bad}\n` });
  assert.equal((await save("value.ok")).status, 200);
  await produce(url, [{ country: "FR", net: 4 }]);
  await page.locator(".canvas .errors", { hasText: "1 dead letter" }).waitFor();
  assert.equal((await save("value.net > 0")).status, 200);
  page.once("dialog", (dialog) => dialog.accept());
  await redrive.click();
  await page.getByText("Redrove 1 dead letter").waitFor();
  await page.getByRole("link", { name: "Tasks" }).click();
  await awaitTotal(page, 5);
});

test("markup in keys, values, descriptions and errors stays text", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.save("only/t.yaml", JSON.stringify({
    name: "t",
    description: MARKUP,
    sources: { s: { topic: "in" } },
    flows: { f: { from: "s", steps: [{ aggregate: { id: "last", fields: { text: "last(value.text)", n: "sum(int(value.n))" } } }] } },
  }));
  const url = await sandbox.start("only");
  const append = (/** @type {string} */ n) => fetch(`${url}/v1/topologies/t/sources/s?key=value.text`, { method: "POST", body: JSON.stringify({ text: MARKUP, n }) });
  await page.goto(`${url}/#/t/t/tap/s`);
  await page.locator(".records[data-open=s]").waitFor();
  await append("1");
  await page.getByRole("cell", { name: MARKUP, exact: true }).waitFor();
  const elements = () => page.locator("main img, main b, aside img, aside b").count();
  assert.equal(await elements(), 0);

  await page.getByRole("link", { name: "State", exact: true }).click();
  await page.getByRole("cell", { name: MARKUP, exact: true }).waitFor();
  await append(MARKUP);
  await page.locator(".notice.failed", { hasText: "<img src=x" }).waitFor();
  await page.locator(".event.failed", { hasText: "<img src=x" }).waitFor();
  await page.locator(".node.aggregate.failed").waitFor();
  assert.equal(await elements(), 0);
  assert.equal(await page.title(), "t · anabranch");
  await photograph(page, "failed");

  page.once("dialog", (dialog) => dialog.accept());
  await page.getByRole("button", { name: "Skip record" }).click();
  await page.locator("h1 .badge.running").waitFor();
});

test("lag grows while a topology is paused, and a reset that would lose state must be forced", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.save("only/t.yaml", "{name: t, sources: {s: {topic: in}}, flows: {f: {from: s, steps: [aggregate: {id: n, by: value, fields: {n: count()}}]}}}");
  const url = await sandbox.start("only");
  const append = () => fetch(`${url}/v1/topologies/t/sources/s`, { method: "POST", body: "1" });
  await append();
  await page.goto(`${url}/#/t/t`);
  await page.locator("h1 .badge.running").waitFor();
  await page.getByRole("button", { name: "Pause" }).click();
  await page.locator("h1 .badge.paused").waitFor();
  for (let count = 0; count < 20; count++) await append();
  await page.locator("tr[data-topology=t] td:last-child", { hasText: /^2[01]$/ }).waitFor();

  // The page cannot make input expire, so only the refusal is made up.
  const error = { code: "refused", message: "topic `in` partition 0 has lost offsets 0 to 1. `--force` resets it all the same" };
  await page.route(/reset\??$/, (route) => route.fulfill({ status: 409, json: { error } }));
  page.on("dialog", (dialog) => dialog.accept());
  await page.getByRole("button", { name: "Reset", exact: true }).click();
  await page.locator(".notice.failed", { hasText: "has lost offsets" }).waitFor();
  const forced = page.waitForResponse(/reset\?force=true$/);
  await page.getByRole("button", { name: "Force reset" }).click();
  assert.equal((await forced).status(), 200);
});

test("Ctrl+S needs no pause after typing, a draft is not lost unasked, and errors show on the graph", async (context) => {
  const [sandbox, page] = await begin(context);
  const source = "{generate: {every: 1ms, count: 1, value: 1}}";
  const text = `{name: t, sources: {s: ${source}}, flows: {f: {from: s, to: {topic: out, format: {csv: {columns: [a]}}}}}}`;
  sandbox.save("only/t.yaml", text);
  await page.goto(`${await sandbox.start("only")}/#/t/t/edit`);
  await page.locator(".node.topic.failed").waitFor();
  const area = page.getByLabel("Definition");
  await area.fill("{");
  await area.press("Control+s");
  await page.locator(".notice", { hasText: "Not saved" }).waitFor();
  const asked = page.waitForEvent("dialog").then((dialog) => dialog.dismiss());
  await page.locator("#trail a").click();
  await asked;
  await page.waitForURL(/edit$/);
  assert.equal(await area.inputValue(), "{");

  await area.fill(text.replace("name: t", "name: t, errors: skip"));
  await area.press("Control+s");
  await page.locator(".canvas .errors", { hasText: "1 record skipped" }).waitFor();
  await photograph(page, "skipped");
});

test("a hidden tab gives its streams up, and two instances may have one name", async (context) => {
  const [sandbox, page] = await begin(context);
  const url = await sandbox.start("only");
  await page.route("**/v1/cluster?*", async (route) => {
    const { instances: [only] } = await (await route.fetch()).json();
    await route.fulfill({ json: { instances: ["aaaaaa", "bbbbbb"].map((process) => ({ ...only, process })) } });
  });
  await fetch(`${url}/v1/topologies/orders`, { method: "PUT", body: ORDERS });
  await page.goto(url);
  await page.locator("[data-instance='only (bbbbbb)']").waitFor();
  await page.locator(".event.added").waitFor();
  await page.unrouteAll({ behavior: "ignoreErrors" });

  const hide = (/** @type {boolean} */ value) => page.evaluate((hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
  }, value);
  await Promise.all([page.waitForEvent("requestfailed", (request) => request.url().includes("v1/events")), hide(true)]);
  await fetch(`${url}/v1/topologies/orders/pause`, { method: "POST" });
  await hide(false);
  await page.locator(".event.steered", { hasText: "paused" }).waitFor();
});

test("it asks for the token, and then writes a new topology", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.save("token", "sesame\n");
  await page.goto(await sandbox.start("only", "--token-file", "token"));
  for (const token of ["wrong", "sesame"]) {
    await page.getByLabel("Token", { exact: true }).fill(token);
    await page.keyboard.press("Enter");
    await page.getByText(token === "wrong" ? "That token is wrong." : "Nothing runs yet").waitFor();
  }
  await page.getByRole("link", { name: "New topology" }).click();
  await page.getByText("One rebalance").waitFor();
  await page.getByRole("button", { name: "Save" }).click();
  await page.locator("h1", { hasText: "hellorunning" }).waitFor();
  await page.locator(".event.added").waitFor();
});

test("a thousand topologies are paged and filtered", async (context) => {
  const [sandbox, page] = await begin(context);
  for (let number = 1000; number < 2000; number++) {
    sandbox.save(`only/t${number}.yaml`, `{name: t${number}, sources: {s: {generate: {count: 0, value: 1}}}, flows: {f: {from: s}}}`);
  }
  await page.goto(await sandbox.start("only"));
  await page.getByText("1,000 of 1,000").waitFor();
  assert.equal(await page.locator("[data-topology]").count(), 50);
  await photograph(page, "thousand");
  await page.getByRole("button", { name: "Next" }).click();
  await page.locator("[data-topology=t1050]").waitFor();
  await page.getByLabel("Filter topologies").fill("t1999");
  assert.deepEqual(await page.locator("tbody th").allTextContents(), ["t1999"]);
});
