"""One column of a table: what is known about it, and how its cells become numbers and back."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from advgeom.core.errors import AdvgeomError
from advgeom.data.numerals import is_word

if TYPE_CHECKING:
    import pandas as pd

Kind = Literal["continuous", "whole number", "one-hot", "category", "constant"]
LARGEST_EXACT = 1 << 53  # Past this, float64 rounds whole numbers, so they are encoded as codes.
NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")  # As pandas infers them.
ARROW_ALIASES = {"string[pyarrow]": "utf8[pyarrow]"}  # pandas reads the first name as another type.


class Column(NamedTuple):
    """What a `Schema` knows about one column. Results store its fields by position, so new ones go last.

    Attributes
    ----------
    key, dtype
        Its label and the name of its pandas type, in the user's table.
    values
        The value that each code stands for, if the column is encoded as codes. Otherwise it is empty.
    declared, ordered
        For a pandas categorical, all the categories of its type, and whether they have an order.
    blank
        How a column of Python objects writes a missing value. Estimators tell these apart.
    kind
        The values that it can take.
    low, high, std
        The observed range and the standard deviation, in the column's own unit.
    missing
        Whether any value is missing.
    group, may_be_empty
        The name of its one-hot group, and whether a row may have no 1 in that group.
    scale
        The change that counts as a distance of 1.
    change
        How an attacker may change it.
    """

    key: Any
    dtype: str
    values: tuple[Any, ...] = ()
    declared: tuple[Any, ...] = ()
    ordered: bool = False
    blank: Literal["nan", "None", "NA"] = "nan"
    kind: Kind = "continuous"
    low: float = math.nan
    high: float = math.nan
    std: float = math.nan
    missing: bool = False
    group: str = ""
    may_be_empty: bool = False
    scale: float = 1.0
    change: Literal["free", "fixed", "increasing", "decreasing"] = "free"

    @property
    def name(self) -> str:
        return str(self.key)

    @property
    def text_codes(self) -> list[int]:
        """The codes that stand for something other than a number, with those of words first."""
        codes = [code for code, value in enumerate(self.values) if isinstance(value, str | tuple)]
        return sorted(codes, key=lambda code: not is_word(str(self.values[code])))

    def write(self, number: float, digits: int = 6) -> str:
        """Write one encoded value as the user's table has it."""
        if math.isnan(number):
            return "missing"
        if self.values:
            return str(_restored(self.values[round(number)]))
        if self.dtype.startswith("bool") and number in (0, 1):
            return str(bool(number))
        return f"{number:.0f}" if number.is_integer() and abs(number) < 1e16 else f"{number:.{digits}g}"

    def encode(self, cells: "pd.Series") -> np.ndarray:
        """Convert the cells to float64. A value that has no code becomes -1."""
        import pandas as pd

        if not self.values:
            return cells.astype(object).where(cells.notna(), math.nan).to_numpy(np.float64)
        known = pd.Index(list(map(_restored, self.values)), dtype=object)
        return np.where(
            cells.isna(), math.nan, known.get_indexer(pd.Index(cells.astype(object), dtype=object))
        )

    def decoder(self) -> Callable[[np.ndarray], Any]:
        """Make the function that converts float64 numbers to an array of the original type."""
        if self.values:
            return partial(_decode_codes, self._categories(), len(self.values))
        return partial(_decode_numbers, self._pandas_type(), self._blank())

    def _categories(self) -> Any:
        """Give the value of each code in the original type, followed by a missing one if the type has any."""
        import pandas as pd

        values = list(map(_restored, self.values))
        dtype = self._pandas_type()
        if not isinstance(dtype, np.dtype):
            return pd.array([*values, None], dtype)
        return np.array([*values, self._blank()] if dtype.kind in "fO" else values, dtype)

    def _pandas_type(self) -> Any:
        import pandas as pd

        if self.dtype == "category":
            return pd.CategoricalDtype(list(map(_restored, self.declared)), self.ordered)
        return pd.api.types.pandas_dtype(ARROW_ALIASES.get(self.dtype, self.dtype))

    def _blank(self) -> Any:
        import pandas as pd

        return {"nan": math.nan, "None": None, "NA": pd.NA}[self.blank]


def _decode_codes(categories: Any, count: int, codes: np.ndarray) -> Any:
    return categories.take(np.where(np.isnan(codes), -1, codes.round().clip(0, count - 1)).astype(np.intp))


