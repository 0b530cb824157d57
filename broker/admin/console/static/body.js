// A message's body: JSON indented, binary as a hex dump, and other text as it is.

import { h } from "./dom.js";
import { hex } from "./format.js";

const JSON_TOKEN = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;
const DEEPEST_INDENT = 40; // levels; with no limit, a body of brackets would grow by its square
const HEX_ROW = 16; // bytes
const PREVIEW_LENGTH = 200;
const DOWNLOAD_PATIENCE = 60_000; // ms

function isJson(text) {
  try {
    return typeof JSON.parse(text) === "object";
  } catch {
    return false;
  }
}

/** Works on the text's own tokens. Parsing and printing would round big numbers and drop repeated keys. */
function indented(text) {
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, DEEPEST_INDENT))}`;
  return text.match(JSON_TOKEN).map((token, index, tokens) => {
    if (token === "{" || token === "[") {
      depth += 1;
      return token + newLine();
    }
    if (token === "}" || token === "]") {
      depth -= 1;
      return newLine() + token;
    }
    if (token === ",") return token + newLine();
    if (token === ":") return ": ";
    if (/^[{[]/.test(token)) return token[0] + token.at(-1);
    const kind = tokens[index + 1] === ":" ? "key" : token[0] === '"' ? "string" : "literal";
    return h("span", { class: `json-${kind}` }, token);
  });
}

const hexPairs = (octets) => Array.from(octets, (octet) => hex(octet.charCodeAt(0), 2)).join(" ");

function hexDump(octets) {
  const lines = [];
  for (let start = 0; start < octets.length; start += HEX_ROW) {
    const row = octets.slice(start, start + HEX_ROW);
    lines.push(`${hex(start, 6)}  ${hexPairs(row).padEnd(HEX_ROW * 3)} ${row.replace(/[^ -~]/g, ".")}`);
  }
  return lines.join("\n");
}

/** A string with a character for each byte, or null for text. Valid UTF-8 can still be binary. */
function binary({ body, encoding }) {
  if (encoding === "base64") return atob(body);
  // eslint-disable-next-line no-control-regex -- Control characters are what marks a body as binary.
  if (!/[\0-\x08\x0e-\x1f]/.test(body)) return null;
  return Array.from(new TextEncoder().encode(body), (octet) => String.fromCharCode(octet)).join("");
}

/** Has the browser save a whole body as a file, byte for byte. */
export function download({ id, body, encoding }) {
  const content = encoding === "base64" ? Uint8Array.from(atob(body), (octet) => octet.charCodeAt(0)) : body;
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: id }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_PATIENCE);
}

const absent = ({ size }) => (size > 0 ? "(too large to show here)" : "(empty)");

export function bodyPreview(message) {
  const octets = binary(message);
  return octets ? hexPairs(octets.slice(0, HEX_ROW * 2)) : message.body.slice(0, PREVIEW_LENGTH) || absent(message);
}

export function bodyView(message) {
  const octets = binary(message);
  const content = octets ? hexDump(octets) : isJson(message.body) ? indented(message.body) : message.body;
  return h("pre", { class: octets ? "body hex" : "body", tabindex: 0 }, content || absent(message));
}
