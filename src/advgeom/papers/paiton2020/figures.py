"""The figures of Paiton et al. (2020)."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from advgeom.manifold import figures as trace_figures
from advgeom.papers.blocks import Block, Row, figure
from advgeom.papers.paiton2020.experiments import CONTROL, LCA
from advgeom.report import canvas, images
from advgeom.report.canvas import Drawing
from advgeom.response import figures as response_figures
from advgeom.response import tuning_figures
from advgeom.workflows.compare import page as compare_page

TITLE = "Selectivity and robustness of sparse coding networks"
AUTHORS = "Paiton, Frye, Lundquist, Bowen, Zarcone and Olshausen (2020)"
COLOURS = {CONTROL: canvas.MUTED, LCA: canvas.BLUE}
MODELS = {"linear-ae": canvas.MUTED, "sigmoid-ae": canvas.AMBER, "lca": canvas.BLUE}
SHADES = {2: "#8db8dc", 4: "#3d83c0", 10: "#123c6b"}
# The neurons whose weights are pictured, which is as many as fit across the page.
FILTERS = 10


def headline(found: dict[str, Any]) -> list[Drawing]:
    """Choose the few drawings that `Reproduction.plot` shows."""
    return [_curvatures(found)[2], _variances(found), *_boxes(found)]


def sections(found: dict[str, Any]) -> dict[str, list[Block]]:
    """Lay out the page: its sections by heading, each as a list of blocks."""
    return {
        "Curvature": _curvature_section(found),
        "Selectivity": _selectivity_section(found),
        "Robustness": _robustness_section(found),
        "Beyond the paper": _new_section(found),
    }


def _curvature_section(found: dict[str, Any]) -> list[Block]:
    models = found["models"]
    maps = [(name, response_figures.contours, study.paths.planes, 0) for name, study in models.items()]
    return [
        figure(
            "Figure 2: contours",
            maps,
            4,
            "Each model's first neuron, in the plane of its nearest neighbour.",
        ),
        Block("", claim="bend"),
        figure("Figure 3: curvature and overcompleteness", _curvatures(found), 2),
        Block(
            "",
            "In its units, the paper's comparison planes peak just above 0. Its random planes "
            "lie mostly in 0 to 0.007 (2x), 0 to 0.012 (4x) and 0.005 to 0.028 (10x).",
            table="curvature",
        ),
        Block("", claim="overcomplete"),
    ]


def _selectivity_section(found: dict[str, Any]) -> list[Block]:
    models = found["models"]
    tuning = [(name, tuning_figures.tuning, models[name].selectivity.tuning) for name in MODELS]
    natural = [
        (f"{n}x: {title.lower()}", *rest)
        for place in (0, 1)
        for n, study in found["overcomplete"].items()
        for title, *rest in [tuning_figures.natural_drawings(study.selectivity)[place]]
    ]
    return [
        figure(
            "Figure 4: gratings",
            [_variances(found), *tuning],
            4,
            "The paper's circular variances peak near 0.05 (LCA), 0.22 (linear) and 0.5 (sigmoid).",
        ),
        Block(
            "",
            "The first neurons' weights.",
            rows=[_filters(name, study) for name, study in models.items()],
        ),
        Block("", claim="gratings"),
        figure("Figure 5: natural patches", natural),
        Block("", "Medians over neurons. The paper's are read off its figure.", table="natural"),
        Block("", claim="natural"),
    ]


def _robustness_section(found: dict[str, Any]) -> list[Block]:
    models = found["models"]
    crossing = found["classifier"].classifier_paths
    paths = [
        (f"A neuron of {name}", response_figures.path, models[name].paths, 0) for name in ("relu-ae", "lca")
    ]
    if crossing is not None:
        title = "The MNIST classifier: {} → {}".format(*found["classifier"].classifier_moves[0])
        paths.append((title, response_figures.path, crossing, 0))
    return [
        figure("Figure 6: attack paths", paths),
        Block(
            "Tables 3 to 5: the classifiers",
            "Temperatures are fitted on one half of the test set, and errors measured on the other, "
            "in 15 bins. The paper's MNIST errors are far below sampling noise, and are no target.",
            table="classifiers",
        ),
        figure(
            "Figure 7: distance to 90% confidence",
            _boxes(found),
            2,
            "Boxes hold the middle half, whiskers 90%, and the line is the median.",
        ),
        Block(
            "",
            "Mean squared distances per pixel. The paper's are read off its figure.",
            table="distances",
        ),
        Block("", claim="larger"),
        Block(
            "Figure 8: perturbations",
            "Each input, then the perturbation and the result.",
            rows=_gallery(found),
        ),
    ]


def _new_section(found: dict[str, Any]) -> list[Block]:
    traces = [
        (f"{name}, seed {result.settings['seed']}", trace_figures.ratio, {name: result.traces[name]}, COLOURS)
        for name in COLOURS
        for result in found["plain"]
        if name in result.traces
    ]
    return [
        figure("Minimal attacks on MNIST, two layers", _ratios(found["plain"])),
        Block("", "Median distances.", table="minimal"),
        Block("", claim="minimal"),
        figure("The same after adversarial training of both", _ratios(found["robust"])),
        Block("", "Median distances.", table="adds"),
        Block("", claim="adds"),
        figure("Where the confident examples leave their class", traces),
        Block("", claim="longer"),
    ]


def _curvatures(found: dict[str, Any]) -> list[Drawing]:
    planes = {n: study.curvature for n, study in found["overcomplete"].items()}
    return [
        (
            f"{title}, {kind} planes",
            response_figures.signed,
            {f"{n}x": (getattr(c, measure)[c.kinds()[kind]], SHADES[n]) for n, c in planes.items()},
            "coefficient, in plane units",
        )
        for kind in ("comparison", "random")
        for title, measure in (("Iso-response", "iso"), ("Attenuation", "attenuation"))
    ]


def _variances(found: dict[str, Any]) -> Drawing:
    series = {name: (found["models"][name].selectivity.circular_variance, c) for name, c in MODELS.items()}
    return "Circular variance", response_figures.histogram, series, "0 is sharp, 1 is flat", (0, 1)


def _boxes(found: dict[str, Any]) -> list[Drawing]:
    by_data: dict[str, dict[str, Any]] = {}
    for (data, depth, width), pair in found["pairs"].items():
        by_data.setdefault(data, {})[f"{depth} layers\n{width}"] = pair
    return [(data, _distances, pairs) for data, pairs in by_data.items()]


def _distances(axes: Axes, pairs: dict[str, Any]) -> None:
    for shift, (name, colour) in zip((-0.18, 0.18), COLOURS.items(), strict=True):
        values = [pair[name]["squared"].numpy() for pair in pairs.values()]
        line = {"color": colour, "linewidth": 1.4}
        styles: dict[str, Any] = {f"{part}props": line for part in ("box", "whisker", "cap", "median")}
        places = np.arange(len(pairs)) + shift
        axes.boxplot(
            [v[np.isfinite(v)] for v in values], positions=places, widths=0.28, whis=(5, 95), sym="", **styles
        )
        axes.plot([], color=colour, label=name)
    axes.set_xticks(range(len(pairs)), list(pairs))
    axes.set(ylabel="mean squared distance", ylim=(0, None))


def _ratios(results: list[Any]) -> list[Drawing]:
    return [
        (f"Over the control, seed {result.settings['seed']}", compare_page.ratios, result)
        for result in results
    ]


def _filters(name: str, study: Any) -> Row:
    def picture(weight: Tensor) -> tuple[str, str]:
        top = float(weight.abs().max()) or 1
        return images.picture(weight, -top, top), ""

    return Row(name, [picture(weight) for weight in study.preferred[:FILTERS]])


def _gallery(found: dict[str, Any]) -> list[Row]:
    rows = []
    for (data, depth, width), pair in list(found["pairs"].items())[::4]:
        for name, model in pair.items():
            adv = model["examples"]
            classes = model["classes"]
            pictures = []
            for clean, example, label, predicted in zip(
                adv.inputs, adv.examples, adv.labels, adv.predicted, strict=True
            ):
                pictures += [
                    (images.picture(clean, 0, 1), classes[label]),
                    (images.difference(example - clean), ""),
                    (images.picture(example, 0, 1), classes[predicted]),
                ]
            rows.append(Row(f"{data}, {depth} layers, {width}, {name}", pictures))
    return rows
