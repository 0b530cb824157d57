import { isWildcard, linkTo, literalGlob } from "../addresses.js";
import { get } from "../api.js";
import { trendCharts } from "../chart.js";
import { fill, h } from "../dom.js";
import { count } from "../format.js";
import { listing } from "../listing.js";
import { liveView } from "../live.js";
import { holderLink } from "../message.js";
import { poll } from "../poll.js";
import { statusBadges } from "../queue-status.js";
import { nothingToSee } from "../session.js";
import { actions, column, numeric, table } from "../table.js";
import { facts, heading, sendLink } from "../widgets.js";

const EVERY = 2; // seconds
const FIGURES = { Subscribers: "consumers", Published: "enqueued", "Copies made": "dispatched", Waiting: "waiting" };
const KINDS = { live: "Live", durable: "Durable", virtual: "Virtual-topic queue" };

export function topicsPage(visit) {
  const columns = [
    column("Topic", (topic) => linkTo(`/topic/${topic.name}`, topic.name), "wide"),
    ...Object.entries(FIGURES).map(([title, name]) => numeric(title, (topic) => topic[name])),
    actions((topic) => sendLink(`/topic/${topic.name}`, "small")),
  ];
  const list = listing(visit, {
    path: "topics",
    noun: "topics",
    rows: table(columns, (topic) => topic.name),
    nothing: () => nothingToSee("topics", "No topics in use", "A topic is listed while it has subscribers or has lately had messages."),
  });
  const hint = "Each subscriber gets a copy, which may wait in its queue. A wildcard sums what it matches. Totals restart with each node.";
  return [heading("Topics", hint), list.element];
}

function subscriber({ name, client_id, queue }) {
  return queue ? [linkTo(name), statusBadges(queue)] : holderLink({ connection: name, client_id, peer: name });
}

const SUBSCRIBERS = [
  column("Subscriber", subscriber, "wide"),
  column("Kind", ({ kind }) => KINDS[kind]),
  column("Takes", ({ topics, selector }) => [h("div", {}, topics.join(", ")), h("code", {}, selector)], "long"),
  numeric("Ready", ({ queue }) => queue?.ready),
  numeric("Pending", ({ queue }) => queue?.pending),
];

export function topicPage(visit) {
  const { address } = visit;
  const charts = !isWildcard(address) && trendCharts(visit, address); // The trend has no sums for a wildcard.
  const [sums, rows] = [charts ? charts.element : h("div"), table(SUBSCRIBERS, (each) => each.key)];
  const { problem } = poll(visit.signal, EVERY, async (signal) => {
    const [topics, { items }] = await Promise.all([
      get("topics", { glob: literalGlob(address) }, signal),
      get(`topics/${encodeURIComponent(address)}/subscribers`, {}, signal),
    ]);
    const known = topics.items[0] ?? { consumers: items.length, enqueued: 0, dispatched: 0, waiting: 0 };
    const totals = Object.entries(FIGURES).map(([title, name]) => [title, count(known[name])]);
    // The broker has no present rate for a topic, so the chart ends with its latest sample.
    if (charts) charts.show({}, facts(totals));
    else fill(sums, facts(totals, "card facts strip"));
    // One connection can subscribe twice in the same way, so only its place tells a row apart.
    const keyed = items.map((each, index) => ({ ...each, key: `${index} ${each.name}` }));
    rows.show(keyed, nothingToSee("subscribers", "No subscribers", "What is sent to this topic now reaches nobody."));
  });
  return [heading(address, null, sendLink(address)), problem, sums, h("h2", {}, "Subscribers"), rows.element, liveView(visit, address)];
}
