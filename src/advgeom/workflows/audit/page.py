"""The audit's report."""

import math
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from advgeom.attacks import figures as attack_figures
from advgeom.attacks.diagnostics import figures as check_figures
from advgeom.attacks.result import median
from advgeom.manifold import figures as trace_figures
from advgeom.report import canvas, images, words
from advgeom.report.canvas import Drawing, panel
from advgeom.report.pages import render
from advgeom.response import figures as response_figures
from advgeom.threat.norms import NAMES
from advgeom.workflows.audit import gallery
from advgeom.workflows.audit.findings import attack_traces, findings, goal, lead, moves, spoken
from advgeom.workflows.audit.result import Audit

MATRIX_CLASSES = 20  # with more, a confusion matrix is unreadable and the commonest pairs stand alone
PAIRS, FEWEST_PER_PAIR = 3, 5
SMALL, WIDE = (2.9, 2.35), (5, 3.1)


@canvas.styled
def plot(audit: Audit) -> Figure:
    """Accuracy against budget in each norm, and where the examples cross."""
    drawings = _accuracy(audit) + _neighbours(audit)
    return canvas.sheet(drawings, columns=2 if len(drawings) == 4 else 3)


@canvas.styled
def page(audit: Audit) -> str:
    x, colours, names = lead(audit).inputs, _colours(audit), audit.classes
    extent, pictured = images.extent(x), images.is_image(x)
    traces = attack_traces(audit)
    junk = {name: audit.traces[name] for name in audit.rubbish if name in audit.traces}
    clean = next((path.controls.get("clean") for path in traces.values()), None)
    rubbish: list[Drawing] = [
        ("Does it land among the predicted class?", trace_figures.share, junk, colours),
        ("How far is it from the training data?", trace_figures.hull, junk, colours, clean),
    ]
    reach = response_figures.boundary_reach(list(audit.boundaries.values()))
    return render(
        Path(__file__).with_name("audit.html"),
        audit=audit,
        summary=audit.summary(),
        shape=words.shape(x),
        pictured=pictured,
        colours=colours,
        goal=goal(audit),
        findings=findings(audit),
        tiles=_tiles(audit),
        accuracy=[panel(*drawing, size=SMALL) for drawing in _accuracy(audit)],
        distances=_distances(audit),
        cards={
            name: gallery.cards(adv, names, extent, audit.features)
            for name, adv in (audit.attacks | audit.rubbish).items()
        },
        confusion=[
            panel(words.title(name), attack_figures.confusion, adv, names, colours[name], size=(2.9, 2.9))
            for name, adv in audit.attacks.items()
            if len(names) <= MATRIX_CLASSES
        ],
        commonest={name: moves(adv).most_common(5) for name, adv in audit.attacks.items()},
        neighbours=[panel(*drawing, size=WIDE) for drawing in _neighbours(audit)],
        hulls=[
            panel(words.title(name), trace_figures.distances, path, size=(3.4, 2.6))
            for name, path in traces.items()
        ],
        pairs=_pairs(audit),
        boundaries=[
            panel(words.title(name), response_figures.boundary, boundary, reach, size=SMALL)
            for name, boundary in audit.boundaries.items()
        ],
        strips=gallery.strips(
            {name: (audit.adversarial[name], traces[name]) for name in traces if pictured}, names, extent
        ),
        rubbish=[panel(*drawing, size=WIDE) for drawing in rubbish if junk],
        reliability=panel(
            "Reliability diagram", check_figures.reliability, audit.calibration, size=(3.7, 3.2)
        ),
    )


def _colours(audit: Audit) -> dict[str, str]:
    return canvas.colours([*audit.adversarial, *audit.rubbish])


def _tiles(audit: Audit) -> list[tuple[str | None, str, str, str]]:
    """The headline numbers: each with its attack if it has one, a label, the value and what it means."""
    sampled = words.interval(int((audit.predicted == audit.labels).sum()), len(audit.labels))
    tiles: list[Any] = [(None, "Accuracy", words.percent(audit.accuracy), f"without an attack ({sampled})")]
    if within := audit.summary()["budget"]:
        budget = f"within {words.NORMS[within['norm']]} {spoken(audit, within['norm'], within['size'])}"
        tiles.append((None, "Robust accuracy", words.percent(within["robust_accuracy"]), budget))
    for norm, title in words.NORMS.items():
        if adv := audit.attacks.get(norm):
            typical, meaning = median(adv.distance), words.meaning(norm, adv.inputs.ndim == 4)
            if (quoted := spoken(audit, norm, typical)) != (value := words.size(typical)):
                meaning += f" ({quoted})"
            tiles.append((norm, f"Median {title}", value if math.isfinite(typical) else "not found", meaning))
    return tiles


def _accuracy(audit: Audit) -> list[Drawing]:
    drawings, within = [], audit.summary()["budget"]
    for norm, title in words.NORMS.items():
        curves = {
            name: audit.distance(name) for name, adv in audit.attacks.items() if NAMES[adv.norm] == norm
        }
        mark = (within["size"], within["robust_accuracy"]) if within and within["norm"] == norm else None
        if curves:
            label = words.meaning(norm, lead(audit).inputs.ndim == 4)
            drawings.append(
                (f"{title} budget", attack_figures.accuracy, curves, _colours(audit), label, mark)
            )
    return drawings


def _neighbours(audit: Audit) -> list[Drawing]:
    if not (traces := attack_traces(audit)):
        return []
    return [
        ("Whose neighbours are they?", trace_figures.ratio, traces, _colours(audit)),
        ("How many have crossed?", trace_figures.crossed, traces, _colours(audit)),
    ]


def _distances(audit: Audit) -> dict[str, dict[str, list[float]]]:
    """By attack and norm: the quartiles over all attacked inputs, and the median's share of the largest."""
    table = {
        name: {norm: _quartiles(sizes) for norm, sizes in adv.distances.items()}
        for name, adv in audit.attacks.items()
    }
    for norm in words.NORMS:
        largest = max((row[norm][1] for row in table.values() if math.isfinite(row[norm][1])), default=0)
        for row in table.values():
            row[norm].append(min(1, row[norm][1] / largest) if largest else 0)
    return table


def _quartiles(sizes: Tensor) -> list[float]:
    ordered, quarter = torch.sort(sizes).values, (len(sizes) - 1) // 4
    return [float(ordered[quarter]), median(sizes), float(ordered[-1 - quarter])]


def _pairs(audit: Audit) -> list[list[canvas.Panel]]:
    """For the commonest pairs, a row of neighbour ratios and a row of distances."""
    traces, ratios, distances = attack_traces(audit), [], []
    for pair, _ in moves(*(audit.adversarial[name] for name in traces)).most_common(PAIRS):
        counts = {name: path.pairs().get(pair, 0) for name, path in traces.items()}
        if not (enough := {name: traces[name] for name, n in counts.items() if n >= FEWEST_PER_PAIR}):
            continue
        title, most = (
            " → ".join(words.short(audit.classes[c]) for c in pair),
            max(counts, key=counts.__getitem__),
        )
        ratios.append(panel(title, trace_figures.ratio, enough, _colours(audit), pair))
        title += f" ({words.title(most)}, {counts[most]} examples)"
        distances.append(panel(title, trace_figures.distances, traces[most], pair))
    return [ratios, distances] if ratios else []
