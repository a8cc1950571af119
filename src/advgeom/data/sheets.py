"""Finding the header and the cells in a text file, as spreadsheets, pandas and NumPy save one."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from charset_normalizer import from_bytes

from advgeom.core.errors import AdvgeomError
from advgeom.data.arrays import require_memory
from advgeom.data.numerals import UnreadableCellError, is_number, is_word, parse_numbers
from advgeom.data.origins import Origins

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 200_000_000  # Parsing takes many times a table's size in memory.
HEAD_LINES = 200  # So many lines show the delimiter, the title and the header.
DELIMITERS = "\t;|,"  # In order of preference. The comma is last, because it may be a decimal mark.
COMMENT = "# "
VALUES_PER_WORD = 10  # A column in which fewer values are words holds numbers, and the words are slips.
EMPTY_LINE = re.compile(r'[\s,;|"]*|"?sep=.*')  # Excel may name its delimiter in a line of its own.
MISSING = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?"}
# Among text, `?` is a category and `None` is missing. So pandas reads them, and so estimators were fitted.
MISSING_TEXT = ["", "None", *MISSING - {"?"}]

Lines = dict[int, str]  # By line number, counted from 1.


@dataclass(frozen=True, eq=False)
class Sheet:
    """The rows of a table below its header, with access to them by column."""

    path: Path
    delimiter: str
    header: list[str] | None
    lines: Lines
    notes: tuple[str, ...] = ()

    @cached_property
    def width(self) -> int:
        """The most cells that a row can have. Quoted delimiters only add empty columns at the end."""
        return max(
            len(self.header or ()), 1 + max(line.count(self.delimiter) for line in self.lines.values())
        )

    @cached_property
    def names(self) -> list[str]:
        """The name of each column. It is empty where the header has none."""
        if self.header is None:
            return [f"column {place + 1}" for place in range(self.width)]
        return self.header + [""] * (self.width - len(self.header))

    @cached_property
    def filled(self) -> list[int]:
        """The columns that have a name in the header or a value in any row."""
        named = {place for place, name in enumerate(self.header or ()) if name}
        return [
            place
            for place, (_, values) in enumerate(self._parsed.items())
            if place in named or values.dtype.kind != "O" or any(str(cell).strip() for cell in values)
        ]

    def cells(self, column: int) -> list[str]:
        """Give the text of one column."""
        return [cell.strip() for cell in self._read(usecols=[column], dtype=object).iloc[:, 0].tolist()]

    @cached_property
    def origins(self) -> Origins:
        """The line on which each row starts. A quoted cell may run over several lines."""
        numbers = list(self.lines)
        if len(numbers) != len(self._parsed):
            numbers = list(_split_rows(self.lines, self.delimiter))
        return Origins(f"{self.path.name}, line ", np.array(numbers))

    def is_text(self, column: int) -> bool:
        """Tell whether a column holds words, other than marks for a missing value and slips among numbers."""
        cells = self._parsed.iloc[:, column]
        if cells.dtype.kind in "biuf":
            return False
        distinct = {str(cell).strip() for cell in cells.unique()} - MISSING
        return sum(map(is_word, distinct)) * VALUES_PER_WORD > len(distinct)

    def pads_text(self, columns: Sequence[int]) -> bool:
        """Tell whether the first rows have spaces around their delimiters, and some columns hold text."""
        padded = (f"{self.delimiter} ", f" {self.delimiter}")
        head = islice(self.lines.values(), HEAD_LINES)
        return any(pad in line for line in head for pad in padded) and any(map(self.is_text, columns))

    def frame(self, columns: Sequence[int], mixed: bool = False) -> "pd.DataFrame":
        """Give some columns as a data frame whose column labels are their places.

        With `mixed`, they may hold text and missing values. Otherwise such a cell is refused by its line.
        """
        frame = self._parsed.iloc[:, list(columns)].set_axis(list(columns), axis=1)
        text = []
        for column, dtype in zip(columns, frame.dtypes, strict=True):
            if mixed and dtype.kind not in "biuf":
                cells = frame[column].astype(str).str.strip()
                numbers = _plain_numbers(cells.mask(cells.isin(["", *MISSING])))
                if numbers is not None:
                    frame[column] = numbers
                elif self.is_text(column):
                    frame[column] = cells.mask(cells.isin(MISSING_TEXT))
                    text.append(column)
        numeric = frame.drop(columns=text)
        # Between semicolons, `1.250` may have a thousands mark, so pandas' reading is not trusted.
        is_read = self.delimiter != ";" and all(dtype.kind in "biuf" for dtype in numeric.dtypes)
        if numeric.empty or (is_read and not np.isinf(numeric.to_numpy(np.float64)).any()):
            return frame
        values = self._numbers_by_cell(numeric.columns.tolist(), mixed)
        is_exact = np.array([dtype.kind in "biu" for dtype in numeric.dtypes])
        frame[numeric.columns[~is_exact]] = values[:, ~is_exact]
        return frame

    def refusal(self, column: int, cell: str, cure: str) -> AdvgeomError:
        """Make the error for the first line that has `cell` in `column`."""
        line = self.origins.keys[self.cells(column).index(cell)]
        found = repr(cell[:40]) if cell else "nothing"
        return AdvgeomError(f"{self.path}, line {line}, has {found} under {self.names[column]!r}. {cure}")

    def _numbers_by_cell(self, columns: list[int], gaps: bool) -> np.ndarray:
        """Read numbers as spreadsheets write them, under the one decimal mark that fits all columns."""
        import pandas as pd

        text = self._read(usecols=columns, dtype=object).to_numpy()
        codes, distinct = pd.factorize(text.ravel())
        cells = [cell.strip() for cell in distinct]
        values = dict.fromkeys(["", *MISSING] if gaps else [], math.nan)
        try:
            values |= parse_numbers([cell for cell in cells if cell not in values], self.delimiter)
        except UnreadableCellError as error:
            place = int(np.argmax(codes == cells.index(error.cell))) % len(columns)
            raise self.refusal(columns[place], error.cell, error.cure) from None
        return np.array([values[cell] for cell in cells])[codes].reshape(text.shape)

    @cached_property
    def _parsed(self) -> Any:
        """All columns as a data frame, in which those of plain numbers are parsed and the others are text."""
        return self._read()

    def _read(self, **options: Any) -> Any:
        import pandas as pd

        require_memory(len(self.lines) * self.width, str(self.path), "Remove its overlong lines.")
        full_header = self.delimiter.join(map(str, range(self.width)))
        source = io.BytesIO("\n".join([full_header, *self.lines.values()]).encode())
        try:
            return pd.read_csv(
                source,
                sep=self.delimiter,
                skipinitialspace=True,
                na_filter=False,
                low_memory=False,
                **options,
            )
        except pd.errors.ParserError as error:
            raise AdvgeomError(f"{self.path} is not a table ({error}). Save it as CSV.") from error


def read_sheet(path: Path, label_names: Collection[str]) -> Sheet:
    """Open a table, leaving out its title, comments and empty rows.

    `label_names` are the lower-case names that mark a first row as a header even if all its other
    cells are numbers.
    """
    lines = _read_lines(path)
    delimiter, width = _find_delimiter(path, lines)
    notes = []
    for number in [number for number, line in lines.items() if line.startswith(COMMENT)]:
        lines[number] = lines[number].removeprefix(COMMENT)  # NumPy writes its header as a comment.
        if not any(len(row) == width for row in _split_head({0: lines[number]}, delimiter).values()):
            del lines[number]
    head = _split_head(lines, delimiter)
    if not head:
        raise AdvgeomError(f"{path} is not a table with several columns. Save it as CSV, in UTF-8.")
    first = next((number for number, row in head.items() if not _is_title(row, width)), next(iter(head)))
    if first != next(iter(head)):
        notes.append(f"The text above line {first} of {path.name} is taken for a title.")
    second = next((number for number in head if number > first), None)
    below = {number: line for number, line in lines.items() if second is not None and number >= second}
    if not _is_header(head[first], Sheet(path, delimiter, head[first], below), label_names):
        rows = {number: line for number, line in lines.items() if number >= first}
        return Sheet(path, delimiter, None, rows, (*notes, f"{path.name} is taken to have no header."))
    if not below:
        raise AdvgeomError(f"{path} has a header but no rows. Give one row per input.")
    return Sheet(path, delimiter, [" ".join(name.split()) for name in head[first]], below, tuple(notes))


def _plain_numbers(cells: "pd.Series") -> "pd.Series | None":
    """Read text as numbers if Python can read every cell, and otherwise return None."""
    import pandas as pd

    try:
        return pd.to_numeric(cells.astype(object))
    except ValueError:
        return None


def _read_lines(path: Path) -> Lines:
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise AdvgeomError(
            f"{path} has {size / 1e6:,.0f} MB, and a table's limit is {MAX_BYTES / 1e6:.0f} MB. "
            "Use fewer rows, or save the arrays as .npz."
        )
    # With an empty sample no encoding can look likelier than another, so valid UTF-8 always wins.
    matches = from_bytes(path.read_bytes(), steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", "cp1252"])
    text = unicodedata.normalize("NFC", str(matches.best() or ""))
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return {number: line.rstrip("\n") for number, line in lines if not EMPTY_LINE.fullmatch(line.rstrip())}


def _split_head(lines: Lines, delimiter: str) -> dict[int, list[str]]:
    return _split_rows(dict(islice(lines.items(), HEAD_LINES)), delimiter)


def _split_rows(lines: Lines, delimiter: str) -> dict[int, list[str]]:
    """Split rows into cells, by the number of the line on which each row starts."""
    numbers = list(lines)
    reader = csv.reader(
        (lines[number] + "\n" for number in numbers), delimiter=delimiter, skipinitialspace=True
    )
    rows = {}
    start = 0
    try:
        for row in reader:
            rows[numbers[start]] = [cell.strip() for cell in row]
            start = reader.line_num
    except csv.Error:  # Under the wrong delimiter, a wide table's line is one overlong cell.
        return {}
    return rows


def _find_delimiter(path: Path, lines: Lines) -> tuple[str, int]:
    """Find the delimiter under which most of the first rows have equally many cells, and that number."""

    def agreement(delimiter: str) -> tuple[int, int]:
        widths = Counter(sum(map(bool, row)) for row in _split_head(lines, delimiter).values())
        return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 0))

    agreements = {delimiter: agreement(delimiter) for delimiter in DELIMITERS}
    delimiter = max(agreements, key=lambda delimiter: agreements[delimiter][0])
    width = agreements[delimiter][1]
    if not width:
        raise AdvgeomError(f"{path} is not a table with several columns. Save it as CSV, in UTF-8.")
    return delimiter, width


def _is_title(row: list[str], width: int) -> bool:
    """Tell whether a row has too few cells for a header, and too few numbers for a row with gaps."""
    return sum(map(bool, row)) <= max(1, width - 2) and sum(map(is_number, row)) < 2


def _is_header(row: list[str], below: Sheet, label_names: Collection[str]) -> bool:
    """Tell whether a first row numbers the columns, has several words, or has one word that is no label."""
    words = {column: cell for column, cell in enumerate(row) if is_word(cell)}
    if not words:
        numbered = row if row[0] else row[1:]  # pandas leaves its index without a name.
        return numbered == [str(column) for column in range(len(numbered))]
    if not below.lines:
        return True
    if len(words) > 1:  # A row with text categories has numbers too, and its words come again below.
        repeated = (word in below.cells(column) for column, word in words.items())
        return not (any(map(is_number, row)) and any(repeated))
    ((column, word),) = words.items()
    others = {cell.casefold() for cell in below.cells(column)}
    if word.casefold() in others:
        return False
    if word.casefold() in label_names or all(map(is_number, others)):
        return True
    raise AdvgeomError(
        f"The first row of {below.path} may be a header, or the only input of the class {word[:40]!r}. "
        "Name the column of classes with --label, or add a header."
    )
