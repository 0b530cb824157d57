// What the forms that write a message have in common.

import { h } from "./dom.js";

export const codeBox = (rows, attributes) => h("textarea", { spellcheck: "false", class: "code", rows, ...attributes });

export const encodingChoice = () => h("select", {}, h("option", { value: "text" }, "Text"), h("option", { value: "base64" }, "Base64"));

/** Reads one name:value from each line. */
export function parsedHeaders(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return Object.fromEntries(
    lines.map((line) => {
      const [, name, value] = /^([^:]+):(.*)$/.exec(line) ?? [];
      if (!name) throw new Error(`a header is name:value, and "${line}" is not`);
      return [name.trim(), value.trim()];
    }),
  );
}

/** Returns a warning if the headers say that a text is JSON, and it is not. */
export function jsonWarning({ headers, body, encoding }) {
  const type = Object.entries(headers).find(([name]) => name.toLowerCase() === "content-type")?.[1] ?? "";
  if (encoding !== "text" || !/[/+]json\s*(;|$)/i.test(type)) return null;
  try {
    JSON.parse(body);
    return null;
  } catch (error) {
    return `the content-type is JSON, and the body is not: ${error.message}`;
  }
}
