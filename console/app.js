// Finds the view for the address, and keeps it fresh.

import { announce } from "./actions.js";
import { ApiError, get, messageOf, post } from "./api.js";
import { byId, h, show } from "./dom.js";
import { address, button, callout, empty, heading, note, prose } from "./parts.js";
import { audit } from "./views/audit.js";
import { config } from "./views/config.js";
import { events } from "./views/events.js";
import { job } from "./views/job.js";
import { jobs } from "./views/jobs.js";
import { keys } from "./views/keys.js";
import { member } from "./views/member.js";
import { members } from "./views/members.js";
import { overview } from "./views/overview.js";
import { rollout } from "./views/rollout.js";
import { rollouts } from "./views/rollouts.js";
import { run } from "./views/run.js";
import { signIn } from "./views/sign-in.js";

const REFRESH_MS = 2000;
/** A view waits this many times as long as it took, so an open tab never keeps the master busy. */
const REST_FACTOR = 10;
const MAX_REFRESH_MS = 30_000;
const ROLES = ["viewer", "operator", "admin"];

/** @type {{path: string, title: string, all: View, one?: View, isForLogins?: true}[]} */
const SECTIONS = [
  { path: "", title: "Overview", all: overview },
  { path: "members", title: "Members", all: members, one: member },
  { path: "keys", title: "Keys", all: keys, isForLogins: true },
  { path: "jobs", title: "Jobs", all: jobs, one: job, isForLogins: true },
  { path: "run", title: "Run a job", all: run, isForLogins: true },
  { path: "rollouts", title: "Rollouts", all: rollouts, one: rollout },
  { path: "config", title: "Configuration", all: config },
  { path: "audit", title: "Audit", all: audit },
  { path: "events", title: "Events", all: events },
];

/** @type {Api["SignedIn"] | null} */
let session = null;
let visit = new AbortController();
let shownPath = "";

function readAddress() {
  const url = new URL(location.hash.slice(1).replace(/^\/*/, "/"), location.origin);
  const [path = "", name = ""] = url.pathname.split("/").slice(1);
  return { path, name, query: Object.fromEntries(url.searchParams) };
}

/** @param {Api["SignedIn"]} user */
function sectionsOf({ role }) {
  const mayRun = role === "admin";
  return SECTIONS.filter((it) => (role ? it.path !== "run" || mayRun : it.isForLogins));
}

/**
 * @param {Api["SignedIn"]} user
 * @param {string} path
 */
function sidebar(user, path) {
  const links = sectionsOf(user).map((section) =>
    h(
      "a",
      { href: address([section.path]), "aria-current": section.path === path && "page" },
      section.title,
    ),
  );
  const who = h("span", {}, user.user, h("br"), note(user.role ?? "Salt's rights"));
  return [
    h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), "saltern"),
    h("nav", { "aria-label": "Views" }, links),
    h("div.user", {}, who, button("Sign out", signOut)),
  ];
}

async function signOut() {
  try {
    await post("/v1/logout");
    askToSignIn("");
  } catch (error) {
    announce("bad", `You are still signed in. ${messageOf(error)}`);
  }
}

/** @param {string} cause */
function askToSignIn(cause) {
  session = null;
  shownPath = "";
  visit.abort();
  document.title = "Sign in · saltern";
  for (const id of ["side", "connection", "notice", "view"]) show(byId(id), null);
  show(byId("view"), signIn(cause, begin));
}

/** @param {Api["SignedIn"]} user */
function begin(user) {
  session = user;
  navigate();
}

function navigate() {
  visit.abort();
  if (!session || location.hash.startsWith("#token=")) return void start();
  const { path, name, query } = readAddress();
  if (path === "" && !session.role) return location.replace(address(["run"]));
  visit = new AbortController();
  const section = SECTIONS.find((it) => it.path === path);
  const title = section?.title ?? "No such page";
  document.title = `${title} · saltern`;
  show(byId("side"), sidebar(session, path));

  // A new filter keeps the view, and with it the focus.
  if (shownPath !== `${path}/${name}`) {
    byId("view").replaceChildren(h("p.empty.loading", {}, "Loading…"));
    byId("view").focus();
    scrollTo(0, 0);
  }
  shownPath = `${path}/${name}`;
  const view = (name ? section?.one : section?.all) ?? (() => empty("There is no such page."));
  const rank = ROLES.indexOf(session.role ?? "");
  const kept = new Map();
  /** @type {Page} */
  const page = {
    name,
    query,
    session,
    signal: visit.signal,
    may: (role) => rank >= ROLES.indexOf(role),
    keep: (key, make) => (kept.has(key) ? kept : kept.set(key, make())).get(key),
    refresh: () => {},
  };
  void keepFresh(page, title, () => view({ ...page, name: decodeURIComponent(name) }));
}

/**
 * @param {Page} page
 * @param {string} title
 * @param {() => Child | Promise<Child>} draw
 */
async function keepFresh(page, title, draw) {
  let wake = () => {};
  /** @type {boolean} */
  let isAsked;
  page.refresh = () => {
    isAsked = true;
    wake();
  };
  document.addEventListener("visibilitychange", page.refresh, { signal: page.signal });

  /** @type {Date | null} */
  let drawn = null;
  while (!page.signal.aborted) {
    const began = performance.now();
    isAsked = false;
    try {
      const content = await draw();
      if (page.signal.aborted) return;
      show(byId("connection"), null);
      show(byId("view"), content);
      // The fields follow the address, as after the browser's Back.
      if (!drawn) for (const form of byId("view").querySelectorAll("form")) form.reset();
      drawn = new Date();
    } catch (error) {
      if (!page.signal.aborted) showFailure(error, title, drawn);
    }
    const rest = Math.max(
      REFRESH_MS,
      Math.min(REST_FACTOR * (performance.now() - began), MAX_REFRESH_MS),
    );
    await new Promise((resolve) => {
      wake = () => resolve(null);
      if (isAsked) wake();
      else if (!document.hidden) setTimeout(wake, rest);
    });
  }
}

/**
 * @param {unknown} error
 * @param {string} title
 * @param {Date | null} drawn When the view was last drawn at this address.
 */
function showFailure(error, title, drawn) {
  const kind = error instanceof ApiError ? error.kind : "failed";
  if (kind === "unauthenticated") return askToSignIn("The session has ended.");
  const age = drawn ? ` What you see is from ${drawn.toLocaleTimeString("sv")}.` : "";
  const retry = kind === "disconnected" ? " The console keeps trying." : "";
  show(byId("connection"), callout("bad", prose(messageOf(error)), retry, age));
  // The filters stay, since one of them may be what is wrong.
  const filters = byId("view").querySelector("form[role=search]");
  const [whole = "", query] = location.hash.split("?");
  const way = query ? h("a", { href: whole }, "Clear the filters") : "";
  if (!drawn) byId("view").replaceChildren(heading(title), filters ?? way);
}

async function start() {
  const token = location.hash.match(/^#token=(.*)/)?.[1];
  // The browser's history must not keep a token.
  if (token) history.replaceState(null, "", "#/");
  try {
    const present = token && (await get("/v1/session").catch(() => null));
    // Another's link must not make someone act under another name unawares.
    if (present)
      announce("bad", `The link was ignored, since you are signed in as ${present.user}.`);
    begin(
      present || (await (token ? post("/v1/login", { token, cookie: true }) : get("/v1/session"))),
    );
  } catch (error) {
    const isExpected = !token && error instanceof ApiError && error.kind === "unauthenticated";
    askToSignIn(isExpected ? "" : messageOf(error));
  }
}

addEventListener("hashchange", navigate);
navigate();
