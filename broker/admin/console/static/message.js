// One message: a line that opens to show its body and headers.

import { bodyPreview, bodyView } from "./body.js";
import { h } from "./dom.js";
import { bytes, count, moment, sentence, since, until } from "./format.js";
import { badge, facts, queueLink } from "./widgets.js";

export const MOST_BYTES = 32 * 1024; // of each body, to ask the broker for

/** An origin alone is not enough, since a virtual topic's copy has one. */
export function isDeadLetter({ headers }) {
  return Boolean(headers["original-destination"] && headers.dlqDeliveryFailureCause);
}

function causeOfDeath(message) {
  if (!isDeadLetter(message)) return null;
  const { "original-destination": origin, dlqDeliveryFailureCause: reason } = message.headers;
  const from = origin.startsWith("/queue/") ? queueLink(origin.slice("/queue/".length)) : origin;
  return h("p", { class: "cause" }, h("span", {}, "From ", from), h("span", { class: "reason" }, sentence(reason)));
}

function contents(message) {
  const about = [["Id", message.id], ["Sent", moment(message.enqueued)]];
  if (message.due) about.push(["Due", moment(message.due)]);
  const headers = Object.entries(message.headers).sort(([one], [other]) => one.localeCompare(other));
  const cut = `The first ${bytes(MOST_BYTES)} of ${bytes(message.size)}. A queue's export has whole bodies.`;
  return h(
    "div",
    { class: "contents" },
    h("div", {}, h("h3", {}, "Body"), bodyView(message), message.truncated && h("small", {}, cut)),
    h("div", {}, h("h3", {}, "Message"), facts(about, "headers"), h("h3", {}, "Headers"), facts(headers, "headers")),
  );
}

export function messageItem(message, ...actions) {
  const summary = h(
    "summary",
    {},
    h("code", {}, bodyPreview(message)),
    message.deliveries > 0 && badge(`failed ${count(message.deliveries)}×`, "warning"),
    h("small", {}, bytes(message.size)),
    h("small", {}, message.due ? `in ${until(message.due)}` : `${since(message.enqueued)} ago`),
  );
  const details = h("details", {}, summary);
  details.addEventListener("toggle", () => details.append(contents(message)), { once: true });
  return h("li", { class: "message" }, details, h("div", { class: "actions" }, actions), causeOfDeath(message));
}
