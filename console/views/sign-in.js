// Signs in with a token, or with a login of `external_auth`.

import { messageOf, post } from "../api.js";
import { h, show, valuesOf } from "../dom.js";
import { callout, card, code, field, note } from "../parts.js";

/**
 * @param {string} cause Why someone who was signed in sees this.
 * @param {(user: Api["SignedIn"]) => void} begin
 */
export function signIn(cause, begin) {
  const failure = h("div", { role: "alert" }, cause && callout("warn", cause));
  const onsubmit = async (/** @type {Event} */ event) => {
    const { eauth, ...values } = valuesOf(event);
    try {
      begin(await post("/v1/login", { ...values, eauth: eauth || null, cookie: true }));
    } catch (error) {
      show(failure, callout("bad", messageOf(error)));
    }
  };
  const secret = { type: "password", required: true, autocomplete: "current-password" };
  const withToken = h(
    "form",
    { onsubmit },
    field("Token", "token", { ...secret, autofocus: true }),
    note(["On the master, ", code("saltern token create"), " makes one."]),
    h("button.primary", {}, "Sign in"),
  );
  const withLogin = h(
    "form",
    { onsubmit },
    field("Name", "username", { required: true, autocomplete: "username" }),
    field("Password", "password", secret),
    field("System", "eauth", { placeholder: "the first in external_auth" }),
    h("button.primary", {}, "Log in"),
  );
  const other = h("details.quiet", {}, h("summary", {}, "Use a name and a password"), withLogin);
  const brand = h("h1.brand", {}, h("img", { src: "icon.svg", alt: "" }), "saltern");
  return h("div.sign-in", {}, brand, card("", failure, withToken, other));
}
