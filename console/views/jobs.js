// The history of jobs, with the failures first, and the jobs that are queued.

import { ask } from "../actions.js";
import { get, post } from "../api.js";
import { h } from "../dom.js";
import {
  PAGE_SIZE,
  badge,
  button,
  callout,
  card,
  checkbox,
  code,
  counted,
  field,
  filters,
  heading,
  link,
  memberLinks,
  olderLink,
  periodChoice,
  since,
  table,
  time,
} from "../parts.js";

const FAILURES_FIRST = 5;

/** @type {Record<string, (job: Api["JobSummary"]) => Child>} */
const COLUMNS = {
  Job: ({ jid, call }) => h("span.clipped", {}, link(["jobs", jid], call)),
  Target: ({ target }) => h("span.clipped", {}, code(target)),
  Outcome: ({ counts }) => outcomes(counts),
  User: ({ user }) => user,
  Started: (job) => time(job.time),
};

/** @param {Page} page */
export async function jobs(page) {
  const { function: name, minion, user, failed, silent, until } = page.query;
  const filter = { function: name, minion, user, since: since(page), until, max_ids: 0 };
  const [all, failures, queued] = await Promise.all([
    get("/v1/jobs", { ...filter, failed, silent, limit: PAGE_SIZE }),
    !failed &&
      !silent &&
      !until &&
      get("/v1/jobs", { ...filter, failed: true, limit: FAILURES_FIRST }),
    page.may("viewer") && get("/v1/queue"),
  ]);
  const list = (/** @type {Api["JobList"]} */ found) =>
    table(found.jobs, ({ jid }) => jid, COLUMNS, "No job matches.");
  return [
    heading("Jobs"),
    filters(
      field("Function", "function", { value: name, placeholder: "state.*" }),
      field("Minion", "minion", { value: minion }),
      field("User", "user", { value: user }),
      periodChoice(page),
      checkbox("Failed", "failed", failed),
      checkbox("Not returned", "silent", silent),
    ),
    !all.complete && callout("warn", "The index is being rebuilt, so some jobs may be missing."),
    failures && failures.jobs.length > 0 && card("Latest failures", list(failures)),
    queued && queued.jobs.length > 0 && card("Queued", queue(page, queued.jobs)),
    card("History", list(all), olderLink(page, all.more && all.jobs.at(-1)?.time)),
  ];
}

/** @param {Api["JobCounts"]} counts */
export function outcomes(counts) {
  const words = /** @type {const} */ (["failed", "silent", "succeeded"]);
  const each = words.map(
    (word) =>
      counts[word] > 0 &&
      badge(
        word,
        `${counts[word].toLocaleString("en")} ${word === "silent" ? "not returned" : word}`,
      ),
  );
  return h("span.list", {}, each);
}

/**
 * @param {Page} page
 * @param {Api["QueuedJob"][]} queued
 */
function queue(page, queued) {
  const cancel = (/** @type {Api["QueuedJob"]} */ { jid, call, minions }) => {
    const body = h("p", {}, code(call), ` will not reach ${counted(minions.length, "minion")}.`);
    ask(
      page,
      { title: "Cancel this job?", body, verb: "Cancel the job", isDestructive: true },
      async () => {
        await post("/v1/queue/{jid}/cancel", { jid });
        return `The job ${jid} is cancelled.`;
      },
    );
  };
  /** @type {Record<string, (job: Api["QueuedJob"]) => Child>} */
  const columns = {
    Job: ({ jid, call }) => link(["jobs", jid], call),
    "Waits for": ({ minions }) => memberLinks(minions.slice(0, 3), minions.length),
    User: ({ user }) => user,
    Expires: ({ until }) => time(until),
  };
  if (page.may("admin")) columns.Actions = (job) => button("Cancel…", () => cancel(job));
  return table(queued, ({ jid }) => jid, columns, "");
}
