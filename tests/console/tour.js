// The main jobs of the console, on the fleet of `saltern demo --keep`.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";

import { inspect, press, see, visit, withPage } from "./browser.js";

const [url, configDir] = process.argv.slice(2);
const confirm = (page, verb) => press(page.getByRole("dialog"), verb);
const follow = (page, name) => page.getByRole("link", { name, exact: true }).first().click();

async function lookAround(page) {
  await see(page, "the rollout nginx has stopped");
  assert.ok(!page.url().includes("token"));
  await see(page, "peak");
  await inspect(page, "overview");

  await follow(page, "Members");
  await see(page, "minion-21");
  await inspect(page, "members");
  await page.getByLabel("Tag").fill("rack=4");
  await page.keyboard.press("Enter");
  await page.getByRole("link", { name: "minion-21" }).waitFor({ state: "detached" });
  assert.equal(await page.evaluate("document.activeElement.name"), "tag");
  await page.reload();
  await follow(page, "minion-47");
  await see(page, "No package matching");
  await inspect(page, "member");
}

async function takeLeaves(page) {
  await press(page, "Leave…");
  await page.getByLabel("Reason").fill("new disk");
  await page.keyboard.press("Enter");
  await see(page, "minion-47 is leaving");
  await visit(page, "members", "minion-48");
  await see(page, "minion-48");
  await press(page, "Leave…");
  await confirm(page, "Begin the leave");
  await see(page, "Refused: db must keep 9 alive");
  await inspect(page, "leave");
  await page.keyboard.press("Escape");
  await page.goBack();
  await press(page, "Return");
  await see(page, "minion-47 is alive");
}

async function runJobs(page) {
  await follow(page, "Jobs");
  await see(page, "Latest failures");
  await inspect(page, "jobs");
  await follow(page, "state.apply");
  await see(page, "3 minions failed");
  await see(page, "+keepalive_timeout 30;");
  await inspect(page, "job");

  await follow(page, "Run a job");
  await page.getByLabel("Function").fill("test.echo");
  await page.getByLabel("Target").fill("minion-1?");
  await page.getByLabel("Arguments").fill("hello");
  await press(page, "See whom it will reach");
  await see(page, "Run test.echo on 10 minions?");
  await inspect(page, "run");
  await confirm(page, "Run");
  await see(page, "10 minions succeeded");
}

async function mendTheRollout(page) {
  await follow(page, "Rollouts");
  await see(page, "paused");
  await inspect(page, "rollouts");
  await follow(page, "nginx");
  await see(page, "Address already in use");
  await page.getByText("Ask the members what would change").click();
  await see(page, "-keepalive_timeout 65;");
  await inspect(page, "rollout");
  await press(page, "Resume…");
  await confirm(page, "Resume");
  await page.getByRole("button", { name: "Check now" }).waitFor();
}

async function acceptAKey(page) {
  await follow(page, "Keys");
  await see(page, "newcomer");
  await inspect(page, "keys");
  await press(page, "Accept…");
  await confirm(page, "Accept");
  await see(page, "The key of newcomer is accepted.");
}

async function reload(page) {
  const file = `${configDir}/master.d/tour.conf`;
  await follow(page, "Configuration");
  writeFileSync(file, "timeout: 9\nnodegroups: [");
  await press(page, "Reload…");
  await confirm(page, "Reload");
  await see(page, /Rejected\. .*tour\.conf:\d/);
  await confirm(page, "Cancel");
  await see(page, "Why the last reload was rejected");

  writeFileSync(file, "nodegroups: {canary: minion-9}");
  await page.getByText("A reload would change nodegroups").click();
  await see(page, "canary gains 1 minion");
  await inspect(page, "config");
  await press(page, "Reload…");
  await page.getByRole("dialog").waitFor();
  writeFileSync(file, "nodegroups: {canary: minion-8}");
  await confirm(page, "Reload");
  await see(page, "The files have changed since.");
  await confirm(page, "Cancel");
  await press(page, "Reload…");
  await confirm(page, "Reload");
  await see(page, "The files say what is in force.");
  await press(page, "Roll back…");
  await see(page, '- nodegroups.canary: "minion-8"');
  await confirm(page, "Roll back");
  await see(page, "Restored from");
}

async function readTheRecord(page) {
  await follow(page, "Audit");
  await see(page, "rollout.resume");
  await inspect(page, "audit");
  await follow(page, "Events");
  await page.getByLabel("Tag").fill("saltern/reload/*");
  await Promise.all([page.waitForResponse(/events\?tag=/), page.keyboard.press("Enter")]);
  await page.request.post(new URL("/v1/reload", url).href, {
    headers: { "X-Saltern-Console": "1" },
  });
  await page.getByText("saltern/reload/applied").click();
  await see(page, '"generation"');
  await inspect(page, "events");
}

async function loseTheMaster(page) {
  await page.context().setOffline(true);
  await see(page, "The master does not answer.");
  await inspect(page, "disconnected");
  await page.context().setOffline(false);
  await page.getByText("The master does not answer.").waitFor({ state: "detached" });
  await press(page, "Sign out");
  await see(page, "Use a name and a password");
  await inspect(page, "sign-in");
}

await withPage(url, async (page) => {
  for (const step of [
    lookAround,
    takeLeaves,
    runJobs,
    mendTheRollout,
    acceptAKey,
    reload,
    readTheRecord,
    loseTheMaster,
  ]) {
    await step(page);
  }
});
