// Draws the bars and the charts. Each says in words what it shows.

import { h } from "./dom.js";
import { badge, sum, toneOf } from "./parts.js";

const MINUTE_MS = 60_000;
const STEP_MS = 10_000;
/** A chart's path is drawn in a square of this size, which is then stretched. */
const SIZE = 1000;

/**
 * Shows how a whole is divided.
 * @param {[string, number][]} counts
 * @param {(word: string) => string} addressOf
 */
export function shares(counts, addressOf) {
  const present = counts.filter(([, count]) => count > 0);
  const total = sum(present.map(([, count]) => count));
  // One failure among thousands must still be seen.
  const weights = present.map(([, count]) => Math.max(count, total / 100));
  const whole = sum(weights);
  let start = 0;
  const parts = present.map(([word], index) => {
    const width = (100 * (weights[index] ?? 0)) / whole;
    const part = h(`rect.${toneOf(word)}`, { x: `${start}%`, width: `${width}%`, height: "100%" });
    start += width;
    return part;
  });
  const legend = present.map(([word, count]) =>
    h("a", { href: addressOf(word) }, badge(word, `${count.toLocaleString("en")} ${word}`)),
  );
  return h("div.shares", {}, h("svg", { "aria-hidden": "true" }, parts), h("div.list", {}, legend));
}

/**
 * Draws one figure of the traffic over the last hour, or over as much of it as there is.
 * @param {Api["TrafficSample"][]} samples
 * @param {(sample: Api["TrafficSample"]) => number} valueOf
 * @param {string} unit
 * @param {Api["HistoryEntry"][]} reloads
 */
export function chart(samples, valueOf, unit, reloads) {
  const points = samples.map((sample) => ({ at: Date.parse(sample.time), value: valueOf(sample) }));
  const end = Math.max(Date.now(), (points.at(-1)?.at ?? 0) + STEP_MS);
  const age = (end - (points[0]?.at ?? end)) / MINUTE_MS;
  const minutes = [2, 5, 15, 30].find((span) => span >= age) ?? 60;
  const across = (/** @type {number} */ at) => 1 - (end - at) / (minutes * MINUTE_MS);
  const peak = Math.max(0, ...points.map(({ value }) => value));

  // Each sample is a step, so a time with no request is a gap and not a slope.
  const steps = points.map(({ at, value }) => {
    const height = (0.85 * SIZE * value) / (peak || 1);
    return `M${SIZE * across(at)} ${SIZE}v${-height}H${SIZE * across(at + STEP_MS)}V${SIZE}z`;
  });
  const area = h("path", { d: steps.join("") });
  const stretched = h("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" }, area);
  const shown = reloads.filter(({ time }) => across(Date.parse(time)) >= 0);
  const marks = shown.map(({ time, generation }, index) => {
    const x = `${100 * across(Date.parse(time))}%`;
    const label =
      index === shown.length - 1 && h("text", { x, y: 11, dx: -4 }, `reload to ${generation}`);
    const title = h("title", {}, `Generation ${generation}`);
    return h("g", {}, title, h("line", { x1: x, x2: x, y2: "100%" }), label);
  });

  const figure = (/** @type {number} */ value) =>
    `${value.toLocaleString("en", { maximumSignificantDigits: 3 })} ${unit}`;
  const summary = `peak ${figure(peak)}`;
  const label = `${summary}; reloads in this time: ${shown.length}`;
  return h(
    "figure.chart",
    {},
    h("svg", { role: "img", "aria-label": label }, stretched, marks),
    h(
      "figcaption",
      {},
      [`${minutes} min ago`, summary, "now"].map((text) => h("span", {}, text)),
    ),
  );
}
