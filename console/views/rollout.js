// One rollout: its members, their diffs, and what an operator can do about it.

import { action, ask } from "../actions.js";
import { get, post } from "../api.js";
import { h } from "../dom.js";
import {
  PAGE_SIZE,
  badge,
  button,
  callout,
  card,
  code,
  counted,
  data,
  diff,
  empty,
  exactTime,
  facts,
  folded,
  heading,
  link,
  memberLinks,
  note,
  pager,
  prose,
  sum,
  table,
  time,
} from "../parts.js";
import { progress } from "./rollouts.js";

const TROUBLE = ["failed", "overdue", "broken"];
const QUESTIONS = {
  resume: ["Resume", "The members that failed are tried again, and then the rest go."],
  promote: ["Promote", "The change goes on from the canaries to all other members."],
  abort: ["Abort", "No more members get this change. The turns that have begun are finished."],
};

/** @param {Page} page */
export async function rollout(page) {
  const { name } = page;
  const { state, offset } = page.query;
  const [status, history] = await Promise.all([
    get("/v1/rollouts/{name}", { name, state, offset, limit: PAGE_SIZE }),
    get("/v1/rollouts/{name}/history", { name }),
  ]);
  const total = state ? (status.counts[state] ?? 0) : sum(Object.values(status.counts));
  const all = {
    State: badge(status.state),
    Number: status.rollout,
    Job: status.job && code(status.job),
    "Started by": status.user,
    Started: time(status.started),
  };
  const isTroubled = TROUBLE.some((word) => status.counts[word]);
  const hasDiffs = page.may("operator") && !status.job && status.state !== "done";
  return [
    heading(name, page.may("operator") && actions(page, status)),
    status.reason && callout(isTroubled ? "bad" : "idle", prose(status.reason)),
    card("", facts(all), progress(status)),
    hasDiffs &&
      card(
        "Changes",
        await folded(page, `diffs ${status.rollout}`, "Ask the members what would change", () =>
          loadDiffs(name),
        ),
      ),
    card(
      "Members",
      state && link(["rollouts", name], "Show all"),
      members(status.members),
      pager(page, total),
    ),
    card("History", past(history.rollouts)),
  ];
}

/** @param {Api["RolloutMember"][]} all */
function members(all) {
  /** @type {Record<string, (member: Api["RolloutMember"]) => Child>} */
  const columns = {
    Member: ({ id, group }) => h("span.list", {}, link(["members", id]), note(group)),
    State: ({ state }) => badge(state),
    "What happened": (member) => [
      h("span.words", {}, member.reason),
      member.return !== null &&
        h("details.quiet", {}, h("summary", {}, "Its return"), data(member.return)),
    ],
  };
  return table(all, ({ id }) => id, columns, "No member is in this state.");
}

/** @param {Api["PastRollout"][]} all */
function past(all) {
  /** @type {Record<string, (rollout: Api["PastRollout"]) => Child>} */
  const columns = {
    Number: (it) => it.rollout,
    Result: ({ result }) => badge(result),
    Turns: ({ healthy, failed }) => `${healthy} healthy, ${failed} failed`,
    Cause: ({ cause, user }) => [cause, " ", user && note(`by ${user}`)],
    Started: ({ started }) => exactTime(started),
  };
  return table([...all].reverse(), (it) => it.rollout, columns, "No turn has been taken yet.");
}

/**
 * Shows each diff once, with the members that have it.
 * @param {string} name
 */
async function loadDiffs(name) {
  const preview = await post("/v1/rollouts/{name}/start", { name, dry_run: true });
  const each = preview.members.flatMap(({ id, diffs }) =>
    Object.entries(diffs).map(([path, text]) => ({ id, path, text })),
  );
  const same = [...Map.groupBy(each, ({ path, text }) => `${path}\n${text}`).values()];
  const total = sum(Object.values(preview.counts));
  const draw = (/** @type {typeof each} */ group) => [
    h("strong", {}, group[0]?.path),
    memberLinks(group.map(({ id }) => id)),
    diff(group[0]?.text ?? ""),
  ];
  return () => [
    same.length > 0 ? same.map(draw) : empty("No file would change."),
    total > preview.members.length &&
      note(`These are of the first ${counted(preview.members.length, "member")}.`),
  ];
}

/**
 * @param {Page} page
 * @param {Api["RolloutPage"]} status
 */
function actions(page, { service: name, state, job, awaits_promotion: isPromotable }) {
  const steer = async (/** @type {keyof QUESTIONS | "pause" | "start"} */ verb) =>
    `${name} is ${(await post(`/v1/rollouts/{name}/${verb}`, { name })).state}.`;
  const offer = (/** @type {keyof QUESTIONS} */ verb) => {
    const [label = "", body] = QUESTIONS[verb];
    const question = {
      title: `${label} ${name}?`,
      body,
      verb: label,
      isDestructive: verb === "abort",
    };
    return button(
      `${label}…`,
      () => ask(page, question, () => steer(verb)),
      verb === "abort" ? "" : "primary",
    );
  };
  const isHeld = state === "paused" || state === "aborted";
  return [
    state === "done" && !job && action(page, "Check now", () => steer("start")),
    !isHeld && (state !== "done" || !job) && action(page, "Pause", () => steer("pause")),
    state !== "done" && state !== "aborted" && offer("abort"),
    isHeld && !isPromotable && offer("resume"),
    isPromotable && offer("promote"),
  ];
}
