import { h } from "../dom.js";
import { duration, hex } from "../format.js";
import { listing } from "../listing.js";
import { column, numeric } from "../table.js";
import { badge, empty, heading } from "../widgets.js";

const percentEncoded = (text) =>
  Array.from(new TextEncoder().encode(text), (octet) => `%${hex(octet, 2).toUpperCase()}`).join("");

/** The API matches the id, in which the client's id and the name are percent-encoded. */
const idGlob = (text) => `*${text.replace(/[^\w .~:@*-]+/g, percentEncoded)}*`;

export function durablesPage(visit) {
  const list = listing(visit, {
    path: "durables",
    noun: "durables",
    globFor: idGlob,
    keyOf: (durable) => durable.id,
    nothing: empty("No durable subscriptions", "Connect with client-id, and subscribe with activemq.subscriptionName."),
    columns: [
      column("Subscription", ({ name, client_id }) => [h("div", { class: "name" }, name), h("small", {}, client_id)]),
      column("Topics", ({ topics, selector }) => [h("div", {}, topics.join(", ")), h("code", {}, selector)]),
      column("State", ({ queue }) => (queue.consumers ? badge("online", "good") : badge("offline"))),
      numeric("Ready", ({ queue }) => queue.ready),
      numeric("Pending", ({ queue }) => queue.pending),
      numeric("Delayed", ({ queue }) => queue.delayed),
      numeric("Oldest", ({ queue }) => queue.oldest_age, duration),
    ],
  });
  const hint = "Subscriptions that keep a topic's messages while their client is away.";
  return [heading("Durables", hint), list.element];
}
