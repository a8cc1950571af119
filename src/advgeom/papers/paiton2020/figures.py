"""The figures of Paiton et al. (2020)."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from advgeom.manifold import figures as trace_figures
from advgeom.papers.blocks import Block, Row, figure
from advgeom.papers.paiton2020 import curve_figures, prediction_figures
from advgeom.papers.paiton2020.lab import CONTROL, LCA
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
# This ends the text on the distances, since the part "cifar10" can run without "curves".
CIFAR_CAVEAT = (
    " A gray CIFAR-10 control becomes easier to fool the longer it trains, and only the size “paper” trains "
    "it for as long as the authors' code. The part “curves” shows how much this matters."
)


def by_part(released: dict[str, Any]) -> dict[str, list[Any]]:
    """Arrange the measurements of a file from version 0.1.0 by part and seed. "mnist" gets all its pairs."""
    first = [released]
    return {"neurons": first, "mnist": first, "minimal": released["plain"], "adversarial": released["robust"]}


def headline(found: dict[str, list[Any]]) -> list[Drawing]:
    """Choose the few drawings that `Reproduction.plot` shows. The paper's own go first, if they were made."""
    first = _first_seed(found)
    drawings = [_curvatures(first)[2], _variances(first)] if "neurons" in found else []
    compared = [*found.get("minimal", []), *found.get("adversarial", [])]
    curves = curve_figures.drawings(found["curves"][0]) if "curves" in found else []
    return [*drawings, *_boxes(first), *curves] or prediction_figures.headline(found) or _ratios(compared)


def sections(found: dict[str, list[Any]]) -> dict[str, list[Block]]:
    """Lay out the page: its sections by heading, each as a list of blocks."""
    first = _first_seed(found)
    laid_out = {
        "Curvature": _curvature_section(first) if "neurons" in found else [],
        "Selectivity": _selectivity_section(first) if "neurons" in found else [],
        "Robustness": _robustness_section(first) if first["pairs"] else [],
        "Learning curves": curve_figures.blocks(found["curves"][0]) if "curves" in found else [],
        "Beyond the paper": _new_section(found),
        "The paper's open predictions": prediction_figures.blocks(found),
    }
    return {heading: blocks for heading, blocks in laid_out.items() if blocks}


def _first_seed(found: dict[str, list[Any]]) -> dict[str, Any]:
    """Join the first seed's measurements of the paper's own parts, which its figures show."""
    runs = [found[part][0] for part in ("neurons", "mnist", "cifar10") if part in found]
    joined = {key: value for run in runs for key, value in run.items()}
    return joined | {"pairs": {key: pair for run in runs for key, pair in run.get("pairs", {}).items()}}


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


def _attack_paths(found: dict[str, Any]) -> list[Drawing]:
    paths: list[Drawing] = [
        (f"A neuron of {name}", response_figures.path, study.paths, 0)
        for name, study in found.get("models", {}).items()
        if name in ("relu-ae", "lca")
    ]
    classifier = found.get("classifier")
    if classifier is not None and classifier.classifier_paths is not None:
        title = "The MNIST classifier: {} → {}".format(*classifier.classifier_moves[0])
        paths.append((title, response_figures.path, classifier.classifier_paths, 0))
    return paths


def _robustness_section(found: dict[str, Any]) -> list[Block]:
    paths = _attack_paths(found)
    caveat = CIFAR_CAVEAT if any(data == "gray-cifar10" for data, _, _ in found["pairs"]) else ""
    return [
        *([figure("Figure 6: attack paths", paths)] if paths else []),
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
            f"Mean squared distances per pixel. The paper's are read off its figure.{caveat}",
            table="distances",
        ),
        Block("", claim="larger"),
        Block(
            "Figure 8: perturbations",
            "Each input, then the perturbation and the result.",
            rows=_gallery(found),
        ),
    ]


def _new_section(found: dict[str, list[Any]]) -> list[Block]:
    blocks = []
    if "minimal" in found:
        traces = [
            (
                f"{name}, seed {result.settings['seed']}",
                trace_figures.ratio,
                {name: result.traces[name]},
                COLOURS,
            )
            for name in COLOURS
            for result in found["minimal"]
            if name in result.traces
        ]
        blocks += [
            figure("Minimal attacks on MNIST, two layers", _ratios(found["minimal"])),
            Block("", "Median distances.", table="minimal"),
            Block("", claim="minimal"),
            figure("Where the confident examples leave their class", traces),
            Block("", claim="longer"),
        ]
    if "adversarial" in found:
        blocks += [
            figure("Minimal attacks after adversarial training of both", _ratios(found["adversarial"])),
            Block("", "Median distances.", table="adds"),
            Block("", claim="adds"),
        ]
    return blocks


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
