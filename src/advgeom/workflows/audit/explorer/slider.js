// The budget slider, with its curve and its table of classes. Python has judged every input at every stop.
"use strict";

const budgetForm = byId("budget-form");
const { norm: normChoice, stop: stopChoice } = budgetForm.elements;

/** Write a share with one decimal, and as 0% or 100% only if it is exactly that. */
function writePercent(share) {
  const exact = share === 0 || share === 1;
  return `${exact ? 100 * share : Math.min(Math.max(100 * share, 0.1), 99.9).toFixed(1)}%`;
}

for (const slider of Object.values(data.sliders)) {
  slider.stops = slider.stops.map(([budget, label, unfooled, proven, unknown, accuracy, interval]) => ({
    budget, label, unfooled, proven, unknown, accuracy, interval,
  }));
}

/** Count a class's inputs that outlast a stop, from {stops outlasted: inputs}. */
function standing(survival, stop) {
  return Object.entries(survival).reduce((sum, [stops, count]) => sum + (Number(stops) > stop ? count : 0), 0);
}

function classRow({ label, count, right, unfooled, proven }) {
  const link = element("a", { href: "#inputs", "data-filter": "", "data-label": label }, data.classes[label]);
  return element(
    "tr",
    {},
    element("th", { scope: "row" }, link),
    element("td", {}, writeNumber(count)),
    element("td", {}, writePercent(right / count)),
    element("td", {}, writePercent(unfooled / count), bar(unfooled / count)),
    data.provenNorm !== null && element("td", {}, proven === null ? "" : writePercent(proven / count)),
  );
}

const classTable = new PagedTable(
  byId("class-table"),
  {
    label: (row) => row.label,
    count: (row) => row.count,
    right: (row) => row.right / row.count,
    unfooled: (row) => row.unfooled / row.count,
    proven: (row) => row.proven / row.count,
  },
  classRow,
);

const budgetChart = pointChart(
  byId("budget-chart"),
  { x: { min: 0, title: { display: true }, grid: { display: false }, ticks: { includeBounds: false } }, y: percentAxis("accuracy") },
  (points) => showInputs({ norm: normChoice.value }, points.map((point) => point.input)),
);

/** Draw the accuracy in the chosen norm, with a point for each listed input at the budget where it falls. */
function showNorm() {
  const norm = normChoice.value;
  const { stops, start, colour, meaning, proven } = data.sliders[norm];
  const curve = (name) => stops.map((stop) => ({ x: stop.budget, y: (100 * stop[name]) / data.audited }));
  const points = inputs.flatMap((input) => {
    const x = input.distances[norm];
    const stop = stops.find(({ budget }) => budget >= x);
    return x > 0 && stop ? [{ x, y: (100 * stop.unfooled) / data.audited, input, label: input.name }] : [];
  });
  const line = { showLine: true, pointRadius: 0, pointHoverRadius: 0, borderColor: colour, stepped: norm === "l0" };
  budgetChart.data.datasets = [
    { ...line, data: [], borderColor: INK, borderWidth: 1 },
    { data: points, backgroundColor: colour + "66", borderWidth: 0, pointRadius: 3.5, clip: 5 },
    { ...line, data: curve("unfooled"), backgroundColor: colour + "14", fill: "origin", borderWidth: 1 },
    { ...line, data: proven ? curve("proven") : [], borderDash: [5, 4], borderWidth: 1.5 },
  ];
  budgetChart.options.scales.x.max = stops.at(-1).budget || 1;
  budgetChart.options.scales.x.title.text = meaning;
  stopChoice.max = stops.length - 1;
  stopChoice.value = start;
}

function showBudget() {
  const slider = data.sliders[normChoice.value];
  const at = Number(stopChoice.value);
  const stop = slider.stops[at];
  const texts = {
    ...stop,
    title: slider.title,
    unfooled: writeNumber(stop.unfooled),
    proven: writeNumber(stop.proven),
    unknown: writeNumber(stop.unknown),
  };
  for (const node of byId("budget").querySelectorAll("[data-text]")) node.textContent = texts[node.dataset.text];
  byId("unknown").hidden = !stop.unknown;
  stopChoice.setAttribute("aria-valuetext", `${stop.label}: accuracy at most ${stop.accuracy}`);
  const rows = data.classRows.map(([label, count, right]) => ({
    label,
    count,
    right,
    unfooled: standing(slider.unfooled[label], at),
    proven: slider.proven && standing(slider.proven[label], at),
  }));
  classTable.show(rows, classTable.page);
  budgetChart.data.datasets[0].data = [0, 100].map((y) => ({ x: stop.budget, y }));
  budgetChart.update();
}

budgetForm.addEventListener("input", (event) => {
  if (event.target === normChoice) showNorm();
  showBudget();
});
showNorm();
showBudget();