def _decode_numbers(dtype: Any, blank: Any, numbers: np.ndarray) -> Any:
    """Convert numbers to a NumPy or pandas type, or keep them as they are if that cannot hold them."""
    import pandas as pd

    gaps = np.isnan(numbers)
    if isinstance(dtype, pd.CategoricalDtype):
        codes = pd.Index(dtype.categories.to_numpy(np.float64)).get_indexer(numbers)
        return pd.Categorical.from_codes(codes, dtype=dtype) if ((codes < 0) == gaps).all() else numbers
    plain = np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)))
    is_numpy = isinstance(dtype, np.dtype)
    if plain.kind == "O":
        return np.where(gaps, blank, numbers.astype(object))
    with np.errstate(invalid="ignore"):
        values = numbers.astype(plain)
    if plain.kind != "f" and not ((values == numbers) | (gaps & (not is_numpy))).all():
        return numbers
    return (
        values
        if is_numpy
        else pd.array(np.where(gaps, np.array(None), values) if gaps.any() else values, dtype)
    )


def read_column(key: Any, parts: Sequence["pd.Series"], *, as_codes: bool, plain: bool) -> Column:
    """Find out how to encode a column, from its cells in each split.

    Text always becomes codes. So do pandas categoricals and, with `as_codes`, numbers, unless
    the encoding is to be `plain` numbers for a model that takes them as they are.
    """
    import pandas as pd

    cells = _joined(parts)
    column = Column(key, str(cells.dtype))
    if cells.dtype.kind in "biuf":
        return _with_values(column, cells) if as_codes and not plain else column
    if isinstance(cells.dtype, pd.CategoricalDtype):
        declared = tuple(_storable(column, value) for value in cells.cat.categories)
        column = column._replace(declared=declared, ordered=bool(cells.cat.ordered))
        is_text = any(isinstance(value, str | tuple) for value in declared)
        return _with_values(column, cells) if is_text or not plain else column
    if cells.dtype == object and cells.hasnans:
        blank = cells[cells.isna()].iloc[0]
        column = column._replace(blank="None" if blank is None else "NA" if blank is pd.NA else "nan")
    content = pd.api.types.infer_dtype(cells.astype(object))
    if content in NUMBERS or (content == "boolean" and plain):
        is_large = content == "integer" and cells.dropna().abs().max() > LARGEST_EXACT
        if plain or not (as_codes or is_large):
            return column if cells.dtype == object else column._replace(dtype="float64")
    return _with_values(column, cells)


def _joined(parts: Sequence["pd.Series"]) -> "pd.Series":
    """Join a column's splits. It stays a categorical if it is one for training, with new categories last."""
    import pandas as pd

    cells, dtype = pd.concat(parts, ignore_index=True), parts[0].dtype
    if not isinstance(dtype, pd.CategoricalDtype):
        return cells
    categories = list(dict.fromkeys([*dtype.categories, *cells.dropna().unique()]))
    return cells.astype(object).astype(pd.CategoricalDtype(categories, dtype.ordered))


def _with_values(column: Column, cells: "pd.Series") -> Column:
    """List the values that occur, in the order of a categorical's type or else sorted."""
    try:
        values = {_storable(column, value) for value in cells.dropna().unique()}
    except TypeError:  # Lists and dicts cannot be told apart by a hash.
        raise _refusal(column, cells.dropna().iloc[0]) from None
    if column.declared:
        return column._replace(values=tuple(value for value in column.declared if value in values))
    return column._replace(values=tuple(sorted(values, key=lambda value: (isinstance(value, str), value))))


def _storable(column: Column, value: Any) -> Any:
    """Convert a cell to a JSON value. An interval, as `pandas.cut` makes them, becomes a tuple."""
    import pandas as pd

    if isinstance(value, pd.Interval):
        return _storable(column, value.left), _storable(column, value.right), value.closed
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if not isinstance(value, str | int | float):
        raise _refusal(column, value)
    return value


def _restored(value: Any) -> Any:
    import pandas as pd

    return pd.Interval(*value) if isinstance(value, tuple) else value


def _refusal(column: Column, value: Any) -> AdvgeomError:
    return AdvgeomError(
        f"The column {column.name!r} holds values of type {type(value).__name__}, for which no distance is "
        "defined. Convert it to numbers or text, or leave it out."
    )
