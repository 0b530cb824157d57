// The changes to a queue of any kind, or to its messages. Each question names its target, and counts what it would take.

import { kindOf, labelOf, nounOf, partsOf } from "./addresses.js";
import { change, changeMany, get, queuePath, url } from "./api.js";
import { bodyPreview } from "./body.js";
import { correct } from "./correcting.js";
import { ask, askForTarget, attempt, attemptOnMessages, caution, confirmed, edit, outcomeOf } from "./dialogs.js";
import { h } from "./dom.js";
import { TIMES, isInTheFuture, plural, withOffset } from "./format.js";
import { holderName } from "./message.js";
import { field } from "./widgets.js";

const QUOTED = 60; // characters of a body
const OUTGROWN = 412; // the status when a queue has messages that are newer than its count

/**
 * Counts what a change would take, for its question. The count's extent is noted in `choice`, with which the change
 * then leaves alone whatever has come since.
 */
async function countFor(choice, address, query, signal) {
  const { count, extent } = await get(queuePath(address, "count"), { ...query, extent: true }, signal);
  choice.extent = extent;
  return count;
}

async function waiting(address, signal, choice = {}) {
  return plural(await countFor(choice, address, { state: "ready,delayed" }, signal), "message");
}

export function exportLink(address) {
  return h("a", { class: "button", href: url(queuePath(address, "export")), download: `${partsOf(address)[1]}.jsonl` }, "Export");
}

export function setPaused(address, paused) {
  return attempt(async () => {
    await change("POST", queuePath(address, paused ? "pause" : "resume"));
    return `${paused ? "Paused" : "Resumed"} ${labelOf(address)}`;
  });
}

export async function purge(address) {
  const fate = {
    group: " will be passed over. The stream keeps its entries.",
    stream: " will be gone for good, even those that a group has yet to read.",
  }[kindOf(address)] ?? ", ready or delayed, will be gone for good.";
  const choice = {};
  const consequence = async (signal) => `Its ${await waiting(address, signal, choice)}${fate}`;
  if (await confirmed(`Purge ${labelOf(address)}?`, consequence, "Purge")) {
    await attemptOnMessages(changeMany(queuePath(address, "purge"), choice), "Purged");
  }
}

/** `deleted` is called if it was. */
export async function deleteWhole(address, deleted) {
  const [title, choice] = [`Delete ${labelOf(address)}?`, {}];
  let isOutgrown = false;

  async function consequence(signal) {
    if ((await get(queuePath(address), {}, signal)).is_in_use) {
      throw new Error("it has consumers, so it cannot be deleted; close their connections first, or purge it");
    }
    const [kind, messages] = [kindOf(address), await waiting(address, signal, choice)];
    if (kind === "group") return `The group loses its place, with ${messages} to go. The stream keeps its entries.`;
    return `The ${nounOf(address)}${kind === "stream" ? ", its groups" : ""} and its ${messages} will be gone for good.`;
  }

  const deleteWith = (parameters) =>
    attempt(async () => {
      await change("DELETE", queuePath(address), null, parameters).catch((error) => {
        isOutgrown = error.status === OUTGROWN;
        throw error;
      });
      deleted?.();
      return `Deleted ${labelOf(address)}`;
    });

  if (await confirmed(title, consequence, "Delete")) await deleteWith(choice);
  // A queue that is being sent to would outgrow every count, so the second question is not about a number.
  const growth = async (signal) => `More have come, and it now has ${await waiting(address, signal)}. All that it has by then will go.`;
  if (isOutgrown && (await confirmed(title, growth, "Delete anyway"))) await deleteWith({});
}

export function trim(address) {
  const value = h("input", { required: true, spellcheck: "false" });
  const rule = h(
    "select",
    { onchange: describe },
    h("option", { value: "keep" }, "Keep only the newest"),
    h("option", { value: "before" }, "Drop all before an entry or a time"),
  );
  const [label, hint] = [h("span"), h("span")];

  function describe() {
    const keeps = rule.value === "keep";
    label.textContent = keeps ? "How many to keep" : "Before";
    hint.textContent = keeps ? "A whole number, such as 1000." : `An entry's offset header, or a time. ${TIMES}`;
    value.pattern = keeps ? String.raw`\s*(\d+|\d{1,3}([,. ]\d{3})+)\s*` : ".*\\S.*";
  }

  describe();
  const consequence = async (signal) => `It has ${await waiting(address, signal)}. Those trimmed are gone for good, read or not.`;
  const warning = caution();

  function save() {
    const keeps = rule.value === "keep";
    const isFuture = !keeps && isInTheFuture(value.value);
    if (!warning.isHeeded([isFuture && "that time is in the future, so every entry will go"])) return null;
    const choice = keeps ? { keep: Number(value.value.replace(/\D/g, "")) } : { before: withOffset(value.value) };
    return outcomeOf(changeMany(queuePath(address, "trim"), choice), "Trimmed");
  }

  const fields = [field("Rule", rule), field(label, value, hint), warning.element];
  return edit(`Trim ${address}?`, consequence, fields, save, "Trim", "primary danger");
}

