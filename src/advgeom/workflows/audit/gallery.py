"""Single examples for a page: as pictures where inputs are images, and otherwise as changed features."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.manifold import Trace
from advgeom.report import canvas, images, words

CARDS, STRIPS, STRIP_LAYERS = 4, 7, 12


class Card(NamedTuple):
    original: str | None
    predicted: str
    confidence: float
    distance: float
    pictures: list[str]  # clean, change and example; for rubbish only the example
    features: list[str]  # the largest changes, where there are no pictures


class Frame(NamedTuple):
    layer: str
    picture: str
    ratio: float
    crossed: bool


class Strip(NamedTuple):
    attack: str
    original: str
    predicted: str
    example: str
    frames: list[Frame]


def cards(
    adv: Adversarial, classes: Sequence[str], extent: tuple[float, float], columns: Sequence[str] = ()
) -> list[Card]:
    """Successes at evenly spaced ranks of distance, so that the choice flatters nobody."""
    rows = adv.success.nonzero()[:, 0]
    if adv.labels is None:
        return [_card(adv, row, classes, extent, columns) for row in rows[:10].tolist()]
    n, ranked = min(CARDS, len(rows)), rows[adv.distance[rows].argsort(stable=True)]
    return [
        _card(adv, int(ranked[(2 * i + 1) * len(rows) // (2 * n)]), classes, extent, columns)
        for i in range(n)
    ]


def strips(
    sets: Mapping[str, tuple[Adversarial, Trace]], classes: Sequence[str], extent: tuple[float, float]
) -> list[Strip]:
    """Projected images by layer: from each set in turn, the example that moves most, of a new pair."""
    shown: dict[tuple[int, int], Strip] = {}
    for name in (*sets, *list(sets)[::-1])[: max(len(sets), STRIPS)]:
        adv, path = sets[name]
        assert path.labels is not None
        falls = path.ratio[path.image_rows, 0] - path.ratio[path.image_rows, -1]
        for place in falls.argsort(descending=True, stable=True).tolist():
            row, projected = int(path.image_rows[place]), path.images[place]
            if (pair := (int(path.labels[row]), int(path.predicted[row]))) not in shown:
                crossing, layers = int(path.crossing[row]), path.layer_titles
                frames = [
                    Frame(
                        layers[i],
                        images.picture(projected[i], *extent),
                        float(path.ratio[row, i]),
                        0 <= crossing <= i,
                    )
                    for i in canvas.spread(len(layers), STRIP_LAYERS)
                ]
                example = images.picture(adv.examples[row], *extent)
                shown[pair] = Strip(name, classes[pair[0]], classes[pair[1]], example, frames)
                break
    return sorted(shown.values(), key=lambda strip: list(sets).index(strip.attack))


def _card(
    adv: Adversarial, row: int, classes: Sequence[str], extent: tuple[float, float], columns: Sequence[str]
) -> Card:
    clean, example = adv.inputs[row].float(), adv.examples[row].float()
    pictures, features = [], []
    if not images.is_image(adv.inputs):
        features = _largest_changes(clean, example, columns)
    elif adv.labels is None:
        pictures = [images.picture(example, *extent)]
    else:
        pictures = [
            images.picture(clean, *extent),
            images.difference(example - clean),
            images.picture(example, *extent),
        ]
    original = None if adv.labels is None else classes[int(adv.labels[row])]
    sizes = float(adv.confidence[row]), float(adv.distance[row])
    return Card(original, classes[int(adv.predicted[row])], *sizes, pictures, features)


def _largest_changes(clean: Tensor, example: Tensor, columns: Sequence[str], most: int = 3) -> list[str]:
    change = (example - clean).abs().flatten()
    changed, lines = int(torch.count_nonzero(change)), []
    for flat in change.topk(min(most, changed)).indices.tolist():
        index = tuple(map(int, np.unravel_index(flat, clean.shape)))
        before, after = (words.size(float(x[index])) for x in (clean, example))
        lines.append(f"{words.short(columns[flat]) if columns else f'x{list(index)}'}: {before} → {after}")
    return lines + [f"and {changed - most:,} more"] * (changed > most)
