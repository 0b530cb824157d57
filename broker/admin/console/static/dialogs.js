// Asking before a change, and saying how it went.

import { h } from "./dom.js";
import { plural, sentence } from "./format.js";
import { targetNote } from "./target.js";
import { button, field, submitButton } from "./widgets.js";

const TOAST_LIFE = { done: 5000, failed: 12000 }; // ms

function toast(text, outcome) {
  const element = h("p", { class: `toast ${outcome}` }, text);
  document.querySelector("#toasts").append(element);
  if (outcome in TOAST_LIFE) setTimeout(() => element.remove(), TOAST_LIFE[outcome]);
  return element;
}

/** Runs `work`, and shows the sentence that it returns or the error that it throws. */
export async function attempt(work) {
  const working = toast("Working…", "working");
  try {
    toast(await work(), "done");
  } catch (error) {
    toast(sentence(error.message), "failed");
  } finally {
    working.remove();
  }
}

/** Awaits a `changeMany`, and says how many messages it took, even if it stopped. `done` is a word such as "Moved". */
export function attemptOnMessages(changing, done, ifNone) {
  return attempt(async () => {
    const { count, error } = await changing;
    const outcome = `${done} ${plural(count, "message")}`;
    if (error) throw new Error(count ? `${outcome}, and then stopped: ${error}` : error);
    if (!count && ifNone) throw new Error(ifNone);
    return outcome;
  });
}

/**
 * Resolves to whether the user agreed. `consequence` is a sentence, or a function of an abort signal that counts
 * messages and resolves to one; until it has, the question can only be declined. `fields` go beneath it. If there
 * is a `mayGoOn`, agreeing counts only when that resolves to true.
 */
export function confirmed(title, consequence, verb, tone = "primary danger", fields = [], mayGoOn = null) {
  const dialog = h("dialog", { "aria-labelledby": "question" });
  const closing = new AbortController();
  const isKnown = typeof consequence === "string";
  const text = h("p", { "aria-live": "polite" }, isKnown ? consequence : "Counting…");
  const agree = submitButton(verb, { class: tone });
  // Cancel comes first and so has the focus: a stray Enter destroys nothing.
  const choices = h("div", { class: "actions" }, button("Cancel", () => dialog.close()), agree);
  dialog.append(h("form", { onsubmit: submit }, h("h2", { id: "question" }, title), text, fields, choices));

  async function submit(event) {
    event.preventDefault();
    if (!mayGoOn || (await mayGoOn())) dialog.close("yes");
  }

  async function count() {
    const input = dialog.querySelector("input");
    const controls = input ? [input, agree] : [agree];
    for (const control of controls) control.disabled = true;
    try {
      text.textContent = await consequence(closing.signal);
      for (const control of controls) control.disabled = false;
      input?.focus();
    } catch (error) {
      text.replaceWith(h("p", { class: "problem", role: "alert" }, sentence(error.message)));
    }
  }

  if (!isKnown) count();
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      closing.abort();
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

export function dismissDialog() {
  document.querySelector("dialog")?.close();
}

const textBox = () => h("input", { required: true, pattern: ".*\\S.*", spellcheck: "false", autocapitalize: "none" });

/** Resolves to what was typed, or to null. */
export async function ask(title, explanation, label, verb, hint) {
  const input = textBox();
  return (await confirmed(title, explanation, verb, "primary", field(label, input, hint))) ? input.value.trim() : null;
}

/** Asks for a destination. A new one is taken only once the user has been told that it is new. */
export async function askForTarget(title, explanation, label, verb) {
  const input = textBox();
  const note = targetNote(input);

  async function mayGoOn() {
    const typed = input.value;
    return note.hasWarned() || (!(await note.check()) && input.value === typed);
  }

  const agreed = await confirmed(title, explanation, verb, "primary", [field(label, input), note.element], mayGoOn);
  return agreed ? input.value.trim() : null;
}
