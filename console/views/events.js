// The event bus as it happens.

import { get, queryOf } from "../api.js";
import { h } from "../dom.js";
import {
  badge,
  button,
  callout,
  card,
  code,
  counted,
  data,
  empty,
  field,
  filters,
  heading,
  note,
} from "../parts.js";

const MAX_EVENTS = 200;

/**
 * @typedef {object} Feed
 * @property {EventSource | null} source
 * @property {(Api["StreamItem"] & {number: number, at: Date})[]} items The newest is first.
 * @property {number} count
 * @property {number} missed
 * @property {boolean} hasGap
 * @property {boolean} isPaused
 */

/** @param {Page} page */
export async function events(page) {
  // A stream does not say why it has ended, and this does.
  await get("/v1/session");
  /** @type {Feed} */
  const feed = page.keep("feed", () => ({
    source: null,
    items: [],
    count: 0,
    missed: 0,
    hasGap: false,
    isPaused: false,
  }));
  if (!feed.source || feed.source.readyState === EventSource.CLOSED) follow(page, feed);
  const toggle = () => {
    feed.isPaused = !feed.isPaused;
    page.refresh();
  };
  const isOpen = feed.source?.readyState === EventSource.OPEN;
  const state = feed.isPaused
    ? badge("paused")
    : badge(isOpen ? "running" : "offline", isOpen ? "listening" : "connecting");
  const rows = feed.items.map(({ number, at, tag, data: content }) => {
    const summary = h("summary", {}, note(at.toLocaleTimeString("sv")), " ", code(tag));
    return h(
      "details",
      { "data-key": number },
      summary,
      data(content ?? "It is too large to show."),
    );
  });
  return [
    heading("Events", state, button(feed.isPaused ? "Go on" : "Pause", toggle)),
    filters(field("Tag", "tag", { value: page.query.tag, placeholder: "saltern/*" })),
    feed.missed > 0 &&
      callout("warn", `${counted(feed.missed, "event")} came too fast, or during a pause.`),
    feed.hasGap && callout("warn", "The stream was interrupted, so events may be missing."),
    card("", rows.length > 0 ? rows : empty("No event has come since this page was opened.")),
  ];
}

/**
 * @param {Page} page
 * @param {Feed} feed
 */
function follow(page, feed) {
  if (page.signal.aborted) return;
  const source = new EventSource(`/v1/events${queryOf({ tag: page.query.tag })}`);
  feed.source = source;
  page.signal.addEventListener("abort", () => source.close());
  source.addEventListener("open", page.refresh);
  source.addEventListener("error", () => {
    feed.hasGap = true;
  });
  source.addEventListener("missed", (event) => {
    feed.missed += Number(event.data);
  });
  source.addEventListener("message", (event) => {
    if (feed.isPaused) {
      feed.missed += 1;
      return;
    }
    feed.count += 1;
    feed.items.unshift({ ...JSON.parse(event.data), number: feed.count, at: new Date() });
    feed.items.splice(MAX_EVENTS);
  });
}
