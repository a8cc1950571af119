// The chosen input: its examples, and their paths through the layers.
"use strict";

const pathForm = byId("path-form");
const pathChart = pathForm && new Chart(byId("path-chart"), {
  type: "line",
  data: { labels: data.layers, datasets: [] },
  options: {
    events: [],
    scales: { x: { grid: { display: false } }, y: percentAxis("in its own class") },
  },
});
let chosen = null;

const writeDistance = (distance) => (distance === Infinity ? "none found" : writeNumber(distance));
const writeCrossing = (crossing) => (crossing === null ? "" : (data.layers[crossing] ?? "none"));
const lines = (texts) => element("ul", { class: "lines" }, ...texts.map((text) => element("li", {}, text)));

/** Return the picture of a clean input, or with `place` that of one of its examples; null if there is none. */
function pictureOf(input, place = null) {
  const pictures = data.details[input.position]?.pictures;
  if (!pictures) return null;
  const count = Math.max(0, ...pictures.tiles) + 1;
  if (place === null) return tile(pictures.examples, 0, count, "The clean input");
  return tile(pictures.examples, pictures.tiles[place], count, "The example");
}

/** Show an input, with the path of one attack's example in front. */
function choose(input, attack) {
  const detail = data.details[input.position];
  const traced = Object.keys(detail?.paths ?? {});
  chosen = input;
  byId("clean").replaceChildren(...cleanPart(input, detail));
  byId("examples").replaceChildren(...Object.keys(input.examples).map((...item) => exampleCard(input, ...item)));
  if (pathForm) {
    pathForm.hidden = !traced.length;
    pathForm.elements.attack.replaceChildren(...traced.map((name) => new Option(data.attacks[name].title, name)));
    pathForm.elements.attack.value = traced.includes(attack) ? attack : traced.at(-1);
    if (traced.length) showPath();
  }
  document.dispatchEvent(new Event("chosen"));
}

function cleanPart(input, detail) {
  const facts = [`Class ${data.classes[input.label]}.`];
  if (input.predicted !== input.label) {
    facts.push(`The model takes it for ${data.classes[input.predicted]} without an attack.`);
  } else if (!Object.keys(input.examples).length) {
    facts.push("No attack found an example, which is no evidence that there is none.");
  }
  if (input.radius !== null && input.predicted === input.label) {
    facts.push(`It is proven that no example is nearer than ${input.radius} in ${data.provenNorm}.`);
  }
  if (!detail) facts.push("Its contents and paths did not fit in this file.");
  const python = element("code", {}, `result[${input.position}].plot()`);
  const text = element("div", {}, element("h3", {}, input.name), element("p", {}, facts.join(" ")), python);
  return [pictureOf(input), text, detail?.lines && lines(detail.lines.clean)].filter(Boolean);
}

function exampleCard(input, attack, place, attacks) {
  const { predicted, confidence, crossing, distances, motion } = input.examples[attack];
  const { title, colour, norm: own } = data.attacks[attack];
  const detail = data.details[input.position];
  const sizes = Object.entries(distances).map(([norm, size]) =>
    element("span", { class: norm === own ? "own" : "" }, element("i", {}, data.norms[norm]), ` ${writeDistance(size)}`),
  );
  const perturbation = detail?.pictures && tile(detail.pictures.perturbations, place, attacks.length, "Its change");
  return element(
    "li",
    {},
    element("b", {}, dot(colour), title),
    Boolean(perturbation) && element("div", { class: "pair" }, pictureOf(input, place), perturbation),
    element("div", {}, "Taken for ", element("b", {}, data.classes[predicted]), confidence && element("small", {}, ` (${confidence})`)),
    Boolean(detail?.lines) && lines(detail.lines.changes[place]),
    element("small", { class: "sizes" }, motion, ...sizes),
    crossing !== null && element("small", {}, crossing < 0 ? "No crossing" : `Crosses at ${data.layers[crossing]}`),
  );
}

function showPath() {
  const attack = pathForm.elements.attack.value;
  const paths = data.details[chosen.position].paths;
  pathChart.data.datasets = Object.entries(paths).map(([name, path]) => ({
    data: path.map(([percentage]) => percentage),
    borderColor: data.attacks[name].colour + (name === attack ? "" : "55"),
    backgroundColor: data.attacks[name].colour,
    pointRadius: name === attack ? 3 : 0,
    clip: 5,
  }));
  pathChart.update();
  const { crossing } = chosen.examples[attack];
  const rows = paths[attack].map(([percentage, ...neighbours], layer) =>
    element(
      "tr",
      { class: crossing >= 0 && layer >= crossing ? "crossed" : "" },
      element("th", { scope: "row" }, data.layers[layer], element("small", {}, `${percentage}%`), bar(percentage / 100)),
      ...neighbours.map(neighbourCell),
    ),
  );
  byId("neighbours").replaceChildren(...rows);
}

function neighbourCell(row) {
  const [name, label] = data.neighbours[row];
  const content = data.contents[row];
  const text = element("span", {}, element("b", {}, data.classes[label]), element("small", {}, name));
  if (content && !data.strips.length) {
    text.append(element("details", {}, element("summary", {}, "Values"), lines(content)));
  }
  const picture = content && data.strips.length ? tile(data.strips[content[0]], content[1], content[2], "") : null;
  return element("td", { class: label === chosen.label ? "" : "other" }, element("div", {}, picture, text));
}

pathForm?.addEventListener("input", showPath);
