// Lists of messages. Each is a line that opens to show its body and headers.

import { linkTo, traceOf } from "./addresses.js";
import { bodyPreview, bodyView, download } from "./body.js";
import { getPage } from "./api.js";
import { arrange, fill, h } from "./dom.js";
import { bytes, count, moment, sentence } from "./format.js";
import { ago, badge, changeButton, countdown, empty, facts } from "./widgets.js";

export const MOST_BYTES = 32 * 1024; // of each body, to ask the broker for
const MOST_SHOWN = 2 * 2 ** 20; // bytes; a longer body would hang the tab, and can only be downloaded
const SAME_MOMENT = 1000; // ms

/** Fetches the first message that a query finds, with all of its body. */
export async function getWhole(path, query, { size }) {
  const [found] = (await getPage(path, { ...query, most_bytes: size }, 1)).items;
  if (!found) throw new Error("the message is no longer there");
  return found;
}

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

const circumstances = (message) => [isDeadLetter(message) && causeOfDeath(message), message.holder && heldBy(message.holder)];

/** An archived message has only one time. */
const timeSent = ({ sent, enqueued }) => sent ?? enqueued;

/** The body, and if it has been cut short, the means to see or save all of it. */
function bodyPanel(message, whole) {
  const [view, note] = [h("div", {}, bodyView(message)), h("div", { class: "cut" })];
  const problem = h("small", { class: "reason", role: "alert" });
  const withWhole = (use) => () => whole(message).then(use, (error) => fill(problem, sentence(error.message)));
  const saving = changeButton("Download", false, withWhole(download), "small");

  function showAll(all) {
    fill(view, bodyView(all));
    fill(note, h("small", {}, `All ${bytes(all.size)}.`), saving);
    view.firstChild.focus({ preventScroll: true });
  }

  fill(note, message.truncated && [
    h("small", {}, `The ${whole ? `first ${bytes(MOST_BYTES)}` : "start"} of ${bytes(message.size)}.`),
    whole && message.size <= MOST_SHOWN && changeButton("Show whole body", false, withWhole(showAll), "small"),
    whole && saving,
  ]);
  return h("div", {}, h("h3", {}, "Body"), view, note, problem);
}

function contents(message, pick, whole) {
  const about = [["Id", message.id], ["Sent", moment(timeSent(message))]];
  if (message.enqueued - timeSent(message) > SAME_MOMENT) about.push(["Enqueued", moment(message.enqueued)]);
  if (message.due) about.push(["Due", moment(message.due)]);
  const picker = (name, value, label) =>
    h("button", { type: "button", class: "plain link", title: "Filter by this header", onclick: () => pick(name, value) }, label);
  const headers = Object.entries(message.headers)
    .sort(([one], [other]) => one.localeCompare(other))
    .map(([name, value]) => (pick ? [picker(name, value, name), value] : [name, value]));
  return h(
    "div",
    { class: "contents" },
    bodyPanel(message, whole),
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
    h("small", {}, message.due ? ["in ", countdown(message.due)] : [ago(timeSent(message)), " ago"]),
  ];
}

/**
 * Like a table, it has `show(messages, nothing)` and updates its lines in place. `actionsOn(message)` gives a line's
 * buttons, and `describe(message)` what is said beneath it. `pick(name, value)` is called when a header is clicked.
 * `whole(message)`, if there is one, resolves to the message with all of its body. Every line links to its message's trace.
 */
export function messageList({ actionsOn, describe = circumstances, pick, whole, keyOf = (message) => message.handle }) {
  const [list, notice] = [h("ul"), h("div", {}, empty("Loading…"))];
  let lines = new Map();

  function newLine() {
    const line = { summary: h("summary"), actions: h("div", { class: "actions" }), story: h("p", { class: "cause" }) };
    const inside = h("div");
    const details = h("details", { ontoggle: () => fill(inside, details.open && contents(line.message, pick, whole)) }, line.summary, inside);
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
      fill(line.actions, actionsOn(message), h("a", { class: "button small", href: traceOf(message.id) }, "Trace"));
      fill(line.story, describe(message));
      lines.set(key, line);
    }
    arrange(list, [...lines.values()].map((line) => line.element));
    fill(notice, !messages.length && nothing);
  }

  return { element: h("div", { class: "card" }, list, notice), show, isOpen: () => Boolean(list.querySelector("[open]")) };
}
