// A table whose rows are updated in place, so that polling does not take the focus away.

import { arrange, fill, h } from "./dom.js";
import { count } from "./format.js";
import { button, empty, number } from "./widgets.js";

export function column(title, cell, classes = null) {
  return { title, cell, classes };
}

export function numeric(title, value, format = count) {
  return column(title, (item) => number(value(item), format), "number");
}

export function actions(cell) {
  return column("Actions", (item) => h("div", { class: "actions" }, cell(item)), "row-actions");
}

/** `sort` is the API's name for the column. */
export const sortable = (sort, plain) => ({ ...plain, sort });

/**
 * `show(items, nothing)` draws the items, or else the element `nothing`. If some columns are sortable,
 * `order.current()` names the chosen one, and `order.choose(sort)` is called when another is clicked.
 */
export function table(columns, keyOf, order) {
  const body = h("tbody");
  const titles = columns.map(({ title, classes, sort }) =>
    h("th", { scope: "col", class: classes }, sort ? button(title, () => order.choose(sort), "plain") : h("span", {}, title)),
  );
  const grid = h("table", { hidden: true }, h("thead", {}, h("tr", {}, titles)), body);
  const notice = h("div", {}, empty("Loading…"));
  let rows = new Map();

  // A narrow screen has no room for columns, so there each cell shows its own title.
  const newRow = () => h("tr", {}, columns.map(({ title, classes }) => h("td", { class: classes, "data-title": title })));

  function rowFor(item) {
    const row = rows.get(keyOf(item)) ?? newRow();
    columns.forEach(({ cell }, index) => fill(row.cells[index], cell(item)));
    return row;
  }

  function show(items, nothing) {
    rows = new Map(items.map((item) => [keyOf(item), rowFor(item)]));
    arrange(body, [...rows.values()]);
    columns.forEach(({ sort }, index) => {
      const direction = sort === "name" ? "ascending" : "descending";
      titles[index].ariaSort = sort && sort === order.current() ? direction : null;
    });
    grid.hidden = !items.length;
    fill(notice, !items.length && nothing);
  }

  return { element: h("div", { class: "card scrolls" }, grid, notice), show };
}
