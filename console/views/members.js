// Searches the members.

import { get } from "../api.js";
import { shares } from "../charts.js";
import {
  PAGE_SIZE,
  STATUSES,
  TARGET_KINDS,
  address,
  badge,
  callout,
  card,
  choice,
  counted,
  field,
  filters,
  heading,
  link,
  note,
  pager,
  prose,
  table,
  tags,
  time,
} from "../parts.js";

/** A viewer may not target by what minions hold. */
const VIEWERS_KINDS = ["glob", "list", "nodegroup"];

/** @param {Page} page */
export async function members(page) {
  const { target, kind, status, tag, offset } = page.query;
  const found = await get("/v1/members", {
    target,
    kind: target && kind,
    status,
    tag,
    offset,
    limit: PAGE_SIZE,
  });
  /** @type {Record<string, (member: Api["MemberReport"]) => Child>} */
  const columns = {
    Member: ({ id }) => link(["members", id]),
    Status: (it) => badge(it.status),
    Since: ({ since }) => time(since),
    "Last highstate": ({ last_highstate: last }) => highstate(last),
    Tags: (it) => tags(it.tags),
    Cause: ({ cause, reason }) => note(prose(cause ?? reason)),
  };
  const addressOf = (/** @type {string} */ word) =>
    address(["members"], { target, kind, status: word });
  const pending = found.totals.pending ?? 0;
  return [
    heading("Members"),
    filters(
      field("Target", "target", { value: target, placeholder: "web*" }),
      choice("Kind", "kind", page.may("operator") ? TARGET_KINDS : VIEWERS_KINDS, kind),
      choice("Status", "status", ["", ...STATUSES], status),
      field("Tag", "tag", { value: tag, placeholder: "rack=7" }),
    ),
    pending > 0 &&
      callout(
        "warn",
        `${counted(pending, "key")} to accept or reject `,
        link(["keys"], "See the keys"),
      ),
    card(
      "",
      shares(
        STATUSES.map((word) => [word, found.totals[word] ?? 0]),
        addressOf,
      ),
      table(found.members, ({ id }) => id, columns, "No member matches."),
      pager(page, found.total),
    ),
  ];
}

/** @param {Api["Highstate"] | null | undefined} last */
export function highstate(last) {
  return last && link(["jobs", last.jid], badge(last.succeeded ? "succeeded" : "failed"));
}
