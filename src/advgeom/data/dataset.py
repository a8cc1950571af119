"""A labelled data set, split for training and testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.inputs import as_inputs, as_labels, as_tensor

PARTS = ("x_train", "y_train", "x_test", "y_test")
MAX_CLASSES = 100_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Data:
    """Floating-point inputs (images as (n, channels, height, width) in [0, 1]) and their class indices."""

    name: str
    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    classes: tuple[str, ...]  # a name for each class index

    @classmethod
    def from_arrays(
        cls,
        x_train: Any,
        y_train: Any,
        x_test: Any,
        y_test: Any,
        *,
        name: str = "arrays",
        classes: Sequence[str] | None = None,
    ) -> Self:
        """Check four arrays. Those of type uint8 are pixels: scaled to [0, 1], with channels put first."""
        train, test = _inputs(x_train, "x_train"), _inputs(x_test, "x_test")
        if train.shape[1:] != test.shape[1:]:
            raise AdvgeomError(
                f"x_train has shape {tuple(train.shape)} and x_test {tuple(test.shape)}. "
                "Give both splits the same shape per input."
            )
        y_train, y_test = (
            as_labels(y_train, len(train), name="y_train"),
            as_labels(y_test, len(test), name="y_test"),
        )
        count = int(max(y_train.max(), y_test.max())) + 1
        if count > (limit := MAX_CLASSES if classes is None else len(classes)):
            raise AdvgeomError(
                f"The labels reach {count - 1}, but there is room for {limit} classes. "
                "Number the classes from 0, and name either all of them or none."
            )
        names = tuple(map(str, range(count) if classes is None else classes))
        return cls(name=name, x_train=train, y_train=y_train, x_test=test, y_test=y_test, classes=names)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.x_train.shape[1:])

    def __repr__(self) -> str:
        return (
            f"Data({self.name!r}, train={len(self.x_train)}, test={len(self.x_test)}, "
            f"shape={self.shape}, classes={len(self.classes)})"
        )


def _inputs(value: Any, name: str) -> Tensor:
    x = as_tensor(value, name)
    if x.dtype == torch.uint8:
        if x.ndim == 3:
            x = x[:, None]
        elif x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
            x = x.permute(0, 3, 1, 2)
        x = x.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
    elif not (x.is_floating_point() or x.is_complex()):
        x = x.float()
    x = as_inputs(x, name)
    if not len(x):
        raise AdvgeomError(f"{name} is empty. Give each split at least one input.")
    return x
