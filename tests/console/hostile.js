// Visits every view that shows what a minion has said, and then looks as a viewer.

import assert from "node:assert/strict";

import { press, see, visit, withPage } from "./browser.js";

const [url, adminToken, viewerToken, id, jid] = process.argv.slice(2);

async function signIn(page, token) {
  await page.getByLabel("Token").fill(token);
  await press(page, "Sign in");
}

await withPage(url, async (page) => {
  await signIn(page, "wrong");
  await see(page, "the token is unknown");
  await signIn(page, adminToken);
  await see(page, "Sign out");
  const views = [
    [],
    ["members"],
    ["members", id],
    ["keys"],
    ["jobs", jid],
    ["rollouts"],
    ["rollouts", "app"],
    ["audit"],
  ];
  for (const path of views) {
    await visit(page, ...path);
    await page.reload();
    await see(page, "<b id=injected>");
    if (path[1] === id) {
      await page.getByText("As it last sent them").click();
      await see(page, /"<img src=x.*": "<img/);
    }
    assert.equal(await page.locator("#injected, main img, #connection *").count(), 0, path.join());
    assert.ok(!(await page.locator("body").innerText()).includes("\u202e"), path.join());
  }
  await visit(page, "members");
  await page.getByRole("link", { name: id }).click();
  await page.getByRole("heading", { name: id }).waitFor();
  await visit(page, "members", "nobody");
  await see(page, "no minion has offered a key");

  await press(page, "Sign out");
  await signIn(page, viewerToken);
  await see(page, "Sign out");
  await visit(page, "jobs", jid);
  await see(page, "A viewer sees outcomes");
  await visit(page, "rollouts", "app");
  await see(page, "(hidden from viewers)");
  assert.equal(await page.locator("main button").count(), 0);
});
