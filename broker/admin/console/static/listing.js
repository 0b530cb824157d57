// A live table of one of the API's lists. The broker filters and pages it, so its length does not matter.

import { get } from "./api.js";
import { h } from "./dom.js";
import { poll } from "./poll.js";
import { table } from "./table.js";
import { button, empty } from "./widgets.js";

const PAGE_SIZE = 50;
const EVERY = 2; // seconds
const TYPING_PAUSE = 200; // ms

/** Text with a * is a glob already. Other text is part of a name, in which a [ is only a bracket. */
function nameGlob(text) {
  const name = text.replace(/^\/(queue|topic|stream)\//, "");
  return name.includes("*") ? text : `*${name.replaceAll("[", "[[]")}*`;
}

/**
 * `noun` names what the filter box looks for; with none there is no box. `globFor` turns what is typed there
 * into the API's glob. `seen` gets each item fetched.
 */
export function listing(visit, { path, parameters, noun, globFor = nameGlob, columns, keyOf, nothing, seen }) {
  const rows = table(columns, keyOf);
  const filter = h("input", {
    type: "search",
    "aria-label": `Filter ${noun}`,
    placeholder: `Filter ${noun}: part of a name, or a glob such as orders.*`,
    spellcheck: "false",
    value: noun && visit.parameters.get("filter"),
  });
  let cursors = [""]; // where each page starts, up to the one shown
  let following, typing;

  const previous = button("Previous", () => turnTo(cursors.slice(0, -1)));
  const next = button("Next", () => following && turnTo([...cursors, following]));
  const place = h("span");
  const pager = h("div", { class: "pager", hidden: true }, place, previous, next);

  const { refresh, problem } = poll(visit.signal, EVERY, async (signal) => {
    const typed = filter.value.trim();
    const wanted = { ...parameters, glob: typed && globFor(typed), after: cursors.at(-1), limit: PAGE_SIZE };
    const page = await get(path, wanted, signal);
    if (!page.items.length && cursors.length > 1) return turnTo(cursors.slice(0, -1));
    if (seen) page.items.forEach(seen);
    const noMatch = wanted.glob && empty(`No ${noun} match`, "Capitals count, and a glob must match the whole name.");
    rows.show(page.items, noMatch || nothing);
    following = page.next;
    place.textContent = `Page ${cursors.length}`;
    previous.disabled = cursors.length === 1;
    next.disabled = !following;
    pager.hidden = previous.disabled && next.disabled;
  });

  function turnTo(wanted) {
    cursors = wanted.length ? wanted : [""];
    following = null;
    refresh();
  }

  filter.addEventListener("input", () => {
    // Kept in the address, so that Back and a reload return to the same list.
    history.replaceState(null, "", `#/${path}?${new URLSearchParams({ filter: filter.value })}`);
    clearTimeout(typing);
    typing = setTimeout(() => turnTo([""]), TYPING_PAUSE);
  });

  const toolbar = h("div", { class: "toolbar" }, noun && filter, pager);
  return { element: h("section", {}, toolbar, problem, rows.element), refresh };
}
