// Who is using the console.

import { h } from "./dom.js";
import { empty } from "./widgets.js";

/** The API's description of the session. main.js fills it in before it shows any page. */
export const user = {};

/** For an empty list of `things`. A user who sees only a part of the broker is not told that there are none. */
export function nothingToSee(things, title, ...advice) {
  if (user.monitor) return empty(title, advice);
  const grants = user.read.length ? ["may read ", h("code", {}, user.read.join(", "))] : "has no grant to read";
  return empty(`No ${things} that you may read`, `There may be others, but ${user.name} `, grants, ".");
}
