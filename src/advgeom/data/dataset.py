"""A labelled data set, split for training and testing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs, Rows, subset
from advgeom.core.validation import as_features, as_labels

PARTS = ("x_train", "y_train", "x_test", "y_test")
TRAIN_NAMES, TEST_NAMES = ("train", "training"), ("test", "testing", "val", "valid", "validation")
TEST_EVERY = 5
MAX_CLASSES = 100_000
MAX_VALUES = 1 << 31  # in memory at once: 8 GB as float32

X = TypeVar("X", bound=Inputs, covariant=True)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Data(Generic[X]):
    """Floating-point inputs (images as (n, channels, height, width) in [0, 1]) and their class indices.

    The inputs are tensors. Only `stream` may leave them on disk, as `Rows`.
    """

    name: str
    x_train: X
    y_train: Tensor
    x_test: X
    y_test: Tensor
    classes: tuple[str, ...]  # a name for each class index
    features: tuple[str, ...] = ()  # a table's column names
    numbered: bool = True  # the source gave the indices; otherwise they only follow the sorted names
    notes: tuple[str, ...] = ()  # every guess that was made in reading and matching

    @staticmethod
    def from_arrays(
        x_train: Any,
        y_train: Any,
        x_test: Any,
        y_test: Any,
        *,
        name: str = "arrays",
        classes: Sequence[str] | None = None,
    ) -> "Data[Any]":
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
        return Data(name=name, x_train=train, y_train=y_train, x_test=test, y_test=y_test, classes=names)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.x_train.shape[1:])

    def __repr__(self) -> str:
        return (
            f"Data({self.name!r}, train={len(self.x_train)}, test={len(self.x_test)}, "
            f"shape={self.shape}, classes={len(self.classes)})"
        )


def split(x: Inputs, y: Tensor, testing: Tensor | None = None) -> tuple[Inputs, Tensor, Inputs, Tensor]:
    """The four parts. Without the mask `testing`, every fifth input in order of class is for testing."""
    if testing is None:
        held = y.cpu().argsort(stable=True)[::TEST_EVERY]
        testing = torch.zeros(len(y), dtype=torch.bool).index_fill_(0, held, True)
    return subset(x, ~testing), y[~testing], subset(x, testing), y[testing]


def number(labels: Sequence[str]) -> tuple[Tensor, dict[str, Any]]:
    """Each label's index, and the `classes` and `numbered` of their data. Plain numbers keep their value."""
    classes = sorted(set(labels))
    if any(label.startswith("-") for label in classes) and all(re.fullmatch(r"-?[0-9]+", c) for c in classes):
        classes.sort(key=int)
    if numbered := all(re.fullmatch(r"0|[1-9][0-9]{0,3}", label) for label in classes):
        classes = [str(i) for i in range(max(map(int, classes)) + 1)]
    index = {label: i for i, label in enumerate(classes)}
    return torch.tensor([index[label] for label in labels]), {"classes": tuple(classes), "numbered": numbered}


def require_memory(values: int, subject: str, cure: str) -> None:
    if values > MAX_VALUES:
        raise AdvgeomError(
            f"{subject} would take {values / (1 << 28):,.1f} GB of memory, and the limit is "
            f"{MAX_VALUES >> 28} GB. {cure}"
        )


def _inputs(value: Any, name: str) -> Inputs:
    x = value if isinstance(value, Rows) else as_features(value, name)
    if not len(x):
        raise AdvgeomError(f"{name} is empty. Give each split at least one input.")
    return x
