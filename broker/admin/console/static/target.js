// Warns of a mistyped destination before it becomes a new queue.

import { kindOf, labelOf, nounOf } from "./addresses.js";
import { get, queuePath } from "./api.js";
import { fill, h } from "./dom.js";
import { afterTyping, button } from "./widgets.js";

// Topics are not stored, and the broker alone can read lists, wildcards and options.
const UNCHECKED = /^$|^\/(topic|temp-|remote-temp-|exchange|amq)|:\/\/|::|[,?*>]/;

/** Resolves to null if `text` is there already or that cannot be told, and otherwise to addresses like it. */
export async function namesLike(text, signal) {
  const found = await get(queuePath(text, "similar"), {}, signal).catch(() => null);
  if (!found || found.exists) return null;
  const [, initial, rest] = (!kindOf(text) && /^\/([^/])[^/]*\/(.+)$/.exec(text)) || [];
  const meant = rest && `/${{ t: "topic", s: "stream" }[initial.toLowerCase()] ?? "queue"}/${rest}`;
  return [...new Set([meant, ...found.similar].filter(Boolean))];
}

export function suggestions(addresses, offer) {
  return addresses.length > 0 && [" Did you mean ", addresses.map((each, index) => [index > 0 && " or ", offer(each)]), "?"];
}

/**
 * `element` says when what is typed in `input` is new. `check()` looks again, and resolves to whether it is.
 * `hasWarned()` tells whether the user has been told so about the text that is there now.
 */
export function targetNote(input) {
  const element = h("div", { role: "status", class: "target" });
  const typed = () => input.value.trim();
  let warnedOf;

  function offer(address) {
    function take() {
      input.value = address;
      input.focus();
      forget();
    }
    return button(address, take, "plain link");
  }

  function forget() {
    warnedOf = null;
    fill(element);
  }

  async function check() {
    const text = typed();
    const similar = UNCHECKED.test(text) ? null : await namesLike(text);
    if (text !== typed()) return Boolean(similar);
    const noun = nounOf(text) ?? "queue";
    const news = ["queue", "stream"].includes(noun) ? `is a new ${noun}` : `is not a ${noun} that exists`;
    warnedOf = similar && text;
    fill(element, similar && h("p", { class: "note" }, `${labelOf(text)} ${news}.`, suggestions(similar, offer)));
    return Boolean(similar);
  }

  input.addEventListener("input", forget);
  afterTyping(input, check);
  return { element, check, forget, hasWarned: () => warnedOf === typed() };
}
