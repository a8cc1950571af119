"""What a user says about the features: which may change, in which units, and to which values."""

import difflib
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_tensor

Column = int | str
Value = TypeVar("Value")
COLUMN_LISTS = ("integer", "categorical", "fixed", "increasing", "decreasing")
GROUP_LISTS = ("one_hot", "at_most_one")


@dataclass(frozen=True, eq=False)
class Constraints:
    """Rules that every adversarial example obeys, besides its bounds.

    The options that list columns need inputs of shape (n, columns). A column is given by its index, or by
    its name if the data or `names` supplies one.

    Parameters
    ----------
    mask
        True where a feature may change. It broadcasts to the inputs, so it can differ by input.
    scale
        Each feature's unit. A distance is the norm of (example - x) / scale, one-hot columns included. A
        feature of scale 0 is fixed.
    integer
        Columns that hold whole numbers.
    one_hot
        One list of columns per category, of which exactly one is 1 and the others are 0.
    at_most_one
        The same for dummy columns that leave one level out, so that a row may have no 1.
    categorical
        Columns that hold a whole-number code without an order, as for an embedding. Any change of code counts
        as a change by 1. The bounds say which codes exist.
    fixed
        Columns that never change.
    increasing, decreasing
        Columns that may only rise, or only fall.
    missing
        Whether the inputs may hold NaN for a missing value. A missing value stays missing.
    names
        The columns' names, for the options above and for messages.

    Raises
    ------
    AdvgeomError
        If an option has the wrong form. Contradictions are found when the rules meet the inputs.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[3.0, 0.5]]), torch.tensor([0])
    >>> rules = ag.Constraints(integer=[0], fixed=[1])
    >>> ag.attack(lambda v: v, x, y, ag.attacks.Minimal(), bounds=(0, 9), constraints=rules).examples
    tensor([[0.0000, 0.5000]])
    """

    mask: Any = None
    scale: Any = None
    integer: Sequence[Column] = ()
    one_hot: Sequence[Sequence[Column]] = ()
    _: KW_ONLY
    at_most_one: Sequence[Sequence[Column]] = ()
    categorical: Sequence[Column] = ()
    fixed: Sequence[Column] = ()
    increasing: Sequence[Column] = ()
    decreasing: Sequence[Column] = ()
    missing: bool = False
    names: Sequence[str] = ()

    def __post_init__(self) -> None:
        plain: dict[str, Any] = {name: _columns(name, getattr(self, name)) for name in COLUMN_LISTS}
        plain |= {name: _groups(name, getattr(self, name)) for name in GROUP_LISTS}
        plain |= {"mask": _mask(self.mask), "scale": _scale(self.scale), "names": tuple(map(str, self.names))}
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @staticmethod
    def of(value: "Constraints | dict[str, Any] | None") -> "Constraints":
        """Return the rules for an argument, or for what `settings` has recorded. None gives no rules."""
        if value is None or isinstance(value, dict):
            return Constraints(**(value or {}))
        if not isinstance(value, Constraints):
            raise AdvgeomError(f"constraints is a {type(value).__name__}. Pass advgeom.Constraints(...).")
        return value

    def settings(self) -> dict[str, Any]:
        """Return the options that are set, in the form in which a result records them."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor) or value}

    def describe(self, column: int) -> str:
        """Name a column for a message."""
        return f"column {self.names[column]!r}" if column < len(self.names) else f"column {column}"

    def indices(self, columns: Sequence[Column], x: Tensor) -> list[int]:
        """Find the places of some columns in the table `x`."""
        if columns and x.ndim != 2:
            raise AdvgeomError(
                f"The constraints list columns, but the inputs have shape {tuple(x.shape)} and not "
                "(n, columns). Use mask and bounds, or flatten the inputs and reshape them in the model."
            )
        return [self._index(column, x.shape[1]) for column in columns]

    def _index(self, column: Column, width: int) -> int:
        if isinstance(column, int):
            if not -width <= column < width:
                raise AdvgeomError(f"The constraints name column {column}, but the inputs have {width}.")
            return column % width
        if column in self.names:
            return self.names.index(column)
        near = difflib.get_close_matches(column, self.names)
        cure = f"Did you mean {near[0]!r}?" if near else "Check its spelling."
        raise AdvgeomError(
            f"The constraints name the unknown column {column!r}. "
            + (cure if self.names else "These inputs have no names, so pass indices or names=.")
        )


def select_inputs(value: Value, rows: Tensor | slice, x: Tensor) -> Value:
    """Keep what belongs to some rows of `x`, in constraints or bounds that may differ by input.

    Parameters
    ----------
    value
        `Constraints`, their `settings`, bounds, or None.
    rows
        An index into `x`.
    x
        All the inputs. An array differs by input if it has as many axes as they have, and a row for each.
    """
    selected: Any = value
    if isinstance(value, Constraints):
        selected = replace(value, mask=select_inputs(value.mask, rows, x))
    elif isinstance(value, dict) and "mask" in value:
        selected = value | {"mask": select_inputs(value["mask"], rows, x)}
    elif isinstance(value, tuple | list):
        selected = tuple(side if side is None else _select_array(side, rows, x) for side in value)
    elif isinstance(value, Tensor):
        selected = _select_array(value, rows, x)
    return selected


def select_settings(settings: dict[str, Any], rows: Tensor | slice, x: Tensor) -> dict[str, Any]:
    """Apply `select_inputs` to the bounds and constraints that a result has recorded."""
    names = settings.keys() & {"bounds", "constraints"}
    return settings | {name: select_inputs(settings[name], rows, x) for name in names}


def _select_array(value: Any, rows: Tensor | slice, x: Tensor) -> Any:
    array = as_tensor(value, "bounds")
    if array.ndim != x.ndim or len(array) != len(x):
        return value
    return array[rows.to(array.device) if isinstance(rows, Tensor) else rows]


def _columns(name: str, value: Any) -> tuple[Column, ...]:
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    columns = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(one, str | numbers.Integral) and not isinstance(one, bool) for one in columns):
        raise AdvgeomError(f"{name} is {value!r}, but must list columns by index or name, such as [0, 3].")
    return tuple(one if isinstance(one, str) else int(one) for one in columns)


def _groups(name: str, value: Any) -> tuple[tuple[Column, ...], ...]:
    groups = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(one, Iterable) and not isinstance(one, str) for one in groups):
        raise AdvgeomError(f"{name} is {value!r}, but needs one list of columns per category: [[2, 3, 4]].")
    return tuple(group for one in groups if (group := _columns(name, one)))


def _mask(value: Any) -> Tensor | None:
    if value is None:
        return None
    mask = as_tensor(value, "mask")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise AdvgeomError("mask holds values other than 0 and 1. Pass True where a feature may change.")
    return mask.to("cpu", torch.bool, copy=True)


def _scale(value: Any) -> Tensor | None:
    if value is None:
        return None
    scale = as_tensor(value, "scale").cpu().to(torch.float64, copy=True)
    for place in (~(scale.isfinite() & (scale >= 0))).flatten().nonzero()[:1, 0].tolist():
        raise AdvgeomError(
            f"scale is {float(scale.flatten()[place])} for feature {place}, but a unit must be finite and "
            "above 0, or 0 for a fixed feature."
        )
    return scale
