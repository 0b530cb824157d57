// Each dead-letter queue that has messages: its groups, by origin and reason, and then the messages themselves.

import { linkTo } from "../addresses.js";
import { get, getQueue, queuePath } from "../api.js";
import { fill, h } from "../dom.js";
import { moment, plural, sentence } from "../format.js";
import { messageBrowser } from "../message-browser.js";
import { follow, poll, pollFigures } from "../poll.js";
import { messageChanges } from "../queue-changes.js";
import { nothingToSee, unlessManager } from "../session.js";
import { actions, column, numeric, table } from "../table.js";
import { badge, button, changeButton, empty, heading } from "../widgets.js";

const EVERY = 3; // seconds
const MOST_OPEN_AT_FIRST = 3;

function groupTable(changes, browse) {
  let groups = [];
  const hasOtherReasons = (group) => groups.some((each) => each !== group && each.origin === group.origin && each.retryable);
  const causeOf = ({ origin, reason }) => ({ origin, reason });
  const subject = ({ origin, reason }) => [
    h("div", {}, origin ? linkTo(origin) : "No known origin"),
    h("small", { class: "reason" }, sentence(reason) || "No reason given"),
  ];
  const columns = [
    column("Origin and reason", subject, "wide"),
    numeric("Messages", (group) => group.count),
    numeric("First died", (group) => group.first_died, moment),
    numeric("Last died", (group) => group.last_died, moment),
    actions((group) => [
      button("Show", () => browse(causeOf(group)), "small"),
      group.retryable > 0 && changeButton("Retry group", unlessManager(), () => changes.retryAll(causeOf(group)), "small primary"),
      group.retryable > 0 && hasOtherReasons(group) &&
        changeButton("Retry all from this queue", unlessManager(), () => changes.retryAll({ origin: group.origin }), "small"),
      changeButton("Delete group", unlessManager(), () => changes.removeAll(causeOf(group)), "small danger"),
    ]),
  ];
  const { element, show } = table(columns, (group) => JSON.stringify(causeOf(group)));
  return { element, show: (items) => show((groups = items)) };
}

/** What an open section holds. It keeps itself up to date, and tells `showSize` of the count that it agrees with. */
function contents(visit, address, showSize) {
  const changed = () => figures.changed();
  const messages = messageBrowser(visit, address, { changed, states: ["ready"] });
  const groups = groupTable(messageChanges(address, changed), (cause) => {
    messages.search(cause);
    messages.element.scrollIntoView({ block: "nearest" });
  });

  const grouping = follow(visit.signal, async (signal) => {
    try {
      const { items } = await get(queuePath(address, "dead-letters"), {}, signal);
      groups.show(items);
      groups.element.hidden = !items.length;
    } catch (error) {
      if (![403, 404].includes(error.status)) throw error;
      groups.element.hidden = true; // the list of messages says why
    }
  });
  const figures = pollFigures(visit.signal, async (signal, isChanged) => {
    const queue = await getQueue(address, signal);
    showSize(queue?.ready ?? 0);
    for (const list of [grouping, messages]) list.sync(queue, isChanged);
  });
  return [figures.problem, grouping.problem, grouping.notice, groups.element, messages.element];
}

function section(visit, { name, address }, open) {
  const size = h("span");
  const showSize = (ready) => fill(size, badge(plural(ready, "message"), ready ? "bad" : ""));
  const element = h("details", { class: "group", open }, h("summary", {}, h("h2", {}, name, size)));
  let hasOpened = false;

  element.addEventListener("toggle", () => {
    if (element.open !== open || hasOpened) {
      const others = visit.recallAll("open").filter((each) => each !== name);
      visit.remember({ open: element.open ? [...others, name] : others });
    }
    if (!hasOpened) element.append(...contents(visit.within(`${name}:`), address, showSize));
    hasOpened = true;
  });
  return { element, update: (ready) => hasOpened || showSize(ready) };
}

export function deadLettersPage(visit) {
  const [list, notice] = [h("div"), h("div", { class: "card" }, empty("Looking through the queues…"))];
  const sections = new Map(); // one that has been emptied stays, so that the page does not jump

  const { problem } = poll(visit.signal, EVERY, async (signal) => {
    const { items } = await get("dead-letters", {}, signal);
    const found = new Map(items.map((queue) => [queue.name, queue]));
    for (const [name, queue] of found) {
      if (sections.has(name)) continue;
      sections.set(name, section(visit, queue, sections.size < MOST_OPEN_AT_FIRST || visit.recallAll("open").includes(name)));
      list.append(sections.get(name).element);
    }
    for (const [name, { update }] of sections) update(found.get(name)?.ready ?? 0);
    fill(notice, !sections.size && nothingToSee("dead letters", "No dead letters", "A message comes here when it has failed too often."));
  });
  const hint = "Messages that could not be delivered. Retry sends them back to where they came from, and Correct lets you edit one first.";
  return [heading("Dead letters", hint), problem, list, notice];
}
