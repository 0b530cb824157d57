// A queue's messages and what can be done to them. It is a snapshot, so nothing moves while it is being read.

import { change, get, queuePath } from "./api.js";
import { ask, attempt, confirmed } from "./dialogs.js";
import { fill, h } from "./dom.js";
import { plural, sentence } from "./format.js";
import { MOST_BYTES, isDeadLetter, messageItem } from "./message.js";
import { poll } from "./poll.js";
import { button, changeButton, empty } from "./widgets.js";

const FIRST_LIMIT = 25;
const LAST_LIMIT = 400;
const MEANINGS = {
  ready: "Ready messages are waiting for a consumer.",
  pending: "Pending messages are with a consumer that has yet to acknowledge them.",
  delayed: "Delayed messages are waiting for their time, or for another try.",
};

/** `changed` is called after each change. With `states` of one, there is nothing to choose between. */
export function messageBrowser(visit, queue, changed, states = Object.keys(MEANINGS)) {
  let [state, selector, limit] = [states[0], "", FIRST_LIMIT];
  const list = h("div", { class: "card" }, empty("Loading…"));
  const bulk = h("div", { class: "actions" });

  const { refresh, problem } = poll(visit.signal, null, async (signal) => {
    const wanted = { state, selector, limit: limit + 1, most_bytes: MOST_BYTES };
    try {
      draw((await get(queuePath(queue, "messages"), wanted, signal)).items);
    } catch (error) {
      if (error.status === 404) return draw([]);
      if (!signal.aborted) [list, bulk].forEach((element) => fill(element));
      throw error;
    }
  });

  function draw(messages) {
    const items = messages.slice(0, limit).map((message) => messageItem(message, actionsOn(message)));
    const nothing = empty(`No ${state} messages${selector && " match"}`, MEANINGS[state]);
    list.replaceChildren(items.length ? h("ul", {}, items) : nothing);
    if (messages.length > limit) list.append(h("p", { class: "more" }, more()));
    fill(bulk, state === "ready" && items.length > 0 && [
      messages.some(isDeadLetter) && changeButton(selector ? "Retry matching" : "Retry all", retryAll),
      changeButton(selector ? "Move matching" : "Move all", moveAll),
      selector && changeButton("Delete matching", removeAll, "danger"),
    ]);
  }

  function more() {
    if (limit >= LAST_LIMIT) return `These are the first ${limit}. Narrow them with a selector, or export the queue.`;
    return button("Show more", () => {
      limit *= 2;
      refresh();
    });
  }

  function actionsOn(message) {
    const retry = () => apply("retry", { id: message.id }, "Retried");
    return [
      state === "ready" && isDeadLetter(message) && changeButton("Retry", retry, "small primary"),
      state !== "pending" && changeButton("Delete", () => remove(message), "small danger"),
    ];
  }

  async function apply(operation, choice, done) {
    await attempt(async () => {
      const { count } = await change("POST", queuePath(queue, operation), choice);
      if (count) return `${done} ${plural(count, "message")}`;
      throw new Error(`nothing was ${done.toLowerCase()}: the message has gone, or has nowhere to go`);
    });
    refresh();
    changed();
  }

  const chosen = () => `in ${queue}${selector && ` that matches ${selector}`}`;

  async function remove({ id }) {
    if (await confirmed("Delete this message?", `${id} will be gone for good.`, "Delete")) {
      await apply("remove", { id }, "Deleted");
    }
  }

  async function removeAll() {
    const consequence = `Every ready or delayed message ${chosen()} will be gone for good, shown here or not.`;
    if (await confirmed("Delete messages?", consequence, "Delete")) await apply("remove", { selector }, "Deleted");
  }

  async function retryAll() {
    const consequence = `Every dead letter ${chosen()} goes back to where it came from.`;
    if (await confirmed("Retry messages?", consequence, "Retry", "primary")) {
      await apply("retry", { selector }, "Retried");
    }
  }

  async function moveAll() {
    const consequence = `Every ready message ${chosen()} goes to the back of another queue.`;
    const to = await ask("Move messages", consequence, "To the queue", "Move");
    if (to) await apply("move", { to, selector }, "Moved");
  }

  function search(event) {
    event.preventDefault();
    const [newState, newSelector] = [form.elements.state?.value ?? state, input.value.trim()];
    if (newState !== state || newSelector !== selector) {
      // The old buttons would act on the new search: "Delete matching" with no selector deletes all.
      fill(list, empty("Loading…"));
      fill(bulk);
    }
    [state, selector, limit] = [newState, newSelector, FIRST_LIMIT];
    refresh();
  }

  const radio = (value) =>
    h("input", { type: "radio", name: "state", value, checked: value === state, onchange: search });
  const choices = states.map((value) => h("label", {}, radio(value), sentence(value)));
  const input = h("input", {
    type: "search",
    "aria-label": "Selector",
    placeholder: "Selector, such as region = 'eu'",
    spellcheck: "false",
  });
  const form = h(
    "form",
    { class: "toolbar", onsubmit: search },
    states.length > 1 && h("div", { class: "segments", role: "radiogroup", "aria-label": "State" }, choices),
    input,
    h("button", {}, "Refresh"),
    bulk,
  );
  return { element: h("section", {}, form, problem, list), refresh };
}
