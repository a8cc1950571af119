"""A labelled data set, split for training and testing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs, excerpt, mapped
from advgeom.data.arrays import BYTES_NOTE, LabelledSet, count_values, require_memory
from advgeom.data.origins import Origins
from advgeom.data.schema import Schema

if TYPE_CHECKING:
    import pandas as pd

PARTS = ("x_train", "y_train", "x_test", "y_test")
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # In order of preference.
MAX_CLASSES = 100_000  # Larger labels are far more often identifiers than class indices.

Split = Literal["train", "test"]
X = TypeVar("X", bound=Inputs, covariant=True)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Doubts:
    """What the source of a data set leaves open, and only a model can settle."""

    class_order: bool = False  # The labels were text, which other programs may number differently.
    pixel_scale: bool = False  # The inputs were flat uint8 arrays, which may or may not be pixels.
    gray_as_colour: bool = False  # Gray image files were repeated as three channels.
    case_sensitive: "Data[Any] | None" = None  # The same data if `A` and `a` are two classes.
    # A table's training and test rows with their exact values, to be encoded as a model takes them.
    frames: "tuple[pd.DataFrame, pd.DataFrame] | None" = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Data(Generic[X]):
    """Floating-point inputs and their class indices, split for training and testing.

    Attributes
    ----------
    name
        A name for titles.
    x_train, x_test
        The inputs, of shape (n, ...). Images are (n, channels, height, width) in [0, 1]. They are
        tensors, except that `stream` may leave them on disk, as `Rows`.
    y_train, y_test
        The class indices, of shape (n,).
    classes
        A name for each class index.
    features
        A table's column names, if it has a header.
    schema
        For a table file or a DataFrame, what is known about its columns. Its text is then encoded as codes,
        and its missing values as NaN. For all other data it is None.
    published
        Whether this is one of the public data sets that are known by name.
    origin_keys
        What `origins` reads, for the training and the test inputs.
    numbered
        Whether the source gave the class indices. Otherwise they follow the sorted names.
    notes
        One sentence for each guess that was made in reading the data or in matching it to a model.
    doubts
        What `audit` and `compare` go on to settle by running the model.
    """

    name: str
    x_train: X
    y_train: Tensor
    x_test: X
    y_test: Tensor
    classes: tuple[str, ...]
    features: tuple[str, ...] = ()
    schema: Schema | None = None
    published: bool = False
    origin_keys: tuple[Origins | None, Origins | None] = (None, None)
    numbered: bool = True
    notes: tuple[str, ...] = ()
    doubts: Doubts = Doubts()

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
        """Check four arrays and make a data set of them.

        Parameters
        ----------
        x_train, x_test
            Tensors or arrays of shape (n, ...). Those of type uint8 that are shaped like images are
            divided by 255, and get their channel axis first. All others keep their values.
        y_train, y_test
            The class indices, of shape (n,).
        name
            A name for titles.
        classes
            A name for each class index. The default is the index itself.

        Returns
        -------
        Data
            The data set, with a note on each change to the inputs.

        Raises
        ------
        AdvgeomError
            If a split is empty, the shapes disagree, a value is not finite, a label is no class
            index, or the inputs have more than 2³¹ values.

        Examples
        --------
        >>> x, y = [[0.1, 0.2], [0.9, 0.8]], [0, 1]
        >>> Data.from_arrays(x, y, x, y, classes=["low", "high"])
        Data('arrays', train=2, test=2, shape=(2,), classes=2)
        """
        require_memory(count_values(x_train) + count_values(x_test), "The inputs")
        train = LabelledSet.from_arrays(x_train, y_train, "train")
        test = LabelledSet.from_arrays(x_test, y_test, "test")
        return from_splits(train, test, name=name, classes=classes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.x_train.shape[1:])

    def origins(self, split: Split = "test", rows: Any = None) -> list[str]:
        """Name inputs as they are found in their source.

        Parameters
        ----------
        split
            "train" or "test".
        rows
            Indices into that split, or a mask. The default is all of it.

        Returns
        -------
        list of str
            For each input, its path within the image folder, its line in the table file, its label in the
            DataFrame's index, or its place in the array or `Dataset`. No name is an absolute path.

        Raises
        ------
        AdvgeomError
            If `split` is neither of the two.

        Examples
        --------
        >>> import advgeom as ag
        >>> ag.data.load(([[0.1], [0.2], [0.3]], [1, 0, 1])).origins("train")
        ['row 0', 'row 2']
        """
        origins = split_origins(self, split)
        if rows is None:
            return origins.names()
        chosen = torch.as_tensor(rows).flatten()
        return origins[chosen if chosen.dtype == torch.bool else chosen.long()].names()

    def __repr__(self) -> str:
        return (
            f"Data({self.name!r}, train={len(self.x_train)}, test={len(self.x_test)}, "
            f"shape={self.shape}, classes={len(self.classes)})"
        )


def from_splits(
    train: LabelledSet, test: LabelledSet, *, name: str = "arrays", classes: Sequence[str] | None = None
) -> Data[Any]:
    """Join a training set and a test set, after checking that they fit each other and `classes`."""
    for split, part in (("x_train", train), ("x_test", test)):
        if not len(part.x):
            raise AdvgeomError(f"{split} is empty. Give each split at least one input.")
    if train.x.shape[1:] != test.x.shape[1:]:
        raise AdvgeomError(
            f"x_train has shape {tuple(train.x.shape)} and x_test {tuple(test.x.shape)}. "
            "Give both splits the same shape per input."
        )
    if train.unscaled_bytes != test.unscaled_bytes:
        raise AdvgeomError("Only one split is uint8, so their scales may differ. Give both the same type.")
    count = max(int(train.y.max()), int(test.y.max())) + 1
    room = MAX_CLASSES if classes is None else len(classes)
    if count > room:
        raise AdvgeomError(
            f"The labels reach {count - 1}, but there is room for {room} classes. "
            "Number the classes from 0, and name either all of them or none."
        )
    return Data(
        name=name,
        x_train=train.x,
        y_train=train.y,
        x_test=test.x,
        y_test=test.y,
        classes=tuple(map(str, range(count) if classes is None else classes)),
        origin_keys=(train.origins, test.origins),
        notes=tuple(dict.fromkeys(train.notes + test.notes)),
        doubts=Doubts(pixel_scale=train.unscaled_bytes),
    )


def split_origins(data: Data, split: Split) -> Origins:
    """Give the origins of one split. Inputs without any, or that were since replaced, go by their places."""
    if split not in ("train", "test"):
        raise AdvgeomError(f"split is {split!r}, but must be 'train' or 'test'.")
    known = data.origin_keys[split == "test"]
    count = len(data.y_test if split == "test" else data.y_train)
    return known if known is not None and len(known) == count else Origins.counted(count, f"{split} row ")


def with_notes(data: Data, *notes: str) -> Data:
    """Add notes to a data set."""
    return replace(data, notes=data.notes + notes)


def with_inputs(data: Data, convert: Callable[[Tensor], Tensor]) -> Data:
    """Apply `convert` to the batches of both splits. Inputs on disk are converted as they are read."""
    return replace(data, x_train=mapped(data.x_train, convert), x_test=mapped(data.x_test, convert))


def used_classes(data: Data) -> list[int]:
    """List the class indices that occur in either split."""
    return sorted({*data.y_train.unique().tolist(), *data.y_test.unique().tolist()})


def renumbered(data: Data, table: Tensor, classes: Sequence[str]) -> Data:
    """Replace each class index i by `table[i]`, which is an index into the new `classes`."""
    y_train, y_test = (table.to(y.device)[y] for y in (data.y_train, data.y_test))
    return replace(data, y_train=y_train, y_test=y_test, classes=tuple(classes))


def as_pixels(data: Data, reason: str) -> Data:
    """Divide flat uint8 inputs by 255 after all, and give `reason` in the notes."""
    notes = [note for note in data.notes if note != BYTES_NOTE]
    notes.append(f"The uint8 inputs are taken for pixels and divided by 255, because {reason}.")
    scaled = with_inputs(data, lambda x: x / 255)
    return replace(scaled, notes=tuple(notes), doubts=replace(data.doubts, pixel_scale=False))


def guess_pixel_scale(data: Data) -> Data:
    """Settle the scale of flat uint8 inputs where there is no classifier to ask.

    They are taken for pixels if they reach 255, as a set of images nearly always does and a table of
    counts or flags seldom does.
    """
    if data.doubts.pixel_scale and float(excerpt(data.x_train).max()) == 255:
        return as_pixels(data, "they reach 255")
    return data
