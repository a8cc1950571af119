"""The audit's report."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from advgeom.attacks import figures as attack_figures
from advgeom.attacks import image_figures
from advgeom.attacks.diagnostics import figures as check_figures
from advgeom.attacks.result import Status, median, share
from advgeom.manifold import figures as trace_figures
from advgeom.manifold import map_figures
from advgeom.report import canvas, images, words
from advgeom.report.canvas import Drawing, panel
from advgeom.report.intervals import share_interval
from advgeom.report.pages import as_json, render
from advgeom.response import figures as response_figures
from advgeom.threat.norms import NAMES
from advgeom.verification.figures import band
from advgeom.workflows.audit import gallery
from advgeom.workflows.audit.explorer import SCRIPTS
from advgeom.workflows.audit.explorer.embedding import Explorer
from advgeom.workflows.audit.findings import (
    attack_colours,
    attack_traces,
    confusions,
    findings,
    goal,
    has_unit_pixels,
    main_attack,
    meaning,
    quoted,
    tone,
    typical_distances,
)
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.evaluation.verdict import Verdict

TEMPLATE = Path(__file__).with_name("audit.html")
MOST_BYTES = 7_900_000  # of the page, which leaves room under 8 MB for the sentences on what did not fit
TRACED_PAIRS = 3  # that get curves of their own ...
FEWEST_PER_PAIR = 5  # ... from the attacks with this many examples of them
SMALL = 2.9, 2.35  # inches of a panel that stands four abreast
WIDE = 5, 3.1  # and of one that stands two abreast


class Tile(NamedTuple):
    """A headline number. `attack` gives it that attack's colour."""

    attack: str | None
    label: str
    value: str
    meaning: str


def plot(audit: Audit, **where: Any) -> Figure:
    """Draw accuracy against budget in each norm, and where the examples cross."""
    drawings = _accuracy(audit) + _neighbours(audit)
    return canvas.sheet(drawings, columns=2 if len(drawings) == 4 else 3, **where)


@canvas.styled
def page(audit: Audit) -> str:
    """Fill audit.html, with as much of each input's details as the page has room for."""
    fill = _with_fixed_parts(audit)

    def filled(explorer: Explorer) -> str:
        return fill(
            explorer=explorer.data, explorer_json=as_json(explorer.data), explorer_notes=explorer.notes
        )

    outline = Explorer.outline(audit)
    return filled(outline.detailed(audit, MOST_BYTES - len(filled(outline).encode())))


def _with_fixed_parts(audit: Audit) -> Callable[..., str]:
    """Draw all but the explorer, and return a function that renders the page given the explorer's values."""
    x = main_attack(audit).inputs
    return partial(
        render,
        TEMPLATE,
        SCRIPTS,
        audit=audit,
        summary=audit.summary(),
        shape=words.shape(x),
        pictured=images.is_image(x),
        aspect=images.aspect(x) if images.is_image(x) else None,
        colours=attack_colours(audit),
        goal=goal(audit),
        tone=tone(audit),
        verdict=Verdict.of(audit.check),
        findings=findings(audit),
        tiles=_tiles(audit),
        accuracy=[panel(*drawing, size=SMALL) for drawing in _accuracy(audit)],
        distances=_distances(audit),
        cards={
            name: gallery.cards(adv, audit.audited.classes, images.extent(x), audit.audited.features)
            for name, adv in (audit.attacks | audit.rubbish).items()
        },
        confusion={name: confusions(adv) for name, adv in audit.attacks.items() if adv.success.any()},
        neighbours=[panel(*drawing, size=WIDE) for drawing in _neighbours(audit)],
        hulls=[
            panel(words.title(name), trace_figures.distances, path, size=(3.4, 2.6))
            for name, path in attack_traces(audit).items()
        ],
        entangled=_entangled(audit),
        still_maps=_still_maps(audit),
        strips=_strips(audit),
        pairs=_pairs(audit),
        angles=_angles(audit),
        severities=audit.corruptions
        and panel("Common corruptions", image_figures.by_severity, audit.corruptions, size=WIDE),
        boundaries=_boundaries(audit),
        advice=audit.recommendations,
        rubbish=_rubbish(audit),
        reliability=audit.calibration
        and panel("Reliability diagram", check_figures.reliability, audit.calibration, size=(3.7, 3.2)),
    )


def _tiles(audit: Audit) -> list[Tile]:
    accuracy = audit.test_answers
    interval = words.interval(share_interval(int(accuracy.correct.sum()), len(accuracy)))
    tiles = [Tile(None, "Accuracy", words.percent(accuracy.value), f"without an attack ({interval})")]
    if audit.standard is not None and audit.robust is not None:
        norm = NAMES[audit.standard.norm]
        budget = f"within {words.NORMS[norm]} {quoted(audit, norm, audit.standard.budget)}"
        tiles.append(Tile(None, "Robust accuracy", words.percent(share(audit.robust)), budget))
    for norm, distance in typical_distances(audit).items():
        text = meaning(audit, norm)
        if norm == "linf" and has_unit_pixels(audit) and math.isfinite(distance):
            text += f" ({quoted(audit, norm, distance)})"
        value = words.size(distance) if math.isfinite(distance) else "not found"
        tiles.append(Tile(norm, f"Median {words.NORMS[norm]}", value, text))
    return tiles


