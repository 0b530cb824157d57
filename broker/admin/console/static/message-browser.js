// A queue's messages: searching them, and what can be done to those that are found.

import { kindOf, labelOf } from "./addresses.js";
import { get, getPage, queuePath } from "./api.js";
import { fill, h } from "./dom.js";
import { TIMES, count, plural, sentence, withOffset } from "./format.js";
import { MOST_BYTES, getWhole, isDeadLetter, messageList } from "./message.js";
import { pager } from "./place.js";
import { follow } from "./poll.js";
import { describeFilter, messageChanges, release } from "./queue-changes.js";
import { unlessManaged, unlessOwn } from "./session.js";
import { button, changeButton, empty } from "./widgets.js";

const PAGE_SIZE = 50;
const FILTERS = ["contains", "selector", "origin", "reason"];
const MEANINGS = {
  ready: "Ready messages are waiting for a consumer.",
  pending: "Pending messages are with a consumer that has yet to acknowledge them.",
  delayed: "Delayed messages are waiting for their time, or for another try.",
};
const BEYOND = "The stream has none from there on, in this order.";
const PLAIN_NAME = /^(?!(and|between|escape|false|in|is|like|not|null|or|true)$)[a-z_]\w*$/i;

/** The selector that asks for this header as well as for what `selector` does. */
function narrowed(selector, name, value) {
  const term = `${PLAIN_NAME.test(name) ? name : `"${name.replaceAll('"', '""')}"`} = '${value.replaceAll("'", "''")}'`;
  if (!selector || selector === term) return term;
  return `${/\bor\b/i.test(selector) ? `(${selector})` : selector} AND ${term}`;
}

/**
 * Give `sync` the queue's figures as they come. `changed` is called after each change, and `forbidden` if the user
 * may not read the messages. With `states` of one, there is nothing to choose between.
 */
