// The page is whole without this script, which only hides cells. The address keeps the filter.
const form = document.querySelector(".filters");
const fields = ["q", "show", "kind"].map((name) => form.elements[name]);
const rows = [...document.querySelectorAll(".grid tbody tr")].map((row) => ({
  row,
  cells: [...row.querySelectorAll("td[data-marks]")].map((cell) => ({
    cell,
    marks: cell.dataset.marks.split(" "),
    text: `${row.cells[0].textContent} ${cell.dataset.label} ${cell.textContent}`.toLowerCase(),
  })),
}));

function filter() {
  const [query, show, kind] = fields.map((field) => field.value);
  const words = query.toLowerCase().split(/\s+/);
  let shown = 0;
  let all = 0;
  for (const { row, cells } of rows) {
    const before = shown;
    for (const { cell, marks, text } of cells) {
      const matches =
        (!kind || row.dataset.kind === kind) &&
        (!show || marks.includes(show)) &&
        words.every((word) => text.includes(word));
      cell.classList.toggle("aside", !matches);
      shown += matches;
      all += 1;
    }
    row.hidden = shown === before;
  }
  form.querySelector("output").value = `${shown} of ${all} cells`;
}

const address = new URL(location.href);
for (const field of fields) field.value = address.searchParams.get(field.name) ?? "";
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  filter();
  address.search = new URLSearchParams(fields.filter((f) => f.value).map((f) => [f.name, f.value]));
  history.replaceState(null, "", address);
});
form.hidden = false;
filter();
