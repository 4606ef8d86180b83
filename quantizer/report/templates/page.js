"use strict";
const byId = (id) => document.getElementById(id);
const table = document.querySelector("#layers table");
const body = table.tBodies[0];
const headers = [...table.tHead.rows[0].cells];
const rows = [...body.rows].map((element) => {
  const name = element.querySelector("code").title;
  const words = `${name} ${element.cells[1].lastChild.textContent} ${element.cells[2].textContent}`.toLowerCase();
  return { element, name, words };
});
let limit = Number(table.dataset.rows);

// Only the rows in view are in the document, which keeps a table of thousands of layers quick.
function show() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const encoding = byId("encoding").value;
  const matching = rows.filter(
    (row) => words.every((word) => row.words.includes(word)) && (!encoding || row.element.dataset.encoding === encoding),
  );
  const shown = matching.slice(0, limit).map((row) => row.element);
  for (const element of shown) element.hidden = false;
  body.replaceChildren(...shown);
  const total = rows.length.toLocaleString("en");
  byId("count").textContent = matching.length < rows.length ? `${matching.length.toLocaleString("en")} of ${total}` : total;
  byId("more").hidden = matching.length <= limit;
  byId("more").textContent = `Show more (${(matching.length - limit).toLocaleString("en")} left)`;
}

function sortBy(header, column) {
  const order = header.getAttribute("aria-sort");
  const sign = (order ? order === "ascending" : header.classList.contains("down")) ? -1 : 1;
  const isText = header.classList.contains("text");
  const collator = new Intl.Collator("en", { numeric: true });
  for (const row of rows) {
    const cell = row.element.cells[column];
    row.key = !isText ? Number(cell.dataset.v) : cell.classList.contains("name") ? row.name : cell.textContent;
  }
  // What was not measured stays last in either direction.
  const byNumber = (a, b) => Number.isNaN(a.key) - Number.isNaN(b.key) || sign * (a.key - b.key) || 0;
  rows.sort(isText ? (a, b) => sign * collator.compare(a.key, b.key) : byNumber);
  for (const other of headers) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  show();
}

// A link to a layer whose row is out of view filters the table down to it.
function reveal(id) {
  const row = rows.find((row) => row.element.id === id);
  if (!row || row.element.isConnected) return;
  byId("filter").value = row.name;
  byId("encoding").value = "";
  show();
  body.prepend(row.element);
  row.element.hidden = false;
}

headers.forEach((header, column) => header.addEventListener("click", () => sortBy(header, column)));
byId("controls").addEventListener("input", show);
byId("more").addEventListener("click", () => {
  limit += 500;
  show();
});
document.addEventListener("click", (event) => reveal(event.target.closest("a")?.getAttribute("href").slice(1)));
byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
byId("controls").hidden = byId("theme").hidden = false;
show();
