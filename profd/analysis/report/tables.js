// Sorts tables by a column, and folds those that are trees. A tree's rows have a `data-depth`.
"use strict";

const depthOf = (row) => Number(row.dataset.depth ?? 0);

function fold(body) {
  let closedAt = Infinity;
  for (const row of body.rows) {
    row.hidden = depthOf(row) > closedAt;
    if (!row.hidden) closedAt = row.querySelector("[aria-expanded=false]") ? depthOf(row) : Infinity;
  }
}

// Sorts the children of each row, so that they stay under it.
function sortedRows(rows, compare) {
  const open = [{ children: [] }];
  for (const row of rows) {
    const node = { row, children: [] };
    open.length = Math.min(open.length, depthOf(row) + 1);
    open.at(-1).children.push(node);
    open.push(node);
  }
  const flatten = ({ children }) =>
    children.sort((a, b) => compare(a.row, b.row)).flatMap((node) => [node.row, ...flatten(node)]);
  return flatten(open[0]);
}

function sortBy(table, heading) {
  const [body] = table.tBodies;
  const cellOf = (row) => row.cells[heading.cellIndex];
  const isFigure = "value" in cellOf(body.rows[0]).dataset;
  const descends = heading.ariaSort ? heading.ariaSort === "ascending" : isFigure;
  for (const each of heading.parentElement.cells) each.ariaSort = null;
  heading.ariaSort = descends ? "descending" : "ascending";
  const compare = (a, b) =>
    isFigure
      ? a.dataset.value - b.dataset.value
      : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  body.append(...sortedRows(body.rows, (a, b) => compare(cellOf(a), cellOf(b)) * (descends ? -1 : 1)));
}

for (const table of document.querySelectorAll("table.sortable")) {
  table.addEventListener("click", ({ target }) => {
    if (target.matches("th button")) sortBy(table, target.parentElement);
    if (target.matches("[aria-expanded]")) target.ariaExpanded = String(target.ariaExpanded === "false");
    fold(table.tBodies[0]);
  });
  fold(table.tBodies[0]);
}
