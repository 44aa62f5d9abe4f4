// Takes the manual's pictures, and measures how responsive the page is with 300 topologies on three instances.
// It is no part of the checks: it runs for over ten minutes, so that the charts are full.
//
//   ANABRANCH=$PWD/target/debug/anabranch CHROMIUM=$(command -v chromium) SCREENSHOTS=docs node tests/web/showcase.js

import { readFileSync } from "node:fs";
import { test } from "node:test";

import { begin, button, editor, openTab, photograph } from "./browser.js";

const INSTANCES = ["east", "north", "west"];
const MINUTE_MS = Number(process.env.MINUTE_MS ?? 60_000);
const DIGITS = "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]";

/** @type {(samples: number[]) => string} */
function spread(samples) {
  const sorted = samples.toSorted((a, b) => a - b);
  return `median ${sorted[sorted.length >> 1]?.toFixed(0)} ms, at most ${sorted.at(-1)?.toFixed(0)} ms, of ${sorted.length}`;
}

test("showcase", async (context) => {
  const [sandbox, page] = await begin(context);
  /** @type {(name: string, text: string) => void} */
  const save = (name, text) => INSTANCES.forEach((folder) => sandbox.save(`${folder}/${name}.yaml`, text));
  /** @type {(name: string, topic: string, steps: string, more?: string) => void} */
  const add = (name, topic, steps, more = "") => save(name, `name: ${name}\nsources: {s: {topic: ${topic}}}\nflows: {f: {from: s, steps: [${steps}], to: ${name}}}\n${more}`);
  const [orders = "", revenue = ""] = ["orders", "revenue"].map((name) => readFileSync(`topologies/${name}.yaml`, "utf8"));
  save("orders", orders);
  save("revenue", revenue);
  sandbox.produce("payments", [{ amount: "12" }]);
  sandbox.produce("signups", [{ tenant: 1 }]);
  sandbox.command("topics", "create", "customers", "--compact");
  add("payouts", "payments", "set: {amount: int(value.amount)}");
  add("shipping", "orders", "filter: value.total > 0");
  add("address-check", "orders", "set: {zip: 'value.total > 5 ? 1 : value.zip + 1'}", "errors: {dead_letter: bad-addresses}");
  add("audit", "orders", "aggregate: {id: seen, by: value.id, fields: {n: count()}}");
  add("customer-names", "orders", "lookup: {table: customers, as: customer, kind: left}", "tables: {customers: {topic: customers, global: true}}");
  add("fraud-score", "orders", "filter: value.total > 100");
  for (let number = 1; number <= 292; number++) add(`tenant-${String(number).padStart(3, "0")}`, "signups", `filter: value.tenant == ${number}`);
  const [url = ""] = await Promise.all(INSTANCES.map((name) => sandbox.start(name)));

  await page.waitForTimeout(5 * MINUTE_MS);
  add("shipping", "orders", "filter: value.total > 0", "settings: {max_records_per_second: 4}");
  await page.waitForTimeout(3 * MINUTE_MS);
  const work = `${DIGITS}.map(a, ${DIGITS}.map(b, ${DIGITS}.map(c, ${DIGITS}.map(d, string(a * b * c * d + value.id)).size())))`;
  add("fraud-score", "orders", `map: "${work}.size()"`);
  await page.waitForTimeout(MINUTE_MS);
  sandbox.produce("payments", [{ amount: "12,50" }]);
  await page.waitForTimeout(MINUTE_MS);

  const began = performance.now();
  await page.goto(url);
  await page.locator("[data-topology]").nth(49).waitFor();
  console.log(`first rows: ${(performance.now() - began).toFixed(0)} ms`);
  await photograph(page, "overview");
  /** @type {(selector: string, texts: string[]) => Promise<number[]>} The time from each key or click to the next frame. */
  const time = (selector, texts) => page.locator(selector).evaluateAll(async (parts, values) => {
    const samples = [];
    for (let round = 0; round < 30; round++) {
      await new Promise((resolve) => setTimeout(resolve, 300));
      const [part, start] = [parts[round % parts.length], performance.now()];
      if (part instanceof HTMLInputElement) Object.assign(part, { value: values[round % values.length] }).dispatchEvent(new Event("input"));
      else if (part instanceof HTMLElement) part.click();
      await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
      samples.push(performance.now() - start);
    }
    return samples;
  }, texts);
  const session = await page.context().newCDPSession(page);
  await session.send("Performance.enable", { timeDomain: "threadTicks" });
  const busy = async () => (await session.send("Performance.getMetrics")).metrics.find(({ name }) => name === "TaskDuration")?.value ?? NaN;
  /** @type {(label: string, selector: string, texts: string[]) => Promise<void>} */
  const report = async (label, selector, texts) => {
    const [start, samples] = [await busy(), await time(selector, texts)];
    console.log(`${label}: ${spread(samples)}; ${((await busy() - start) * 1000 / samples.length).toFixed(0)} ms of CPU each`);
  };
  await report("filter", "input[type=search]", ["t", "tenant-1", "lag>0", "e", ""]);
  await report("sort", ".grid thead button", []);
  const before = await busy();
  await page.waitForTimeout(20_000);
  console.log(`watching: ${((await busy() - before) / 20 * 100).toFixed(1)}% of a core`);

  await page.goto(`${url}/#/t/revenue`);
  await page.locator(".link.flowing").first().waitFor({ state: "attached" });
  await photograph(page, "screenshot");
  await openTab(page, "Edit");
  await editor(page).getByText("value.total >= vars.minimum").click();
  await page.keyboard.press("End");
  await page.keyboard.type(" && value.country != 'JP'");
  save("revenue", revenue.replace("minimum: 20 #", "minimum: 50 #"));
  await button(page, "Use this text").filter({ visible: true }).first().waitFor();
  await photograph(page, "conflict");
});
