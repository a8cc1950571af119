"""DataFrames and Parquet files as tables, and the labels that users pass beside a DataFrame."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from advgeom.core.errors import AdvgeomError, cause
from advgeom.data.arrays import require_memory
from advgeom.data.origins import Origins, without_location

if TYPE_CHECKING:
    import pandas as pd

PARQUET_SUFFIXES = (".parquet", ".pq")


def is_frame(value: Any) -> bool:
    """Tell whether this is a DataFrame, without importing pandas for those who have not."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


@dataclass(frozen=True, eq=False)
class FrameSheet:
    """A DataFrame, with the access by column that a `Sheet` gives to a text file."""

    content: "pd.DataFrame"
    file: Path | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.content.empty:
            raise AdvgeomError(f"{self.path} is empty. Give one row per input, and one column per feature.")
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise AdvgeomError(f"{self.path} has two columns named {twice!r}. Rename or drop one.")

    @property
    def path(self) -> str:
        """What messages call the table."""
        return "The DataFrame" if self.file is None else str(self.file)

    @cached_property
    def names(self) -> list[str]:
        return list(map(str, self.content.columns))

    @property
    def header(self) -> list[str]:
        return self.names

    @property
    def filled(self) -> list[int]:
        return list(range(len(self.names)))

    @cached_property
    def origins(self) -> Origins:
        """The index label of each row, and its position too if labels repeat."""
        index = self.content.index
        is_whole = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iu"
        keys = index.to_numpy() if is_whole else np.fromiter(map(without_location, index), object)
        origins = Origins("index " if self.file is None else f"{self.file.name}, index ", keys)
        return origins if index.is_unique else origins.with_ids("position", range(len(index)))

    def cells(self, column: int) -> list[str]:
        """Give the text of one column, which is empty where a value is missing."""
        return as_text(self.content.iloc[:, column])

    def is_text(self, column: int) -> bool:
        """Tell whether a column holds anything but numbers and truth values."""
        return np.asarray(self.content.iloc[:, column].dropna()).dtype.kind not in "biuf"

    def frame(self, columns: Sequence[int], mixed: bool = True) -> "pd.DataFrame":
        """Give some columns as they are. Unlike a text file's, their types are no guess."""
        return self.content.iloc[:, list(columns)]

    def refusal(self, column: int, cell: str, cure: str) -> AdvgeomError:
        """Make the error for the first row that has `cell` in `column`."""
        index = self.content.index[self.cells(column).index(cell)]
        found = repr(cell[:40]) if cell else "nothing"
        return AdvgeomError(f"{self.path}, index {index}, has {found} under {self.names[column]!r}. {cure}")


def read_parquet(path: Path) -> FrameSheet:
    """Open a Parquet file, with the types and the index that pandas stored in it."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise AdvgeomError(f"Reading {path} needs pyarrow. Install advgeom[parquet].") from error
    import pandas as pd

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        require_memory(metadata.num_rows * metadata.num_columns, str(path), "Use fewer rows.")
        return FrameSheet(pd.read_parquet(path), path)
    except (pyarrow.ArrowException, OSError) as error:
        raise AdvgeomError(
            f"{path} is not a readable Parquet file ({cause(error)}). Save it again."
        ) from error


def as_text(cells: "pd.Series") -> list[str]:
    """Write each cell as text, and a missing one as no text."""
    return ["" if gap else str(cell).strip() for cell, gap in zip(cells.tolist(), cells.isna(), strict=True)]


def names_column(frame: "pd.DataFrame", labels: Any) -> bool:
    """Tell whether what stands for a frame's labels is the name of a column, and not the labels."""
    return isinstance(labels, str) or (isinstance(labels, int) and labels in frame.columns)


def aligned_labels(frame: "pd.DataFrame", labels: Any) -> np.ndarray:
    """Give the labels of a frame's rows as an array, after checking that there is one for each row."""
    import pandas as pd

    values = np.array(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
    if not values.ndim or len(values) != len(frame):
        raise AdvgeomError(
            f"The DataFrame has {len(frame):,} rows, and its labels have shape {values.shape}. "
            "Pass one label per row, or the name of their column."
        )
    index = labels.index if isinstance(labels, pd.Series | pd.DataFrame) else frame.index
    if not index.equals(frame.index) and set(index) == set(frame.index):
        raise AdvgeomError(
            "The labels have the DataFrame's index in another order, so it is ambiguous which row each "
            "belongs to. Pass labels.loc[frame.index] to go by index, or labels.to_numpy() by position."
        )
    gaps = pd.isna(values if isinstance(labels, Tensor) else np.array(labels, object))
    if gaps.any():
        raise AdvgeomError(
            f"The label at index {frame.index[np.argwhere(gaps)[0, 0]]} is missing. "
            "Give each row a class, or drop that row."
        )
    return values[:, 0] if values.shape[1:] == (1,) else values
