// Searching the archive, and sending what was found again.

import { get } from "../api.js";
import { ask, attemptOnMessages, confirmed } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { plural } from "../format.js";
import { MOST_BYTES, messageItem } from "../message.js";
import { poll } from "../poll.js";
import { button, changeButton, empty, heading } from "../widgets.js";

const PAGE = 50;
const TIMES = "How long ago, such as 2h, or a time in UTC, such as 2025-03-04T09:30";
const FIELDS = {
  destination: { "aria-label": "Destination", placeholder: "/queue/orders", required: true },
  since: { "aria-label": "Since", placeholder: "Since, such as 2h", title: TIMES, required: true },
  until: { "aria-label": "Until", placeholder: "Until now", title: TIMES },
  id: { "aria-label": "Message id", placeholder: "Message id" },
  correlation_id: { "aria-label": "Correlation id", placeholder: "Correlation id" },
};

const filled = (entries) => entries.map(([name, value]) => [name, value?.trim()]).filter(([, value]) => value);

// A `since` such as 1h moves on while the page is read, and would leave out messages that are shown.
const startingAt = (message) => ({ since: String(message.enqueued) });

/** The search is in the address, so that it can be shared. */
export function historyPage(visit) {
  const given = filled(Object.keys(FIELDS).map((name) => [name, visit.parameters.get(name)]));
  let search = { since: "1h", ...Object.fromEntries(given) };
  const card = h("div", { class: "card" });
  const list = h("ul");
  const bulk = h("div", { class: "actions" });
  let after = "";
  let oldest; // of the messages shown

  const { refresh, problem } = poll(visit.signal, null, async (signal) => {
    if (!search.destination) return fill(card, empty("Name a destination", "Its messages are listed oldest first."));
    const page = await get("history", { ...search, after, limit: PAGE, most_bytes: MOST_BYTES }, signal);
    if (!after) {
      list.replaceChildren();
      oldest = page.items[0];
    }
    list.append(...page.items.map((message) => messageItem(message, replayButton(message))));
    card.replaceChildren(oldest ? list : empty("Nothing was found", "Only what [archive] matches is kept."));
    if (page.next) card.append(h("p", { class: "more" }, button("Show more", () => load(page.next))));
    fill(bulk, oldest && [
      changeButton("Replay all", () => replayAll(false)),
      changeButton("Replay all to…", () => replayAll(true)),
    ]);
  });

  function replayButton(message) {
    return changeButton("Replay", () => replayOne(message), "small");
  }

  function load(following) {
    after = following;
    refresh();
  }

  const replay = (choice) => attemptOnMessages("replay", choice, "Replayed");

  async function replayOne(message) {
    const choice = { ...search, ...startingAt(message), id: message.id };
    const consequence = `${message.id} will be sent to ${search.destination} again.`;
    if (await confirmed("Replay?", consequence, "Replay", "primary")) await replay(choice);
  }

  async function replayAll(elsewhere) {
    if (!form.reportValidity()) return;
    if (Object.keys(FIELDS).some((name) => typed()[name] !== search[name])) searchAgain();
    const choice = { ...search, ...(oldest && startingAt(oldest)) };

    async function consequence(signal) {
      const { count, ...span } = await get("history/count", choice, signal);
      Object.assign(choice, span); // so that what is sent is what was counted
      const where = elsewhere ? "there" : "again";
      return `${plural(count, "message")} from the history of ${choice.destination} will be sent ${where}.`;
    }

    if (elsewhere) {
      const to = await ask("Replay elsewhere", consequence, "To the destination", "Replay");
      if (to) await replay({ ...choice, to });
    } else if (await confirmed("Replay?", consequence, "Replay", "primary")) {
      await replay(choice);
    }
  }

  const typed = () => Object.fromEntries(filled([...new FormData(form)]));

  /** Searches for what the form says now. Setting the address's hash would close any dialog. */
  function searchAgain() {
    [search, oldest] = [typed(), undefined];
    const address = `#/history?${new URLSearchParams(search)}`;
    if (location.hash !== address) history.pushState(null, "", address);
    fill(card);
    fill(bulk);
    load("");
  }

  function submit(event) {
    event.preventDefault();
    searchAgain();
  }

  const inputs = Object.entries(FIELDS).map(([name, attributes]) =>
    h("input", { name, value: search[name], spellcheck: "false", ...attributes }),
  );
  const form = h("form", { class: "toolbar", onsubmit: submit }, inputs, h("button", { class: "primary" }, "Search"));
  return [heading("History", "What was sent, from the archive in MySQL.", bulk), form, problem, card];
}
