// Shows one minion's return: a state run state by state, and anything else as data.

import { h } from "./dom.js";
import { badge, code, counted, data, diff, note } from "./parts.js";

/** @typedef {{key: string, result?: unknown, comment?: unknown, changes?: unknown, __run_num__?: unknown}} State */

const SEPARATOR = "_|-";

/**
 * @param {unknown} value
 * @returns {value is Record<string, unknown>}
 */
function isMap(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** @param {unknown} load A return, with its `retcode` and `success`. */
export function showReturn(load) {
  const result = isMap(load) ? load.return : load;
  const states = statesOf(result);
  if (!states) {
    const isLines =
      Array.isArray(result) && result.length > 0 && result.every((it) => typeof it === "string");
    return data(isLines ? result.join("\n") : (result ?? null));
  }
  const clean = states.filter((state) => outcomeOf(state) === "succeeded");
  const eventful = states.filter((state) => outcomeOf(state) !== "succeeded");
  const summary = h("summary", {}, note(`${counted(clean.length, "state")} with no change`));
  return [
    eventful.map(showState),
    clean.length > 0 && h("details.quiet", {}, summary, clean.map(showState)),
  ];
}

/**
 * @param {unknown} result
 * @returns {State[] | null}
 */
function statesOf(result) {
  if (!isMap(result)) return null;
  // An orchestration has its states under the master's name.
  if (result.outputter === "highstate" && isMap(result.data)) {
    return statesOf(Object.values(result.data)[0]);
  }
  /** @type {State[]} */
  const states = [];
  for (const [key, fields] of Object.entries(result)) {
    if (!key.includes(SEPARATOR) || !isMap(fields)) return null;
    states.push({ ...fields, key });
  }
  const order = (/** @type {State} */ { __run_num__: number }) =>
    typeof number === "number" ? number : 0;
  return states.length > 0 ? states.sort((one, other) => order(one) - order(other)) : null;
}

/** @param {State} state */
function outcomeOf({ result, changes }) {
  if (result === null) return "would change";
  if (!result) return "failed";
  return isMap(changes) && Object.keys(changes).length > 0 ? "changed" : "succeeded";
}

/** @param {State} state */
function showState(state) {
  const [module, id, ...rest] = state.key.split(SEPARATOR);
  const call = `${module}.${rest.pop()}`;
  const name = rest.join(SEPARATOR);
  const comments = [state.comment ?? ""].flat();
  const comment = comments
    .map((it) => (typeof it === "string" ? it : JSON.stringify(it)))
    .join("\n");
  const { diff: lines, ...others } = isMap(state.changes) ? state.changes : {};
  return h(
    "div.state",
    {},
    h(
      "div.list",
      {},
      badge(outcomeOf(state)),
      h("strong", {}, id),
      code(call),
      name !== id && note(name),
    ),
    h("p.words", {}, comment),
    lines !== undefined && (typeof lines === "string" ? diff(lines) : data(lines)),
    Object.keys(others).length > 0 && data(others),
  );
}
