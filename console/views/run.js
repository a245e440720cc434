// Runs a job, after showing whom it will reach.

import { announce, ask } from "../actions.js";
import { messageOf, post } from "../api.js";
import { h, valuesOf } from "../dom.js";
import {
  TARGET_KINDS,
  address,
  buttons,
  card,
  choice,
  code,
  counted,
  field,
  heading,
  memberLinks,
} from "../parts.js";

/** @param {Page} page */
export function run(page) {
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
      field("Target", "target", { required: true, placeholder: "web*" }),
      choice("Kind", "kind", TARGET_KINDS),
      field("Function", "function", { required: true, placeholder: "state.apply" }),
    ),
    h("label", {}, "Arguments, one on each line", lines),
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
  const reach = async () => (await post("/v1/jobs", { ...job, dry_run: true })).minions;
  const minions = await reach();
  if (minions.length === 0) throw new Error("No accepted minion matches the target.");

  const title = `Run ${name} on ${counted(minions.length, "minion")}?`;
  const body = [code([name, ...words].join(" ")), memberLinks(minions)];
  ask(page, { title, body, verb: "Run", isDestructive: true }, async () => {
    const shown = new Set(minions);
    if (!(await reach()).every((id) => shown.has(id))) {
      throw new Error("The target matches other minions now. Cancel, and look again.");
    }
    const { jid } = await post("/v1/jobs", job);
    location.hash = address(["jobs", String(jid)]);
    return `The job ${jid} has been sent.`;
  });
}
