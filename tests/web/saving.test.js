// The editor: a save replaces no text that its author has not seen, and a draft is never lost.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { TOTALS, begin, button, confirm, editor, notice, openTab, photograph, textIn, until, write } from "./browser.js";

/** @import { Page } from "playwright-core" */

const SAVE = "Save on every instance";
const noted = (/** @type {string} */ note) => `${TOTALS}# ${note}\n`;

/** @type {(page: Page, where: string, theirs: string, draft: string) => Promise<void>} */
async function awaitBothTexts(page, where, theirs, draft) {
  const conflict = page.getByRole("region", { name: "Conflict" });
  await until(async () => await textIn(conflict.getByRole("textbox", { name: `t.yaml on ${where}`, exact: true })) === theirs);
  await until(async () => await textIn(conflict.getByRole("textbox", { name: "Your draft" })) === draft);
  assert.ok(await button(page, SAVE).isDisabled());
}

test("a save never silently replaces another's text, and a conflict shows both", async (context) => {
  const [sandbox, page] = await begin(context);
  const onDisk = () => ["east", "west"].map((name) => sandbox.read(`${name}/t.yaml`));
  for (const name of ["east", "west"]) sandbox.save(`${name}/t.yaml`, TOTALS);
  const url = await sandbox.start("east");
  await sandbox.start("west");
  await page.goto(`${url}/#/t/t/edit`);
  /** @type {(where: string, theirs: string, draft: string) => Promise<void>} */
  const overrule = async (where, theirs, draft) => {
    await awaitBothTexts(page, where, theirs, draft);
    const before = onDisk();
    await editor(page).press("Control+s");
    await notice(page, "Not saved").waitFor();
    assert.deepEqual(onDisk(), before);
    await button(page, "Go on with my draft").click();
    await button(page, SAVE).click();
    await notice(page, /^westsaved/).waitFor();
    assert.deepEqual(onDisk(), [draft, draft]);
  };

  await context.test("from a second tab, even in the moment before the save", async () => {
    const second = await page.context().newPage();
    await second.goto(page.url());
    await write(second, noted("second tab"));
    await write(page, noted("first tab"));
    await page.route((address) => address.pathname.endsWith("/t") && address.search === "?all=true", async (route) => {
      if (route.request().method() === "PUT") {
        await button(second, SAVE).click();
        await notice(second, /^westsaved/).waitFor();
      }
      await route.continue();
    });
    await button(page, SAVE).click();
    await notice(page, "Not saved").waitFor();
    await page.unrouteAll({ behavior: "wait" });
    await second.close();
    assert.deepEqual(onDisk(), [noted("second tab"), noted("second tab")]);
    await photograph(page, "conflict");
    await overrule("east, west", noted("second tab"), noted("first tab"));
  });

  await context.test("from a change on disk, made while the page was closed", async () => {
    await write(page, noted("draft"));
    await page.goto("about:blank");
    sandbox.save("east/t.yaml", noted("on disk"));
    await page.goto(`${url}/#/t/t/edit`);
    await overrule("east", noted("on disk"), noted("draft"));
  });

  await context.test("from a file that was rejected", async () => {
    await write(page, noted("another draft"));
    const broken = TOTALS.replace("aggregate", "agregate");
    sandbox.save("east/t.yaml", broken);
    await notice(page, /That file was rejected.*agregate/).waitFor();
    await overrule("east", broken, noted("another draft"));
  });

  await context.test("from a file that differs on another instance", async () => {
    sandbox.save("west/t.yaml", noted("only west"));
    await write(page, noted("everywhere"));
    await awaitBothTexts(page, "west", noted("only west"), noted("everywhere"));
    await button(page, "Use this text").click();
    assert.equal(await textIn(editor(page)), noted("only west"));
    // The draft that gave way is still there.
    await page.getByRole("link", { name: "Open that draft" }).click();
    await overrule("west", noted("only west"), noted("everywhere"));
  });

  await context.test("with no draft, the editor follows the file and says so", async () => {
    for (const name of ["east", "west"]) sandbox.save(`${name}/t.yaml`, noted("followed"));
    await notice(page, "The file was changed").waitFor();
    assert.equal(await textIn(editor(page)), noted("followed"));
  });

  await context.test("from a new topology with a name that exists", async () => {
    await page.getByRole("link", { name: "New topology" }).click();
    await write(page, noted("new"));
    await notice(page, "The name is taken").waitFor();
    await awaitBothTexts(page, "east, west", noted("followed"), noted("new"));
    await editor(page).press("Control+s");
    await notice(page, "Not saved").waitFor();
    assert.deepEqual(onDisk(), [noted("followed"), noted("followed")]);
  });
});

