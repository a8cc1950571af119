"""The labelled inputs that an attack may draw on, usually the training data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.core.rows import Inputs

MOST_REFERENCES = 2048  # that are read, evenly spread; more rarely hold a class that these lack
REFERENCE_VALUES = 1 << 26  # the most values that they may hold together


@dataclass(frozen=True)
class References:
    """Labelled inputs from which starting points are taken."""

    x: Inputs
    labels: Tensor

    def excerpt(self) -> tuple[Tensor, Tensor]:
        """Read a bounded number of them, taken from each class in turn."""
        by_class = self.labels.argsort(stable=True)
        counts = self.labels.bincount()
        turn = torch.arange(len(by_class)) - (counts.cumsum(0) - counts)[self.labels[by_class]]
        most = max(len(counts), min(MOST_REFERENCES, REFERENCE_VALUES // self.x.shape[1:].numel()))
        rows = by_class[turn.argsort(stable=True)[:most]].sort().values
        return self.x[rows], self.labels[rows]
