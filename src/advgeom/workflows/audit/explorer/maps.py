"""The points of each layer's map: training inputs by class, and the listed inputs' examples among them."""

from collections.abc import Container
from typing import NamedTuple, TypedDict

from matplotlib.colors import to_hex

from advgeom.manifold.entanglement_result import REFERENCES
from advgeom.manifold.map_figures import CLASS_SHADES
from advgeom.report import canvas, words
from advgeom.workflows.audit.result import Audit

GRID = 999  # places along each side of a map, which is finer than a screen shows it
MOST_PLACES = 120_000  # over all layers, which take about a megabyte; a deep model's maps skip some layers


class Point(NamedTuple):
    """A training input, which has no `attack`, or an example of the audited input at `position`."""

    label: int
    attack: str | None
    position: int | None


class Maps(TypedDict):
    """For each layer, the `places` of all `points` as (x, y). Classes take the `colours` in turn."""

    layers: list[str]
    attacks: list[str]
    colours: list[str]
    points: list[Point]
    places: list[list[list[int]]]


def maps(audit: Audit, listed: Container[int]) -> Maps | None:
    """Collect the maps, if the audit made any."""
    found = audit.entanglement
    if found is None or found.coordinates is None:
        return None
    positions = audit.attacked.nonzero()[:, 0].tolist()
    points = {}
    members = zip(found.member.tolist(), found.rows_in_set.tolist(), found.labels.tolist(), strict=True)
    for index, (member, row, label) in enumerate(members):
        name = found.sets[member]
        if name == REFERENCES:
            points[index] = Point(label, None, None)
        elif name in audit.adversarial and positions[row] in listed:
            points[index] = Point(label, name, positions[row])
    layers = canvas.spread(len(found.layers), max(2, MOST_PLACES // len(points)))
    places = found.coordinates[list(points)][:, layers]
    low, high = places.aminmax(dim=0)
    places = (GRID * (places - low) / (high - low)).nan_to_num(0).round().long()
    return Maps(
        layers=[words.short(found.layer_titles[layer], 40) for layer in layers],
        attacks=list(dict.fromkeys(point.attack for point in points.values() if point.attack)),
        colours=[to_hex(CLASS_SHADES(shade)) for shade in range(CLASS_SHADES.N)],
        points=list(points.values()),
        places=places.transpose(0, 1).tolist(),
    )
