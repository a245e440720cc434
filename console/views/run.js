// Runs a job, after showing whom it will reach.

import { announce, ask } from "../actions.js";
import { get, messageOf, post } from "../api.js";
import { h, valuesOf } from "../dom.js";
import {
  TARGET_KINDS,
  address,
  buttons,
  callout,
  card,
  choice,
  code,
  counted,
  empty,
  field,
  heading,
  memberLinks,
} from "../parts.js";

/** @param {Page} page */
export async function run(page) {
  // This notices a master that has gone, or a session that has ended.
  await get("/v1/session");
  if (page.session.role && !page.may("admin"))
    return [heading("Run a job"), empty("This needs the role admin.")];
  const { target, kind, function: name } = page.query;
  const onsubmit = (/** @type {Event} */ event) =>
    preview(page, valuesOf(event)).catch((error) => announce("bad", messageOf(error)));
  const lines = h("textarea", {
    name: "arguments",
    rows: 4,
    spellcheck: "false",
    placeholder: "test=True",
  });
  const form = h(
    "form",
    { onsubmit },
    h(
      "div.fields",
      {},
      field("Target", "target", { value: target, required: true, placeholder: "web*" }),
      choice("Kind", "kind", TARGET_KINDS, kind),
      field("Function", "function", { value: name, required: true, placeholder: "state.apply" }),
    ),
    h(
      "label",
      {},
      "Arguments, one on each line. Each is read as YAML, so put text such as 010 in quotes",
      lines,
    ),
    field("Minutes to wait for minions that are away", "minutes", { type: "number", min: 1 }),
    buttons(h("button.primary", {}, "See whom it will reach")),
  );
  return [heading("Run a job"), card("", form)];
}

/**
 * @param {Page} page
 * @param {Record<string, string>} values
 */
async function preview(page, { target, kind, function: name, arguments: text = "", minutes }) {
  const words = text.split(/\r?\n/).filter((line) => line.trim());
  const job = {
    target,
    kind,
    function: name,
    arguments: words,
    queue_seconds: Number(minutes) * 60 || null,
  };
  const reach = () => post("/v1/jobs", { ...job, dry_run: true });
  const { minions, call } = await reach();
  if (minions.length === 0) throw new Error("No accepted minion matches the target.");

  const title = `Run ${name} on ${counted(minions.length, "minion")}?`;
  const listed =
    kind === "list"
      ? String(target)
          .split(",")
          .map((id) => id.trim())
      : [];
  const unknown = listed.filter((id) => !minions.includes(id));
  const body = [
    code(call),
    memberLinks(minions),
    unknown.length > 0 && callout("warn", `No accepted minion is named ${unknown.join(", ")}.`),
  ];
  ask(page, { title, body, verb: "Run", isDestructive: true }, async () => {
    const shown = new Set(minions);
    if (!(await reach()).minions.every((id) => shown.has(id))) {
      throw new Error("The target matches other minions now. Cancel, and look again.");
    }
    const { jid } = await post("/v1/jobs", job);
    // Back then leads to the same form. The arguments may be secret, and stay out of the history.
    history.replaceState(null, "", address(["run"], { target, kind, function: name }));
    location.hash = address(["jobs", String(jid)]);
    return `The job ${jid} has been sent.`;
  });
}
