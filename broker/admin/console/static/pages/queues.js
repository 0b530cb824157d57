import { labelOf, linkTo, pageOf } from "../addresses.js";
import { change, queuePath } from "../api.js";
import { DEPTH, RATES, sparkline } from "../chart.js";
import { ask } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { count, duration, rate } from "../format.js";
import { listing } from "../listing.js";
import { statusBadges } from "../queue-status.js";
import { record, samplesOf } from "../samples.js";
import { nothingToSee, unlessManager } from "../session.js";
import { column, numeric, sortable, table } from "../table.js";
import { changeButton, facts, heading } from "../widgets.js";

const figure = (title, name, format) => sortable(name, numeric(title, (queue) => queue[name], format));

const COLUMNS = [
  sortable("name", column("Queue", (queue) => [linkTo(queue.address), statusBadges(queue)], "wide")),
  figure("Ready", "ready"),
  column("Depth", (queue) => sparkline(samplesOf(queue.address), DEPTH), "trend"),
  figure("Pending", "pending"),
  figure("Delayed", "delayed"),
  figure("Consumers", "consumers"),
  figure("In / s", "enqueue_rate", rate),
  figure("Acked / s", "ack_rate", rate),
  column("Rates", (queue) => sparkline(samplesOf(queue.address), RATES), "trend"),
  figure("Oldest", "oldest_age", duration),
  figure("Held", "oldest_pending", duration),
];

/** Of all the queues that match, on every page. They come in the same answer as the rows. */
function totals({ total, sums }) {
  const pairs = [
    ["Queues", count(total)],
    ["Ready", count(sums.ready)],
    ["Pending", count(sums.pending)],
    ["Delayed", count(sums.delayed)],
    ["Consumers", count(sums.consumers)],
    ["In / s", rate(sums.enqueue_rate)],
    ["Acked / s", rate(sums.ack_rate)],
  ];
  return facts(pairs, "card facts strip");
}

function create(visit) {
  return ask("New queue", "A queue made here stays, however long it is empty.", { label: "Name", verb: "Create" }, async (name) => {
    const { address, existed } = await change("PUT", queuePath(name));
    visit.goTo(pageOf(address));
    return existed ? `${labelOf(address)} existed already, and now stays however long it is empty` : `Created ${labelOf(address)}`;
  });
}

export function queuesPage(visit) {
  const sums = h("div");

  function choose(values) {
    visit.remember(values);
    list.restart();
  }

  const order = {
    current: () => COLUMNS.find(({ sort }) => sort === visit.recall("sort"))?.sort ?? "ready",
    choose: (sort) => choose({ sort }),
  };
  const troubled = h("input", {
    type: "checkbox",
    checked: visit.recall("attention") === "true",
    onchange: () => choose({ attention: troubled.checked ? "true" : null }),
  });
  const rows = table(COLUMNS, (queue) => queue.name, order);
  let shown = [];
  const list = listing(visit, {
    path: "queues",
    noun: "queues",
    rows,
    parameters: () => ({ sort: order.current(), attention: troubled.checked }),
    tools: h("label", { class: "check" }, troubled, "Only those that need attention"),
    seen(page) {
      shown = page.items;
      record(shown, () => shown.length && rows.show(shown));
      fill(sums, totals(page));
    },
    nothing: () =>
      troubled.checked
        ? nothingToSee("queues in trouble", "No queue needs attention")
        : nothingToSee("queues", "No queues yet", "One appears when a client uses it. ", h("a", { href: "#/send" }, "Send to one")),
  });
  return [heading("Queues", null, changeButton("New queue", unlessManager(), () => create(visit))), sums, list.element];
}
