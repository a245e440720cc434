// Minions' keys, with those that wait for an answer first.

import { ask } from "../actions.js";
import { get, post } from "../api.js";
import { h } from "../dom.js";
import {
  PAGE_SIZE,
  badge,
  button,
  buttons,
  card,
  choice,
  code,
  field,
  filters,
  heading,
  link,
  pager,
  table,
} from "../parts.js";

const STATES = ["", "pending", "denied", "rejected", "accepted"];
const VERBS = /** @type {const} */ ({
  accept: {
    label: "Accept",
    done: "accepted",
    effect: "The minion gets its pillar, and takes jobs.",
  },
  reject: {
    label: "Reject",
    done: "rejected",
    effect: "The minion cannot sign in, or offer another key.",
  },
  delete: {
    label: "Delete",
    done: "deleted",
    effect: "The minion is shut out until it offers a key that is accepted.",
  },
});

/** @param {Page} page */
export async function keys(page) {
  const { state, id, offset } = page.query;
  const found = await get("/v1/keys", { state, id, offset, limit: PAGE_SIZE });
  /** @type {Record<string, (key: Api["KeyInfo"]) => Child>} */
  const columns = {
    Minion: (key) => link(["members", key.id]),
    State: (key) => badge(key.state),
    Fingerprint: ({ fingerprint }) => h("code.fingerprint", {}, fingerprint),
  };
  if (page.may("admin") || !page.session.role) columns.Actions = (key) => actions(page, key);
  return [
    heading("Keys"),
    filters(
      field("Minion", "id", { value: id, placeholder: "web*" }),
      choice("State", "state", STATES, state),
    ),
    card(
      "",
      table(found.keys, (key) => `${key.state} ${key.id}`, columns, "No key matches."),
      pager(page, found.total),
    ),
  ];
}

/**
 * @param {Page} page
 * @param {Api["KeyInfo"]} key
 */
function actions(page, key) {
  const offer = (/** @type {keyof VERBS} */ verb) =>
    button(`${VERBS[verb].label}…`, () => change(page, verb, key));
  return buttons(
    key.state !== "accepted" && offer("accept"),
    key.state === "pending" && offer("reject"),
    offer("delete"),
  );
}

/**
 * The fingerprint goes with the request, so only the key that was shown can be changed.
 * @param {Page} page
 * @param {keyof VERBS} verb
 * @param {Api["KeyInfo"]} key
 */
function change(page, verb, key) {
  const { label, done, effect } = VERBS[verb];
  const isAccepting = verb === "accept";
  const replaces = isAccepting && key.state === "denied";
  const body = [
    isAccepting &&
      h("p", {}, "Compare this with ", code("salt-call --local key.finger"), " on the minion."),
    h("code.fingerprint", {}, key.fingerprint),
    replaces && h("p", {}, "It takes the place of the key that is accepted now."),
    (isAccepting || verb === "reject" || key.state === "accepted") && h("p", {}, effect),
  ];
  const title = `${label} the ${key.state} key of ${key.id}?`;
  ask(page, { title, body, verb: label, isDestructive: !isAccepting || replaces }, async () => {
    await post(`/v1/keys/{id}/${verb}`, key);
    return `The key of ${key.id} is ${done}.`;
  });
}
