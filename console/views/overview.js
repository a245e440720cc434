// What needs attention, the fleet, the masters and the traffic.

import { action, ask, askLeave } from "../actions.js";
import { ApiError, get, post } from "../api.js";
import { chart, shares } from "../charts.js";
import { h } from "../dom.js";
import {
  STATUSES,
  address,
  badge,
  button,
  buttons,
  callout,
  card,
  counted,
  empty,
  facts,
  heading,
  link,
  note,
  prose,
  sum,
  table,
  tags,
  time,
} from "../parts.js";

const FAILED_JOBS = 3;
const HOUR_MS = 3_600_000;

/** @param {Page} page */
export async function overview(page) {
  const since = new Date(Date.now() - HOUR_MS).toISOString();
  const [status, fleet, { generations }, keys, failed] = await Promise.all([
    get("/v1/status"),
    get("/v1/fleet"),
    get("/v1/generations"),
    get("/v1/keys", { state: "pending", limit: 0 }),
    get("/v1/jobs", { failed: true, since, limit: FAILED_JOBS, max_ids: 0 }).catch(withoutIndex),
  ]);
  const reloads = generations.filter(({ trigger }) => trigger !== "start");
  const quiet = fleet.traffic.length === 0 && empty("There has been no request to show yet.");
  return [
    heading("Overview"),
    card("Needs attention", attention(status, keys.total, failed.jobs)),
    card("Fleet", nodegroups(fleet)),
    h(
      "div.columns",
      {},
      card("Requests", quiet || chart(fleet.traffic, (it) => it.per_second, "a second", reloads)),
      card(
        "Mean latency",
        quiet || chart(fleet.traffic, (it) => it.mean_seconds * 1000, "ms", reloads),
      ),
    ),
    status.cluster ? await masters(page) : master(status),
  ];
}

/**
 * An index that cannot be read is among the problems, which must still be shown.
 * @param {unknown} error
 */
function withoutIndex(error) {
  if (error instanceof ApiError && error.kind !== "unauthenticated") return { jobs: [] };
  throw error;
}

/**
 * @param {Api["Status"]} status
 * @param {number} pendingKeys
 * @param {Api["JobSummary"][]} failedJobs
 */
function attention(status, pendingKeys, failedJobs) {
  const items = [
    ...status.problems.map((problem) => callout("bad", prose(problem), " ", linkFor(problem))),
    ...failedJobs.map(({ jid, function: name, counts, time: started }) =>
      callout(
        "warn",
        `${name} failed on ${counted(counts.failed, "minion")}, `,
        time(started),
        " ",
        link(["jobs", jid], "See the job"),
      ),
    ),
    pendingKeys > 0 &&
      callout(
        "warn",
        `${counted(pendingKeys, "key")} to accept or reject `,
        link(["keys"], "See the keys"),
      ),
    status.files_differ &&
      callout(
        "warn",
        "the files differ from the settings in force ",
        link(["config"], "See the changes"),
      ),
  ];
  return items.some(Boolean) ? items : callout("good", "Nothing needs attention.");
}

/** @param {string} problem */
function linkFor(problem) {
  if (problem.includes("rollout")) return link(["rollouts"], "See the rollouts");
  if (problem.includes("reload")) return link(["config"], "See the configuration");
  return (
    problem.startsWith("members") && link(["members"], "See the members", { status: "failed" })
  );
}

/** @param {Api["Fleet"]} fleet */
function nodegroups(fleet) {
  /**
   * @param {string} name
   * @param {Record<string, number>} counts
   * @param {Values} query
   */
  const row = (name, counts, query) => {
    const total = sum(Object.values(counts));
    const label = h(
      "div",
      {},
      link(["members"], name, query),
      h("br"),
      note(counted(total, "member")),
    );
    const addressOf = (/** @type {string} */ status) => address(["members"], { ...query, status });
    const bar = shares(
      STATUSES.map((status) => [status, counts[status] ?? 0]),
      addressOf,
    );
    return h("div.group", { "data-key": name }, label, bar);
  };
  if (Object.values(fleet.members).every((count) => count === 0)) {
    return empty([
      "There is no member yet. A minion's key appears under ",
      link(["keys"], "Keys"),
      ".",
    ]);
  }
  const groups = Object.entries(fleet.nodegroups);
  return [
    row("All members", fleet.members, {}),
    groups.map(([target, counts]) => row(target, counts, { kind: "nodegroup", target })),
  ];
}

/** @param {Api["Status"]} status */
function master(status) {
  const all = {
    Release: status.release,
    Generation: link(["config"], status.generation),
    Workers: status.workers.filter(({ state }) => state === "serving").length,
    "Minions connected": status.minions_connected,
    "Requests in flight": status.requests_in_flight,
  };
  return card("Master", facts(all));
}

/** @param {Page} page */
async function masters(page) {
  const { masters: all, leader, differing_settings: differing } = await get("/v1/cluster");
  /** @type {Record<string, (master: Api["MasterStatus"]) => Child>} */
  const columns = {
    Name: ({ name }) => h("span.list", {}, name, name === leader && badge("leader")),
    Status: ({ status, reason }) => h("span.list", {}, badge(status), note(reason)),
    Minions: ({ minions }) => minions,
    Generation: ({ generation }) => generation,
    Release: ({ release }) => release,
    Tags: (it) => tags(it.tags),
  };
  if (page.may("operator")) columns.Actions = (it) => masterActions(page, it, it.name === leader);
  return card(
    "Masters",
    !leader && callout("bad", "No master leads."),
    differing.length > 0 && callout("warn", `These settings differ: ${differing.join(", ")}`),
    table(all, ({ name }) => name, columns, "No master is known."),
  );
}

/**
 * @param {Page} page
 * @param {Api["MasterStatus"]} master
 * @param {boolean} isLeader
 */
function masterActions(page, { name, status }, isLeader) {
  const leave = async () =>
    askLeave(
      page,
      "/v1/masters/{name}/leave",
      { name },
      await get("/v1/masters/{name}/can-leave", { name }),
    );
  const endLeave = async () =>
    `${name} is ${(await post("/v1/masters/{name}/return", { name })).status}.`;
  const stepDown = () => {
    const question = {
      title: `Have ${name} step down?`,
      body: "Another master takes the lead.",
      verb: "Step down",
    };
    ask(page, question, async () => `${(await post("/v1/cluster/step-down")).leader} leads now.`);
  };
  return buttons(
    isLeader && button("Step down…", stepDown),
    status === "alive" && action(page, "Leave…", leave),
    status === "leaving" && action(page, "Return", endLeave),
  );
}