export function messageBrowser(visit, address, { changed, forbidden, states = Object.keys(MEANINGS) }) {
  const isStream = kindOf(address) === "stream"; // whose entries cannot be changed one by one
  const changes = messageChanges(address, changed);
  const state = () => states.find((each) => each === visit.recall("state")) ?? states[0];
  const noun = () => (isStream ? "message" : `${state()} message`);
  const filter = () => Object.fromEntries(FILTERS.map((name) => [name, visit.recall(name) ?? undefined]));
  // Bodies are shown indented, so a text that is copied from one has white space that the message may lack.
  const terms = () => ({ ...filter(), any_spacing: filter().contains ? true : undefined });
  const order = () => ({ order: visit.recall("order"), from: visit.recall("from") && withOffset(visit.recall("from")) });
  const whole = (message) =>
    getWhole(queuePath(address, "messages"), { state: message.state, ...order(), id: message.handle, after: pages.after() }, message);
  const isFiltered = (chosen) => Object.values(chosen).some((term) => term != null);
  const [tally, hints, bulk, cause] = [h("span", { role: "status" }), h("div"), h("div", { class: "actions" }), h("span")];
  const elsewhere = h("span");
  const list = messageList({ actionsOn, pick, whole });
  const pages = pager(visit, () => reader.refresh());
  const reader = follow(visit.signal, load, list.isOpen);
  let shown = [];
  let figures;

  async function load(signal) {
    const wanted = { state: state(), ...terms() };
    const nothing = empty(`No ${noun()}s${isFiltered(filter()) ? " match" : ""}`, isStream ? order().from && BEYOND : MEANINGS[state()]);
    try {
      const query = { ...wanted, ...order(), after: pages.after(), most_bytes: MOST_BYTES };
      const page = await getPage(queuePath(address, "messages"), query, PAGE_SIZE, signal);
      if (!pages.accept(page)) return;
      draw(page.items, nothing);
      if (!isFiltered(filter())) return drawSize();
      if (!tally.textContent) fill(tally, "Counting…");
      const found = await get(queuePath(address, "count"), wanted, signal);
      fill(tally, `${plural(found.count, noun())} ${found.count === 1 ? "matches" : "match"}`);
      fill(hints, found.hints?.map((hint) => h("p", { class: "problem mild" }, `Hint: ${hint}`)));
      await countElsewhere(signal);
    } catch (error) {
      if (signal.aborted || !error.status || error.status >= 500) throw error;
      clear(error.status === 404 && nothing);
      if (error.status === 403) refuse(error);
      else if (error.status !== 404) throw error;
    }
  }

  /** Says how many messages in the other states match, since the one that is sought may well be among those. */
  async function countElsewhere(signal) {
    const links = [];
    for (const other of states.filter((each) => each !== state() && figures?.[each] > 0)) {
      const found = await get(queuePath(address, "count"), { state: other, ...terms() }, signal);
      const label = `${plural(found.count, `${other} message`)} ${found.count === 1 ? "matches" : "match"}`;
      if (found.count) links.push(links.length > 0 && " · ", button(label, () => turnTo(other), "plain link"));
    }
    fill(elsewhere, links);
  }

  function turnTo(other) {
    form.elements.state.value = other;
    search();
  }

  function drawSize() {
    fill(tally, shown.length > 0 && plural(figures?.[state()] ?? shown.length, noun()));
  }

  function refuse(error) {
    element.replaceChildren(h("div", { class: "card" }, empty("You may not read these messages", sentence(error.message))));
    forbidden?.();
  }

  function draw(messages, nothing) {
    list.show((shown = messages), nothing);
    drawBulk();
  }

  function clear(notice) {
    draw([], notice);
    fill(tally);
    fill(hints);
    fill(elsewhere);
  }

  /** The buttons go by what is typed, whether or not it has been searched for yet. */
  function drawBulk() {
    const which = isFiltered(typed()) ? "matching" : "all";
    // Elsewhere Purge deletes all, but the page of dead letters has no such button, and a share cannot be purged.
    const mayDelete = state() !== "pending" && (which !== "all" || figures?.dead_letters);
    const onTyped = (change) => () => {
      if (JSON.stringify(typed()) !== JSON.stringify(filter())) search();
      return change(terms(), state());
    };
    fill(bulk, shown.length > 0 && !isStream && [
      state() === "ready" && shown.some(isDeadLetter) && changeButton(`Retry ${which}`, unlessOwn(figures), onTyped(changes.retryAll)),
      state() === "ready" && changeButton(`Move ${which}`, unlessOwn(figures), onTyped(changes.moveAll)),
      mayDelete && changeButton(`Delete ${which}`, unlessOwn(figures), onTyped(changes.removeAll), "danger"),
    ]);
    const { origin, reason } = filter();
    const showAll = () => search({ origin: null, reason: null });
    fill(cause, isFiltered({ origin, reason }) && [`Only those${describeFilter({ origin, reason })} `, button("Show all", showAll, "small")]);
  }

  function actionsOn(message) {
    if (isStream) return null;
    if (message.state === "pending") {
      return message.holder && changeButton("Release", unlessManaged(figures), () => release(address, message.holder).then(changed), "small");
    }
    return [
      message.state === "ready" && isDeadLetter(message) && [
        changeButton("Retry", unlessOwn(figures), () => changes.retry(message), "small primary"),
        changeButton("Correct", unlessOwn(figures), () => changes.correct(message, whole), "small"),
      ],
      message.state === "ready" && changeButton("Move", unlessOwn(figures), () => changes.move(message), "small"),
      changeButton("Delete", unlessOwn(figures), () => changes.remove(message), "small danger"),
    ];
  }

  const typed = () => ({ ...filter(), contains: contains.value || undefined, selector: selector.value.trim() || undefined });

  /** Searches for what the form says, and for any `more` terms. */
  function search(more = {}) {
    const before = JSON.stringify([state(), filter(), order()]);
    const chosen = form.elements.state?.value;
    visit.remember({ ...typed(), state: chosen === states[0] ? null : chosen, ...more });
    if (isStream) visit.remember({ order: direction.value || null, from: from.value.trim() || null });
    if (JSON.stringify([state(), filter(), order()]) === before) return reader.refresh();
    clear(empty("Searching…"));
    pages.restart();
  }

  function pick(name, value) {
    selector.value = narrowed(filter().selector, name, value);
    search();
    selector.focus();
  }

  function submit(event) {
    event.preventDefault();
    search();
  }

  const box = (name, label, placeholder) =>
    h("input", { type: "search", "aria-label": label, placeholder, spellcheck: "false", value: visit.recall(name), oninput: drawBulk });
  const contains = box("contains", "Search bodies", "Text in the body");
  const selector = box("selector", "Selector", "Selector, such as region = 'eu'");
  const from = box("from", "From", "From a time or an offset");
  from.title = TIMES;
  const option = (value, label) => h("option", { value, selected: value === visit.recall("order") }, label);
  const direction = h("select", { "aria-label": "Order", onchange: submit }, option("", "Oldest first"), option("newest", "Newest first"));
  const sizes = Object.fromEntries(states.map((each) => [each, h("small")]));
  const radio = (value) => h("input", { type: "radio", name: "state", value, checked: value === state(), onchange: submit });
  const choices = states.map((value) => h("label", {}, radio(value), sentence(value), sizes[value]));
  const form = h(
    "form",
    { class: "toolbar", onsubmit: submit, "aria-label": `Search ${labelOf(address)}` },
    states.length > 1 && h("div", { class: "segments", role: "radiogroup", "aria-label": "State" }, choices),
    contains,
    selector,
    isStream && [from, direction],
    h("button", {}, "Search"),
  );
  const results = h("div", { class: "toolbar results" }, tally, elsewhere, cause, reader.notice, bulk, pages.element);
  const element = h("section", {}, form, reader.problem, hints, results, list.element);

  function sync(queue, atOnce) {
    figures = queue;
    for (const each of states) fill(sizes[each], queue?.[each] > 0 && count(queue[each]));
    if (!isFiltered(filter())) drawSize();
    reader.sync(queue, atOnce);
  }

  return { element, sync, search };
}