def _entangled(audit: Audit) -> list[canvas.Panel]:
    if audit.entanglement is None:
        return []
    return [
        panel("Examples among clean inputs", map_figures.entangled, audit.entanglement, size=WIDE),
        panel("Classes among each other", map_figures.classes_entangled, audit.entanglement, size=WIDE),
    ]


def _still_maps(audit: Audit) -> list[canvas.Panel]:
    """Draw the first, the middle and the last layer's map, for a reader without scripts."""
    found = audit.entanglement
    if found is None or found.coordinates is None:
        return []

    def draw(axes: Axes, layer: int) -> None:
        map_figures.layer_map(axes, found, layer, audit.classes)
        axes.set_rasterized(True)  # As vectors, the points would take ten times the bytes.

    layers = canvas.spread(len(found.layers), 3)
    return [panel(found.layer_titles[layer], draw, layer, size=(3.6, 3.6)) for layer in layers]


def _strips(audit: Audit) -> list[gallery.Strip]:
    x = main_attack(audit).inputs
    if not images.is_image(x):
        return []
    sets = {name: (audit.adversarial[name], path) for name, path in attack_traces(audit).items()}
    return gallery.strips(sets, audit.classes, images.extent(x))


def _angles(audit: Audit) -> canvas.Panel | None:
    if audit.spatial is None or not (audit.spatial.status == Status.FOUND).any():
        return None
    return panel("The worst rotation", image_figures.angles, audit.spatial, size=WIDE)


def _boundaries(audit: Audit) -> list[canvas.Panel]:
    if not any(boundary.summary()["measured"] for boundary in audit.boundaries.values()):
        return []
    reach = response_figures.boundary_reach(list(audit.boundaries.values()))
    return [
        panel(words.title(name), response_figures.boundary, boundary, reach, size=SMALL)
        for name, boundary in audit.boundaries.items()
    ]


def _rubbish(audit: Audit) -> list[canvas.Panel]:
    traces = {name: audit.traces[name] for name in audit.rubbish if name in audit.traces}
    if not traces:
        return []
    colours = attack_colours(audit)
    clean = next((path.controls.get("clean") for path in attack_traces(audit).values()), None)
    return [
        panel("Does it land among the predicted class?", trace_figures.share, traces, colours, size=WIDE),
        panel("How far is it from the training data?", trace_figures.hull, traces, colours, clean, size=WIDE),
    ]


def _accuracy(audit: Audit) -> list[Drawing]:
    drawings = []
    budget = audit.summary()["budget"]
    attacks = audit.attacks | audit.evidence
    for norm, title in words.NORMS.items():
        curves = {name: audit.distance(name) for name, adv in attacks.items() if NAMES[adv.norm] == norm}
        mark = (budget["size"], budget["robust_accuracy"]) if budget and budget["norm"] == norm else None
        if curves:
            label = meaning(audit, norm).replace(", ", ",\n")
            drawings.append((f"{title} budget", _curves, audit, norm, curves, label, mark))
    return drawings


def _curves(
    axes: Axes,
    audit: Audit,
    norm: str,
    curves: dict[str, Tensor],
    label: str,
    mark: tuple[float, float] | None,
) -> None:
    """Draw accuracy under attack, and in the certificate's norm the band down to the proven accuracy."""
    attack_figures.accuracy(axes, curves, attack_colours(audit), label, mark)
    if audit.certificate is not None and NAMES[audit.certificate.norm] == norm:
        band(axes, audit.certificate)


def _neighbours(audit: Audit) -> list[Drawing]:
    traces = attack_traces(audit)
    if not traces:
        return []
    return [
        ("Whose neighbours are they?", trace_figures.ratio, traces, attack_colours(audit)),
        ("How many have crossed?", trace_figures.crossed, traces, attack_colours(audit)),
    ]


def _distances(audit: Audit) -> dict[str, dict[str, list[float]]]:
    """Return by attack and norm the three quartiles, and the median as a share of the largest median."""
    table = {
        name: {norm: _quartiles(sizes) for norm, sizes in adv.distances.items()}
        for name, adv in (audit.attacks | audit.evidence).items()
    }
    for norm in words.NORMS:
        largest = max((row[norm][1] for row in table.values() if math.isfinite(row[norm][1])), default=0)
        for row in table.values():
            row[norm].append(min(1, row[norm][1] / largest) if largest else 0)
    return table


def _quartiles(sizes: Tensor) -> list[float]:
    ordered = sizes.sort().values
    quarter = (len(sizes) - 1) // 4
    return [float(ordered[quarter]), median(sizes), float(ordered[-1 - quarter])]


def _pairs(audit: Audit) -> list[list[canvas.Panel]]:
    """Draw a row of neighbour ratios and a row of distances for the commonest pairs of classes."""
    traces = attack_traces(audit)
    ratios, distances = [], []
    for pair, _ in confusions(*(audit.adversarial[name] for name in traces)).most_common(TRACED_PAIRS):
        counts = {name: path.pairs().get(pair, 0) for name, path in traces.items()}
        enough = {name: traces[name] for name, n in counts.items() if n >= FEWEST_PER_PAIR}
        if enough:
            title = " → ".join(words.short(audit.classes[c]) for c in pair)
            ratios.append(panel(title, trace_figures.ratio, enough, attack_colours(audit), pair))
            most = max(counts, key=counts.__getitem__)
            title += f" ({words.title(most)}, {counts[most]} examples)"
            distances.append(panel(title, trace_figures.distances, traces[most], pair))
    return [ratios, distances] if ratios else []
