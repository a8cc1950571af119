"""Working out a table's schema from its rows.

Ranges and standard deviations come from the training rows alone, so that every audit with the same training
data measures in the same units. What a column can hold is decided on all rows, since each must be valid.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.data.arrays import require_memory
from advgeom.data.columns import LARGEST_EXACT, Column, Kind, read_column
from advgeom.data.known_categories import Known, with_known
from advgeom.data.one_hot import Group, find_groups, group_name
from advgeom.data.schema import Schema

if TYPE_CHECKING:
    import pandas as pd


def survey(
    frames: Sequence["pd.DataFrame"],
    *,
    plain: bool = False,
    as_codes: Collection[str] = (),
    known: Known | None = None,
) -> tuple[Schema, list[Tensor]]:
    """Describe the columns that some DataFrames share, and encode each frame as float64.

    The first frame holds the training rows. With `plain`, only text is encoded as codes. Otherwise so are
    pandas categoricals and the columns `as_codes`. Those can also take the values `known` for them.
    """
    require_memory(sum(frame.size for frame in frames), "The table", "Use fewer rows.")
    columns = [with_known(column, known or {}) for column in _read_columns(frames, plain, set(as_codes))]
    encoded = list(map(Schema(entries=tuple(columns)).encode, frames))
    parts = [x.numpy() for x in encoded]
    for frame, x in zip(frames, parts, strict=True):
        _require_finite(frame, x)
    columns = _with_statistics(columns, parts)
    places = [place for place, column in enumerate(columns) if is_flag(column)]
    cells = np.concatenate([x[:, places] for x in parts]).T
    is_binary = ((cells == 0) | (cells == 1)).all(1)
    flags = {place: ones for place, ones, binary in zip(places, cells == 1, is_binary, strict=True) if binary}
    join_groups(columns, find_groups(flags, [column.name for column in columns]))
    return Schema(entries=tuple(columns), observed=len(frames[0])), encoded


def is_flag(column: Column) -> bool:
    """Tell whether a column was seen to hold only the numbers 0 and 1."""
    return column.kind in ("whole number", "one-hot") and (column.low, column.high) == (0, 1)


def join_groups(columns: list[Column], groups: Sequence[Group]) -> None:
    """Make one-hot groups of some of the `columns`, each under a name that no other feature has."""
    taken = {name for column in columns for name in (column.name, column.group)}
    for group in groups:
        name = group_name([columns[place].name for place in group.places])
        while name in taken:
            name += " group"
        taken.add(name)
        for place in group.places:
            columns[place] = columns[place]._replace(
                kind="one-hot", group=name, may_be_empty=group.may_be_empty
            )


def _read_columns(frames: Sequence["pd.DataFrame"], plain: bool, as_codes: set[str]) -> list[Column]:
    """Choose each column's encoding. Most hold ordinary numbers, and need no look of their own."""
    large = set()
    for frame in frames:
        whole = frame.iloc[:, [dtype.kind in "iu" for dtype in frame.dtypes]]
        is_large = np.abs(whole.to_numpy(np.float64, na_value=0)) >= LARGEST_EXACT
        large.update(whole.columns[is_large.any(0)])
    types = zip(*(frame.dtypes for frame in frames), strict=True)
    columns = []
    for key, dtypes in zip(frames[0].columns.tolist(), types, strict=True):
        coded = str(key) in as_codes or key in large
        if len(set(dtypes)) == 1 and dtypes[0].kind in "biuf" and not coded:
            columns.append(Column(key, str(dtypes[0])))
        else:
            columns.append(read_column(key, [frame[key] for frame in frames], as_codes=coded, plain=plain))
    return columns


def _require_finite(frame: "pd.DataFrame", x: np.ndarray) -> None:
    if np.isinf(x).any():
        row, place = np.argwhere(np.isinf(x))[0]
        raise AdvgeomError(
            f"The column {frame.columns[place]!r} is infinite at index {frame.index[row]}. "
            "Write a finite number there, or drop the row."
        )


def _with_statistics(columns: list[Column], parts: list[np.ndarray]) -> list[Column]:
    """Enter each column's kind, range and unit. One that the training rows never vary is seen in all rows."""
    lows = np.stack([np.fmin.reduce(x) for x in parts])
    highs = np.stack([np.fmax.reduce(x) for x in parts])
    missing = np.any([np.isnan(x).any(0) for x in parts], 0)
    fractional = np.any([(np.floor(x) < x).any(0) for x in parts], 0)
    low, high, std = lows[0], highs[0], parts[0].std(0)
    for place in np.flatnonzero(missing | ~(low < high)).tolist():
        sources = parts[:1] if low[place] < high[place] else parts
        values = np.concatenate([x[:, place] for x in sources])
        values = values[~np.isnan(values)]
        if len(values):
            low[place], high[place], std[place] = values.min(), values.max(), values.std()

    described = []
    for place, column in enumerate(columns):
        facts: dict[str, Any] = {
            "low": low[place].item(),
            "high": high[place].item(),
            "std": std[place].item(),
        }
        kind: Kind = "continuous" if fractional[place] else "whole number"
        if len(column.values) > 1:
            kind, facts["low"], facts["high"] = "category", 0.0, len(column.values) - 1.0
        elif not low[place] < high[place]:
            kind, facts["std"], facts["change"] = "constant", 0.0, "fixed"
        else:
            facts["scale"] = facts["std"]
        described.append(column._replace(kind=kind, missing=bool(missing[place]), **facts))
    return described
