// What has happened to a message, as a timeline that ends with where it is now. The broker writes the sentences.

import { linkTo, traceOf } from "../addresses.js";
import { get } from "../api.js";
import { fill, h } from "../dom.js";
import { ZONE, exactMoment, moment } from "../format.js";
import { holderLink } from "../message.js";
import { poll } from "../poll.js";
import { badge, empty, field, heading, terms } from "../widgets.js";

const MOST_GAPS = 10; // The latest so many destinations with gaps are named.
const NAMES = "A whole message id, correlation id, replace-id, dedupe-id or job id.";
const TONES = {
  acknowledged: "good",
  nacked: "warning",
  "timed-out": "warning",
  requeued: "warning",
  "dead-lettered": "bad",
  expired: "bad",
  dropped: "bad",
};

function step(classes, when, destination, ...text) {
  return h("li", { class: classes }, h("small", {}, when), h("span", {}, destination), h("p", {}, text));
}

function eventSteps({ note, event, time, destination, text }) {
  return [note && step("missing", null, null, note), step(TONES[event], exactMoment(time), linkTo(destination, destination), text)];
}

/** The link of a place leads to the tab of its queue's messages that has this one. */
function placeStep({ destination, state, text, due, client }) {
  const link = linkTo(destination, destination, ["pending", "delayed"].includes(state) && { state });
  const more = [due && ` It is due at ${moment(due)}.`, client?.connection && [" See ", holderLink(client), "."]];
  return step(state === "gone" ? "now left" : "now", "Now", link, text, more);
}

function storyCard({ id, names, events, now }) {
  const isJob = events.some((event) => event.is_job);
  const pairs = Object.entries(names).map(([header, name]) => [header, h("a", { href: traceOf(name) }, name)]);
  return h(
    "article",
    { class: "card story", "aria-label": id },
    h("header", {}, h("code", {}, id), isJob && badge("job"), terms(pairs)),
    h("ol", {}, events.map(eventSteps), now.map(placeStep)),
  );
}

/** Gives a sentence for each destination and cause, since one flood leaves many gaps. */
function gapNotes(gaps) {
  const spans = new Map();
  for (const gap of gaps) {
    const key = `${gap.cause} ${gap.destination}`;
    const earlier = spans.get(key) ?? gap;
    spans.delete(key);
    spans.set(key, { ...gap, since: earlier.since, until: Math.max(earlier.until, gap.until) });
  }
  const note = ({ destination, cause, since, until }) => {
    const when = moment(since) === moment(until) ? `at ${moment(since)}` : `between ${moment(since)} and ${moment(until)}`;
    if (destination === ">") return h("p", {}, `Every destination without trace = all was sampled ${when}: too many were busy at once.`);
    const effect = cause === "purged" ? ", which records nothing for each message." : ": it was too busy for all its events to be recorded.";
    return h("p", {}, linkTo(destination, destination), ` was ${cause} ${when}${effect}`);
  };
  const more = spans.size > MOST_GAPS && h("p", {}, "Only the latest gaps are listed.");
  return spans.size > 0 && h("div", { class: "problem mild" }, [...spans.values()].slice(-MOST_GAPS).map(note), more);
}

function reach({ reaches_back_to, is_whole, has_more, stories }) {
  const older = is_whole ? "when it began" : "and older events have made room for newer ones";
  return [
    has_more && `These are the latest ${stories.length}. Older messages have that name too. `,
    reaches_back_to ? `The trace reaches back to ${moment(reaches_back_to)}, ${older}. Times are in ${ZONE}.` : "The trace is empty.",
  ];
}

function nothingFound() {
  const list = (...items) => h("ul", {}, items.map((item) => h("li", {}, item)));
  const link = (section, label) => h("a", { href: `#/${section}` }, label);
  return h(
    "div",
    { class: "card advice" },
    h("strong", {}, "The trace has no message with that id, correlation id or key"),
    h("p", {}, "That can mean:"),
    list(
      "It was never sent, or the broker refused it.",
      "The name is only a part of its id, correlation id or key, or is only in its body or another header.",
      "It is older than the trace, or came while its destination was sampled or had its trace off.",
      "It went to a temporary destination, or to one that you have no grant to read.",
    ),
    h("p", {}, "To look further:"),
    list(
      ["Search the bodies on the page of ", link("queues", "its queue"), ", or among the ", link("dead-letters", "dead letters"), "."],
      ["Search ", link("history", "the archive"), ", if there is one."],
    ),
  );
}

/** The name is in the address, so that a story can be shared. It is read only on request, since that copies the whole ring. */
export function tracePage(visit) {
  const name = () => visit.recall("id")?.trim();
  const box = h("input", { type: "search", required: true, pattern: ".*\\S.*", spellcheck: "false", autocapitalize: "none", value: name() });
  const [summary, results] = [h("small", { role: "status" }, NAMES), h("div")];
  const wait = (...words) => fill(results, h("div", { class: "card" }, empty(...words)));

  async function load(signal) {
    try {
      const found = await get("trace", { id: name() }, signal);
      fill(summary, reach(found));
      fill(results, gapNotes(found.gaps), found.stories.length ? found.stories.map(storyCard) : nothingFound());
    } catch (error) {
      if (!signal.aborted) fill(results);
      throw error;
    }
  }

  const { refresh, problem } = poll(visit.signal, null, load, { lazy: !name() });

  function submit(event) {
    event.preventDefault();
    if (box.value.trim() !== name()) wait("Searching…");
    visit.remember({ id: box.value.trim() }, true);
    refresh();
  }

  if (name()) wait("Searching…");
  else wait("Name a message", "Its story tells who sent it, who was given it, what became of it, and where it is now.");
  const form = h("form", { class: "toolbar fields", onsubmit: submit }, field("Message id, correlation id or key", box), h("button", { class: "primary" }, "Search"));
  return [heading("Trace", "What has happened to a message."), form, h("div", { class: "toolbar results" }, summary), problem, results];
}
