// A queue's messages and what can be done to them. It is a snapshot, so nothing moves while it is being read.

import { get, getItems, queuePath } from "./api.js";
import { ask, attemptOnMessages, confirmed } from "./dialogs.js";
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
  let shown = [];
  const list = h("div", { class: "card" }, empty("Loading…"));
  const bulk = h("div", { class: "actions" });

  const { refresh, problem } = poll(visit.signal, null, async (signal) => {
    const wanted = { state, selector, most_bytes: MOST_BYTES };
    try {
      draw(await getItems(queuePath(queue, "messages"), wanted, limit + 1, signal));
    } catch (error) {
      if (error.status === 404) return draw([]);
      if (!signal.aborted) clear();
      throw error;
    }
  });

  function draw(messages) {
    const items = messages.slice(0, limit).map((message) => messageItem(message, actionsOn(message)));
    const nothing = empty(`No ${state} messages${selector && " match"}`, MEANINGS[state]);
    list.replaceChildren(items.length ? h("ul", {}, items) : nothing);
    if (messages.length > limit) list.append(h("p", { class: "more" }, more()));
    shown = messages;
    drawBulk();
  }

  function clear(notice) {
    shown = [];
    fill(list, notice);
    drawBulk();
  }

  /** The buttons go by what is typed, whether or not it has been searched for yet. */
  function drawBulk() {
    const which = typed() ? "matching" : "all";
    fill(bulk, shown.length > 0 && [
      state === "ready" && shown.some(isDeadLetter) && changeButton(`Retry ${which}`, retryAll),
      state === "ready" && changeButton(`Move ${which}`, moveAll),
      state !== "pending" && typed() && changeButton("Delete matching", removeAll, "danger"),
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
    const retry = () => apply("retry", { id: message.handle }, "Retried");
    return [
      state === "ready" && isDeadLetter(message) && changeButton("Retry", retry, "small primary"),
      state !== "pending" && changeButton("Delete", () => remove(message), "small danger"),
    ];
  }

  async function apply(operation, choice, done) {
    const ifNone = `nothing was ${done.toLowerCase()}: the message has gone, or has nowhere to go`;
    await attemptOnMessages(queuePath(queue, operation), choice, done, ifNone);
    refresh();
    changed();
  }

  async function remove({ id, handle }) {
    if (await confirmed("Delete this message?", `${id} will be gone for good.`, "Delete")) {
      await apply("remove", { id: handle }, "Deleted");
    }
  }

  /** Brings the list into line with the form, and returns a dialog's consequence, which counts what they name. */
  function counted(noun, fate, more = {}) {
    if (typed() !== selector) search();
    return async (signal) => {
      const { count } = await get(queuePath(queue, "count"), { state, selector, ...more }, signal);
      return `${plural(count, noun)} in ${queue}${selector && ` matching ${selector}`} will ${fate}.`;
    };
  }

  async function removeAll() {
    if (await confirmed("Delete messages?", counted(`${state} message`, "be gone for good"), "Delete")) {
      await apply("remove", { state, selector }, "Deleted");
    }
  }

  async function retryAll() {
    const consequence = counted("dead letter", "be sent back", { retry: true });
    if (await confirmed("Retry messages?", consequence, "Retry", "primary")) {
      await apply("retry", { selector }, "Retried");
    }
  }

  async function moveAll() {
    const consequence = counted("ready message", "go to the back of another queue");
    const to = await ask("Move messages", consequence, "To the queue", "Move");
    if (to) await apply("move", { to, selector }, "Moved");
  }

  const typed = () => input.value.trim();

  function search(event) {
    event?.preventDefault();
    const newState = form.elements.state?.value ?? state;
    if (newState !== state || typed() !== selector) clear(empty("Loading…"));
    [state, selector, limit] = [newState, typed(), FIRST_LIMIT];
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
    oninput: drawBulk,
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
