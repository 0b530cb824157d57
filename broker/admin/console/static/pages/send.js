import { change } from "../api.js";
import { fill, h } from "../dom.js";
import { moment, sentence } from "../format.js";
import { field, heading, queueLink, submitButton } from "../widgets.js";

function parsedHeaders(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return Object.fromEntries(
    lines.map((line) => {
      const [, name, value] = /^([^:]+):(.*)$/.exec(line) ?? [];
      if (!name) throw new Error(`a header is name:value, and "${line}" is not`);
      return [name.trim(), value.trim()];
    }),
  );
}

export function sendPage(visit) {
  const plain = { spellcheck: "false", class: "code" };
  const preset = visit.parameters.get("destination");
  const destination = h("input", { ...plain, required: true, placeholder: "/queue/orders", value: preset });
  const headers = h("textarea", { ...plain, rows: 3, placeholder: "content-type:application/json" });
  const body = h("textarea", { ...plain, rows: 10 });
  const encoding = h("select", {}, h("option", { value: "text" }, "Text"), h("option", { value: "base64" }, "Base64"));
  const outcome = h("div", { role: "status" });
  let sending = false;

  async function send(event) {
    event.preventDefault();
    if (sending) return;
    sending = true;
    const typed = destination.value.trim();
    const to = typed.startsWith("/") ? typed : `/queue/${typed}`;
    try {
      const message = { body: body.value, encoding: encoding.value, headers: parsedHeaders(headers.value) };
      await change("POST", "send", { destination: to, ...message });
      const where = /^\/queue\/[^,]+$/.test(to) ? queueLink(to.slice("/queue/".length)) : to;
      fill(outcome, h("p", { class: "problem none" }, "Sent to ", where, ` on ${moment(Date.now())}`));
    } catch (error) {
      fill(outcome, h("p", { class: "problem" }, sentence(error.message)));
    } finally {
      sending = false;
    }
  }

  const form = h(
    "form",
    { class: "card form", onsubmit: send },
    field("Destination", destination, "/queue/, /topic/ or /stream/ and a name. A bare name is a queue."),
    field("Headers", headers, "One name:value on each line, such as priority:7 or AMQ_SCHEDULED_DELAY:60000."),
    field("Body", body),
    field("Encoding", encoding, "Base64 is decoded before sending, for binary messages."),
    h("div", { class: "actions" }, submitButton("Send", { class: "primary" })),
    outcome,
  );
  return [heading("Send a message"), form];
}
