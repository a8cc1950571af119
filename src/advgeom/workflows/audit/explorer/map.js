// The map of one layer, with one attack's examples among the training inputs. It runs only if there are maps.
"use strict";

function startMap({ layers, colours, points, places }) {
  const form = byId("map-form");
  const byPosition = new Map(inputs.map((input) => [input.position, input]));
  const axis = { display: false, min: -20, max: 1020 };

  const chart = pointChart(byId("map-chart"), { x: axis, y: axis }, (clicked) => {
    const examples = clicked.filter((point) => point.input).map((point) => point.input);
    if (examples.length) showInputs({ attack: form.elements.attack.value }, examples);
    else showInputs({ label: clicked[0].original });
  });

  /** Return one attack's points at a layer, or with `null` those of the training inputs. */
  function pointsOf(wanted, layer) {
    return points.flatMap(([original, attack, position], index) => {
      if (attack !== wanted) return [];
      const [x, y] = places[layer][index];
      const input = byPosition.get(position);
      const label = input
        ? `${input.name}: ${data.classes[original]} taken for ${data.classes[input.examples[attack].predicted]}`
        : `A training input of class ${data.classes[original]}`;
      return [{ x, y, original, input, label }];
    });
  }

  /** Make a dataset for each colour, since Chart.js is much faster where a dataset's points share a style. */
  function byColour(shown, opacity, style) {
    return colours.map((colour, shade) => ({
      data: shown.filter((point) => point.original % colours.length === shade),
      backgroundColor: colour + opacity,
      ...style,
    }));
  }

  function showMap() {
    const layer = Number(form.elements.layer.value);
    const examples = pointsOf(form.elements.attack.value, layer);
    chart.data.datasets = [
      ...byColour(examples, "", { pointStyle: "triangle", pointRadius: 5, pointHoverRadius: 7, borderColor: INK }),
      ...byColour(pointsOf(null, layer), "55", { pointRadius: 4, borderWidth: 0 }),
    ];
    chart.update();
    byId("map-layer").textContent = layers[layer];
    form.elements.layer.setAttribute("aria-valuetext", layers[layer]);
  }

  form.addEventListener("input", showMap);
  showMap();
}

if (data.maps) startMap(data.maps);
