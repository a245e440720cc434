// One member: why it is silent, its history, its grains and its last highstate.

import { action, ask, askLeave } from "../actions.js";
import { ApiError, get, post } from "../api.js";
import {
  badge,
  button,
  callout,
  card,
  data,
  empty,
  exactTime,
  facts,
  field,
  folded,
  heading,
  link,
  prose,
  table,
  tags,
  time,
} from "../parts.js";
import { showReturn } from "../returns.js";
import { h } from "../dom.js";
import { highstate } from "./members.js";

/** @param {Page} page */
export async function member(page) {
  const id = page.name;
  const report = await get("/v1/members/{id}", { id });
  const { cause, remedy, last_highstate: last } = report;
  const all = {
    Status: badge(report.status),
    Since: time(report.since),
    Reason: report.reason,
    "Expected back": time(report.expected_back),
    Key: link(["keys"], badge(report.key), { id, state: report.key }),
    Address: report.address,
    Salt: report.salt_version,
    Master: report.master,
    Tags: tags(report.tags),
    Jobs: link(["jobs"], "All of its jobs", { minion: id }),
  };
  /** @type {Record<string, (change: Api["StatusChange"]) => Child>} */
  const columns = {
    Time: (change) => exactTime(change.time),
    Status: ({ status }) => badge(status),
    Reason: ({ reason }) => reason,
  };
  const history = [...(report.history ?? [])].reverse();
  return [
    heading(id, page.may("operator") && report.key === "accepted" && actions(page, report)),
    cause && callout("warn", h("strong", {}, prose(cause)), h("br"), prose(remedy)),
    card("", facts(all)),
    card("Last highstate", last ? await lastHighstate(page, last) : empty("None is known.")),
    card(
      "History",
      table(history, (it) => `${it.time} ${it.status}`, columns, "Its status has not changed."),
    ),
    page.may("operator") && card("Grains", await grains(page)),
  ];
}

/**
 * @param {Page} page
 * @param {Api["Highstate"]} last
 */
async function lastHighstate(page, last) {
  const summary = h("span.list", {}, highstate(last), time(last.time));
  if (!page.may("operator")) return summary;
  const load = async () => {
    try {
      const { returns } = await get("/v1/jobs/{jid}", { jid: last.jid, minion: page.name });
      return () => showReturn(returns[page.name]);
    } catch (error) {
      if (error instanceof ApiError && error.kind === "not_found")
        return () => empty(error.message);
      throw error;
    }
  };
  const label = h("span.list", {}, badge(last.succeeded ? "succeeded" : "failed"), time(last.time));
  return folded(page, last.jid, label, load, !last.succeeded);
}

/** @param {Page} page */
function grains(page) {
  return folded(page, "grains", "As it last sent them", async () => {
    const answer = await get("/v1/members/{id}/grains", { id: page.name });
    return () => (answer.grains ? data(answer.grains) : empty("None are cached."));
  });
}

/**
 * @param {Page} page
 * @param {Api["MemberReport"]} report
 */
function actions(page, { id, status }) {
  const leave = async () =>
    askLeave(
      page,
      "/v1/members/{id}/leave",
      { id },
      await get("/v1/members/{id}/can-leave", { id }),
    );
  const endLeave = async () =>
    `${id} is ${(await post("/v1/members/{id}/return", { id })).status}.`;
  const tag = () => {
    const body = [
      field("Name", "name", { required: true }),
      field("Value, or nothing to remove the tag", "value"),
    ];
    ask(page, { title: `Tag ${id}`, body, verb: "Save" }, async ({ name = "", value }) => {
      await post("/v1/members/{id}/tags", { id, tags: { [name]: value } });
      return `The tags of ${id} are saved.`;
    });
  };
  const isOnLeave = ["leaving", "offline", "left"].includes(status);
  return [
    button("Tag…", tag),
    isOnLeave ? action(page, "Return", endLeave) : action(page, "Leave…", leave),
  ];
}
