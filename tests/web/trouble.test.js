// The page on a bad day: instances that hang, die and restart, and topologies that fail, lag and wait.

import assert from "node:assert/strict";
import { test } from "node:test";

import { TOTALS, awaitTotal, begin, button, confirm, editor, isInSight, notice, openTab, photograph, textIn, until, write } from "./browser.js";

const sales = (/** @type {unknown[]} */ ...nets) => nets.map((net) => ({ country: "FR", net }));

test("buttons show that they are busy and act once, and a save names the instance that hangs", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.produce("in", sales(1));
  for (const name of ["east", "west"]) sandbox.save(`${name}/t.yaml`, TOTALS);
  // The hung instance stays a member throughout, so nothing here can be waiting for it to be dropped.
  const url = await sandbox.start("east", { "session-timeout": "10m" });
  await sandbox.start("west", { "session-timeout": "10m" });
  await page.goto(`${url}/#/t/t`);
  await page.locator("h1 .badge.running").waitFor();

  /** @type {string[]} */
  const posts = [];
  page.on("request", (request) => request.method() === "POST" && posts.push(new URL(request.url()).pathname));
  await button(page, "Pause").click();
  await button(page, "Resume").and(page.locator(":not([aria-disabled])")).waitFor();
  // However late it comes, the second click of a double click does nothing.
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
  await button(page, "Restart").dblclick();
  await page.locator(".event.steered", { hasText: "restart" }).waitFor();
  assert.deepEqual(posts, ["/v1/topologies/t/pause", "/v1/topologies/t/restart"]);

  await openTab(page, "Edit");
  const draft = `${TOTALS}# draft\n`;
  await write(page, draft);
  await notice(page, "No change").waitFor();
  sandbox.signal("west", "SIGSTOP");
  await button(page, "Save on every instance").click();
  await page.locator("button[aria-busy]", { hasText: "Save on every instance" }).waitFor();
  await notice(page, /^Not saved.*west/).waitFor();
  await notice(page, "No answer on west").waitFor();
  await photograph(page, "hung");
  assert.equal(sandbox.read("east/t.yaml"), TOTALS);
  await button(page, "Save on those that answer").click();
  await notice(page, /^eastsaved/).waitFor();
  assert.deepEqual([sandbox.read("east/t.yaml"), sandbox.read("west/t.yaml")], [draft, TOTALS]);

  await button(page, "Resume").click();
  await page.locator("button[aria-busy]", { hasText: "Resume" }).waitFor();
  assert.ok(await button(page, "Reset").isDisabled());
  sandbox.signal("west", "SIGCONT");
  await page.locator("h1 .badge.running").waitFor();
});

test("a paused and failed topology has Resume, Reset tells what it writes again, and a removed one has Purge", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.produce("in", sales(1, 2));
  sandbox.save("only/t.yaml", `${TOTALS}  copied: {from: s, to: copies}\n`);
  await page.goto(`${await sandbox.start("only")}/#/t/t`);
  await awaitTotal(page, 3);

  await button(page, "Reset").click();
  const question = page.getByRole("dialog");
  assert.deepEqual(await question.getByRole("row", { name: /^in / }).getByRole("cell").allTextContents(), ["in", "2", "0"]);
  await question.getByRole("row", { name: /^copies Every event/ }).waitFor();
  await question.getByRole("row", { name: /^out Every row/ }).waitFor();
  await photograph(page, "reset");
  await page.keyboard.press("Enter");
  await question.waitFor({ state: "detached" });

  sandbox.produce("in", sales("three"));
  await page.locator("h1 .badge.failed").waitFor();
  await button(page, "Pause").click();
  await page.locator("h1", { hasText: "failedpaused" }).waitFor();
  await page.reload();
  await button(page, "Resume").click();
  await page.locator("h1 .badge.paused").waitFor({ state: "detached" });

  await confirm(page, "Remove");
  await page.locator("h1 .badge.removed").waitFor();
  await page.locator("#trail a").click();
  assert.deepEqual(await page.locator("[data-topology=t] .states").textContent(), "removed");
  await page.goBack();
  await confirm(page, "Purge");
  await notice(page, "There is no such topology").waitFor();
  await page.locator(".event.steered", { hasText: "purged" }).waitFor();
  assert.equal(await page.locator(".event.steered", { hasText: "reset" }).count(), 0);
});

