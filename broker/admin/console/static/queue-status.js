// Why a queue's messages may not be moving.

import { linkTo, nounOf } from "./addresses.js";
import { h } from "./dom.js";
import { count, duration, moment, plural, rate } from "./format.js";
import { namesLike, suggestions } from "./target.js";
import { badge } from "./widgets.js";

function growth({ since, enqueue_rate, ack_rate }) {
  if (since.growing) return `Its backlog has been growing since ${moment(since.growing)}.`;
  return `Each second it gets ${rate(enqueue_rate)}, and ${rate(ack_rate)} are acknowledged.`;
}

// For each of the API's reasons for attention, the most urgent first: its tone, and what it means for a queue.
const TROUBLES = {
  held_too_long: ["bad", (queue) => `A consumer has held a message for ${duration(queue.oldest_pending)}.`],
  growing: ["bad", growth],
  prefetched: ["warning", (queue) => `Its backlog has sat in its consumers' prefetch since ${moment(queue.since.prefetched)}.`],
  behind: ["warning", (queue) => `The next message has waited for ${duration(queue.oldest_age)}.`],
  dead_letters: ["bad", (queue) => `${plural(queue.ready, "message")} could not be delivered.`],
  no_consumers: ["warning", () => "Messages are waiting, and it has no consumer, or only stalled ones."],
  paused: ["warning", () => "It is paused, so it takes messages and hands none out."],
};

const troublesOf = (queue) => Object.keys(TROUBLES).filter((name) => queue.attention.includes(name) || (name === "paused" && queue.paused));

export function statusBadges(queue) {
  const troubles = troublesOf(queue);
  return [
    troubles.map((name) => badge(name.replaceAll("_", " "), TROUBLES[name][0])),
    queue.dead_letters && !troubles.includes("dead_letters") && badge("dead letters"),
    queue.rate_limited && badge("held to max_rate"),
    queue.paged > 0 && badge(`${count(queue.paged)} paged out`),
  ];
}

export function explanation(queue) {
  const reasons = troublesOf(queue).map((name) => TROUBLES[name][1](queue));
  if (queue.rate_limited) reasons.push("Messages are waiting because it is held to its max_rate.");
  return reasons.join(" ");
}

function standstill(queue) {
  if (!queue.ready || queue.ack_rate || queue.oldest_age < 10) return null;
  if (queue.pending) return "Consumers hold messages and have acknowledged none lately. See what they hold under Pending.";
  const orPage = queue.paged ? ", or it may be waiting for a page" : "";
  return `Consumers are subscribed and are taking nothing. Their selectors may not match what is waiting${orPage}.`;
}

export function diagnosis(queue) {
  const text = explanation(queue) || standstill(queue);
  return text && h("p", { class: "problem mild" }, text);
}

/** Returns a function that makes the notice for an address where nothing is. It looks for names like it once. */
export function absence(address) {
  let similar;
  return async (signal) => {
    similar ??= await namesLike(address, signal);
    const why = nounOf(address) === "queue" && " An empty one that nobody uses is forgotten until its next message.";
    const offers = suggestions(similar ?? [], (each) => linkTo(each));
    return h("p", { class: "problem mild" }, `There is no such ${nounOf(address)} now.`, why, offers);
  };
}
