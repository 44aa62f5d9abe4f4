// The main paths. They run in Chromium and in Firefox, and on the embedded log and on Kafka.

import assert from "node:assert/strict";
import { test } from "node:test";

import { MARKUP, TOTALS, awaitTotal, begin, button, confirm, editor, notice, openTab, textIn, until, write } from "./browser.js";

test("a topology is written, watched, tapped, steered, edited past a conflict, mended and purged", async (context) => {
  const [sandbox, page] = await begin(context);
  const topic = `${sandbox.id}-in`;
  const text = TOTALS.replace("topic: in", `topic: ${topic}`).replace("to: out", `to: ${sandbox.id}-out`);
  const produce = (/** @type {unknown[]} */ ...nets) => sandbox.produce(topic, nets.map((net) => ({ country: "FR", net })));
  produce(1, 2);
  await page.goto(await sandbox.start("only"));

  await page.getByRole("link", { name: "New topology" }).click();
  await write(page, text);
  await editor(page).pressSequentially("erro");
  await page.getByRole("option", { name: "errors" }).click();
  await editor(page).pressSequentially("fail");
  await page.reload();
  await notice(page, "One rebalance").waitFor();
  assert.equal(await textIn(editor(page)), `${text}errors: fail`);
  await button(page, "Save").click();
  await page.locator("h1 .badge.running").waitFor();
  await page.locator(".node.aggregate").waitFor();
  await awaitTotal(page, 3);

  await openTab(page, "Tap");
  await page.locator(".records[data-open=f]").waitFor();
  let total = 3;
  // A task learns of a tap a moment after the stream has opened.
  await until(() => {
    produce(1);
    total += 1;
    return page.getByRole("cell", { name: "FR", exact: true }).first().isVisible();
  });

  await button(page, "Pause").dblclick();
  await page.locator("h1 .badge.paused").waitFor();
  produce(10, 10, 10);
  await page.locator("#trail a").click();
  await page.getByLabel("Filter topologies").fill("lag>=3");
  await page.locator("[data-topology=t] [data-figure=lag] .chart:not(.flat)").waitFor();
  await page.locator("[data-topology=t] a").click();
  await button(page, "Resume").click();
  await awaitTotal(page, (total += 30));

  await openTab(page, "Edit");
  const edited = text.replace("steps: [", "steps: [filter: value.country != 'DE', ");
  await write(page, edited);
  sandbox.save("only/t.yaml", `${text}# theirs\n`);
  await page.getByRole("textbox", { name: "t.yaml on only" }).getByText("# theirs").waitFor();
  await button(page, "Go on with my draft").click();
  await button(page, "Save").click();
  await notice(page, "swapped in place").waitFor();
  assert.equal(sandbox.read("only/t.yaml"), edited);

  produce(MARKUP, "two", 100);
  await page.getByLabel("The record").getByText(MARKUP).waitFor();
  assert.equal(await page.locator("main img, main b, aside img, aside b").count(), 0);
  await confirm(page, "Skip while failing");
  await notice(page, "Skipped 2 records").waitFor();
  await awaitTotal(page, total + 100);

  await confirm(page, "Remove");
  await confirm(page, "Purge");
  await notice(page, "There is no such topology").waitFor();
  await page.locator(".event.steered", { hasText: "purged" }).waitFor();
});
