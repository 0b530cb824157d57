import { globAround, linkTo } from "../addresses.js";
import { h } from "../dom.js";
import { duration, hex } from "../format.js";
import { listing } from "../listing.js";
import { statusBadges } from "../queue-status.js";
import { nothingToSee } from "../session.js";
import { column, numeric, table } from "../table.js";
import { badge, heading } from "../widgets.js";

const percentEncoded = (text) =>
  Array.from(new TextEncoder().encode(text), (octet) => `%${hex(octet, 2).toUpperCase()}`).join("");

/** The API matches the id, in which the client's id and the name are percent-encoded. */
function idGlob(text) {
  const parts = text.replace(/[^\w .~:@*-]+/g, percentEncoded).split("*");
  return parts.map(globAround).join("");
}

function subject({ name, client_id, queue }) {
  return [h("div", {}, linkTo(queue.address, name), statusBadges(queue)), h("small", {}, client_id)];
}

const COLUMNS = [
  column("Subscription", subject, "wide"),
  column("Topics", ({ topics, selector }) => [h("div", {}, topics.join(", ")), h("code", {}, selector)], "long"),
  column("State", ({ queue }) => (queue.consumers ? badge("online", "good") : badge("offline"))),
  numeric("Ready", ({ queue }) => queue.ready),
  numeric("Pending", ({ queue }) => queue.pending),
  numeric("Delayed", ({ queue }) => queue.delayed),
  numeric("Oldest", ({ queue }) => queue.oldest_age, duration),
];

export function durablesPage(visit) {
  const advice = "Connect with client-id, and subscribe with activemq.subscriptionName.";
  const list = listing(visit, {
    path: "durables",
    noun: "durables",
    filter: { hint: "name or client id", query: (text) => ({ glob: idGlob(text) }) },
    rows: table(COLUMNS, (durable) => durable.id),
    nothing: () => nothingToSee("durable subscriptions", "No durable subscriptions", advice),
  });
  const hint = "Subscriptions that keep a topic's messages while their client is away.";
  return [heading("Durables", hint), list.element];
}
