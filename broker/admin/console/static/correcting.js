// The form in which a dead letter is corrected and sent back.

import { labelOf } from "./addresses.js";
import { change, queuePath } from "./api.js";
import { codeBox, encodingChoice, jsonWarning, parsedHeaders } from "./composing.js";
import { caution, edit } from "./dialogs.js";
import { bytes, sentence } from "./format.js";
import { field, toast } from "./widgets.js";

const LARGEST_BODY = 2 ** 20; // bytes; a browser is slow to edit more

// The broker writes these, and refuses a change to them.
const FIXED_HEADERS = new Set([
  ...["message-id", "destination", "timestamp", "expires", "content-length", "offset", "redelivered", "delivery-count"],
  ...["JMSXUserID", "body-lost", "original-destination", "original-queue", "originalExpiration"],
  ...["dlqDeliveryFailureCause", "dead-lettered-at"],
]);

/** A header that would not survive as a line of the form is left out of it, and so stays as it is. */
const isEditable = ([name, value]) => !FIXED_HEADERS.has(name) && /^[^:\s]+$/.test(name) && /^.*$/.test(value);

/** Returns the headers that differ, with null for one that has been removed. */
function changesBetween(before, after) {
  const removed = Object.keys(before).filter((name) => !Object.hasOwn(after, name));
  const set = Object.entries(after).filter(([name, value]) => before[name] !== value);
  return Object.fromEntries([...removed.map((name) => [name, null]), ...set]);
}

/** A text box turns every line end into LF, so a body that has a CR is edited as Base64 unless all of them are in CRLF. */
function editable({ body, encoding }) {
  if (encoding === "base64" || !body.includes("\r")) return { body, encoding, lineEnd: "\n" };
  if (!/[\r\n]/.test(body.replaceAll("\r\n", ""))) return { body, encoding, lineEnd: "\r\n" };
  const octets = Array.from(new TextEncoder().encode(body), (octet) => String.fromCharCode(octet));
  return { body: btoa(octets.join("")), encoding: "base64", lineEnd: "\n" };
}

function showForm(address, message) {
  const [headers, body, encoding, warning] = [codeBox(4), codeBox(10), encodingChoice(), caution()];
  const original = editable(message);
  headers.value = Object.entries(message.headers).filter(isEditable).map((pair) => pair.join(":")).sort().join("\n");
  body.value = original.body;
  encoding.value = original.encoding;
  const before = { headers: parsedHeaders(headers.value), body: body.value };

  async function save() {
    const typed = { headers: parsedHeaders(headers.value), body: body.value, encoding: encoding.value };
    if (!warning.isHeeded([jsonWarning(typed)])) return null;
    const isSameBody = typed.body === before.body && typed.encoding === original.encoding;
    const { to } = await change("POST", queuePath(address, "correct"), {
      id: message.handle,
      headers: changesBetween(before.headers, typed.headers),
      ...(!isSameBody && { body: typed.body.replaceAll("\n", original.lineEnd), encoding: typed.encoding }),
    });
    return `Corrected the message, and sent it back to ${labelOf(to)}`;
  }

  const fields = [
    field("Body", body),
    field("Encoding", encoding),
    field("Headers", headers, "One name:value on each line. Those that the broker sets are not shown."),
    warning.element,
  ];
  const origin = labelOf(message.headers["original-destination"]);
  const consequence = `${message.id} from ${origin} goes back in this form, and leaves ${labelOf(address)} in the same step.`;
  return edit("Correct a dead letter", consequence, fields, save, "Send back");
}

/** `whole(message)` resolves to the message with all of its body, since saving a part would cut it short. */
export async function correct(address, message, whole) {
  try {
    if (message.size > LARGEST_BODY) throw new Error(`a body of over ${bytes(LARGEST_BODY)} needs the command hoofbeat correct`);
    await showForm(address, message.truncated ? await whole(message) : message);
  } catch (error) {
    toast(sentence(error.message), "failed");
  }
}
