"""Turning stored arrays into the floating-point batches that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs, subset
from advgeom.core.validation import as_inputs, as_labels, as_tensor, channels_last
from advgeom.data.origins import Origins

MAX_VALUES = 1 << 31  # The most values that are held in memory at once: 8 GB as float32.
TEST_EVERY = 5  # Without a given split, a fifth of the inputs is for testing.

SPLIT_NOTE = "The data is not split, so every fifth input, in order of class, is for testing."
BYTES_NOTE = "The inputs are uint8 but not shaped like images, so they are not divided by 255."


@dataclass(frozen=True, eq=False)
class LabelledSet:
    """Floating-point inputs with their class indices, and what was assumed in reading them."""

    x: Inputs
    y: Tensor
    notes: tuple[str, ...] = ()
    unscaled_bytes: bool = False  # The inputs were uint8, and were not taken for pixels.
    origins: Origins | None = None  # None stands for the inputs' places.

    @staticmethod
    def stored_as(stored: Tensor, x: Inputs, y: Tensor) -> "LabelledSet":
        """Describe the inputs `x`, which `as_features` made from batches like `stored`."""
        if stored.dtype != torch.uint8:
            return LabelledSet(x, y)
        if not _holds_pixels(stored):
            return LabelledSet(x, y, (BYTES_NOTE,), unscaled_bytes=True)
        note = "The inputs are uint8 and shaped like images, so they are divided by 255."
        if stored.shape[1:] != x.shape[1:]:
            note += f" They are rearranged from {tuple(stored.shape[1:])} to {tuple(x.shape[1:])}."
        return LabelledSet(x, y, (note,))

    @staticmethod
    def from_arrays(x: Any, y: Any, name: str) -> "LabelledSet":
        """Check and convert two arrays in memory. Errors call them `x_NAME` and `y_NAME`."""
        require_memory(count_values(x), f"x_{name}")
        stored = as_tensor(x, f"x_{name}")
        inputs = as_features(stored, f"x_{name}")
        if not len(inputs):
            raise AdvgeomError(f"x_{name} is empty. Give each split at least one input.")
        return LabelledSet.stored_as(stored, inputs, as_labels(y, len(inputs), name=f"y_{name}"))

    def split(self, testing: Tensor | None = None) -> tuple["LabelledSet", "LabelledSet"]:
        """Divide the set into a training set and a test set.

        Without the mask `testing`, every fifth input in order of class is for testing, so that the
        classes have the same shares in both sets.
        """
        notes = self.notes
        if testing is None:
            testing = torch.zeros(len(self.y), dtype=torch.bool)
            testing[self.y.cpu().argsort(stable=True)[::TEST_EVERY]] = True
            notes += (SPLIT_NOTE,)
        origins = self.origins or Origins.counted(len(self.y))
        train, test = (
            replace(self, x=subset(self.x, rows), y=self.y[rows], notes=notes, origins=origins[rows])
            for rows in (~testing, testing)
        )
        return train, test


def as_features(value: Any, name: str) -> Tensor:
    """Convert a stored batch to floating point.

    A uint8 batch that is shaped like images is divided by 255, and gets its channel axis first.
    Every other batch keeps its values and its shape.
    """
    x = as_tensor(value, name)
    if _holds_pixels(x):
        if x.ndim == 3:
            x = x[:, None]
        elif channels_last(x.shape[1:]):
            x = x.permute(0, 3, 1, 2)
        x = x.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
    elif not (x.is_floating_point() or x.is_complex()):
        x = x.float()
    return as_inputs(x, name)


def _holds_pixels(batch: Tensor) -> bool:
    """Tell whether a batch is uint8, and each of its inputs extends along at least two axes."""
    return batch.dtype == torch.uint8 and sum(side > 1 for side in batch.shape[1:]) >= 2


def count_values(array: Any) -> int:
    """Count an array's values from its shape, without touching them. A plain list counts as none."""
    shape: Sequence[int] = getattr(array, "shape", (0,))
    return math.prod(shape)


def require_memory(
    values: int, subject: str, cure: str = "Use fewer inputs, an image folder, a memmap or a Dataset."
) -> None:
    """Refuse to hold more than `MAX_VALUES` values in memory."""
    if values > MAX_VALUES:
        per_gigabyte = (1 << 30) // torch.float32.itemsize
        raise AdvgeomError(
            f"{subject} would take {values / per_gigabyte:,.1f} GB of memory, and the limit is "
            f"{MAX_VALUES // per_gigabyte} GB. {cure}"
        )
