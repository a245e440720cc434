// Who did what, and who was refused.

import { get } from "../api.js";
import { h } from "../dom.js";
import {
  PAGE_SIZE,
  badge,
  callout,
  card,
  checkbox,
  exactTime,
  field,
  filters,
  heading,
  link,
  note,
  olderLink,
  periodChoice,
  since,
  table,
} from "../parts.js";

/** @param {Page} page */
export async function audit(page) {
  const { user, action, refused, until } = page.query;
  const { entries, more, unasked } = await get("/v1/audit", {
    user,
    action,
    refused,
    since: since(page),
    until,
    limit: PAGE_SIZE,
  });
  /** @type {Record<string, (entry: Api["AuditEntry"]) => Child>} */
  const columns = {
    Time: ({ time }) => exactTime(time),
    User: (entry) => h("span.list", {}, entry.user, entry.master && note(`on ${entry.master}`)),
    Action: (entry) => entry.action,
    Result: ({ details }) => badge(String(Object(details).result)),
    Details: ({ details }) => describe(Object(details)),
  };
  return [
    heading("Audit"),
    filters(
      field("User", "user", { value: user }),
      field("Action", "action", { value: action, placeholder: "key.*" }),
      periodChoice(page),
      checkbox("Refused", "refused", refused),
    ),
    unasked.length > 0 && callout("warn", `Entries may be missing from ${unasked.join(", ")}.`),
    card(
      "",
      table([...entries].reverse(), ({ id }) => id, columns, "No entry matches."),
      olderLink(page, more && entries[0]?.time),
    ),
  ];
}

/** @param {Record<string, unknown>} details */
function describe(details) {
  const texts = Object.entries(details)
    .filter(([name, value]) => name !== "result" && value !== null && value !== false)
    .map(([name, value]) => ({
      name,
      text: typeof value === "string" ? value : JSON.stringify(value),
    }))
    .filter(({ text }) => text !== "[]");
  const each = texts.map(({ name, text }) =>
    h("span", {}, note(`${name} `), name === "jid" ? link(["jobs", text]) : text),
  );
  return h("span.list", {}, each);
}
