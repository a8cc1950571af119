"""Testing which reading of a data set fits a model, by running the model on a sample."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.core.rows import Inputs, subset
from advgeom.data import Data

SAMPLE = 512  # So many inputs tell two readings apart, and cost little beside an attack.
SAMPLE_VALUES = 1 << 24  # Large images are sampled more sparingly, to bound the memory.
STANDARD_ERRORS = 2  # A lead of this size comes about by chance in about one case in forty.


@dataclass(frozen=True)
class Sample:
    """Some inputs of a data set, with their class indices on the CPU."""

    x: Tensor
    y: Tensor


def draw_sample(data: Data, classes: Tensor | None = None) -> Sample:
    """Take evenly spread inputs, of the given classes only if there are any.

    Test inputs come first, because a model's mistakes on them tell more than its memory of the others.
    """
    room = max(32, min(SAMPLE, SAMPLE_VALUES // math.prod(data.shape)))
    parts: list[tuple[Inputs, Tensor]] = []
    for x, y in ((data.x_test, data.y_test.cpu()), (data.x_train, data.y_train.cpu())):
        rows = torch.arange(len(y)) if classes is None else torch.isin(y, classes).nonzero()[:, 0]
        rows = rows[y[rows].argsort(stable=True)]
        count = min(room, len(rows))
        rows = rows[torch.arange(count) * len(rows) // max(count, 1)]
        parts.append((subset(x, rows), y[rows]))
        room -= count
    return Sample(torch.cat([x[:].cpu() for x, _ in parts]), torch.cat([y for _, y in parts]))


def clearly_better(right: Tensor, other: Tensor) -> bool:
    """Tell whether one reading is right more often than another, by a sign test on the same inputs.

    Each argument says for every input whether the model classifies it correctly under that reading.
    """
    wins = int((right & ~other).sum())
    losses = int((other & ~right).sum())
    return wins > losses and wins - losses >= STANDARD_ERRORS * math.sqrt(wins + losses)


def accuracy(right: Tensor) -> str:
    """Write the share of correct inputs as a percentage, for a note."""
    return f"{float(right.float().mean()):.0%}"
