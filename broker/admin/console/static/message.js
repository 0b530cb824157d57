// Lists of messages. Each is a line that opens to show its body and headers.

import { linkTo } from "./addresses.js";
import { bodyPreview, bodyView } from "./body.js";
import { arrange, fill, h } from "./dom.js";
import { bytes, count, moment, sentence } from "./format.js";
import { ago, badge, countdown, empty, facts } from "./widgets.js";

export const MOST_BYTES = 32 * 1024; // of each body, to ask the broker for

/** An origin alone is not enough, since a virtual topic's copy has one. */
export function isDeadLetter({ headers }) {
  return Boolean(headers["original-destination"] && headers.dlqDeliveryFailureCause);
}

export const holderName = ({ client_id, peer }) => client_id || peer || "another user's connection";

function causeOfDeath({ headers }) {
  const died = Number(headers["dead-lettered-at"]);
  return [
    h("span", {}, "From ", linkTo(headers["original-destination"])),
    h("span", { class: "reason" }, sentence(headers.dlqDeliveryFailureCause)),
    died > 0 && h("span", {}, `Died ${moment(died)}`),
  ];
}

export function holderLink(holder) {
  const href = `#/connections?${new URLSearchParams({ filter: holder.connection })}`;
  return holder.connection ? h("a", { class: "name", href }, holderName(holder)) : holderName(holder);
}

function heldBy(holder) {
  return [
    h("span", {}, "Held by ", holderLink(holder), " for ", ago(Date.now() - 1000 * holder.seconds)),
    holder.client_id && h("span", {}, holder.peer),
    holder.user && h("span", {}, `as ${holder.user}`),
  ];
}

const story = (message) => [isDeadLetter(message) && causeOfDeath(message), message.holder && heldBy(message.holder)];

function contents(message, pick) {
  const about = [["Id", message.id], ["Sent", moment(message.enqueued)]];
  if (message.due) about.push(["Due", moment(message.due)]);
  const picker = (name, value, label) =>
    h("button", { type: "button", class: "plain link", title: "Filter by this header", onclick: () => pick(name, value) }, label);
  const headers = Object.entries(message.headers)
    .sort(([one], [other]) => one.localeCompare(other))
    .map(([name, value]) => (pick ? [picker(name, value, name), value] : [name, value]));
  const cut = `The first ${bytes(MOST_BYTES)} of ${bytes(message.size)}. A queue's export has whole bodies.`;
  return h(
    "div",
    { class: "contents" },
    h("div", {}, h("h3", {}, "Body"), bodyView(message), message.truncated && h("small", {}, cut)),
    h(
      "div",
      {},
      h("h3", {}, "Message"),
      facts(about, "headers"),
      h("h3", {}, "Headers", pick && h("small", {}, " · click one to filter by it")),
      facts(headers, "headers"),
    ),
  );
}

function summary(message) {
  return [
    h("code", {}, bodyPreview(message)),
    message.deliveries > 0 && badge(`failed ${count(message.deliveries)}×`, "warning"),
    h("small", { class: "size" }, bytes(message.size)),
    h("small", {}, message.due ? ["in ", countdown(message.due)] : [ago(message.enqueued), " ago"]),
  ];
}

/**
 * Like a table, it has `show(messages, nothing)` and updates its lines in place. `actionsOn(message)` gives a line's
 * buttons, and `describe(message)` what is said beneath it. `pick(name, value)` is called when a header is clicked.
 */
export function messageList({ actionsOn, describe = story, pick, keyOf = (message) => message.handle }) {
  const [list, notice] = [h("ul"), h("div", {}, empty("Loading…"))];
  let lines = new Map();

  function newLine() {
    const line = { summary: h("summary"), actions: h("div", { class: "actions" }), story: h("p", { class: "cause" }) };
    const inside = h("div");
    const details = h("details", { ontoggle: () => fill(inside, details.open && contents(line.message, pick)) }, line.summary, inside);
    line.element = h("li", { class: "message" }, details, line.story, line.actions);
    return line;
  }

  function show(messages, nothing) {
    const earlier = lines;
    lines = new Map();
    for (const message of messages) {
      let key = keyOf(message);
      while (lines.has(key)) key += "+"; // messages that are alike in every way share a handle
      const line = Object.assign(earlier.get(key) ?? newLine(), { message });
      fill(line.summary, summary(message));
      fill(line.actions, actionsOn(message));
      fill(line.story, describe(message));
      lines.set(key, line);
    }
    arrange(list, [...lines.values()].map((line) => line.element));
    fill(notice, !messages.length && nothing);
  }

  return { element: h("div", { class: "card" }, list, notice), show, isOpen: () => Boolean(list.querySelector("[open]")) };
}