test("a draft survives a read-only folder, a reload, a closed tab, and the removal of its topology", async (context) => {
  const [sandbox, page] = await begin(context);
  const draft = noted("draft");
  sandbox.dropPrivileges();
  sandbox.save("only/t.yaml", TOTALS);
  sandbox.allowWriting("only", false);
  const url = await sandbox.start("only");
  await page.goto(`${url}/#/t/t/edit`);
  await write(page, draft);
  await button(page, "Save").click();
  await notice(page, /^Not saved.*read-only/).waitFor();
  await photograph(page, "read-only");
  assert.equal(sandbox.read("only/t.yaml"), TOTALS);
  await page.reload();
  await notice(page, /^Cannot be saved.*read-only/).waitFor();
  assert.equal(await textIn(editor(page)), draft);
  const [download] = await Promise.all([page.waitForEvent("download"), button(page, "Download").click()]);
  assert.equal(readFileSync(await download.path(), "utf8"), draft);

  // A second tab's draft of the same topology is kept beside it.
  const second = await page.context().newPage();
  await second.goto(page.url());
  await write(second, noted("second draft"));
  await second.close();

  sandbox.allowWriting("only", true);
  await confirm(page, "Remove");
  await notice(page, "The file has been removed").waitFor();
  assert.equal(await textIn(editor(page)), draft);
  const later = await page.context().newPage();
  await page.close();
  await later.goto(url);
  await later.getByRole("link", { name: "Drafts (2)" }).click();
  await photograph(later, "drafts");
  await later.getByRole("link", { name: "t", exact: true }).last().click();
  await notice(later, "The file has been removed").waitFor();
  await button(later, "Go on with my draft").click();
  await button(later, "Save").click();
  await later.getByRole("link", { name: "Drafts (1)" }).waitFor();
  assert.equal(sandbox.read("only/t.yaml"), draft);
});

test("a draft that the browser cannot store is not left unasked", async (context) => {
  const [sandbox, page] = await begin(context);
  await page.goto(`${await sandbox.start("only")}/#/new`);
  await page.evaluate(() => {
    for (let [size, key] = [1 << 22, 0]; size >= 1; key++) {
      try {
        localStorage.setItem(String(key), "x".repeat(size));
      } catch {
        size /= 2;
      }
    }
  });
  await write(page, TOTALS);
  await notice(page, "The browser could not store this draft").waitFor();
  const asked = page.waitForEvent("dialog").then((dialog) => dialog.dismiss());
  await page.locator("#trail a").click();
  await asked;
  await page.waitForURL(/new$/);
  assert.equal(await textIn(editor(page)), TOTALS);
});

test("the editor takes any valid way to write the name, marks a mistake at its place, and completes from the schema", async (context) => {
  const [sandbox, page] = await begin(context);
  const url = await sandbox.start("only");
  const rest = (/** @type {string} */ topic) => `sources: {s: {generate: {count: 0, value: {id: 1, name: sequence}}}}\nflows: {f: {from: s, to: ${topic}}}\n`;
  const files = {
    last: `${rest("a")}name: last\n`,
    quoted: `# was {name: old}\n'name' : quoted\n${rest("b")}`,
    aliased: `description: &it aliased\nname: *it\n${rest("c")}`,
    folded: `name: >-\n  folded\n${rest("d")}`,
  };
  for (const [name, text] of Object.entries(files)) {
    await page.goto(`${url}/#/new`);
    await write(page, text);
    await button(page, "Save").click();
    await page.locator("h1", { hasText: name }).waitFor();
    assert.equal(sandbox.read(`only/${name}.yaml`), text);
  }

  await openTab(page, "Edit");
  await write(page, "name: folded\nsources: {s: {topic: in}}\nflows:\n  f: {from: s, steps: [filter: \"'🙂' != ''\", fitler: true]}\n");
  assert.equal(await editor(page).locator(".cm-lintRange-error").textContent(), "fitler");
  await editor(page).locator(".token-name", { hasText: "sources" }).waitFor();
  await photograph(page, "mistake");
  await button(page, "Go there").click();
  await page.keyboard.type("X");
  assert.match(await textIn(editor(page)), /, Xfitler/);

  /** @type {(before: string) => Promise<string[]>} */
  const offered = async (before) => {
    await write(page, before);
    await page.keyboard.press("Control+Space");
    await page.getByRole("listbox").waitFor();
    return (await page.getByRole("listbox").getByRole("option").allTextContents()).sort();
  };
  const steps = "flows:\n  f:\n    steps:\n      - ";
  assert.deepEqual(await offered("flows:\n  f:\n    from: s\n    "), ["steps", "to"]);
  assert.deepEqual(await offered(`${steps}aggregate:\n          emit: `), ["final", "updates"]);
  assert.deepEqual(await offered(`${steps}dedupe: {id: a, `), ["by", "within"]);
  assert.deepEqual(await offered(`${steps}aggr`), ["aggregate"]);
  await photograph(page, "completion");
  await page.getByRole("listbox").getByRole("option").click();
  assert.equal(await textIn(editor(page)), `${steps}aggregate: `);
  await page.keyboard.press("Tab");
  assert.equal(await page.locator(".code:focus-within").count(), 0);
});

test("Ctrl+S needs no pause after typing, and a file keeps its line ends", async (context) => {
  const [sandbox, page] = await begin(context);
  const text = "name: t\nsources: {s: {generate: {every: 1ms, count: 1, value: 1}}}\nflows: {f: {from: s, to: {topic: out, format: {csv: {columns: [a]}}}}}\n";
  sandbox.save("only/t.yaml", text.replaceAll("\n", "\r\n"));
  await page.goto(`${await sandbox.start("only")}/#/t/t`);
  await page.locator(".node.topic.failed").waitFor();
  await openTab(page, "Edit");
  await write(page, "{");
  await editor(page).press("Control+s");
  await notice(page, "Not saved").waitFor();
  await write(page, `${text}errors: skip\n`);
  await editor(page).press("Control+s");
  await notice(page, "swapped in place").waitFor();
  assert.equal(sandbox.read("only/t.yaml"), `${text}errors: skip\n`.replaceAll("\n", "\r\n"));
  await openTab(page, "Status");
  await page.locator(".canvas .errors", { hasText: "1 record skipped" }).waitFor();
});