test("a reset that would lose state says so, and must be forced", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.command("topics", "create", "in", "--compact");
  sandbox.produce("in", sales(1, 2), "--key", "value.country");
  sandbox.save("only/t.yaml", TOTALS);
  await page.goto(`${await sandbox.start("only")}/#/t/t`);
  await awaitTotal(page, 3);
  await button(page, "Reset").click();
  await notice(page, /It loses state for good.*compacted/).waitFor();
  await button(page, "Force reset").click();
  await page.locator(".event.steered", { hasText: "reset" }).waitFor();
});

test("the tiles count what lags and waits, notices go and cover no failure, and a dead instance leaves a trace", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.produce("in", sales(1));
  sandbox.produce("many", Array(5000).fill(1));
  const files = {
    t: TOTALS,
    slow: "{name: slow, sources: {s: {topic: many}}, flows: {f: {from: s}}, settings: {max_records_per_second: 1}}",
    early: "{name: early, sources: {s: {topic: missing}}, flows: {f: {from: s}}}",
  };
  for (const [name, text] of Object.entries(files)) for (const folder of ["east", "west"]) sandbox.save(`${folder}/${name}.yaml`, text);
  for (let number = 0; number < 6; number++) sandbox.save(`east/broken${number}.yaml`, "{");
  const url = await sandbox.start("east");
  await sandbox.start("west");
  await page.goto(url);
  await page.locator("[data-topology=t] .badge.running").waitFor();

  await sandbox.kill("west");
  await page.locator("[data-tile=Topologies]", { hasText: "1 of 2 instances answer" }).waitFor();
  await page.locator(".event.left", { hasText: "west" }).waitFor();
  await page.locator("[data-tile='Held up']", { hasText: /^Held up21 lagging1 waiting$/ }).waitFor();
  await page.locator("[data-tile=Lag]", { hasText: /slow is \d+ (s|min) behind/ }).waitFor();

  sandbox.produce("in", sales("two"));
  await notice(page, /^failedt/).waitFor();
  assert.ok(await isInSight(notice(page, /^failedt/)));
  assert.doesNotMatch(await notice(page, "broken0.yaml").textContent() ?? "", /broken1/);
  await photograph(page, "bad-day");
  await page.locator("[data-topology=t] a").click();
  // Someone else skips the record while the question is open, so this request is refused.
  await button(page, "Skip record").click();
  assert.equal((await fetch(`${url}/v1/topologies/t/skip`, { method: "POST" })).status, 200);
  await page.locator("h1 .badge.running").waitFor();
  await page.getByRole("dialog").getByRole("button", { name: "Skip record" }).click();
  await notice(page, "Skip record: not done").waitFor();

  sandbox.produce("in", sales("three"));
  const record = page.getByLabel("The record");
  await record.getByText('{"country":"FR","net":"three"}').waitFor();
  assert.equal(await notice(page, "not done").count(), 0);
  assert.ok(await isInSight(record));
  await photograph(page, "failed");
});

test("the editor, the tap and the state recover after the instance restarts", async (context) => {
  const [sandbox, page] = await begin(context);
  sandbox.produce("in", sales(1));
  sandbox.save("only/t.yaml", TOTALS);
  const url = await sandbox.start("only");
  const [tap, state] = [await page.context().newPage(), await page.context().newPage()];
  await page.goto(`${url}/#/t/t/edit`);
  await tap.goto(`${url}/#/t/t/tap/s`);
  await state.goto(`${url}/#/t/t`);
  await notice(page, "No change").waitFor();
  await tap.locator(".records[data-open=s]").waitFor();
  await awaitTotal(state, 1);

  await sandbox.kill("only");
  const draft = `${TOTALS}# written while it was down\n`;
  await write(page, draft);
  await state.getByLabel("Key", { exact: true }).fill("F");
  for (const tab of [page, tap, state]) await notice(tab, "The instance does not answer").waitFor();
  await page.locator("#connection", { hasText: /does not answer\. This is how it was at/ }).waitFor();
  await photograph(page, "offline");
  await sandbox.startAgain("only");

  await state.getByRole("cell", { name: '{"total":1}' }).waitFor();
  await until(() => {
    sandbox.produce("in", sales(7));
    return tap.getByRole("cell", { name: '"net":7' }).first().isVisible();
  });
  await button(page, "Save").click();
  await notice(page, /^onlysaved/).waitFor();
  assert.deepEqual([sandbox.read("only/t.yaml"), await textIn(editor(page))], [draft, draft]);
  for (const tab of [page, tap, state]) assert.equal(await tab.getByText("does not answer").count(), 0);
});
