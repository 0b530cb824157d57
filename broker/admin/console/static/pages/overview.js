// The front page: the broker's totals, and what needs attention.

import { linkTo } from "../addresses.js";
import { get } from "../api.js";
import { trendCharts } from "../chart.js";
import { fill, h } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { poll } from "../poll.js";
import { explanation, statusBadges } from "../queue-status.js";
import { user } from "../session.js";
import { column, numeric, table } from "../table.js";
import { empty, facts, heading } from "../widgets.js";

const EVERY = 2; // seconds
const MOST_SHOWN = 50;

/** The link leads to where the trouble can be mended. */
function subject(queue) {
  const isHeld = ["held_too_long", "prefetched"].some((name) => queue.attention.includes(name));
  const link = linkTo(queue.address, undefined, isHeld && { state: "pending" });
  if (queue.attention.includes("dead_letters")) link.href = `#/dead-letters?${new URLSearchParams({ open: queue.name })}`;
  return [h("div", {}, link, statusBadges(queue)), h("small", {}, explanation(queue))];
}

const COLUMNS = [
  column("Destination", subject, "wide"),
  numeric("Ready", (queue) => queue.ready),
  numeric("Pending", (queue) => queue.pending),
  numeric("Consumers", (queue) => queue.consumers),
  numeric("Oldest", (queue) => queue.oldest_age, duration),
];

function summary(overview) {
  const { redis_memory: used, redis_max_memory: most } = overview;
  return facts([
    ["Queues", h("a", { href: "#/queues" }, count(overview.queues))],
    ["Consumers", count(overview.consumers)],
    ["Redis", [bytes(used), most > 0 && h("small", {}, ` ${Math.round((100 * used) / most)}%`)]],
    ["Pending", count(overview.pending)],
    ["Delayed", count(overview.delayed)],
    ["Dead-lettered", count(overview.totals.dead_lettered + overview.totals.expired_to_dead_letters)],
  ]);
}

function allWell(warnings) {
  const subject = !user.monitor ? "Nothing that you may read" : warnings.length ? "No destination" : "Nothing";
  return empty(`${subject} needs attention`, "No backlog is growing, stuck or unread, and there are no dead letters.");
}

export function overviewPage(visit) {
  const [charts, more] = [trendCharts(visit), h("div")];
  const rows = table(COLUMNS, (queue) => queue.address);
  const { problem } = poll(visit.signal, EVERY, async (signal) => {
    const [overview, { warnings, items, total }] = await Promise.all([
      get("overview", {}, signal),
      get("attention", { limit: MOST_SHOWN }, signal),
    ]);
    const rest = h("a", { href: "#/queues?attention=true" }, "See all such queues");
    charts.show(overview, summary(overview));
    rows.show(items, allWell(warnings));
    fill(more, total > items.length && h("p", { class: "more" }, `The ${items.length} most urgent of ${count(total)}. `, rest));
  });
  const hint = !user.monitor && "Of the queues that you may read.";
  return [heading("Overview", hint), problem, charts.element, h("h2", {}, "Needs attention"), rows.element, more];
}
