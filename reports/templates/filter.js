// The page is whole without this script, which only hides and orders cells. The address keeps how.
const form = document.querySelector(".filters");
const body = document.querySelector(".grid tbody");
const lower = (nodes) => [...nodes].map((node) => node.textContent).join(" ").toLowerCase();
const rows = [...(body?.rows ?? [])].map((row, place) => ({
  row,
  place,
  name: lower([row.cells[0]]),
  cells: [...row.querySelectorAll("td[data-marks]")].map((cell) => ({
    cell,
    marks: `${cell.dataset.marks} ${row.dataset.marks ?? ""}`.split(" "),
    seen: `${cell.dataset.label.toLowerCase()} ${lower([cell.querySelector("summary") ?? cell])}`,
    inside: lower(cell.querySelectorAll(".searched")),
  })),
}));
const fields = form ? ["q", "show", "kind", "sort"].map((name) => form.elements[name]) : [];
const ORDERS = {
  "": () => 0,
  name: (a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }),
  red: (a, b) => b.red - a.red,
  closest: (a, b) => b.closest - a.closest,
};

function filter() {
  const [query, show, kind, sort] = fields.map((field) => field.value);
  const words = query.toLowerCase().split(/\s+/);
  let shown = 0;
  let all = 0;
  for (const each of rows) {
    const before = shown;
    each.red = each.closest = 0;
    for (const item of each.cells) {
      const { cell, marks, seen, inside } = item;
      const unseen = words.filter((word) => !each.name.includes(word) && !seen.includes(word));
      const matches =
        (!kind || each.row.dataset.kind === kind) &&
        (!show || marks.includes(show)) &&
        unseen.every((word) => inside.includes(word));
      cell.inert = cell.classList.toggle("aside", !matches);
      // A match inside a cell is brought into view.
      const opens = matches && unseen.length > 0;
      if (opens !== Boolean(item.opened)) cell.firstElementChild.open = item.opened = opens;
      if (matches) each.closest = Math.max(each.closest, cell.dataset.closest);
      each.red += matches && marks.includes("red");
      shown += matches;
      all += 1;
    }
    each.row.hidden = shown === before && Boolean(query || show || kind);
  }
  rows.sort((a, b) => ORDERS[sort](a, b) || a.place - b.place);
  if (rows.some((each, at) => each.row !== body.rows[at])) body.append(...rows.map((r) => r.row));
  form.querySelector("output").value = `${shown} of ${all} cells`;
}

function readAddress() {
  const given = new URLSearchParams(location.search);
  for (const field of fields) field.value = given.get(field.name) ?? "";
  filter();
}

if (form) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    filter();
    const address = new URL(location.href);
    address.search = new URLSearchParams(fields.filter((f) => f.value).map((f) => [f.name, f.value]));
    history.replaceState(null, "", address);
  });
  addEventListener("popstate", readAddress);
  addEventListener("pageshow", readAddress);
  form.hidden = false;
  readAddress();
  if (fields.some((field) => field.value) && !location.hash) form.scrollIntoView();
}

const badge = document.querySelector("[data-root]");
if (badge && location.protocol !== "file:") {
  const site = new URL(badge.dataset.root, location.href).href;
  badge.textContent = badge.textContent.replaceAll("SITE/", () => site);
}
