// The Nodes page's list of what the bridges carry. It is hidden if there are none.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { column, numeric, table } from "./table.js";
import { badge } from "./widgets.js";

const TONES = { running: "good", retrying: "bad", stopped: "bad" };

function way({ direction, peer }) {
  return `${direction === "inbound" ? "from" : "to"}\u00a0${peer || "the other broker"}`;
}

const COLUMNS = [
  column("Bridge", (flow) => flow.bridge),
  column("Destination", (flow) => [h("div", {}, h("code", {}, flow.destination)), h("div", {}, way(flow))]),
  column("State", ({ state, cause }) => [badge(state, TONES[state]), cause && h("div", { class: "behind" }, cause)], "long"),
  numeric("Lag", (flow) => flow.lag, duration),
  numeric("Waiting", (flow) => flow.waiting),
  numeric("Carried", (flow) => flow.carried),
  numeric("Left behind", (flow) => flow.left),
  column("Runs on", ({ node }) => node && h("code", {}, node), "number"),
];

export function bridgeList() {
  const rows = table(COLUMNS, (flow) => `${flow.bridge} ${flow.direction} ${flow.destination}`);
  const element = h("section", { hidden: true, "aria-label": "Bridges" }, h("h2", {}, "Bridges"), rows.element);

  function show(flows) {
    element.hidden = !flows.length;
    rows.show(flows);
  }

  return { element, show };
}
