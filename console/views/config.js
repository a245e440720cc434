// The generations, what a reload would change, and why one was rejected.

import { action, ask } from "../actions.js";
import { get, post } from "../api.js";
import { h } from "../dom.js";
import {
  badge,
  button,
  callout,
  card,
  checkbox,
  code,
  counted,
  data,
  diff,
  empty,
  exactTime,
  facts,
  folded,
  heading,
  memberLinks,
  note,
  prose,
  table,
  time,
} from "../parts.js";

/** @param {Page} page */
export async function config(page) {
  const [status, { generations }] = await Promise.all([get("/v1/status"), get("/v1/generations")]);
  const last = status.last_reload;
  const all = {
    "Generation in force": status.generation,
    "Restored from": status.restored_from,
    "Last reload": h("span.list", {}, badge(last.result), time(last.time)),
    By: last.user ?? last.trigger,
  };
  /** @type {Record<string, (entry: Api["HistoryEntry"]) => Child>} */
  const columns = {
    Generation: ({ generation }) => generation,
    Time: (entry) => exactTime(entry.time),
    By: ({ user, trigger }) => h("span.list", {}, user, note(trigger)),
    Changes: ({ changes }) =>
      changes.length > 0 &&
      h("details.quiet", {}, h("summary", {}, settingsOf(changes)), showChanges(changes)),
  };
  if (page.may("admin")) {
    columns.Actions = ({ generation }) =>
      generation === status.generation
        ? note("in force")
        : button("Roll back…", () => rollBack(page, generation, generations));
  }
  return [
    heading(
      "Configuration",
      page.may("admin") && action(page, "Reload…", () => reload(page, status)),
    ),
    card("", facts(all)),
    last.result === "rejected" &&
      card("Why the last reload was rejected", problems("bad", last.errors)),
    card("Not yet in force", await pending(page, status)),
    card(
      "Generations",
      table([...generations].reverse(), (it) => it.generation, columns, "None is recorded."),
    ),
    page.may("operator") && card("Settings", await settings(page, status.generation)),
  ];
}

/**
 * @param {Page} page
 * @param {Api["Status"]} status
 */
function pending(page, { file_errors: errors, pending_changes: names, generation }) {
  if (errors.length > 0) return problems("bad", errors);
  if (names.length === 0) return empty("The files say what is in force.");
  const summary = `A reload would change ${names.join(", ")}`;
  if (!page.may("admin")) return summary;
  return folded(page, `${generation} ${summary}`, summary, async () => {
    const report = await post("/v1/reload", { dry_run: true });
    return () => preview(report);
  });
}

/**
 * @param {Page} page
 * @param {number} generation
 */
function settings(page, generation) {
  return folded(page, `settings ${generation}`, "In force, with secrets masked", async () => {
    const answer = await get("/v1/settings");
    return () => data(answer.settings);
  });
}

/** @param {Api["Change"][]} changes */
function settingsOf(changes) {
  return [...new Set(changes.map(({ setting }) => setting))].join(", ");
}

/** @param {Api["Change"][]} changes */
function showChanges(changes) {
  const lines = changes.flatMap(({ path, old, new: now }) => [
    ...(old === null ? [] : [`- ${path}: ${JSON.stringify(old)}`]),
    ...(now === null ? [] : [`+ ${path}: ${JSON.stringify(now)}`]),
  ]);
  return diff(lines.join("\n"));
}

/** @param {Api["Problem"]} problem */
function placeOf({ file, line }) {
  return [file, line].filter(Boolean).join(":");
}

/**
 * @param {Tone} tone
 * @param {Api["Problem"][]} all
 */
function problems(tone, all) {
  return all.map((it) => callout(tone, it.file && [code(placeOf(it)), " "], prose(it.message)));
}

/** @param {Api["ReloadReport"]} report */
function preview({ changes, errors, warnings, impact }) {
  return [
    problems("bad", errors),
    problems("warn", warnings),
    changes.length > 0
      ? showChanges(changes)
      : errors.length === 0 && h("p", {}, "No setting would change."),
    impact && changes.length > 0 && touched(impact),
  ];
}

/** @param {Api["Impact"]} impact */
function touched({ nodegroups, pillar, unknown, python }) {
  /** @type {[string, string[]][]} */
  const lists = [
    ["The pillar changes for", Object.keys(pillar)],
    ["The pillar may change for", [...unknown, ...python]],
  ];
  for (const [name, { joined, left }] of Object.entries(nodegroups)) {
    lists.push([`${name} gains`, joined], [`${name} loses`, left]);
  }
  const shown = lists.filter(([, ids]) => ids.length > 0);
  if (shown.length === 0) return h("p", {}, "No minion's nodegroups or pillar would change.");
  return shown.map(([what, ids]) =>
    h("p", {}, `${what} ${counted(ids.length, "minion")}: `, memberLinks(ids)),
  );
}

/**
 * A rejection is an answer of the API's, and a failure for the operator.
 * @param {Pick<Api["ReloadReport"], "result" | "generation" | "errors">} report
 */
function outcome({ result, generation, errors }) {
  if (result === "rejected") {
    throw new Error(`Rejected. ${errors.map((it) => `${placeOf(it)} ${it.message}`).join("; ")}`);
  }
  return result === "applied" ? `Generation ${generation} is in force.` : "Nothing has changed.";
}

/**
 * @param {Page} page
 * @param {Api["Status"]} status
 */
async function reload(page, { cluster }) {
  const report = await post("/v1/reload", { dry_run: true });
  const body = [
    preview(report),
    cutOffWarning(report.changes),
    cluster && checkbox("Reload every master, each from its own files", "all"),
  ];
  ask(page, { title: "Reload the configuration?", body, verb: "Reload" }, async ({ all }) => {
    const { changes } = await post("/v1/reload", { dry_run: true });
    if (JSON.stringify(changes) !== JSON.stringify(report.changes)) {
      throw new Error("The files have changed since. Cancel, and look again.");
    }
    return outcome(await post(all ? "/v1/cluster/reload" : "/v1/reload"));
  });
}

/** @param {Api["Change"][]} changes */
function cutOffWarning(changes) {
  const isOfConsole = changes.some(({ path }) => /^saltern($|\.http\b)/.test(path));
  return (
    isOfConsole && callout("warn", "This changes where the console is served, and may cut you off.")
  );
}

/**
 * @param {Page} page
 * @param {number} generation
 * @param {Api["HistoryEntry"][]} history
 */
function rollBack(page, generation, history) {
  const undone = history
    .filter((entry) => entry.generation > generation)
    .flatMap(({ changes }) => changes)
    .reverse()
    .map((change) => ({ ...change, old: change.new, new: change.old }));
  const body = [
    h("p", {}, "The files stay as they are, so the next reload brings their settings back."),
    undone.length > 0 && showChanges(undone),
    cutOffWarning(undone),
  ];
  const title = `Roll back to generation ${generation}?`;
  ask(page, { title, body, verb: "Roll back", isDestructive: true }, async () =>
    outcome(await post("/v1/rollback", { generation })),
  );
}
