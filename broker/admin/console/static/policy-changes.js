// The changes to stored policies. The broker refuses one that would drop messages until the user has agreed to that.

import { change } from "./api.js";
import { attempt, confirmed, edit } from "./dialogs.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { field } from "./widgets.js";

const NEEDS_CONSENT = 412;

// These are the rules that the form offers, each with an example of its value.
const EXAMPLES = {
  max_rate: "50/s, or 600/m",
  max_length: "10000",
  max_bytes: "500MB",
  budget: "2GB, for all the queues that match together",
  overflow: "reject, drop-oldest or dead-letter",
  max_message_size: "1MiB",
  message_ttl: "7d",
  expire_after: "12h",
  expired: "dead-letter or drop",
  ack_timeout: "5m",
  redelivery_delay: "30s",
  backoff: "2",
  max_redelivery_delay: "10m",
  max_redeliveries: "6, or -1 for no limit",
  max_deliveries: "10",
  dead_letter_queue: "DLQ.<name>",
  group_prefetch: "1",
  priority: "true or false",
  format: "envelope or raw",
  max_lag: "64MiB",
  on_lag: "close or drop-oldest",
  trace: "all, off, or sampled to record all but a flood",
};

const pathOf = (match) => `policies/${encodeURIComponent(match)}`;

/** Makes a change with `send(may_drop)`. Resolves to false if it would drop messages, and the user will not have that. */
async function withConsent(send) {
  try {
    await send(false);
  } catch (error) {
    if (error.status !== NEEDS_CONSENT) throw error;
    if (!(await confirmed("Lose stored messages?", `${sentence(error.message)}.`, "Go ahead"))) return false;
    await send(true);
  }
  return true;
}

const setRules = (match, rules) => withConsent((may_drop) => change("PUT", pathOf(match), { rules, may_drop }));

/** Asks for a rule and its value, and for a pattern if none is given. `names` are the rules to choose from. */
export function setRule({ match, name, value, names = Object.keys(EXAMPLES) }) {
  const box = (text) => h("input", { required: true, spellcheck: "false", autocapitalize: "none", value: text });
  const [pattern, input, hint] = [box(match), box(value), h("span")];
  const offered = Object.keys(EXAMPLES).filter((each) => names.includes(each));
  const rule = h("select", { onchange: describe }, offered.map((each) => h("option", { selected: each === name }, each)));

  function describe() {
    hint.textContent = `Such as ${EXAMPLES[rule.value]}.`;
  }

  async function save() {
    const target = pattern.value.trim();
    return (await setRules(target, { [rule.value]: input.value.trim() })) && `Set ${rule.value} for ${target}`;
  }

  describe();
  const fields = [
    !match && field("Pattern", pattern, "Such as /queue/orders.> or /topic/prices.*"),
    field("Rule", rule),
    field("Value", input, hint),
  ];
  return edit(match ? `Set a rule for ${match}` : "New policy", "It will hold at every node at once.", fields, save);
}

const outcome = (isDone, text) => (isDone ? text : "Nothing was changed");

export function liftRule(match, name) {
  return attempt(async () => outcome(await setRules(match, { [name]: null }), `Lifted ${name} for ${match}`));
}

export async function removePolicy(match) {
  const consequence = "Its rules stop holding at every node. Those of wider patterns, or the defaults, take their place.";
  if (!(await confirmed(`Remove the policy for ${match}?`, consequence, "Remove"))) return;
  const remove = (may_drop) => change("DELETE", pathOf(match), null, { may_drop });
  await attempt(async () => outcome(await withConsent(remove), `Removed the policy for ${match}`));
}
