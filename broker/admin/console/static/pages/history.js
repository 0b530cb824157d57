// Searching the archive, and sending what was found again.

import { linkTo } from "../addresses.js";
import { changeMany, get, getPage } from "../api.js";
import { askForTarget, attemptOnMessages, confirmed, noted, outcomeOf } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { TIMES, moment, plural, withOffset } from "../format.js";
import { MOST_BYTES, getWhole, messageList } from "../message.js";
import { pager } from "../place.js";
import { poll } from "../poll.js";
import { unlessAdmin } from "../session.js";
import { button, changeButton, empty, field, heading } from "../widgets.js";

const PAGE_SIZE = 50;
const BEHIND = "Some copies have yet to reach MySQL, so messages may be missing here.";
const FIELDS = {
  destination: { label: "Destination", placeholder: "orders.* or /topic/news", required: true },
  since: { label: "Since", placeholder: "2h", required: true },
  until: { label: "Until", placeholder: "now" },
  id: { label: "Message id" },
  correlation_id: { label: "Correlation id" },
};

const valuesBy = (read) => Object.fromEntries(Object.keys(FIELDS).map((name) => [name, read(name)?.trim() || undefined]));

// A `since` such as 1h moves on while the page is read, and would leave out messages that are shown.
const startingAt = (message) => ({ since: String(message.enqueued) });

const sending = ({ destination, enqueued, user }) => [
  h("span", {}, "To ", linkTo(destination, destination)),
  h("span", {}, moment(enqueued)),
  user && h("span", {}, `by ${user}`),
];

/** The search is in the address, so that it can be shared. */
export function historyPage(visit) {
  const search = () => valuesBy((name) => visit.recall(name) ?? (name === "since" ? "1h" : null));
  const typed = () => valuesBy((name) => form.elements[name].value);
  const [bulk, backlog] = [h("div", { class: "actions" }), h("div", { role: "status" })];
  const list = messageList({
    keyOf: (message) => `${message.destination} ${message.id}`,
    describe: sending,
    whole: (message) => getWhole("history", only(message), message),
    actionsOn: (message) => changeButton("Replay", unlessAdmin(), () => replayOne(message), "small"),
  });
  const pages = pager(visit, () => refresh());
  let oldest; // of the messages found, if their first page has been shown

  function query() {
    const { since, until, ...rest } = search();
    return { ...rest, since: since && withOffset(since), until: until && withOffset(until) };
  }

  const only = (message) => ({ ...query(), ...startingAt(message), id: message.id, destination: message.destination });

  function nothingFound({ elsewhere, is_behind }) {
    function searchIn(address) {
      form.elements.destination.value = address;
      searchAgain();
    }
    const offers = elsewhere.map((address) => [" ", button(`Search ${address}`, () => searchIn(address), "small")]);
    if (offers.length) return empty("No queue of that name has any", "A bare name is a queue's, but there are messages elsewhere.", offers);
    return is_behind ? empty("Nothing has arrived yet") : empty("Nothing was found", "Only what [archive] matches is kept.");
  }

  async function load(signal) {
    fill(backlog);
    try {
      const page = await getPage("history", { ...query(), after: pages.after(), most_bytes: MOST_BYTES }, PAGE_SIZE, signal);
      if (!pages.accept(page)) return;
      if (!pages.after()) oldest = page.items[0];
      list.show(page.items, nothingFound(page));
      fill(backlog, page.is_behind && h("p", { class: "problem mild" }, BEHIND, " ", button("Search again", refresh, "small")));
      fill(bulk, page.items.length > 0 && [
        changeButton("Replay all", unlessAdmin(), () => replayAll(false)),
        changeButton("Replay all to…", unlessAdmin(), () => replayAll(true)),
      ]);
    } catch (error) {
      if (error.status) list.show([]);
      throw error;
    }
  }

  const { refresh, problem } = poll(visit.signal, null, load, { lazy: !search().destination });
  if (!search().destination) list.show([], empty("Name a destination", "Its messages are listed oldest first."));

  const replay = (choice) => attemptOnMessages(changeMany("replay", choice), "Replayed");

  async function replayOne(message) {
    const [choice, notes] = [only(message), h("div", { class: "target" })];

    async function consequence(signal) {
      fill(notes, noted((await get("history/count", choice, signal)).warnings));
      return `${message.id} will be sent again.`;
    }

    if (await confirmed(`Replay to ${message.destination}?`, consequence, "Replay", "primary", notes)) await replay(choice);
  }

  async function replayAll(elsewhere) {
    if (!form.reportValidity()) return;
    if (JSON.stringify(typed()) !== JSON.stringify(search())) searchAgain();
    const choice = { ...query(), ...(oldest && startingAt(oldest)) };
    // The same search names the same job, so a replay that stopped part of the way is finished and not doubled.
    const job = { job: JSON.stringify(search()), again: true };
    const notes = h("div", { class: "target" });

    async function consequence(signal) {
      const { count, warnings, ...span } = await get("history/count", { ...choice, ...(!elsewhere && job) }, signal);
      Object.assign(choice, span); // so that what is sent is what was counted
      fill(notes, noted(warnings));
      const where = elsewhere ? "there" : "again";
      return `${plural(count, "message")} from the history of ${choice.destination} will be sent ${where}.`;
    }

    if (elsewhere) {
      // An empty span is enough to check the target, and spares a second count.
      const warn = async (to) => (await get("history/count", { ...choice, since: choice.until, to })).warnings;
      const send = (to) => outcomeOf(changeMany("replay", { ...choice, ...job, to }), "Replayed");
      await askForTarget(`Replay ${choice.destination} elsewhere?`, consequence, { label: "To the destination", verb: "Replay", warn }, send);
    } else if (await confirmed(`Replay ${choice.destination}?`, consequence, "Replay", "primary", notes)) {
      await replay({ ...choice, ...job });
    }
  }

  /** Searches for what the form says now. */
  function searchAgain() {
    visit.remember({ ...typed(), after: null }, true);
    oldest = undefined;
    list.show([], empty("Searching…"));
    fill(bulk);
    pages.restart();
  }

  function submit(event) {
    event.preventDefault();
    searchAgain();
  }

  const inputs = Object.entries(FIELDS).map(([name, { label, ...attributes }]) =>
    field(label, h("input", { name, value: search()[name], spellcheck: "false", ...attributes })),
  );
  const form = h("form", { class: "toolbar fields", onsubmit: submit }, inputs, h("button", { class: "primary" }, "Search"));
  const results = h("div", { class: "toolbar results" }, h("small", {}, TIMES), pages.element);
  return [heading("History", "What was sent, from the archive in MySQL.", bulk), form, results, problem, backlog, list.element];
}
