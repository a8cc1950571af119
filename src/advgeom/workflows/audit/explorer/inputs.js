// The table of inputs and its filters.
"use strict";

const byNorm = (sizes) => Object.fromEntries(Object.keys(data.norms).map((norm, at) => [norm, sizes[at] ?? Infinity]));

/** The listed inputs, weakest first. The JSON holds the fields of InputRow and ExampleRow in their order. */
const inputs = data.inputs.map(([position, name, label, predicted, distances, radius, rows]) => {
  const examples = {};
  for (const [attack, [predicted, confidence, crossing, sizes]] of Object.entries(rows)) {
    const motion = typeof sizes === "string" ? sizes : "";
    examples[attack] = { predicted, confidence, crossing, motion, distances: motion ? {} : byNorm(sizes) };
  }
  return { position, name, label, predicted, distances: byNorm(distances), radius, examples };
});

const filterForm = byId("filters");
const filters = filterForm.elements;
let picked = null; // the inputs of the points that were clicked, if any

/** Describe an input by one attack's example, or without an attack by its nearest in the norm. */
function view(input, attack, norm) {
  const size = (name) => input.examples[name].distances[norm] ?? Infinity;
  const nearest = attack || Object.keys(input.examples).sort((a, b) => size(a) - size(b))[0];
  const example = input.examples[nearest];
  const wrong = input.predicted !== input.label;
  return {
    input,
    attack: example && nearest,
    distance: attack && example ? size(attack) : input.distances[norm],
    predicted: wrong ? input.predicted : (example?.predicted ?? null),
    crossing: example?.crossing ?? null,
    outcome: wrong ? "misclassified" : example ? "fooled" : "unfooled",
  };
}

function passes(row) {
  const agrees = (name, value) => !filters[name]?.value || filters[name].value === String(value);
  return (
    (!picked || picked.has(row.input)) &&
    row.input.name.toLowerCase().includes(filters.search.value.trim().toLowerCase()) &&
    agrees("label", row.input.label) &&
    ["attack", "predicted", "crossing", "outcome"].every((name) => agrees(name, row[name]))
  );
}

function inputRow(row) {
  const { input, attack, distance, predicted, crossing, outcome } = row;
  const motion = input.examples[attack]?.motion && filters.attack.value;
  const size = outcome === "misclassified" ? "already wrong" : motion ? "" : writeDistance(distance);
  const node = element(
    "tr",
    { "data-position": input.position, "aria-current": input === chosen },
    element("th", { scope: "row" }, element("button", { type: "button" }, pictureOf(input), element("span", {}, input.name))),
    element("td", {}, data.classes[input.label]),
    element("td", {}, data.classes[predicted] ?? ""),
    element("td", attack ? { title: data.attacks[attack].title } : {}, Boolean(attack) && dot(data.attacks[attack].colour), size),
    Boolean(filters.crossing) && element("td", {}, writeCrossing(crossing)),
  );
  node.addEventListener("click", () => {
    choose(input, attack);
    if (byId("clean").getBoundingClientRect().top > byId("input-table").getBoundingClientRect().bottom) {
      byId("detail").focus(); // On a phone the detail lies below the table, out of sight.
    }
  });
  return node;
}

const inputTable = new PagedTable(
  byId("input-table"),
  {
    name: (row) => row.input.name,
    label: (row) => data.classes[row.input.label],
    predicted: (row) => data.classes[row.predicted] ?? "",
    distance: (row) => row.distance,
    crossing: (row) => (row.crossing === null || row.crossing < 0 ? Infinity : row.crossing),
  },
  inputRow,
);

/** Show the inputs that pass the filters. The chosen input stays if it is among them. */
function applyFilters() {
  const rows = inputs.map((input) => view(input, filters.attack.value, filters.norm.value)).filter(passes);
  inputTable.show(rows, 0);
  const source = picked ? " under the point that you clicked" : "";
  byId("matches").textContent = `${writeNumber(rows.length)} of ${writeNumber(inputs.length)} inputs${source}`;
  byId("detail").hidden = !rows.length;
  const sorted = inputTable.sorted();
  const next = sorted.find((row) => row.input === chosen) ?? sorted.find((row) => row.attack) ?? sorted[0];
  if (next) choose(next.input, filters.attack.value);
}

function followAttack() {
  const norm = data.attacks[filters.attack.value]?.norm;
  if (norm) filters.norm.value = norm;
}

/** Replace the filters by some values, or by a set of inputs, and move to the table. */
function showInputs(values, onlyThese = null) {
  filterForm.reset();
  for (const [name, value] of Object.entries(values)) filters[name].value = value;
  followAttack();
  picked = onlyThese && new Set(onlyThese);
  chosen = null;
  applyFilters();
  filterForm.focus({ preventScroll: true });
  filterForm.scrollIntoView();
}

for (const select of [filters.label, filters.predicted]) {
  for (const [label, name] of data.classes.entries()) select.add(new Option(name, label));
}
filterForm.addEventListener("input", (event) => {
  if (event.target === filters.attack) followAttack();
  applyFilters();
});
byId("clear").addEventListener("click", () => showInputs({}));
// Any link on the page can filter the table: <a href="#inputs" data-filter data-label="3" data-attack="l2">.
document.addEventListener("click", (event) => {
  const link = event.target.closest("[data-filter]");
  if (!link) return;
  event.preventDefault();
  const { filter, ...values } = link.dataset;
  showInputs(values);
});
document.addEventListener("chosen", () => {
  for (const row of byId("input-table").querySelectorAll("tbody tr")) {
    row.setAttribute("aria-current", Number(row.dataset.position) === chosen.position);
  }
});
applyFilters();
