// A real browser, and the steps that tests share. It is Chromium, or Firefox if FIREFOX names that program.

import assert from "node:assert/strict";
import { join } from "node:path";
import { after } from "node:test";

import { chromium, firefox } from "playwright-core";

import { Sandbox } from "./instances.js";

/** @import { Locator, Page } from "playwright-core" */
/** @import { TestContext } from "node:test" */

export const MARKUP = "<img src=x onerror=document.title='run'><b>bold</b>";
export const TOTALS = `name: t
sources: {s: {topic: in}}
flows:
  f:
    from: s
    steps: [aggregate: {id: totals, by: value.country, fields: {total: sum(value.net)}}]
    to: out
`;
const PATIENCE_MS = Number(process.env.PATIENCE_MS ?? 90_000);

/** Playwright already turns off updates, health reports and safe browsing. With no DNS, nothing else can leave either. */
const QUIET_FIREFOX = {
  "network.dns.disabled": true,
  "network.trr.mode": 5,
  "network.proxy.type": 0,
  "network.captive-portal-service.enabled": false,
  "toolkit.telemetry.enabled": false,
  "toolkit.telemetry.unified": false,
  "toolkit.telemetry.server": "",
  "app.normandy.enabled": false,
  "extensions.systemAddon.update.enabled": false,
  "browser.region.network.url": "",
  "browser.region.update.enabled": false,
  "dom.push.connection.enabled": false,
  "services.settings.server": "data:,#remote-settings-dummy/v1",
};

// The channel makes Playwright drive a stock Firefox, over WebDriver BiDi. The variable lets the last setting above count.
const browser = await (process.env.FIREFOX
  ? firefox.launch({ channel: "moz-firefox", executablePath: process.env.FIREFOX, firefoxUserPrefs: QUIET_FIREFOX, env: { ...process.env, MOZ_REMOTE_SETTINGS_DEVTOOLS: "1" } })
  : chromium.launch({ executablePath: process.env.CHROMIUM }));
after(() => browser.close());

/** @type {(context: TestContext) => Promise<[Sandbox, Page]>} The test fails if a page throws, breaks the policy, or asks another host. */
export async function begin(context) {
  const sandbox = new Sandbox();
  const profile = await browser.newContext({ viewport: { width: 1440, height: 900 }, deviceScaleFactor: process.env.SCREENSHOTS ? 1.5 : 1 });
  /** @type {string[]} */
  const faults = [];
  profile.setDefaultTimeout(PATIENCE_MS);
  await profile.addInitScript(() => addEventListener("securitypolicyviolation", (event) => reportError(new Error(`${event.violatedDirective}: ${event.blockedURI}`))));
  profile.on("weberror", (fault) => faults.push(String(fault.error().stack)));
  profile.on("request", (request) => !/^(blob:)?http:\/\/127\.0\.0\.1:/.test(request.url()) && faults.push(request.url()));
  context.after(async () => {
    await profile.close();
    await sandbox.close();
    assert.deepEqual(faults, []);
  });
  return [sandbox, await profile.newPage()];
}

/** @type {(page: Page, name: string) => Promise<void>} */
export async function photograph(page, name) {
  if (!process.env.SCREENSHOTS) return;
  // So that rates have settled.
  await page.waitForTimeout(3000);
  await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`) });
}

/** @type {(page: Page, name: string) => Locator} */
export const button = (page, name) => page.getByRole("button", { name, exact: true });

/** @type {(page: Page, text: string | RegExp) => Locator} */
export const notice = (page, text) => page.locator(".notice", { hasText: text });

/** @type {(page: Page, name: string) => Promise<void>} */
export const openTab = (page, name) => page.locator(".tabs").getByRole("link", { name, exact: true }).click();

/** @type {(page: Page, name: string) => Promise<void>} Presses a button, and then its namesake in the question that follows. */
export async function confirm(page, name) {
  await page.locator("main").getByRole("button", { name, exact: true }).click();
  await page.getByRole("dialog").getByRole("button", { name, exact: true }).click();
}

/** @type {(page: Page) => Locator} */
export const editor = (page) => page.getByRole("textbox", { name: "Definition" });

/** @type {(box: Locator) => Promise<string>} */
export const textIn = async (box) => (await box.locator(".cm-line").allTextContents()).join("\n");

/** @type {(page: Page, text: string) => Promise<void>} Replaces the editor's text, once it has one. */
export async function write(page, text) {
  await editor(page).getByText(/\S/).first().waitFor();
  await editor(page).press("ControlOrMeta+a");
  // Over BiDi, Playwright imitates the insertion, and does not replace the selection whole.
  if (process.env.FIREFOX) await page.keyboard.press("Backspace");
  await page.keyboard.insertText(text);
  await until(async () => await textIn(editor(page)) === text);
}

/** @type {(page: Page, total: number) => Promise<void>} */
export async function awaitTotal(page, total) {
  await openTab(page, "State");
  await page.getByRole("cell", { name: `{"total":${total}}` }).waitFor();
}

/** @type {(holds: () => Promise<boolean> | boolean, subject?: string) => Promise<void>} For a condition that no locator can state. */
export async function until(holds, subject = "") {
  const deadline = Date.now() + PATIENCE_MS;
  while (!await holds()) {
    assert.ok(Date.now() < deadline, `never held: ${holds} ${subject}`);
    await new Promise((resolve) => setTimeout(resolve, 200));
  }
}

/** @type {(part: Locator) => Promise<boolean>} Whether all of it is in the window, with nothing on top of it. */
export const isInSight = (part) => part.evaluate((element) => {
  const { left, top, right, bottom } = element.getBoundingClientRect();
  const isOnTop = element.contains(document.elementFromPoint((left + right) / 2, (top + bottom) / 2));
  return left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight && isOnTop;
});
