"""The figures of Pócoš, Bečková and Farkaš (2022)."""

from typing import Any

from matplotlib.axes import Axes

from advgeom.attacks import figures as attack_figures
from advgeom.manifold import figures as trace_figures
from advgeom.manifold import map_figures
from advgeom.papers.blocks import Block, Row, figure
from advgeom.report import canvas, images, words
from advgeom.report.canvas import Drawing
from advgeom.report.words import NORMS
from advgeom.workflows.audit import gallery

TITLE = "The proximity of adversarial examples to class manifolds"
AUTHORS = "Pócoš, Bečková and Farkaš (2022)"
# The examples in one row of Figure 1, which is as many as fit across the page.
PICTURED = 10
# The layers whose maps are shown: the input, the first ReLU or the one after it, and the last hidden layer.
MAPPED = (0, 2, -2)


def by_part(released: dict[str, Any]) -> dict[str, list[Any]]:
    """Arrange the measurements of a file from version 0.1.0 by network and seed."""
    found = {name: [study] for name, study in released["networks"].items()}
    for name, (first, *others) in released["equal"].items():
        found[name] = [found[name][0] | {"equal": first}, *({"equal": paths} for paths in others)]
    return found


def headline(found: dict[str, list[Any]]) -> list[Drawing]:
    """Choose the few drawings that `Reproduction.plot` shows."""
    return _neighbours_by_seed(found, "traces")


def sections(found: dict[str, list[Any]]) -> dict[str, list[Block]]:
    """Lay out the page: its sections by heading, each as a list of blocks."""
    studies = {name: runs[0] for name, runs in found.items()}
    pairs = [
        (
            f"{name}: {study['classes'][a]} → {study['classes'][b]}",
            {key: study["traces"][a, b, key] for key in NORMS},
        )
        for name, study in studies.items()
        for a, b in study["pairs"]
    ]
    equal = _neighbours_by_seed(found, "equal")
    laid_out = {
        "Networks and examples": _networks_and_examples(studies),
        "Neighbours": [
            figure("All examples", headline(found), text="Bands are 95% intervals of the mean."),
            figure(
                "Figure 5: the commonest pairs", [_neighbours(_counted(*pair), pair[1]) for pair in pairs]
            ),
            *(Block("", claim=claim) for claim in ("early", "nearest", "flips")),
            Block(
                "PGD by budget",
                "The last column is the share of neighbours at the last hidden layer.",
                table="budgets",
            ),
        ],
        "Manifolds": [
            Block(
                "Figure 6: projections",
                "Of each attack's first examples, the one that moves most, and its projected image by layer.",
                rows=_strips(studies),
            ),
            figure(
                "Figure 7: distances to both classes",
                [(title, _distances, paths) for title, paths in pairs],
                text="Solid lines go with the predicted class, and dashed lines with the original.",
            ),
            Block("", claim="falls"),
        ],
        "Rubbish": [
            Block("", "Untargeted, each input goes to the class that already leads.", claim="collapse"),
            *_entanglement(studies),
        ],
    }
    if equal:
        title = "The smallest examples of 95% calibrated confidence"
        laid_out["Beyond the paper"] = [figure(title, equal), Block("", claim="equal")]
    return laid_out


def _networks_and_examples(studies: dict[str, Any]) -> list[Block]:
    return [
        Block("Test accuracy", "Figures that name no seed show the first one.", table="accuracy"),
        Block(
            "Figure 1: examples",
            "The first successes, with the class that each is given.",
            rows=_gallery(studies),
        ),
        Block("Table 1: mean distances", "The paper's own values are not at hand.", table="distances"),
        Block("Targeted rubbish", "Distances are from the noise that each began as.", table="rubbish"),
        figure("Figure 4: confusion matrices", _confusions(studies), 4),
    ]


def _entanglement(studies: dict[str, Any]) -> list[Block]:
    """Show the third analysis, which a reproduction by an earlier version lacks."""
    found = {name: study["entanglement"] for name, study in studies.items() if "entanglement" in study}
    if not found:
        return []
    losses = [(name, map_figures.entangled, one) for name, one in found.items()]
    maps = [
        (f"{name}, {one.layers[at]}", map_figures.layer_map, one, at, studies[name]["classes"])
        for name, one in found.items()
        for at in MAPPED
        if one.coordinates is not None
    ]
    no_maps = "They are drawn at the standard and the paper's size, if the extra “maps” is installed."
    return [
        figure("Entanglement", losses, text="At the line a set cannot be told from test inputs."),
        figure("UMAP maps", maps, text="Pale dots are test inputs, coloured by class." if maps else no_maps),
        Block("", claim="entangled"),
    ]


def _neighbours_by_seed(found: dict[str, list[Any]], key: str) -> list[Drawing]:
    return [
        _neighbours(f"{name}, seed {study[key]['l2'].settings['seed']}", study[key])
        for name, runs in found.items()
        for study in runs
        if key in study
    ]


def _neighbours(title: str, traces: dict[Any, Any]) -> Drawing:
    return title, trace_figures.ratio, {key: traces[key] for key in NORMS}, canvas.COLOURS


def _counted(title: str, paths: dict[str, Any]) -> str:
    counts = [int(path.traced.sum()) for path in paths.values()]
    return f"{title} ({min(counts)} to {max(counts)} each)"


def _distances(axes: Axes, paths: dict[str, Any]) -> None:
    for key, path in paths.items():
        colour = canvas.COLOURS[key]
        trace_figures.draw_curve(axes, path.curve("distance_predicted"), color=colour, label=NORMS[key])
        trace_figures.draw_curve(axes, path.curve("distance_original"), color=colour, linestyle="--")
    axes.set_ylabel("distance in input space")
    canvas.layer_axis(axes, path.layers)


def _confusions(studies: dict[str, Any]) -> list[Drawing]:
    return [
        (f"{name}, {NORMS[key]}", attack_figures.confusion, adv, study["classes"], canvas.COLOURS[key])
        for name, study in studies.items()
        for key, adv in study["attacks"].items()
    ]


def _gallery(studies: dict[str, Any]) -> list[Row]:
    """Picture the first successes of each attack and of each kind of targeted rubbish."""
    rows = []
    for name, study in studies.items():
        targeted_rubbish = {start: adv for (start, targeted), adv in study["rubbish"].items() if targeted}
        for key, adv in (study["attacks"] | targeted_rubbish).items():
            shown = adv.success.nonzero()[:PICTURED, 0]
            pictures = [
                (images.picture(adv.examples[i], 0, 1), study["classes"][adv.predicted[i]]) for i in shown
            ]
            rows.append(Row(f"{name}, {words.title(key)}", pictures))
    return rows


def _strips(studies: dict[str, Any]) -> list[Row]:
    """Picture one example of each attack, followed by its projected image at each layer."""
    rows = []
    for name, study in studies.items():
        sets = {key: (adv, study["traces"][key]) for key, adv in study["attacks"].items()}
        for strip in gallery.strips(sets, study["classes"], (0, 1))[::2]:
            label = f"{name}, {NORMS[strip.attack]}: {strip.original} → {strip.predicted}"
            rows.append(
                Row(label, [(strip.example, "example"), *((f.picture, f.layer) for f in strip.frames)])
            )
    return rows
