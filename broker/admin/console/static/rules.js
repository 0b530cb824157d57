// The panel that shows the rules in force for a queue or stream, and where each comes from. An admin sets and lifts them here.

import { get, queuePath } from "./api.js";
import { fill, h } from "./dom.js";
import { liftRule, setRule } from "./policy-changes.js";
import { unlessAdmin } from "./session.js";
import { actions, column, table } from "./table.js";
import { button, changeButton } from "./widgets.js";

const SOURCES = { default: "Default", declared: "Declared by a client", config: "Config file", stored: "Stored policy" };
const READERS = { durable: "durable subscriptions", group: "groups" };
const NO_DEAD_LETTERS = "This is a dead-letter queue, so it has none of its own. A message that fails here stays here.";

// The rule `trace` is shown even as a default, since it says what can be learnt of the messages.
const isProminent = (rule) => rule.name === "trace";
const isFolded = (rule) => rule.source.kind === "default" && !isProminent(rule);

/**
 * Returns the panel's `element`, and `load(signal)`, which brings it up to date. Defaults are shown on request.
 * `changed` is called after each change.
 */
export function rulesPanel(address, changed) {
  let [rules, match, showsDefaults] = [[], null, false]; // `match` is the pattern of just this destination
  const refusal = () => unlessAdmin() || (!match && "Its rules are set by a policy for its topic, its stream or a wider pattern");
  const set = (terms) => setRule({ match, names: rules.map((rule) => rule.name), ...terms }).then(changed);

  function changesTo(rule) {
    const isOwn = rule.source.kind === "stored" && rule.source.match === match;
    return [
      (isOwn || isProminent(rule)) && changeButton("Change", refusal(), () => set({ name: rule.name, value: rule.text }), "small"),
      isOwn && changeButton("Lift", refusal(), () => liftRule(match, rule.name).then(changed), "small"),
    ];
  }

  const columns = [
    column("Rule", ({ name, only_for }) => [name, only_for && h("small", {}, ` for its ${READERS[only_for]}`)], "wide"),
    column("Value", ({ text }) => text, "long"),
    column("From", ({ source }) => [SOURCES[source.kind] ?? source.kind, source.match && [": ", h("code", {}, source.match)]], "long"),
    actions(changesTo),
  ];
  const rows = table(columns, (rule) => rule.name);
  const [note, toggle] = [h("p", { hidden: true }, NO_DEAD_LETTERS), button("", toggleDefaults, "small")];
  const setting = h("div", { class: "actions" });

  function draw() {
    const shown = showsDefaults ? rules : rules.filter((rule) => !isFolded(rule));
    rows.show(shown);
    toggle.hidden = !rules.some(isFolded);
    const hasOthers = rules.some((rule) => rule.source.kind !== "default");
    fill(toggle, showsDefaults ? "Hide the defaults" : hasOthers ? "Show the defaults too" : "Show the defaults, which all apply");
    fill(setting, changeButton("Set a limit", refusal(), () => set({}), "small"));
  }

  function toggleDefaults() {
    showsDefaults = !showsDefaults;
    draw();
  }

  async function load(signal) {
    const answer = await get(queuePath(address, "policies"), {}, signal);
    [rules, match] = [answer.rules, answer.own_pattern];
    note.hidden = !answer.is_dead_letter_queue;
    draw();
  }

  const controls = h("div", { class: "actions" }, setting, toggle);
  return { element: h("div", { class: "rules" }, h("h2", {}, "Rules"), note, rows.element, controls), load };
}
