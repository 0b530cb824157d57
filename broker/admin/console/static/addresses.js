// An address names a destination of any kind, as in /queue/orders or /group/audit/billing.

import { h } from "./dom.js";

const NOUNS = { durable: "durable subscription" };

/** Its kind and its name. Both are undefined if it is not an address that has a page. */
export const partsOf = (address) => /^\/(queue|durable|group|stream|topic)\/(.+)$/s.exec(address)?.slice(1) ?? [];

export const kindOf = (address) => partsOf(address)[0];
export const isWildcard = (address) => /[/.][*>#](\.|$)/.test(address);
export const nounOf = (address) => NOUNS[kindOf(address)] ?? kindOf(address);

/** A durable subscription's id is the way in which it was made, and then its client's id and its name, or a name first. */
function durableLabel(id) {
  try {
    const [spelling, first, second] = id.split("/").map(decodeURIComponent);
    return (spelling === "client" ? second && `${second} of ${first}` : first) || id;
  } catch {
    return id; // typed by hand, with a bare %
  }
}

/** A queue goes by its bare name, and a durable subscription by the names that its client gave. */
export const labelOf = (address) => (kindOf(address) === "durable" ? durableLabel(partsOf(address)[1]) : address.replace(/^\/queue\//, ""));

export function pageOf(address, parameters) {
  const [kind, name] = partsOf(address);
  return `#/${kind}s/${encodeURIComponent(name)}${parameters ? `?${new URLSearchParams(parameters)}` : ""}`;
}

export function linkTo(address, label = labelOf(address), parameters = null) {
  return kindOf(address) ? h("a", { class: "name", href: pageOf(address, parameters) }, label) : label;
}

/** The page that tells the stories of the messages with this id, correlation id or key. */
export const traceOf = (id) => `#/trace?${new URLSearchParams({ id })}`;

/** The glob that matches only this text. */
export const literalGlob = (text) => text.replace(/[*?[]/g, "[$&]");

/** The glob that matches any name with this text in it, in capitals or not. */
export function globAround(text) {
  const eitherCase = (letter) => `[${letter}${letter.toLowerCase()}${letter.toUpperCase()}]`;
  return `*${literalGlob(text).replace(/\p{L}/gu, eitherCase)}*`;
}
