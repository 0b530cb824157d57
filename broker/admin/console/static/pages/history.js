// Searching the archive, and sending what was found again.

import { change, get } from "../api.js";
import { ask, attempt, confirmed } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { plural } from "../format.js";
import { MOST_BYTES, messageItem } from "../message.js";
import { poll } from "../poll.js";
import { button, changeButton, empty, heading } from "../widgets.js";

const PAGE = 50;
const ALL = "Every message that fits the search, shown here or not,";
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
  const search = { since: "1h", ...Object.fromEntries(given) };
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
      changeButton("Replay all", () => replayHere(startingAt(oldest), ALL)),
      changeButton("Replay all to…", replayElsewhere),
    ]);
  });

  function replayButton(message) {
    return changeButton("Replay", () => replayHere({ ...startingAt(message), id: message.id }, message.id), "small");
  }

  function load(following) {
    after = following;
    refresh();
  }

  function replay(choice) {
    return attempt(async () => {
      const { count } = await change("POST", "replay", { ...search, ...choice });
      return `Replayed ${plural(count, "message")}`;
    });
  }

  async function replayHere(choice, subject) {
    const consequence = `${subject} will be sent to ${search.destination} again.`;
    if (await confirmed("Replay?", consequence, "Replay", "primary")) await replay(choice);
  }

  async function replayElsewhere() {
    const to = await ask("Replay elsewhere", `${ALL} will be sent there.`, "To the destination", "Replay");
    if (to) await replay({ ...startingAt(oldest), to });
  }

  function submit(event) {
    event.preventDefault();
    const address = `#/history?${new URLSearchParams(filled([...new FormData(event.target)]))}`;
    if (location.hash === address) load("");
    else location.hash = address;
  }

  const inputs = Object.entries(FIELDS).map(([name, attributes]) =>
    h("input", { name, value: search[name], spellcheck: "false", ...attributes }),
  );
  const form = h("form", { class: "toolbar", onsubmit: submit }, inputs, h("button", { class: "primary" }, "Search"));
  return [heading("History", "What was sent, from the archive in MySQL.", bulk), form, problem, card];
}
