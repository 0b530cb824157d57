import { get } from "../api.js";
import { bridgeList } from "../bridge-list.js";
import { fill, h } from "../dom.js";
import { bytes, plural, sentence, since } from "../format.js";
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

const TONES = { primary: "good", replica: "good", joining: "warning", unreachable: "bad" };

const troubleOf = ({ trouble, has_sentinel }) => trouble || (has_sentinel ? "" : "its sentinel does not answer");

const MEMBER_COLUMNS = [
  column("Member", ({ name, is_this_one }) => [h("code", {}, name), is_this_one && h("small", {}, " this one")]),
  column("Role", ({ role }) => badge(role, TONES[role])),
  numeric("Behind by", (member) => member.lag, bytes),
  column("Trouble", (member) => sentence(troubleOf(member)), "long"),
];

function outlook(canSurvive) {
  if (canSurvive < 0) return badge("The broker is stopped until most members are back.", "bad");
  if (canSurvive === 0) return badge("One more failure would stop the broker.", "warning");
  return badge(`The broker can survive the loss of ${plural(canSurvive, "more member")}.`, "good");
}

/** Shows the members, if there are any. It polls by itself, since nodes cannot be listed while there is no primary. */
function membersSection(visit) {
  const rows = table(MEMBER_COLUMNS, (member) => member.name);
  const summary = h("p");
  const element = h("div", { hidden: true }, h("h2", {}, "Members"), summary, rows.element, h("h2", {}, "Processes"));
  async function load(signal) {
    const { items, can_survive } = await get("members", {}, signal);
    element.hidden = !items.length;
    fill(summary, items.length > 0 && outlook(can_survive));
    rows.show(items);
  }
  poll(visit.signal, EVERY, load);
  return element;
}

export function nodesPage(visit) {
  const rows = table(COLUMNS, (node) => node.id);
  const bridges = bridgeList();
  const { problem } = poll(visit.signal, EVERY, async (signal) => {
    const [nodes, flows] = await Promise.all([get("nodes", {}, signal), get("bridges", {}, signal)]);
    rows.show(nodes.items, empty("No node answered"));
    bridges.show(flows.items);
  });
  const title = heading("Nodes", "The broker processes that share this Redis.");
  return [title, problem, membersSection(visit), rows.element, bridges.element];
}
