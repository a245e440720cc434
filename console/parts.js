// The pieces that several views are made of.

import { queryOf } from "./api.js";
import { h, valuesOf } from "./dom.js";

export const PAGE_SIZE = 50;
export const STATUSES = ["alive", "leaving", "offline", "failed", "left", "none"];
export const TARGET_KINDS = ["glob", "list", "nodegroup", "compound", "grain", "pillar", "pcre"];

/** @type {Record<string, number>} */
const PERIODS = { hour: 1, "12 hours": 12, day: 24, week: 168 };
/** @type {Record<Tone, string[]>} */
const WORDS = {
  good: ["alive", "accepted", "succeeded", "current", "done", "applied", "healthy", "valid"],
  busy: ["checking", "running", "updating", "changed", "open", "leader"],
  warn: ["leaving", "offline", "pending", "paused", "silent", "would change"],
  bad: ["failed", "denied", "rejected", "refused", "overdue", "broken"],
  idle: [],
};

/** @param {number[]} numbers */
export function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

/** @param {string} word */
export function toneOf(word) {
  return Object.entries(WORDS).find(([, words]) => words.includes(word))?.[0] ?? "idle";
}

/**
 * Each tone has its own sign as well as its own colour.
 * @param {string} word
 * @param {Child} text
 */
export function badge(word, text = word) {
  return h(`span.badge.${toneOf(word)}`, {}, text);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * @param {string[]} path The view, and then the name of what it shows.
 * @param {Values} query
 */
export function address(path, query = {}) {
  return `#/${path.map(encodeURIComponent).join("/")}${queryOf(query)}`;
}

/**
 * @param {string[]} path
 * @param {Child} text
 * @param {Values} query
 */
export function link(path, text = path.at(-1), query = {}) {
  return h("a", { href: address(path, query) }, text);
}

/** @param {Values} query */
function withQuery(query) {
  return (location.hash.split("?")[0] || "#/") + queryOf(query);
}

/**
 * @param {string[]} ids
 * @param {number} total
 */
export function memberLinks(ids, total = ids.length) {
  const shown = ids.slice(0, PAGE_SIZE);
  const rest = total - shown.length;
  const links = shown.map((id) => link(["members", id]));
  return h("span.list", {}, links, rest > 0 && note(`and ${rest.toLocaleString("en")} more`));
}

/** @param {string | null | undefined} stamp */
export function time(stamp) {
  if (!stamp) return null;
  const seconds = (Date.parse(stamp) - Date.now()) / 1000;
  /** @type {[Intl.RelativeTimeFormatUnit, number][]} */
  const units = [
    ["day", 86400],
    ["hour", 3600],
    ["minute", 60],
  ];
  const [unit, length] = units.find(([, size]) => Math.abs(seconds) >= size) ?? ["second", 1];
  const format = new Intl.RelativeTimeFormat("en", { style: "short" });
  const text = format.format(Math.round(seconds / length), unit);
  return h("time", { datetime: stamp, title: new Date(stamp).toString() }, text);
}

/** @param {string} stamp */
export function exactTime(stamp) {
  return h("time", { datetime: stamp }, new Date(stamp).toLocaleString("sv"));
}

/** @param {Child} text */
export function note(text) {
  return h("span.note", {}, text);
}

/** @param {Child} text */
export function code(text) {
  return h("code", {}, text);
}

/**
 * Shows a sentence of the master's, which has its commands in backticks.
 * @param {string | null | undefined} sentence
 */
export function prose(sentence) {
  return sentence?.split("`").map((part, index) => (index % 2 === 1 ? code(part) : part));
}

/** @param {unknown} value */
export function data(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  return h("pre", { tabindex: 0 }, text);
}

/** @param {string} text */
export function diff(text) {
  // Salt names no files in these two lines.
  const lines = text
    .replace(/^--- *\n\+\+\+ *\n/, "")
    .trimEnd()
    .split("\n");
  const line = (/** @type {string} */ content) => {
    const kind = { "+": ".added", "-": ".removed", "@": ".note" }[content.charAt(0)] ?? "";
    return h(`span${kind}`, {}, `${content}\n`);
  };
  return h("pre.diff", { tabindex: 0 }, lines.map(line));
}

/**
 * @param {Child} title
 * @param {Child[]} actions
 */
export function heading(title, ...actions) {
  return h("div.heading", { "data-key": "heading" }, h("h1", {}, title), buttons(actions));
}

/** @param {Child[]} children */
export function buttons(...children) {
  return h("div.buttons", {}, children);
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {"" | "primary" | "danger"} kind
 */
export function button(label, onclick, kind = "") {
  return h("button", { type: "button", class: kind, "data-key": label, onclick }, label);
}

/**
 * @param {string} title
 * @param {Child[]} content
 */
export function card(title, ...content) {
  return h("section.card", { "data-key": title }, title && h("h2", {}, title), content);
}

/**
 * @param {Tone} tone
 * @param {Child[]} content
 */
export function callout(tone, ...content) {
  return h(`div.callout.${tone}`, {}, h("div", {}, content));
}

/** @param {Child} text */
export function empty(text) {
  return h("p.empty", {}, text);
}

/**
 * Leaves out the facts that are not known.
 * @param {Record<string, Child>} all
 */
export function facts(all) {
  const known = Object.entries(all).filter(([, value]) => value || value === 0);
  const pairs = known.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", {}, pairs);
}

/** @param {Record<string, string>} all */
export function tags(all) {
  const each = Object.entries(all).map(([name, value]) => code(`${name}=${value}`));
  return each.length > 0 && h("span.list", {}, each);
}

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => string | number} keyOf
 * @param {Record<string, (item: T) => Child>} columns
 * @param {Child} ifEmpty
 */
export function table(items, keyOf, columns, ifEmpty) {
  if (items.length === 0) return empty(ifEmpty);
  const head = Object.keys(columns).map((name) => h("th", { scope: "col" }, name));
  const cells = (/** @type {T} */ item) =>
    Object.entries(columns).map(([name, cell]) => h("td", { "data-label": name }, cell(item)));
  const rows = items.map((item) => h("tr", { "data-key": keyOf(item) }, cells(item)));
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows));
}

