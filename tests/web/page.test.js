// Parking, edits, rebuilds, history and redrive, as the page shows them.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { MARKUP, TOTALS, awaitTotal, begin, button, confirm, editor, notice, openTab, photograph, write } from "./browser.js";

const [ORDERS = "", REVENUE = ""] = ["orders", "revenue"].map((name) => readFileSync(`topologies/${name}.yaml`, "utf8"));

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
  await page.locator("[data-topology=revenue] a").press("Enter");
  await page.locator(".node.aggregate", { hasText: /clock \d{4}/ }).waitFor();
  await page.locator(".link.flowing").first().waitFor({ state: "attached" });
  await openTab(page, "Edit");
  await editor(page).getByText("value.total >= vars.minimum").click();
  await page.keyboard.press("End");
  await page.keyboard.type(" + 30");
  await page.locator(".fates li", { hasText: "changedby_country" }).waitFor();
  await photograph(page, "editor");
  await editor(page).press("Control+s");
  await notice(page, "westswapped in place").waitFor();
  await openTab(page, "Status");
  await page.locator(".node.filter", { hasText: "vars.minimum + 30" }).waitFor();
  assert.equal(await page.locator(".facts dd").last().textContent(), before);
  await photograph(page, "topology");

  await openTab(page, "State");
  await page.getByLabel("State of").selectOption("by_country");
  await page.getByRole("cell", { name: "FR", exact: true }).waitFor();
  await page.getByLabel("Switch between light and dark").click();
  assert.equal(await page.evaluate(() => getComputedStyle(document.documentElement).colorScheme), "dark");
  await openTab(page, "Status");
  await page.locator(".node.filter").click();
  await page.locator(".records td", { hasText: '"country"' }).first().waitFor();
  await photograph(page, "dark");
});

/** @type {(url: string, values: object[]) => Promise<void>} */
async function produce(url, values) {
  const response = await fetch(`${url}/v1/topologies/t/sources/s`, { method: "POST", body: values.map((value) => JSON.stringify(value)).join("\n") });
  assert.equal(response.status, 200);
}

test("the editor shows the plan and the difference before saving, and the rebuild shows its progress", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.save("only/t.yaml", TOTALS);
  const url = await sandbox.start("only");
  await produce(url, Array.from({ length: 200 }, (_, at) => (at % 2 ? { country: MARKUP, net: 10, gross: 12 } : { country: "DE", net: 1, gross: 1 })));
  await page.goto(`${url}/#/t/t`);
  await awaitTotal(page, 1000);
  await openTab(page, "Edit");
  const difference = page.getByRole("region", { name: "Difference" });
  await page.getByText("No change").waitFor();
  assert.ok(await difference.isHidden());

  await write(page, TOTALS.replace("value.net", "value.tax"));
  await difference.getByText("It would fail 200 times").waitFor();
  await difference.locator(".failures td", { hasText: "<img src=x" }).first().waitFor();
  await photograph(page, "would-fail");
  // The limit makes the rebuild last long enough to be watched.
  await write(page, `${TOTALS.replace("value.net", "value.gross")}settings: {max_records_per_second: 10}\n`);
  await page.locator("#verdict .notice", { hasText: "A rebuildIt reads in again" }).waitFor();
  await page.locator(".fates li", { hasText: "rebuilttotals" }).waitFor();
  await difference.locator(".examples tr", { hasText: "value.total 1000 1200" }).waitFor();
  assert.deepEqual(await difference.locator(".totals td").allTextContents(), ["out", "rows", "0", "1", "0", "1"]);
  assert.equal(await page.locator("main img, main b").count(), 0);
  await page.getByLabel("Input to compare on").selectOption("The last 100 records");
  await difference.locator(".examples tr", { hasText: "value.total 500 600" }).waitFor();
  await photograph(page, "difference");

  await button(page, "Save").click();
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
  await page.goto(`${url}/#/t/t`);
  await awaitTotal(page, 21);

  // A new filter leaves the past as it is, until the button is pressed.
  await fetch(`${url}/v1/topologies/t`, { method: "PUT", body: `${TOTALS.replace("steps: [", "steps: [filter: value.net > 5, ")}# ${MARKUP}\n` });
  await openTab(page, "Status");
  await page.locator(".node.filter").waitFor();
  await confirm(page, "Rebuild");
  await page.locator(".notice", { hasText: "The last rebuildwrote 1 row" }).waitFor();
  await openTab(page, "History");
  const newest = page.getByRole("region", { name: "Text of revision 2" });
  await newest.locator(".fresh", { hasText: "filter: value.net > 5" }).waitFor();
  assert.match(await newest.locator(".gone").textContent() ?? "", /steps: \[aggregate/);
  assert.ok((await newest.textContent())?.includes(MARKUP));
  assert.equal(await page.getByRole("button", { name: "Roll back" }).count(), 0);
  await photograph(page, "history");
  await awaitTotal(page, 20);

  await openTab(page, "History");
  await page.getByRole("link", { name: "Revision 1" }).click();
  assert.equal(await page.getByRole("region", { name: "Text of revision 1" }).textContent(), TOTALS.replaceAll("\n", ""));
  await page.locator(".fates li", { hasText: "totals" }).waitFor();
  await photograph(page, "rollback");
  await confirm(page, "Roll back");
  await page.getByRole("link", { name: "Revision 3" }).waitFor();
  await openTab(page, "Status");
  await page.locator(".node.aggregate").waitFor();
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
  assert.equal(await button(page, "Redrive").count(), 0);
  await openTab(page, "Status");

  const save = (/** @type {string} */ condition) => fetch(`${url}/v1/topologies/t`, { method: "PUT", body: `${TOTALS.replace("steps: [", `steps: [filter: ${condition}, `)}errors: {dead_letter: bad}\n` });
  assert.equal((await save("value.ok")).status, 200);
  await produce(url, [{ country: "FR", net: 4 }]);
  await page.locator(".canvas .errors", { hasText: "1 dead letter" }).waitFor();
  assert.equal((await save("value.net > 0")).status, 200);
  await confirm(page, "Redrive");
  await page.getByText("Redrove 1 dead letter").waitFor();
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

  await openTab(page, "State");
  await page.getByRole("cell", { name: MARKUP, exact: true }).waitFor();
  await append(MARKUP);
  await page.getByLabel("The record").getByText(MARKUP, { exact: true }).waitFor();
  await openTab(page, "Status");
  await page.locator(".event.failed", { hasText: "<img src=x" }).waitFor();
  await page.locator(".node.aggregate.failed").waitFor();
  assert.equal(await elements(), 0);
  assert.equal(await page.title(), "t · anabranch");

  await confirm(page, "Skip record");
  await page.locator("h1 .badge.running").waitFor();
});

test("a hidden tab gives its streams up, and two instances may have one name", async (context) => {
  const [sandbox, page] = await begin(context);
  const url = await sandbox.start("only");
  await page.route("**/v1/cluster?*", async (route) => {
    const { instances: [only], ...rest } = await (await route.fetch()).json();
    await route.fulfill({ json: { ...rest, instances: ["aaaaaa", "bbbbbb"].map((process) => ({ ...only, process })) } });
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
