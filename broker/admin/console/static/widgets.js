// Small pieces that several pages share.

import { h } from "./dom.js";
import { count } from "./format.js";

export function heading(title, hint, ...actions) {
  return h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", {}, title), hint && h("p", {}, hint)),
    h("div", { class: "actions" }, actions),
  );
}

export function empty(title, ...advice) {
  return h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, advice));
}

export function badge(text, tone = "") {
  return h("span", { class: `badge ${tone}` }, text);
}

export function button(label, onclick, classes = "") {
  return h("button", { type: "button", class: classes, onclick }, label);
}

/** By a double click's second half, the change may be done and another button may be under the pointer. */
const isSecondClick = (event) => event.detail > 1;

/** For a change that only an admin may make. It cannot be pressed again until `change` has finished. */
export function changeButton(label, change, classes = "") {
  let busy = false;
  async function press(event) {
    if (busy || isSecondClick(event)) return;
    busy = true;
    try {
      await change();
    } finally {
      busy = false;
    }
  }
  return button(label, press, `needs-admin ${classes}`);
}

export function submitButton(label, attributes) {
  return h("button", { ...attributes, onclick: (event) => isSecondClick(event) && event.preventDefault() }, label);
}

export function field(label, control, hint) {
  return h("div", { class: "field" }, h("label", {}, label, control), hint && h("small", {}, hint));
}

/** Zero is faint, so that the eye finds the figures that are not. */
export function number(value, format = count) {
  return h("span", { class: value ? null : "faint" }, value == null ? "–" : format(value));
}

export function facts(pairs, classes = "card facts") {
  const entry = ([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value));
  return h("dl", { class: classes }, pairs.map(entry));
}

export const queueAddress = (name) => `#/queues/${encodeURIComponent(name)}`;

export function queueLink(name) {
  return h("a", { class: "name", href: queueAddress(name) }, name);
}

export function sendLink(destination, classes = "") {
  return h("a", { class: `button ${classes}`, href: `#/send?${new URLSearchParams({ destination })}` }, "Send");
}
