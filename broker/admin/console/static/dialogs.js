// Asking before a change, and saying how it went.

import { fill, h } from "./dom.js";
import { plural, sentence } from "./format.js";
import { targetNote } from "./target.js";
import { button, field, submitButton, toast } from "./widgets.js";

const AGAIN = "Press the button again to go ahead all the same.";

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

/**
 * Awaits a `changeMany`, and resolves to a sentence about how many messages it took. If it stopped, it throws an error that
 * says how far it got. `done` is a word such as "Moved".
 */
export async function outcomeOf(changing, done, ifNone) {
  const { count, error } = await changing;
  const outcome = `${done} ${plural(count, "message")}`;
  if (error) throw new Error(count ? `${outcome}, and then stopped: ${error}` : error);
  if (!count && ifNone) throw new Error(ifNone);
  return outcome;
}

export const attemptOnMessages = (...terms) => attempt(() => outcomeOf(...terms));

/**
 * Resolves to whether the user agreed. `consequence` is a sentence, or a function of an abort signal that counts
 * messages and resolves to one; until it has, the question can only be declined. `fields` go beneath it. If there
 * is a `mayGoOn`, agreeing counts only when that resolves to true.
 */
export function confirmed(title, consequence, verb, tone = "primary danger", fields = [], mayGoOn = null) {
  const dialog = h("dialog", { "aria-label": title });
  const closing = new AbortController();
  const isKnown = typeof consequence === "string";
  const text = h("p", { "aria-live": "polite" }, isKnown ? consequence : "Counting…");
  const agree = submitButton(verb, { class: tone });
  // Cancel comes first and so has the focus: a stray Enter destroys nothing.
  const choices = h("div", { class: "actions" }, button("Cancel", () => dialog.close()), agree);
  dialog.append(h("form", { onsubmit: submit }, h("h2", {}, title), text, fields, choices));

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

/**
 * Shows a form, which stays open with the reason for as long as `save` fails, so that nothing typed is lost. That returns
 * the sentence to show once it has succeeded, or nothing if the user has drawn back or has a warning to read.
 */
export function edit(title, consequence, fields, save, verb = "Save", tone = "primary") {
  const problem = h("div", { role: "alert" });
  let isSaving = false;

  async function mayGoOn() {
    if (isSaving) return false;
    isSaving = true;
    fill(problem);
    leave.textContent = "Close"; // It is too late to cancel.
    const working = toast("Working…", "working");
    try {
      const outcome = await save();
      if (outcome) toast(outcome, "done");
      return Boolean(outcome);
    } catch (error) {
      // The user may have closed the form during a long change.
      if (problem.isConnected) fill(problem, h("p", { class: "problem" }, sentence(error.message)));
      else toast(sentence(error.message), "failed");
      return false;
    } finally {
      working.remove();
      leave.textContent = "Cancel";
      isSaving = false;
    }
  }

  const outcome = confirmed(title, consequence, verb, tone, [fields, problem], mayGoOn);
  const dialog = problem.closest("dialog");
  const leave = dialog.querySelector("form > .actions > button");
  dialog.classList.toggle("roomy", dialog.querySelectorAll("input").length > 4 || Boolean(dialog.querySelector("textarea")));
  dialog.querySelector("input:not([readonly]), select, textarea")?.focus();
  return outcome;
}

export function dismissDialog() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

export const noted = (warnings) => warnings.map((warning) => h("p", { class: "note" }, `${sentence(warning)}.`));

/**
 * Has the user read some warnings before going on. `isHeeded(warnings)` shows them in `element`, and returns true if there
 * are none, or they are the ones that were shown the last time.
 */
export function caution() {
  const element = h("div", { role: "status", class: "target" });
  let shown = "";

  function isHeeded(warnings) {
    const [before, present] = [shown, warnings.filter(Boolean)];
    shown = present.join("\n");
    fill(element, noted(present), shown && h("small", {}, AGAIN));
    return !shown || shown === before;
  }

  return { element, isHeeded };
}

const textBox = () => h("input", { required: true, pattern: ".*\\S.*", spellcheck: "false", autocapitalize: "none" });

/** Asks for one text, and gives it to `save`, as `edit` does. `warn(text)` may give a reason to think again. */
export function ask(title, explanation, { label, verb, hint, warn }, save) {
  const [input, warning] = [textBox(), caution()];
  const typed = () => input.value.trim();
  const fields = [field(label, input, hint), warning.element];
  return edit(title, explanation, fields, () => warning.isHeeded([warn?.(typed())]) && save(typed()), verb);
}

/**
 * Asks for a destination, and gives it to `save`. A new one is taken only once the user has been told that it is new, and
 * has read any warnings that `warn(text)` resolves to.
 */
export function askForTarget(title, explanation, { label, verb, warn }, save) {
  const [input, warning] = [textBox(), caution()];
  const note = targetNote(input);

  async function saveIfMeant() {
    const typed = input.value;
    const isKnown = note.hasWarned() || !(await note.check());
    const isHeeded = warning.isHeeded((await warn?.(typed.trim())) ?? []);
    return isKnown && isHeeded && input.value === typed && input.isConnected && save(typed.trim());
  }

  return edit(title, explanation, [field(label, input), note.element, warning.element], saveIfMeant, verb);
}
