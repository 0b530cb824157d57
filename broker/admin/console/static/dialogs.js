// Asking before a change, and saying how it went.

import { changeMany } from "./api.js";
import { h } from "./dom.js";
import { plural, sentence } from "./format.js";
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

/** Makes a change to messages, and says how many it took, even if it stopped. `done` is a word such as "Moved". */
export function attemptOnMessages(path, choice, done, ifNone) {
  return attempt(async () => {
    const { count, error } = await changeMany(path, choice);
    const outcome = `${done} ${plural(count, "message")}`;
    if (error) throw new Error(count ? `${outcome}, and then stopped: ${error}` : error);
    if (!count && ifNone) throw new Error(ifNone);
    return outcome;
  });
}

/**
 * `consequence` is a sentence, or a function of an abort signal that counts messages and resolves to one.
 * Until it has, the question can only be declined.
 */
function modal(title, consequence, verb, tone, label, input) {
  const dialog = h("dialog", { "aria-labelledby": "question" });
  const closing = new AbortController();
  const isKnown = typeof consequence === "string";
  const text = h("p", { "aria-live": "polite" }, isKnown ? consequence : "Counting…");
  const agree = submitButton(verb, { class: tone, value: "yes" });
  // Cancel comes first and so has the focus: a stray Enter destroys nothing.
  const choices = h("div", { class: "actions" }, button("Cancel", () => dialog.close()), agree);
  dialog.append(
    h("form", { method: "dialog" }, h("h2", { id: "question" }, title), text, input && field(label, input), choices),
  );

  async function count() {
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

export function confirmed(title, consequence, verb, tone = "primary danger") {
  return modal(title, consequence, verb, tone);
}

/** Resolves to what was typed, or to null. */
export async function ask(title, explanation, label, verb) {
  const input = h("input", { required: true, spellcheck: "false" });
  return (await modal(title, explanation, verb, "primary", label, input)) ? input.value : null;
}
