// Asks before a change, makes it, and says how it went.

import { messageOf, post } from "./api.js";
import { byId, h, show, valuesOf } from "./dom.js";
import { button, buttons, callout, checkbox, field, prose } from "./parts.js";

const NOTICE_MS = 8000;
const USUAL_LEAVE_MINUTES = 10;

let noticeTimer = 0;

/**
 * A failure stays until it is dismissed, or the view is left.
 * @param {"good" | "bad"} tone
 * @param {string} text
 */
export function announce(tone, text) {
  const clear = () => show(byId("notice"), null);
  show(byId("notice"), [callout(tone, prose(text)), button("Dismiss", clear)]);
  clearTimeout(noticeTimer);
  if (tone === "good") noticeTimer = setTimeout(clear, NOTICE_MS);
  else addEventListener("hashchange", clear, { once: true });
}

/**
 * Makes a button for what needs no question.
 * @param {Page} page
 * @param {string} label
 * @param {() => Promise<string | void>} work It returns what has happened.
 */
export function action(page, label, work) {
  return button(label, async () => {
    try {
      const outcome = await work();
      if (outcome) announce("good", outcome);
    } catch (error) {
      announce("bad", messageOf(error));
    }
    page.refresh();
  });
}

/**
 * Opens a dialog. If the work fails, the dialog stays and says why.
 * @param {Page} page
 * @param {object} question
 * @param {string} question.title
 * @param {Child} question.body
 * @param {string} question.verb
 * @param {boolean} [question.isDestructive]
 * @param {(values: Record<string, string>) => Promise<string>} work It returns what has happened.
 */
export function ask(page, { title, body, verb, isDestructive }, work) {
  if (page.signal.aborted || document.querySelector("dialog")) return;
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog", { "aria-labelledby": "question" }));
  const failure = h("div", { role: "alert" });
  const cancel = button("Cancel", () => dialog.close());
  const proceed = h("button", { class: isDestructive ? "danger" : "primary" }, verb);
  const onsubmit = async (/** @type {Event} */ event) => {
    const values = valuesOf(event);
    proceed.toggleAttribute("disabled", true);
    try {
      announce("good", await work(values));
      dialog.close();
    } catch (error) {
      // Someone may have closed the dialog while it waited.
      if (dialog.open) show(failure, callout("bad", prose(messageOf(error))));
      else announce("bad", messageOf(error));
    }
    proceed.toggleAttribute("disabled", false);
    page.refresh();
  };
  const heading = h("h2", { id: "question" }, title);
  dialog.append(h("form", { onsubmit }, heading, body, failure, buttons(cancel, proceed)));
  dialog.addEventListener("close", () => dialog.remove());
  page.signal.addEventListener("abort", () => dialog.close());
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * Asks for the leave of a member or a master, and shows first what the budget says.
 * @param {Page} page
 * @param {"/v1/members/{id}/leave" | "/v1/masters/{name}/leave"} path
 * @param {{id: string} | {name: string}} who
 * @param {{allowed: boolean, reason: string}} verdict
 */
export function askLeave(page, path, who, verdict) {
  const [name] = Object.values(who);
  const body = [
    callout(verdict.allowed ? "good" : "bad", prose(verdict.reason)),
    field("Reason", "reason"),
    field("Minutes", "minutes", {
      type: "number",
      min: 1,
      value: USUAL_LEAVE_MINUTES,
      required: true,
    }),
    !verdict.allowed && checkbox("Leave though it breaks the budget", "force"),
  ];
  const question = { title: `Leave for ${name}`, body, verb: "Begin the leave" };
  ask(
    page,
    { ...question, isDestructive: !verdict.allowed },
    async ({ reason, minutes, force }) => {
      const leave = {
        reason: reason || null,
        seconds: Number(minutes) * 60,
        force: Boolean(force),
      };
      const answer = await post(path, { ...who, ...leave });
      if (!answer.allowed) throw new Error(`Refused: ${answer.reason}`);
      return `${name} is ${answer.member.status}.`;
    },
  );
}
