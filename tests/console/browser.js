// Starts Chromium, and fails on whatever a page should never do.

import assert from "node:assert/strict";

import axe from "axe-core";
import { chromium } from "playwright-core";

const PATIENCE_MS = Number(process.env.PATIENCE_MS ?? 90_000);
const DESKTOP = { width: 1280, height: 860 };
const PHONE = { width: 375, height: 740 };

export async function withPage(url, work) {
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM,
    args: ["--no-proxy-server"],
  });
  const page = await browser.newPage({ viewport: DESKTOP });
  const faults = [];
  page.setDefaultTimeout(PATIENCE_MS);
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("dialog", (dialog) => faults.push(`a script said ${dialog.message()}`));
  page.on("console", (message) => {
    const isRefusal = message.text().startsWith("Failed to load resource");
    if (message.type() === "error" && !isRefusal) faults.push(message.text());
  });
  page.on("request", (request) => {
    if (!request.url().startsWith(new URL(url).origin)) faults.push(`it loaded ${request.url()}`);
  });
  try {
    await page.goto(url);
    await work(page);
  } catch (error) {
    console.error(faults, await page.locator("body").innerText());
    throw error;
  } finally {
    await browser.close();
  }
  assert.deepEqual(faults, []);
}

export function see(page, text) {
  return page.getByText(text).filter({ visible: true }).first().waitFor();
}

export function press(scope, name) {
  return scope.getByRole("button", { name, exact: true }).first().click();
}

export function visit(page, ...path) {
  return page.goto(new URL(`#/${path.map(encodeURIComponent).join("/")}`, page.url()).href);
}

/**
 * Checks the present view for accessibility, in light and dark and on a phone. If SCREENSHOTS names
 * a directory, each of them is saved there.
 */
export async function inspect(page, name) {
  await page.evaluate(axe.source);
  for (const [variant, colorScheme, viewport] of [
    ["dark", "dark", DESKTOP],
    ["phone", "light", PHONE],
    ["light", "light", DESKTOP],
  ]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize(viewport);
    if (process.env.SCREENSHOTS)
      await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${variant}.png` });
    const overflow = await page.evaluate("document.documentElement.scrollWidth - innerWidth");
    assert.ok(overflow <= 0, `${name} is too wide in ${variant}`);
    if (variant === "phone") continue;
    const { violations } = await page.evaluate(
      "axe.run({ runOnly: ['wcag2a', 'wcag2aa'], preload: false })",
    );
    const found = violations.map(
      ({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`,
    );
    assert.deepEqual(found, [], `${name} in ${variant}`);
  }
}
