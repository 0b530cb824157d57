// Connections on all nodes, or only those that consume from one queue.

import { change } from "./api.js";
import { attempt, confirmed } from "./dialogs.js";
import { h } from "./dom.js";
import { bytes, count, since } from "./format.js";
import { listing } from "./listing.js";
import { unlessAdmin } from "./session.js";
import { actions, column, numeric, table } from "./table.js";
import { badge, changeButton, number } from "./widgets.js";

const MOST_SUBSCRIPTIONS = 5;

function client({ client_id, peer, user }) {
  if (!peer) return h("div", { class: "name faint" }, "Another user’s client");
  const details = [client_id && peer, user && `as ${user}`].filter(Boolean).join(" ");
  return [h("div", { class: "name" }, client_id || peer), h("small", {}, details)];
}

function subscription({ destinations, ack, prefetch, selector, unacked, draining, stalled }) {
  const terms = ack === "auto" ? "auto ack" : `${ack} · holds ${count(unacked)} of ${count(prefetch)}`;
  return h(
    "div",
    { class: "subscription" },
    h("span", {}, destinations.join(", ")),
    h("small", {}, terms),
    selector && h("code", {}, selector),
    draining && badge("draining"),
    stalled && [badge("stalled", "bad"), h("small", {}, "Its messages were taken back, and it gets none until it answers.")],
    ack !== "auto" && prefetch > 0 && unacked >= prefetch && badge("prefetch full", "warning"),
  );
}

function subscriptions(connection, isOfOneQueue) {
  const shown = connection.subscriptions.slice(0, MOST_SUBSCRIPTIONS);
  const others = (isOfOneQueue ? connection.subscriptions.length : connection.subscription_count) - shown.length;
  if (!shown.length) return number(null);
  return [shown.map(subscription), others > 0 && h("small", {}, `and ${count(others)} more`)];
}

/** `options` are those of a listing. With no filter box, the list is of one queue's consumers. */
export function connectionList(visit, options) {
  async function close({ id, client_id, peer }) {
    const consequence = `The client at ${peer} is disconnected, and what it has not acknowledged is delivered again.`;
    if (!(await confirmed(`Close the connection of ${client_id || peer}?`, consequence, "Close connection"))) return;
    await attempt(() => change("DELETE", `connections/${encodeURIComponent(id)}`).then(() => "Closed the connection"));
    list.refresh();
  }

  const columns = [
    column("Client", client, "client"),
    column("Subscriptions", (connection) => subscriptions(connection, !options.noun), "long"),
    column("Node", (connection) => h("code", {}, connection.node), "unbroken"),
    numeric("Memory", (connection) => (connection.peer ? connection.memory : null), bytes),
    numeric("Open for", (connection) => connection.opened, since),
    actions((connection) => changeButton("Close", unlessAdmin(), () => close(connection), "small danger")),
  ];
  const list = listing(visit, { path: "connections", rows: table(columns, (connection) => connection.id), ...options });
  return list.element;
}
