import { change, get, queuePath } from "../api.js";
import { DEPTH, RATES, chartCards, sparkline } from "../chart.js";
import { ask, attempt } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { bytes, count, duration, rate } from "../format.js";
import { listing } from "../listing.js";
import { poll } from "../poll.js";
import { statusBadges } from "../queue-status.js";
import { WHOLE_BROKER, record, samplesOf } from "../samples.js";
import { column, numeric } from "../table.js";
import { changeButton, empty, facts, heading, queueAddress, queueLink } from "../widgets.js";

const OVERVIEW_EVERY = 5; // seconds at the least: it reads every queue

const COLUMNS = [
  column("Queue", (queue) => [queueLink(queue.name), statusBadges(queue)], "wide"),
  numeric("Ready", (queue) => queue.ready),
  column("Depth", (queue) => sparkline(samplesOf(queue.name), DEPTH), "trend"),
  numeric("Pending", (queue) => queue.pending),
  numeric("Delayed", (queue) => queue.delayed),
  numeric("Consumers", (queue) => queue.consumers),
  numeric("In / s", (queue) => queue.enqueue_rate, rate),
  numeric("Acked / s", (queue) => queue.ack_rate, rate),
  column("Rates", (queue) => sparkline(samplesOf(queue.name), RATES), "trend"),
  numeric("Oldest", (queue) => queue.oldest_age, duration),
];

function summary(overview) {
  const { redis_memory: used, redis_max_memory: most } = overview;
  const filling = "Redis is over 60% full, and will refuse sends to its largest destinations first.";
  return [
    most > 0 && used > 0.6 * most && h("p", { class: "problem mild" }, filling),
    chartCards(record(WHOLE_BROKER, overview)),
    facts([
      ["Queues", count(overview.queues)],
      ["Consumers", count(overview.consumers)],
      ["Redis", [bytes(used), most > 0 && h("small", {}, ` ${Math.round((100 * used) / most)}%`)]],
      ["Pending", count(overview.pending)],
      ["Delayed", count(overview.delayed)],
      ["Dead-lettered", count(overview.totals.dead_lettered)],
    ]),
  ];
}

async function create(visit) {
  const name = await ask("New queue", "A queue made here stays, however long it is empty.", "Name", "Create");
  if (!name) return;
  await attempt(async () => {
    const bare = name.replace(/^\/queue\//, "");
    await change("PUT", queuePath(bare));
    visit.goTo(queueAddress(bare));
    return `Created ${bare}`;
  });
}

export function queuesPage(visit) {
  const cards = h("div", { class: "cards" });
  const { problem } = poll(visit.signal, OVERVIEW_EVERY, async (signal) => {
    fill(cards, summary(await get("overview", {}, signal)));
  });
  const list = listing(visit, {
    path: "queues",
    noun: "queues",
    columns: COLUMNS,
    keyOf: (queue) => queue.name,
    seen: (queue) => record(queue.name, queue),
    nothing: empty("No queues yet", "One appears when a client uses it. ", h("a", { href: "#/send" }, "Send to one")),
  });
  return [heading("Queues", null, changeButton("New queue", () => create(visit))), problem, cards, list.element];
}
