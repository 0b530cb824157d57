// Entries of the audit log: the table of them, and the panel with a destination's own.

import { kindOf, labelOf } from "./addresses.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { count, moment } from "./format.js";
import { poll } from "./poll.js";
import { isManager } from "./session.js";
import { column, table } from "./table.js";
import { badge, terms } from "./widgets.js";

const EVERY = 10; // seconds
const MOST_IN_A_PANEL = 10;
const TONES = { done: "good", failed: "bad" };

const who = ({ user, address }) => [user || "Anonymous", " ", h("small", {}, address)];
const what = ({ action, target }) => [h("strong", {}, action), " ", h("span", { class: "name" }, kindOf(target) === "durable" ? labelOf(target) : target)];
const spelt = ([name, value]) => [name, typeof value === "number" ? count(value) : String(value)];

const COLUMNS = [
  column("Action", (entry) => [h("div", {}, what(entry)), terms(Object.entries(entry.details).map(spelt))], "wide"),
  column("Outcome", ({ outcome }) => badge(outcome, TONES[outcome] ?? "warning")),
  column("By", who),
  column("When", ({ time }) => moment(time), "unbroken"),
];

export const auditTable = () => table(COLUMNS, (entry) => entry.id);

/** The panel stays hidden while there are no entries that the user may see. It outlives its destination. */
export function auditPanel(visit, address) {
  const rows = auditTable();
  const all = h("p", { class: "more" }, h("a", { href: `#/audit?${new URLSearchParams({ queue: address })}` }, "See all its entries"));
  const element = h("div", { class: "audit", hidden: true }, h("h2", {}, "What was done to it"), rows.element, all);

  async function load(signal) {
    const page = isManager() ? await get("audit", { queue: address, limit: MOST_IN_A_PANEL }, signal) : { items: [] };
    rows.show(page.items);
    element.hidden = !page.items.length;
    all.hidden = !page.next;
  }

  return { element, refresh: poll(visit.signal, EVERY, load, { dated: false }).refresh };
}
