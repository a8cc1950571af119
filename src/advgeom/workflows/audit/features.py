"""Inputs that are no pictures, and their changes, in the words of the user's data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advgeom.data.schema import Change, Schema
from advgeom.report.words import short

DIGITS = 5  # of a plain array's values, which is enough to show all but the faintest change
LONGEST_TEXT = 40  # letters of a feature's name or value in a line


@dataclass(frozen=True)
class Features:
    """Writes a table's rows by its schema, and any other array by its column names or indices."""

    schema: Schema | None
    columns: Sequence[str]

    def describe(self, x: Tensor, most: int | None = None) -> dict[str, str]:
        """Write the value of each feature of one input, or of the first `most`."""
        if self.schema is not None:
            return self.schema.describe(x, most)
        values = x.flatten()[:most].tolist()
        return {self._name(place, x): _written(value) for place, value in enumerate(values)}

    def changes(self, clean: Tensor, example: Tensor, most: int | None = None) -> list[Change]:
        """List the features that an example changes, or the `most` that it changes most, largest first."""
        if self.schema is not None:
            return self.schema.changes(clean, example, most)
        before, after = clean.flatten().cpu().double(), example.flatten().cpu().double()
        sizes = (after - before).nan_to_num(0).abs()
        changed = int(torch.count_nonzero(sizes))
        places = sizes.topk(min(changed, most or changed)).indices
        rows = torch.stack([before, after, sizes], 1)[places].tolist()
        return [
            Change(self._name(place, clean), _written(old), _written(new), size)
            for place, (old, new, size) in zip(places.tolist(), rows, strict=True)
        ]

    def value_lines(self, x: Tensor, most: int) -> list[str]:
        """Write the first features of an input, one to a line, and say if there are more."""
        values = self.describe(x, most + 1).items()
        return _cut([f"{_fitted(feature)}: {_fitted(value)}" for feature, value in values], most)

    def change_lines(self, clean: Tensor, example: Tensor, most: int) -> list[str]:
        """Write an example's largest changes, one to a line, and say if there are more."""
        changes = (map(_fitted, change[:3]) for change in self.changes(clean, example, most + 1))
        return _cut([f"{feature}: {before} → {after}" for feature, before, after in changes], most)

    def _name(self, place: int, x: Tensor) -> str:
        if self.columns:
            return self.columns[place]
        return f"x{[int(index) for index in np.unravel_index(place, x.shape)]}"


def _cut(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], "and more"]


def _fitted(text: str) -> str:
    return short(text, LONGEST_TEXT)


def _written(value: float) -> str:
    return f"{value:.{DIGITS}g}"
