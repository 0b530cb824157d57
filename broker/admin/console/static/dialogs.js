// Asking before a change, and saying how it went.

import { h } from "./dom.js";
import { sentence } from "./format.js";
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

function modal(title, content, verb, tone) {
  const dialog = h("dialog", { "aria-labelledby": "question" });
  // Cancel comes first and so has the focus: a stray Enter destroys nothing.
  const choices = [button("Cancel", () => dialog.close()), submitButton(verb, { class: tone, value: "yes" })];
  const parts = [h("h2", { id: "question" }, title), content, h("div", { class: "actions" }, choices)];
  dialog.append(h("form", { method: "dialog" }, parts));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

export function dismissDialog() {
  document.querySelector("dialog")?.close();
}

export function confirmed(title, consequence, verb, tone = "primary danger") {
  return modal(title, h("p", {}, consequence), verb, tone);
}

/** Resolves to what was typed, or to null. */
export async function ask(title, explanation, label, verb) {
  const input = h("input", { required: true, spellcheck: "false" });
  return (await modal(title, [h("p", {}, explanation), field(label, input)], verb, "primary")) ? input.value : null;
}
