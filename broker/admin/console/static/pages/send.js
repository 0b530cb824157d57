import { linkTo, traceOf } from "../addresses.js";
import { change } from "../api.js";
import { codeBox, encodingChoice, jsonWarning, parsedHeaders } from "../composing.js";
import { caution } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { moment, plural, sentence } from "../format.js";
import { targetNote } from "../target.js";
import { field, heading, submitButton, whileBusy } from "../widgets.js";

/** A link if `destination` is plainly one queue. The broker reads the other spellings. */
function linked(destination) {
  const name = /^(?:\/queue\/|(?!\/|\w+:\/\/))([^,?]+)$/.exec(destination)?.[1];
  return name ? linkTo(`/queue/${name}`) : destination;
}

function report(destination, { id, receipt }, isNew) {
  const { duplicate, matched, rejected } = receipt;
  const warning = (text) => h("p", { class: "problem mild" }, text);
  if (duplicate) return warning("Not sent again: the broker has already had a message with this dedupe id");
  if (rejected) return warning(`${plural(Number(rejected), "matching queue")} had no room, and got no copy`);
  if (matched === "0") return warning(`No queue matches ${destination}`);
  const where = matched ? plural(Number(matched), "queue") : linked(destination);
  const trace = id && [" · ", h("a", { href: traceOf(id) }, "Trace it")];
  return h("p", { class: "problem none" }, "Sent to ", where, isNew && ", which is new,", ` at ${moment(Date.now())}`, trace);
}

export function sendPage(visit) {
  const preset = visit.recall("destination");
  const destination = h("input", { spellcheck: "false", class: "code", required: true, placeholder: "/queue/orders", value: preset });
  const headers = codeBox(3, { placeholder: "content-type:application/json" });
  const [body, encoding, warning] = [codeBox(10), encodingChoice(), caution()];
  const outcome = h("div", { role: "status" });
  const note = targetNote(destination);
  const submit = submitButton("Send", { class: "primary" });

  const send = whileBusy(submit, "Sending…", async () => {
    const to = destination.value.trim();
    fill(outcome);
    visit.remember({ destination: to });
    try {
      const message = { body: body.value, encoding: encoding.value, headers: parsedHeaders(headers.value) };
      if (!warning.isHeeded([jsonWarning(message)])) return;
      const isNew = await note.check();
      const answer = await change("POST", "send", { destination: to, ...message });
      note.forget();
      warning.isHeeded([]);
      fill(outcome, report(to, answer, isNew));
    } catch (error) {
      fill(outcome, h("p", { class: "problem" }, sentence(error.message)));
    }
  });

  const form = h(
    "form",
    { class: "card form", onsubmit: send },
    field("Destination", destination, "/queue/, /topic/ or /stream/ and a name. A bare name is a queue."),
    note.element,
    field("Headers", headers, "One name:value on each line, such as priority:7 or AMQ_SCHEDULED_DELAY:60000."),
    field("Body", body),
    field("Encoding", encoding, "Base64 is decoded before sending, for binary messages."),
    warning.element,
    h("div", { class: "actions" }, submit),
    outcome,
  );
  return [heading("Send a message"), form];
}
