import { h } from "../dom.js";
import { listing } from "../listing.js";
import { actions, column, numeric } from "../table.js";
import { empty, heading, sendLink } from "../widgets.js";

export function topicsPage(visit) {
  const list = listing(visit, {
    path: "topics",
    noun: "topics",
    keyOf: (topic) => topic.name,
    nothing: empty("No topics in use", "A topic is listed while it has subscribers or has lately had messages."),
    columns: [
      column("Topic", (topic) => h("span", { class: "name" }, topic.name), "wide"),
      numeric("Subscribers", (topic) => topic.consumers),
      numeric("Published", (topic) => topic.enqueued),
      numeric("Delivered", (topic) => topic.dispatched),
      actions((topic) => sendLink(`/topic/${topic.name}`, "small")),
    ],
  });
  return [heading("Topics", "Each subscriber gets a copy. Totals restart with each node."), list.element];
}