/**
 * @param {Page} page
 * @param {number} total
 */
export function pager({ query }, total) {
  const offset = Number(query.offset ?? 0);
  if (offset === 0 && total <= PAGE_SIZE) return null;
  const step = (/** @type {string} */ label, /** @type {number} */ to) =>
    h("a.button", { href: withQuery({ ...query, offset: to }), "data-key": label }, label);
  const last = Math.min(offset + PAGE_SIZE, total);
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    note(`${Math.min(offset + 1, last)} to ${last} of ${total.toLocaleString("en")}`),
    offset > 0 && step("Previous", Math.max(offset - PAGE_SIZE, 0)),
    last < total && step("Next", last),
  );
}

/**
 * @param {Page} page
 * @param {string | false | undefined} until The time of the oldest that is shown, if there are more.
 */
export function olderLink({ query }, until) {
  const older = until && h("a.button", { href: withQuery({ ...query, until }) }, "Older");
  const newest =
    query.until && h("a.button", { href: withQuery({ ...query, until: "" }) }, "Newest");
  return (older || newest) && h("nav.pager", { "aria-label": "Pages" }, newest, older);
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Values} attributes
 */
export function field(label, name, attributes = {}) {
  const usual = { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return h("label", {}, label, h("input", { ...usual, ...attributes }));
}

/**
 * @param {string} label
 * @param {string} name
 * @param {string[]} options An empty one reads as "any".
 * @param {string} [chosen]
 */
export function choice(label, name, options, chosen) {
  const all = options.map((value) =>
    h("option", { value, selected: value === chosen }, value || "any"),
  );
  return h("label", {}, label, h("select", { name }, all));
}

/**
 * @param {string} label
 * @param {string} name
 * @param {unknown} [isChecked]
 */
export function checkbox(label, name, isChecked) {
  const box = h("input", { type: "checkbox", name, value: "true", checked: Boolean(isChecked) });
  return h("label.check", {}, box, label);
}

/**
 * Makes a form whose values are the query of the address.
 * @param {Child[]} fields
 */
export function filters(...fields) {
  const apply = (/** @type {Event} */ event) => {
    location.hash = withQuery(valuesOf(event));
  };
  const attributes = { role: "search", onsubmit: apply, onchange: apply };
  return h("form.fields", attributes, fields, h("button", {}, "Filter"));
}

/**
 * Makes a part that can be opened. Its content is fetched when it is first open, and only once.
 * @param {Page} page
 * @param {string} key
 * @param {Child} summary
 * @param {() => Promise<() => Child>} load
 */
export async function folded(page, key, summary, load, isOpen = false) {
  /** @type {{isOpen: boolean, draw?: () => Child}} */
  const state = page.keep(key, () => ({ isOpen }));
  if (state.isOpen) state.draw ??= await load();
  const ontoggle = (/** @type {Event} */ event) => {
    state.isOpen = /** @type {HTMLDetailsElement} */ (event.target).open;
    if (!state.draw) page.refresh();
  };
  const attributes = { "data-key": key, open: state.isOpen, ontoggle };
  return h("details", attributes, h("summary", {}, summary), state.draw?.() ?? empty("Loading…"));
}

/** @param {Page} page */
export function periodChoice({ query }) {
  return choice("Last", "last", ["", ...Object.keys(PERIODS)], query.last);
}

/**
 * Returns the beginning of the period that is chosen, if one is.
 * @param {Page} page
 */
export function since({ query }) {
  const hours = PERIODS[query.last ?? ""];
  return hours ? new Date(Date.now() - hours * 3_600_000).toISOString() : null;
}
