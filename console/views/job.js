// One job, with the minions that had the same result folded together.

import { get } from "../api.js";
import { h } from "../dom.js";
import {
  badge,
  callout,
  card,
  code,
  counted,
  empty,
  exactTime,
  facts,
  field,
  filters,
  folded,
  heading,
  memberLinks,
  note,
} from "../parts.js";
import { showReturn } from "../returns.js";
import { outcomes } from "./jobs.js";

/** This many of the groups that failed or changed something are open from the start. */
const OPEN_GROUPS = 3;

/** @param {Page} page */
export async function job(page) {
  const jid = page.name;
  const { minion } = page.query;
  const found = await get("/v1/jobs/{jid}", { jid, minion, limit: minion ? 1 : 0 });
  const all = {
    Outcome: outcomes(found.counts),
    Call: code(found.call),
    Target: code(found.target),
    User: found.user,
    Started: exactTime(found.time),
    Jid: code(jid),
  };
  const listed = (/** @type {string} */ title, /** @type {string[]} */ ids) =>
    ids.length > 0 && card(title, memberLinks(ids));
  const head = [heading(found.function), card("", facts(all))];
  if (page.session.role === "viewer") {
    const lists = [
      listed("Failed", found.failed),
      listed("Not returned", found.silent),
      listed("Succeeded", found.succeeded),
    ];
    return [head, lists, note("A viewer sees outcomes, and not what minions returned.")];
  }
  const own =
    minion &&
    (Object.hasOwn(found.returns, minion)
      ? showReturn(found.returns[minion])
      : empty("It has not returned."));
  return [
    head,
    await groups(page),
    listed("Not returned", found.silent),
    filters(field("One minion's return", "minion", { value: minion })),
    minion && card(`The return of ${minion}`, own),
  ];
}

/** @param {Page} page */
async function groups(page) {
  const { results, failures, omitted, unread } = await get("/v1/jobs/{jid}/folded", {
    jid: page.name,
  });
  if (unread > 0) page.refresh();
  // A cause is opened only if there is no result that shows it already.
  const isStateRun = results.some(({ outcome }) => outcome === "failed");
  const causes = failures.map((it, index) =>
    group(page, "cause", it, !isStateRun && index < OPEN_GROUPS),
  );
  const same = results.map((it, index) =>
    group(
      page,
      "result",
      it,
      results.length === 1 || (index < OPEN_GROUPS && it.outcome !== "succeeded"),
    ),
  );
  return [
    unread > 0 && callout("busy", `${counted(unread, "return")} still to read…`),
    causes.length > 0 && card("Failures by cause", await Promise.all(causes)),
    same.length > 0 && card("Results", await Promise.all(same)),
    causes.length + same.length === 0 && card("Results", empty("No minion has returned yet.")),
    omitted > 0 && note(`${counted(omitted, "smaller group")} not shown.`),
  ];
}

/**
 * @param {Page} page
 * @param {string} kind
 * @param {Api["ResultGroup"]} group
 * @param {boolean} isOpen
 */
function group(page, kind, { label, outcome, count, minions }, isOpen) {
  const [minion = ""] = minions;
  const key = `${kind} ${minion} ${label}`;
  const summary = h(
    "span.list",
    {},
    badge(outcome, `${counted(count, "minion")} ${outcome}`),
    label,
  );
  // The group grows while the job runs, and its first return stays the same.
  const latest = Object.assign(page.keep(`${key} members`, Object), { count, minions });
  const load = async () => {
    const { returns } = await get("/v1/jobs/{jid}", { jid: page.name, minion });
    const whose = () => latest.count > 1 && note(`As ${minion} returned it:`);
    return () => [memberLinks(latest.minions, latest.count), whose(), showReturn(returns[minion])];
  };
  return folded(page, key, summary, load, isOpen);
}
