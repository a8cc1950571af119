"""What is known about a table's columns, and the way from a DataFrame to a tensor and back."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.core.validation import as_tensor
from advgeom.data.columns import Column

if TYPE_CHECKING:
    import pandas as pd

SHOWN_DIGITS = (6, 9, 17)  # A change is written with the fewest of these that show it.


class Change(NamedTuple):
    """One feature of an example, in the table's own units and words, with its `size` as a distance."""

    feature: str
    before: str
    after: str
    size: float


class FeatureUse(NamedTuple):
    """The share of examples that `changed` a feature, and its mean `share` of their perturbations."""

    feature: str
    changed: float
    share: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Schema(Result):
    """The columns of a table: their names, types, kinds, ranges and units.

    A table is attacked as a tensor with one number per cell. Text is a code, and a missing value is NaN.
    The schema holds no row, but it does hold every category that occurs. `rows()` lists the columns.

    Attributes
    ----------
    entries
        What is known about each column, in order.
    observed
        The number of rows from which the ranges and standard deviations come.

    Examples
    --------
    >>> import pandas as pd, advgeom as ag
    >>> frame = pd.DataFrame({"age": [30, 40, 50, 60], "job": ["cook", "vet", "vet", "cook"]})
    >>> schema = ag.data.load((frame, [0, 1, 0, 1])).schema
    >>> x = schema.encode(frame)
    >>> [change[:3] for change in schema.changes(x[0], x[1])]
    [('age', '30', '40'), ('job', 'cook', 'vet')]
    """

    entries: tuple[Column, ...]
    observed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "entries", tuple(Column(*entry) for entry in self.entries))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each column."""
        return tuple(column.name for column in self.entries)

    @cached_property
    def scale(self) -> Tensor:
        """For each column, the change that counts as a distance of 1."""
        return torch.tensor([column.scale for column in self.entries], dtype=torch.float64)

    @cached_property
    def features(self) -> dict[str, list[int]]:
        """The places of each feature's columns, by its name. A one-hot group is one feature."""
        features = defaultdict(list)
        for place, column in enumerate(self.entries):
            features[column.group or column.name].append(place)
        return dict(features)

    def encode(self, frame: "pd.DataFrame") -> Tensor:
        """Convert rows of the table to numbers, without losing any value.

        Parameters
        ----------
        frame
            A DataFrame that has the schema's columns, in any order.

        Returns
        -------
        Tensor
            A float64 tensor of shape (rows, columns).

        Raises
        ------
        AdvgeomError
            If a column is missing, or holds a category that the schema does not know.
        """
        keys = [column.key for column in self.entries]
        if absent := [key for key in keys if key not in frame.columns]:
            raise AdvgeomError(f"The table lacks the column {absent[0]!r}. Give all of the schema's columns.")
        frame = frame[keys]
        is_plain = [
            dtype.kind in "biuf" and not column.values
            for column, dtype in zip(self.entries, frame.dtypes, strict=True)
        ]
        x = np.empty(frame.shape)
        plain = slice(None) if all(is_plain) else is_plain
        x[:, plain] = frame.iloc[:, plain].to_numpy(np.float64, na_value=math.nan)
        for place in np.flatnonzero(np.logical_not(is_plain)).tolist():
            column, cells = self.entries[place], frame.iloc[:, place]
            x[:, place] = column.encode(cells)
            if column.values and len(unknown := cells[x[:, place] < 0]):
                raise AdvgeomError(
                    f"The column {column.name!r} has {unknown.iloc[0]!r} at index {unknown.index[0]}, which "
                    "is none of its categories. Use a schema that was made with those rows."
                )
        return torch.from_numpy(x)

    def decode(self, x: Any) -> "pd.DataFrame":
        """Convert encoded rows, such as adversarial examples, back to a table.

        Parameters
        ----------
        x
            A tensor or an array of shape (rows, columns).

        Returns
        -------
        pandas.DataFrame
            The rows with the original columns, types and categories. A column whose type cannot hold its
            values, such as an integer column that was declared continuous, becomes float64.

        Raises
        ------
        AdvgeomError
            If `x` has another number of columns.
        """
        import pandas as pd

        numbers = self._rows(x).numpy()
        if all(column.dtype == "float64" and not column.values for column in self.entries):
            return pd.DataFrame(numbers, columns=[column.key for column in self.entries], copy=True)
        cells = {}
        for column, decode, values in zip(self.entries, self._decoders, numbers.T.copy(), strict=True):
            decoded = decode(values)
            # pandas would otherwise infer a type of its own for Python objects.
            cells[column.key] = pd.Series(decoded, dtype=object) if decoded.dtype == object else decoded
        return pd.DataFrame(cells, copy=False)

    def describe(self, x: Any, most: int | None = None) -> dict[str, str]:
        """Write one encoded row in the table's own units and words.

        Parameters
        ----------
        x
            One row, of shape (columns,).
        most
            Write only so many of the first features.

        Returns
        -------
        dict
            The value of each feature. That of a one-hot group is the name of its level.
        """
        row = self._rows(as_tensor(x, "x").reshape(1, -1))[0].numpy()
        return {name: self._write(places, row) for name, places in self._feature_list[:most]}

    def changes(self, clean: Any, example: Any, most: int | None = None) -> list[Change]:
        """List what an adversarial example changes, in the table's own units and words.

        Parameters
        ----------
        clean, example
            One encoded row each.
        most
            List only so many of the largest changes.

        Returns
        -------
        list of Change
            Each changed feature, with its value before and after, the largest change first.
        """
        before, after = (self._rows(as_tensor(x, "x").reshape(1, -1)) for x in (clean, example))
        sizes = self._sizes(before, after)[0]
        changed = sizes.nonzero()[:, 0]
        rows = before[0].numpy(), after[0].numpy()
        changes = []
        for feature in changed[sizes[changed].argsort(descending=True, stable=True)][:most].tolist():
            name, places = self._feature_list[feature]
            texts = ([self._write(places, row, digits) for row in rows] for digits in SHOWN_DIGITS)
            old, new = next((pair for pair in texts if pair[0] != pair[1]), ("", ""))
            changes.append(Change(name, old, new, float(sizes[feature])))
        return changes

    def exploited(self, clean: Any, examples: Any) -> list[FeatureUse]:
        """Rank the features by how much adversarial examples rely on them.

        Parameters
        ----------
        clean, examples
            Encoded rows of shape (n, columns). Rows that do not differ are left out.

        Returns
        -------
        list of FeatureUse
            Each feature that any example changes, the most used first. Its share of one perturbation is the
            size of its change over the sum of all features' sizes, so every example has the same weight.
        """
        sizes = self._sizes(self._rows(clean), self._rows(examples))
        sizes = sizes[sizes.sum(1) > 0]
        changed = (sizes > 0).double().mean(0).tolist()
        shares = (sizes / sizes.sum(1, keepdim=True)).mean(0).tolist()
        uses = map(FeatureUse, self.features, changed, shares)
        return sorted((use for use in uses if use.changed > 0), key=lambda use: -use.share)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        shown = ("name", "kind", "dtype", "group", "low", "high", "scale", "change", "missing")
        return {name: [getattr(column, name) for column in self.entries] for name in shown}

    def summary(self) -> dict[str, Any]:
        return {"columns": len(self.entries), "features": len(self.features), "observed": self.observed}

    def _rows(self, x: Any) -> Tensor:
        rows = as_tensor(x, "x").cpu().double()
        if rows.ndim != 2 or rows.shape[1] != len(self.entries):
            raise AdvgeomError(
                f"x has shape {tuple(rows.shape)}, but the table has {len(self.entries)} columns. "
                "Pass encoded rows of this table."
            )
        return rows

    @cached_property
    def _feature_list(self) -> list[tuple[str, list[int]]]:
        return list(self.features.items())

    @cached_property
    def _feature_of_column(self) -> Tensor:
        index = {name: feature for feature, name in enumerate(self.features)}
        return torch.tensor([index[column.group or column.name] for column in self.entries])

    @cached_property
    def _is_category(self) -> Tensor:
        return torch.tensor([column.kind == "category" for column in self.entries])

    @cached_property
    def _decoders(self) -> list[Callable[[np.ndarray], Any]]:
        return [column.decoder() for column in self.entries]

    def _sizes(self, clean: Tensor, examples: Tensor) -> Tensor:
        """Measure each feature's change as an L2 distance, with shape (n, features)."""
        steps = (examples - clean).nan_to_num(0).abs()
        squares = (torch.where(self._is_category, steps.sign(), steps) / self.scale).square()
        sums = squares.new_zeros(len(squares), len(self.features))
        return sums.index_add_(1, self._feature_of_column, squares).sqrt()

    def _write(self, places: list[int], row: np.ndarray, digits: int = SHOWN_DIGITS[0]) -> str:
        first = self.entries[places[0]]
        if not first.group:
            return first.write(float(row[places[0]]), digits)
        levels = [self.names[places[level]] for level in np.flatnonzero(row[places] > 0.5)]
        short = [name[len(first.group) + 1 :] if name.startswith(first.group) else name for name in levels]
        return ", ".join(short) or "none of these"
