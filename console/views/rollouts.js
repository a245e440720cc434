// All rollouts, and how far each has got.

import { get } from "../api.js";
import { shares } from "../charts.js";
import { h } from "../dom.js";
import { address, badge, card, code, heading, link, prose, table, time } from "../parts.js";

const STATES = [
  "current",
  "updating",
  "checking",
  "failed",
  "overdue",
  "broken",
  "owed",
  "skipped",
];

export async function rollouts() {
  const found = await get("/v1/rollouts", { limit: 0 });
  /** @type {Record<string, (rollout: Api["RolloutPage"]) => Child>} */
  const columns = {
    Rollout: ({ service, job }) =>
      h("span.list", {}, link(["rollouts", service]), job && code(job)),
    State: ({ state }) => badge(state),
    Progress: progress,
    Reason: ({ reason }) => prose(reason),
    Started: ({ started }) => time(started),
  };
  const none = [
    "There is no rollout. They come from ",
    code("saltern.services"),
    " and ",
    code("saltern rollout run"),
    ".",
  ];
  return [
    heading("Rollouts"),
    card(
      "",
      table(found.rollouts, ({ service }) => service, columns, none),
    ),
  ];
}

/** @param {Api["RolloutPage"]} rollout */
export function progress({ service, counts }) {
  const addressOf = (/** @type {string} */ state) => address(["rollouts", service], { state });
  return shares(
    STATES.map((state) => [state, counts[state] ?? 0]),
    addressOf,
  );
}
