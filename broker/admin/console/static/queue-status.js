// Why a queue's messages may not be moving.

import { h } from "./dom.js";
import { badge } from "./widgets.js";

export function statusBadges(queue) {
  const unread = queue.ready > 0 && !queue.consumers && !queue.dead_letters;
  return [
    queue.paused && badge("paused", "warning"),
    queue.rate_limited && badge("rate limited", ""),
    queue.dead_letters && badge("dead letters", queue.ready ? "bad" : ""),
    unread && badge("no consumers", "warning"),
  ];
}

function explanation(queue) {
  if (queue.paused) return "This queue is paused. It takes messages and hands none out.";
  if (!queue.ready || queue.dead_letters) return null;
  if (!queue.consumers) return "Messages are waiting because nothing is subscribed to this queue.";
  if (queue.rate_limited) return "Messages are waiting because this queue is held to its max_rate.";
  if (queue.ack_rate || queue.oldest_age < 10) return null;
  return queue.pending
    ? "Consumers hold messages and have acknowledged none lately. See what they hold under Pending."
    : "Consumers are subscribed and are taking nothing. Their selectors may not match what is waiting.";
}

export function diagnosis(queue) {
  const text = explanation(queue);
  return text && h("p", { class: "problem mild" }, text);
}