export function rewind(address) {
  const consequence = "The group will read on from there, and forgets the entries that it was to retry.";
  const hint = `first, last, next, an entry's offset header, or a time. ${TIMES}`;
  const warn = (to) => isInTheFuture(to) && "that time is in the future, so the group will skip all that it has yet to read";
  return ask(`Rewind ${address}?`, consequence, { label: "To", verb: "Rewind", hint, warn }, async (to) => {
    const { ready } = await change("POST", queuePath(address, "rewind"), { to: withOffset(to) });
    return `Rewound ${address}, which has ${plural(ready, "message")} to read`;
  });
}

export async function release(address, holder) {
  const { connection } = holder;
  async function consequence(signal) {
    const { items } = await get(queuePath(address, "holders"), {}, signal);
    const held = items.filter((each) => each.connection === connection).reduce((sum, each) => sum + each.count, 0);
    return `${plural(held, "message")} will be delivered again. That consumer gets nothing more until it next answers.`;
  }
  if (!(await confirmed(`Release all that ${holderName(holder)} holds of ${labelOf(address)}?`, consequence, "Release", "primary"))) return;
  await attempt(async () => {
    const { count } = await change("POST", queuePath(address, "release"), { connection });
    return `Released ${plural(count, "message")}`;
  });
}

/** Words to put after "messages". */
export function describeFilter({ selector, contains, origin, reason }) {
  return [
    origin != null && ` from ${labelOf(origin) || "no known origin"}`,
    reason != null && ` (${reason || "no reason given"})`,
    selector && ` matching ${selector}`,
    contains && ` containing “${contains}”`,
  ].filter(Boolean).join("");
}

/** The changes to one message, and to all that fit a filter. `changed` is called after each. */
export function messageChanges(address, changed) {
  const name = labelOf(address);
  const quote = (message) => `${message.id} (“${bodyPreview(message).slice(0, QUOTED)}”)`;

  function carryOut(operation, choice, done) {
    const ifNone = `nothing was ${done.toLowerCase()}: the message has gone, or has nowhere to go`;
    return outcomeOf(changeMany(queuePath(address, operation), choice), done, ifNone).finally(changed);
  }

  const apply = (...terms) => attempt(() => carryOut(...terms));

  const counted = (choice, noun, fate, more) => async (signal) => {
    const count = await countFor(choice, address, { ...choice, ...more }, signal);
    return `${plural(count, noun)} in ${name}${describeFilter(choice)} will ${fate}.`;
  };

  const moveTo = (title, consequence, choice) =>
    askForTarget(title, consequence, { label: "To the queue", verb: "Move" }, (to) => carryOut("move", { ...choice, to }, "Moved"));

  return {
    retry: (message) => apply("retry", { id: message.handle }, "Retried"),

    move: (message) =>
      moveTo(`Move a message from ${name}?`, `${quote(message)} will go to the back of another queue.`, { id: message.handle }),

    correct: (message, whole) => correct(address, message, whole).then(changed),

    async remove(message) {
      if (await confirmed(`Delete a message from ${name}?`, `${quote(message)} will be gone for good.`, "Delete")) {
        await apply("remove", { id: message.handle }, "Deleted");
      }
    },

    async retryAll(filter) {
      const choice = { ...filter };
      const consequence = counted(choice, "dead letter", "be sent back", { retry: true });
      if (await confirmed(`Retry messages from ${name}?`, consequence, "Retry", "primary")) await apply("retry", choice, "Retried");
    },

    moveAll(filter) {
      const choice = { ...filter };
      return moveTo(`Move messages from ${name}?`, counted(choice, "ready message", "go to the back of another queue"), choice);
    },

    async removeAll(filter, state = "ready") {
      const choice = { ...filter, state };
      const consequence = counted(choice, `${state} message`, "be gone for good");
      if (await confirmed(`Delete messages from ${name}?`, consequence, "Delete")) await apply("remove", choice, "Deleted");
    },
  };
}
