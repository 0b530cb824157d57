import { get } from "../api.js";
import { bridgeList } from "../bridge-list.js";
import { h } from "../dom.js";
import { since } from "../format.js";
import { poll } from "../poll.js";
import { column, numeric, table } from "../table.js";
import { badge, empty, heading } from "../widgets.js";

const EVERY = 5; // seconds

const ifKnown = (field) => (node) => (node.answering ? node[field] : null);

const COLUMNS = [
  column("Node", (node) => h("code", {}, node.id)),
  column("State", (node) => (node.answering ? badge("answering", "good") : badge("dead or stuck", "bad"))),
  column("Differs from this node in", ({ differs_in }) => differs_in.map((item) => h("div", { class: "behind" }, item)), "long"),
  column("Host", ifKnown("host")),
  column("Version", ifKnown("version")),
  numeric("Process", ifKnown("pid"), String),
  numeric("Connections", ifKnown("connections")),
  numeric("Lost to slow subscribers", ifKnown("lost_to_lag")),
  numeric("Up for", ifKnown("started"), since),
];

export function nodesPage(visit) {
  const rows = table(COLUMNS, (node) => node.id);
  const bridges = bridgeList();
  const { problem } = poll(visit.signal, EVERY, async (signal) => {
    const [nodes, flows] = await Promise.all([get("nodes", {}, signal), get("bridges", {}, signal)]);
    rows.show(nodes.items, empty("No node answered"));
    bridges.show(flows.items);
  });
  return [heading("Nodes", "The broker processes that share this Redis."), problem, rows.element, bridges.element];
}
