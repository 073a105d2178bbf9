// The page is whole without this script, which only hides and orders cells. The address keeps how.
const form = document.querySelector(".filters");
const table = document.querySelector(".filters + .scroll table");
const body = table?.tBodies[0];
const heads = [...(table?.tHead.rows[0].cells ?? [])];
const lower = (texts) => texts.join(" ").toLowerCase();
let rows, allCells; // read when a filter is first set, so that a large page opens fast

function readRow(row, listed) {
  const name = lower([row.cells[0].textContent]);
  const cells = [...row.querySelectorAll("[data-marks]")].map((node) => {
    const { dtype, marks, failed = "", red = 0, closest = 0, check } = node.dataset;
    const square = node.closest("td");
    const { target, about } = heads[square.cellIndex].dataset;
    const messages = node.matches(".searched") ? [node] : [...node.querySelectorAll(".searched")];
    const labels = [...node.querySelectorAll("summary .mark")].map((mark) => mark.textContent);
    return {
      node, square, dtype, target, check,
      marks: marks.split(" "),
      red: Number(red),
      closest: Number(closest),
      place: [name, lower([target, about]), lower([dtype])],
      result: lower(["", marks, failed, ...labels, ""]),
      messages: lower(messages.map((each) => each.title || each.textContent)),
    };
  });
  return { row, listed, name, cells };
}

const fields = form ? ["q", "show", "kind", "sort"].map((name) => form.elements[name]) : [];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Each gives a row's rank among the cells that are shown, and that figure in words.
const RANKS = {
  red(cells) {
    const red = cells.reduce((sum, cell) => sum + cell.red, 0);
    return [red, red ? counted(red, "red case") : "no red case"];
  },
  closest(cells) {
    const best = cells.reduce((a, b) => (b.closest > a.closest ? b : a), { closest: 0 });
    if (!best.closest) return [0, "no pass with a figure"];
    const where = `${best.check}, ${best.dtype} on ${best.target}`;
    return [best.closest, `${(100 * best.closest).toFixed(1)}% of the limit in ${where}`];
  },
};

// A word may name a place: a model, a target or a dtype. Words that name different ones of a kind,
// as "cuda gaudi" does, are alternatives. Any other word is looked for in results and messages.
function parse(query) {
  const places = [];
  const others = [];
  for (const word of query.toLowerCase().split(/[\s,]+/).filter(Boolean)) {
    const axes = [0, 1, 2].filter((at) => allCells.some((cell) => cell.place[at].includes(word)));
    const sharesACell = (group) => allCells.some((cell) => isAt(cell, group.words) && isAt(cell, [word]));
    const rival = places.find((it) => it.axes.some((at) => axes.includes(at)) && !sharesACell(it));
    if (rival) rival.words.push(word);
    else if (axes.length) places.push({ axes, words: [word] });
    else others.push(word);
  }
  return { places: places.map((group) => group.words), others };
}

function isAt(cell, words) {
  return words.some((word) => cell.place.some((name) => name.includes(word)));
}

