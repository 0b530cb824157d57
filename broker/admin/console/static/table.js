// A table whose rows are updated in place, so that polling does not take the focus away.

import { arrange, fill, h } from "./dom.js";
import { count } from "./format.js";
import { empty, number } from "./widgets.js";

export function column(title, cell, classes = null) {
  return { title, cell, classes };
}

export function numeric(title, value, format = count) {
  return column(title, (item) => number(value(item), format), "number");
}

export function actions(cell) {
  return column(h("span", { class: "unseen" }, "Actions"), cell, "number");
}

/** `show(items, nothing)` draws the items, or else the element `nothing`. */
export function table(columns, keyOf) {
  const body = h("tbody");
  const titles = columns.map(({ title, classes }) => h("th", { scope: "col", class: classes }, title));
  const grid = h("table", { hidden: true }, h("thead", {}, h("tr", {}, titles)), body);
  const notice = h("div", {}, empty("Loading…"));
  let rows = new Map();

  function rowFor(item) {
    const row = rows.get(keyOf(item)) ?? h("tr", {}, columns.map(({ classes }) => h("td", { class: classes })));
    columns.forEach(({ cell }, index) => fill(row.cells[index], cell(item)));
    return row;
  }

  function show(items, nothing) {
    rows = new Map(items.map((item) => [keyOf(item), rowFor(item)]));
    arrange(body, [...rows.values()]);
    grid.hidden = !items.length;
    fill(notice, !items.length && nothing);
  }

  return { element: h("div", { class: "card scrolls" }, grid, notice), show };
}
