// What the other scripts share: the page's data, building elements, a paged table, and the charts' look.
// Users' text enters the page only as text nodes and attribute values, and is never parsed as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("explorer-data").textContent);
data.classes[-1] = "no class"; // what a model answers with NaN, or with a rejection that is none of its classes
const INK = "#1f2430";
const MUTED = "#5d677a";

for (const node of document.querySelectorAll("[data-scripted]")) node.hidden = false;
for (const node of document.querySelectorAll("[data-unscripted]")) node.remove();
for (const form of document.forms) form.addEventListener("submit", (event) => event.preventDefault());

/** Make an element. Children may be nodes or text, and those that are null or false are left out. */
function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

const dot = (colour) => element("span", { class: "dot", style: `background: ${colour}` });
const bar = (share) => element("span", { class: "meter" }, element("i", { style: `width: ${100 * share}%` }));
const writeNumber = new Intl.NumberFormat("en", { maximumSignificantDigits: 15 }).format;

/** Show one of the `count` pictures that stand side by side in a strip. */
function tile(strip, place, count, description) {
  const style = `object-position: ${count > 1 ? (100 * place) / (count - 1) : 0}% 0`;
  return element("img", { class: "thumb", src: strip, alt: description, style });
}

/** A table that sorts by its headers and shows one page of rows. Its markup is the macro `paged`. */
class PagedTable {
  /** `keys` has a function for each header's data-key, and `toRow` turns an item into a <tr>. */
  constructor(root, keys, toRow) {
    Object.assign(this, { root, keys, toRow, items: [], page: 0, size: Number(root.dataset.size) });
    for (const header of root.querySelectorAll("th[data-key]")) {
      const button = element("button", { type: "button" }, ...header.childNodes);
      button.addEventListener("click", () => this.sortBy(header));
      header.append(button);
    }
    for (const button of root.querySelectorAll("[data-turn]")) {
      button.addEventListener("click", () => this.show(this.items, this.page + Number(button.dataset.turn)));
    }
  }

  sortBy(header) {
    const order = header.getAttribute("aria-sort") === "ascending" ? "descending" : "ascending";
    this.root.querySelector("[aria-sort]").removeAttribute("aria-sort");
    header.setAttribute("aria-sort", order);
    this.show(this.items, 0);
  }

  /** Return the items in the chosen order. Names sort as in a file manager, with 9 before 10. */
  sorted() {
    const header = this.root.querySelector("[aria-sort]");
    const key = this.keys[header.dataset.key];
    const sign = header.getAttribute("aria-sort") === "ascending" ? 1 : -1;
    const collator = new Intl.Collator("en", { numeric: true });
    const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
    return this.items.toSorted((a, b) => sign * compare(key(a), key(b)));
  }

  /** Show a page of some items, and return the items on that page. */
  show(items, page) {
    const pages = Math.max(1, Math.ceil(items.length / this.size));
    this.items = items;
    this.page = Math.min(Math.max(page, 0), pages - 1);
    const shown = this.sorted().slice(this.page * this.size, (this.page + 1) * this.size);
    this.root.querySelector("tbody").replaceChildren(...shown.map(this.toRow));
    this.root.querySelector(".pager").hidden = pages === 1;
    this.root.querySelector(".pager span").textContent = `Page ${this.page + 1} of ${pages}`;
    return shown;
  }
}

Chart.defaults.animation = false;
Chart.defaults.maintainAspectRatio = false;
Chart.defaults.color = MUTED;
Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
Chart.defaults.plugins.legend.display = false;
Chart.defaults.elements.line.borderWidth = 2;

/** The options of a chart's vertical axis from 0% to 100%. */
function percentAxis(text) {
  const ticks = { stepSize: 25, callback: (value) => `${value}%` };
  return { min: 0, max: 100, title: { display: true, text }, ticks, grid: { color: "#e6e8ec" } };
}

/** Make a scatter chart. Points that have a `label` get a tooltip, and a click passes them to `onPoints`. */
function pointChart(canvas, scales, onPoints) {
  const under = (active, chart) =>
    active.map(({ datasetIndex, index }) => chart.data.datasets[datasetIndex].data[index]).filter((p) => p.label);
  const tooltip = {
    displayColors: false,
    filter: (item, place, items) => item === items.find((other) => other.raw.label),
    callbacks: { label: (item) => item.raw.label },
  };
  const options = {
    scales,
    parsing: false,
    interaction: { mode: "point" },
    plugins: { tooltip },
    onHover: (event, active, chart) => (canvas.style.cursor = under(active, chart).length ? "pointer" : ""),
    onClick: (event, active, chart) => under(active, chart).length && onPoints(under(active, chart)),
  };
  return new Chart(canvas, { type: "scatter", data: { datasets: [] }, options });
}