// The search chooses the cells first. "Show" then applies to those alone.
function filter() {
  rows ??= [...body.rows].map(readRow);
  allCells ??= rows.flatMap((each) => each.cells);
  const [query, show, kind, sort] = fields.map((field) => field.value);
  const { places, others } = parse(query);
  const isFiltered = table.classList.toggle("filtered", Boolean(query || show || kind));
  // A place's name may be a check's too, as "cache" is, or lie within a pasted message.
  const isNamed = (cell, words) => isAt(cell, words) || words.some((it) => cell.result.includes(` ${it} `));
  const isQuoted = (cell) => others.length > 0 && cell.messages.includes(lower([query.trim()]));
  const isChosen = (cell) => places.every((words) => isNamed(cell, words)) || isQuoted(cell);
  const columns = new Set([0]);
  let count = 0;
  for (const each of rows) {
    const isOfKind = !kind || each.row.dataset.kind === kind;
    const chosen = isOfKind ? each.cells.filter(isChosen) : [];
    const judged = chosen.filter((cell) => cell.marks[0] !== "skip");
    const differs = (a) => judged.includes(a) && judged.some((b) => a.dtype === b.dtype && a.marks[0] !== b.marks[0]);
    const shown = chosen.filter(
      (cell) =>
        (!show || (show === "differ" ? differs(cell) : cell.marks.includes(show))) &&
        others.every((word) => cell.result.includes(word) || cell.messages.includes(word)),
    );
    for (const cell of each.cells) {
      const isShown = shown.includes(cell);
      cell.node.inert = cell.node.classList.toggle("aside", !isShown);
      cell.node.classList.toggle("unchosen", !chosen.includes(cell));
      // A match inside a closed cell is brought into view.
      const opens = isShown && others.some((word) => !cell.result.includes(word));
      if (opens !== Boolean(cell.opened)) open(cell.node, (cell.opened = opens));
      if (isShown) columns.add(cell.square.cellIndex);
    }
    count += shown.length;
    each.row.hidden = !shown.length && isFiltered;
    const [rank, words] = RANKS[sort]?.(shown) ?? [0, ""];
    each.rank = rank;
    if (words || each.figure) {
      each.figure ??= each.row.cells[0].appendChild(document.createElement("small"));
      Object.assign(each.figure, { className: "rank", textContent: words });
    }
  }
  // A column without a match goes, so that the matches are not off the screen.
  for (const row of table.rows) {
    for (const [at, square] of [...row.cells].entries()) {
      square.hidden = !columns.has(at) && isFiltered;
    }
  }
  const byName = (a, b) => a.name.localeCompare(b.name, undefined, { numeric: true });
  rows.sort((a, b) => (sort === "name" ? byName(a, b) : b.rank - a.rank) || a.listed - b.listed);
  if (rows.some((each, at) => each.row !== body.rows[at])) body.append(...rows.map((r) => r.row));
  table.parentElement.hidden = !count;
  const all = counted(allCells.length, "cell");
  form.querySelector("output").value = count ? `${count.toLocaleString("en")} of ${all}` : `None of ${all} matches.`;
}

function open(node, isOpen) {
  node.querySelector("details")?.toggleAttribute("open", isOpen);
}

// A link to a row or a cell shows it below the table's heading and its column names.
function reveal() {
  const linked = document.getElementById(location.hash.slice(1));
  if (!body.contains(linked)) return;
  if (linked.matches("td")) open(linked, true);
  const box = table.parentElement;
  if (!table.tHead.offsetHeight) return linked.closest("tr").scrollIntoView();
  const top = linked.getBoundingClientRect().top - table.getBoundingClientRect().top;
  box.scrollTop = top - table.tHead.offsetHeight;
  box.closest("section").scrollIntoView();
  linked.closest("tr").cells[0].scrollIntoView({ block: "nearest" });
}

function readAddress() {
  const given = new URLSearchParams(location.search);
  for (const field of fields) field.value = given.get(field.name) ?? "";
  if (rows || fields.some((field) => field.value)) filter();
  else form.querySelector("output").value = counted(body.querySelectorAll("[data-marks]").length, "cell");
}

if (form) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    filter();
    table.parentElement.scrollTo(0, 0);
    const address = new URL(location.href);
    address.search = new URLSearchParams(fields.filter((f) => f.value).map((f) => [f.name, f.value]));
    address.hash = "";
    history.replaceState(null, "", address);
  });
  addEventListener("popstate", readAddress);
  addEventListener("pageshow", readAddress);
  addEventListener("load", reveal);
  addEventListener("hashchange", reveal);
  form.hidden = false;
  readAddress();
  if (fields.some((field) => field.value) && !location.hash) form.closest("section").scrollIntoView();
}

const badge = document.querySelector("[data-root]");
if (badge && location.protocol !== "file:") {
  const site = new URL(badge.dataset.root, location.href).href;
  badge.textContent = badge.textContent.replaceAll("SITE/", () => site);
}
