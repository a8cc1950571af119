"""Single examples for a page: as pictures where inputs are images, and otherwise as changed features."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from advgeom.attacks.result import Adversarial
from advgeom.manifold import Trace
from advgeom.report import canvas, images
from advgeom.workflows.audit.features import Features

CARDS = 4  # of each attack, which fill one row
RUBBISH_CARDS = 10  # of each kind of noise, which are smaller
CHANGED_FEATURES = 3  # that a card lists
STRIPS = 7  # the fewest that are tried for
STRIP_LAYERS = 12  # the most that fit across the page


class Card(NamedTuple):
    """One example. Rubbish has no `original` class."""

    original: str | None
    predicted: str
    confidence: float
    distance: float
    pictures: list[str]  # the clean input, the perturbation and the example; for rubbish only the last
    changes: list[str]  # the largest, where there are no pictures


class Frame(NamedTuple):
    """An example's projected image at one layer, and the share of its neighbours in the original class."""

    layer: str
    picture: str
    ratio: float
    crossed: bool


class Strip(NamedTuple):
    """One example, followed through the layers."""

    attack: str
    original: str
    predicted: str
    example: str
    frames: list[Frame]


def cards(
    adv: Adversarial, classes: Sequence[str], extent: tuple[float, float], features: Features
) -> list[Card]:
    """Show successes at evenly spaced ranks of distance, so that the choice flatters nobody."""
    rows = adv.success.nonzero()[:, 0]
    if adv.labels is None:
        chosen = rows[:RUBBISH_CARDS].tolist()
    else:
        ranked = rows[adv.distance[rows].argsort(stable=True)]
        n = min(CARDS, len(rows))
        chosen = [int(ranked[(2 * i + 1) * len(rows) // (2 * n)]) for i in range(n)]
    return [_card(adv, row, classes, extent, features) for row in chosen]


def strips(
    sets: Mapping[str, tuple[Adversarial, Trace]], classes: Sequence[str], extent: tuple[float, float]
) -> list[Strip]:
    """Show projected images layer by layer.

    The sets take turns. Each gives the example that loses most of its class's neighbours, among the pairs
    of classes that are not shown yet.
    """
    shown: dict[tuple[int, int], Strip] = {}
    turns = [*sets, *reversed(list(sets))][: max(len(sets), STRIPS)]
    for name in turns:
        adv, path = sets[name]
        assert path.labels is not None
        losses = path.ratio[path.image_rows, 0] - path.ratio[path.image_rows, -1]
        for place in losses.argsort(descending=True, stable=True).tolist():
            row = int(path.image_rows[place])
            original, predicted = int(path.labels[row]), int(path.predicted[row])
            if (original, predicted) not in shown:
                example = images.picture(adv.examples[row], *extent)
                frames = _frames(path, place, extent)
                shown[original, predicted] = Strip(
                    name, classes[original], classes[predicted], example, frames
                )
                break
    return sorted(shown.values(), key=lambda strip: list(sets).index(strip.attack))


def _frames(path: Trace, place: int, extent: tuple[float, float]) -> list[Frame]:
    """Show the example at `place` among those that have projected images."""
    row = int(path.image_rows[place])
    crossing = int(path.crossing[row])
    return [
        Frame(
            layer=path.layer_titles[layer],
            picture=images.picture(path.images[place, layer], *extent),
            ratio=float(path.ratio[row, layer]),
            crossed=0 <= crossing <= layer,
        )
        for layer in canvas.spread(len(path.layers), STRIP_LAYERS)
    ]


def _card(
    adv: Adversarial, row: int, classes: Sequence[str], extent: tuple[float, float], features: Features
) -> Card:
    clean, example = adv.inputs[row], adv.examples[row]
    pictures, changes = [], []
    if not images.is_image(adv.inputs):
        changes = features.change_lines(clean, example, CHANGED_FEATURES)
    elif adv.labels is None:
        pictures = [images.picture(example, *extent)]
    else:
        pictures = [
            images.picture(clean, *extent),
            images.difference(example.float() - clean.float()),
            images.picture(example, *extent),
        ]
    return Card(
        original=None if adv.labels is None else classes[int(adv.labels[row])],
        predicted=classes[int(adv.predicted[row])],
        confidence=float(adv.confidence[row]),
        distance=float(adv.distance[row]),
        pictures=pictures,
        changes=changes,
    )
