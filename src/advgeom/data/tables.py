"""Tables of numbers with one column of labels, as spreadsheets and pandas save them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from charset_normalizer import from_bytes

from advgeom.core.errors import AdvgeomError
from advgeom.data.dataset import TEST_NAMES, TRAIN_NAMES, Data, number, split

SUFFIXES = {".csv", ".tsv", ".txt"}
MAX_BYTES = 200_000_000
HEAD = 200  # rows that show the delimiter, and the layout of a plain table
LABELS, SPLIT = ("label", "labels", "class", "target", "y"), "split"
TRUTHS = {"true": "1", "false": "0"}
IGNORED = re.compile(r"|id|index|unnamed: \d+")  # row numbers
NUMBERS = {  # by decimal mark
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


class Table(NamedTuple):
    x: np.ndarray
    features: tuple[str, ...]
    labels: list[str]
    testing: list[bool] | None


def table_files(folder: Path) -> list[Path]:
    """The folder's train.csv and test.csv, if it has both and they do not merely list a folder of images."""
    if any(path.name.lower() in TRAIN_NAMES for path in folder.glob("*/")):
        return []
    inside = {file.stem.lower(): file for file in folder.iterdir() if file.suffix.lower() in (".csv", ".tsv")}
    files = [[inside[name] for name in names if name in inside] for names in (TRAIN_NAMES, TEST_NAMES)]
    return [found[0] for found in files] if all(files) else []


def read_tables(files: Sequence[Path], name: str, label: str | None) -> Data:
    """One table, split by its column "split" or else every fifth row; or one table for each split."""
    tables = [_read(file, label) for file in files]
    if tables[0].features != tables[-1].features or tables[0].x.shape[1] != tables[-1].x.shape[1]:
        raise AdvgeomError(f"{files[0]} and {files[1]} have different columns. Give both the same, in order.")
    testing = tables[0].testing if len(tables) == 1 else [t is tables[1] for t in tables for _ in t.labels]
    y, naming = number([label for table in tables for label in table.labels])
    x = torch.from_numpy(np.concatenate([table.x for table in tables]))
    parts = split(x, y, None if testing is None else torch.tensor(testing))
    return replace(Data.from_arrays(*parts, name=name), features=tables[0].features, **naming)


def _read(path: Path, label: str | None) -> Table:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise AdvgeomError(
            f"{path} has {size / 1e6:,.0f} MB, and a table's limit is {MAX_BYTES / 1e6:.0f} MB. "
            "Use fewer rows, or save the arrays as .npz."
        )
    text = str(from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best() or "")
    text = unicodedata.normalize("NFC", text)
    with suppress(ValueError):
        return _table(path, text, label, plain=True)
    return _table(path, text, label, plain=False)


def _table(path: Path, text: str, label: str | None, *, plain: bool) -> Table:
    """If `plain`, only the head is read cell by cell, and anything unusual below it is a ValueError."""
    delimiter, records = _records(path, text, HEAD if plain else None)
    first, width = next(iter(records.values())), max(map(len, records.values()))
    if headed := _is_header(path, first, list(records.values())[1:], label):
        del records[next(iter(records))]
    if not records:
        raise AdvgeomError(f"{path} has a header but no rows. Give one row per input.")
    names = first + [""] * (width - len(first)) if headed else [f"column {i + 1}" for i in range(width)]
    keys, lines = [name.casefold() for name in names], list(records)
    columns = list(zip(*(row + [""] * (width - len(row)) for row in records.values()), strict=True))

    def refuse(column: int, value: str, cure: str) -> AdvgeomError:
        line = "?" if plain else lines[columns[column].index(value)]  # a plain table is then read again
        came = repr(value[:40]) if value else "nothing"
        return AdvgeomError(f"{path}, line {line}, has {came} under {names[column]!r}. {cure}")

    filled = [i for i in range(width) if any(columns[i]) or (headed and keys[i])]
    used = filled[1:] if filled and IGNORED.fullmatch(keys[filled[0]]) else filled[:]
    if SPLIT in keys:
        used.remove(keys.index(SPLIT))
    wanted = [i for i in used if keys[i] in (LABELS if label is None else (label.strip().casefold(),))]
    if label is None and (len(wanted) > 1 or "x" in keys):  # then y is a coordinate
        wanted = [i for i in wanted if keys[i] != "y"]
    if len(used) < 2 or len(wanted) > 1 or (label is not None and not wanted):
        raise AdvgeomError(
            f"{path} needs features and one column of labels, and has the columns {names[:12]}. "
            "Name that column with --label."
        )
    used.remove(at := (wanted or used)[-1])
    for i in used:
        if not keys[i]:
            raise refuse(i, next(filter(None, columns[i])), "Name that column, or quote the stray delimiter.")
    if plain:
        x, words = _plain(text, delimiter, lines[0], names, set(filled) - set(used))
        columns = [words.get(i, ()) for i in range(width)]

    testing = None
    if SPLIT in keys:
        parts = columns[keys.index(SPLIT)]
        for cell in (cell for cell in parts if cell.lower() not in TRAIN_NAMES + TEST_NAMES):
            raise refuse(keys.index(SPLIT), cell, "Write train or test there.")
        testing = [cell.lower() in TEST_NAMES for cell in parts]
    classes = {cell: _class_name(cell) for cell in dict.fromkeys(columns[at])}
    for cell in (cell for cell, name in classes.items() if not name):
        raise refuse(at, cell, "Give each row a class, or name the column of classes with --label.")
    try:
        x = x if plain else _numbers([columns[i] for i in used], delimiter)
    except _Unreadable as error:
        value, cure = error.args
        raise refuse(next(i for i in used if value in columns[i]), value, cure) from None
    return Table(
        x, tuple(names[i] for i in used) if headed else (), [classes[c] for c in columns[at]], testing
    )


def _plain(
    text: str, delimiter: str, line: int, names: list[str], worded: set[int]
) -> tuple[np.ndarray, dict[int, tuple[str, ...]]]:
    """From `line` on, at NumPy's speed: the columns of numbers, and the cells of the `worded` ones."""
    kinds = [(str(i), object if i in worded else np.float32) for i in range(len(names))]
    source = io.StringIO(text, newline="")
    rows = np.loadtxt(source, kinds, None, delimiter, skiprows=line - 1, quotechar='"', ndmin=1)
    x = np.stack([rows[name] for name, kind in kinds if kind is not object], axis=1)
    words = {i: tuple(map(str.strip, rows[str(i)])) for i in worded}
    odd = any(re.search('"|^# |^sep=', cell) or cell == names[i] for i in worded for cell in set(words[i]))
    if odd or delimiter == ";" or not np.isfinite(x).all():
        raise ValueError("The table is not plain.")
    return x, words


def _class_name(cell: str) -> str:
    """A whole number in its plain spelling, any other number as nothing, and text as it is."""
    if re.fullmatch(r"[+-]?\d\.\d+e\+0\d", cell) and float(cell).is_integer():  # from numpy.savetxt
        return str(int(float(cell)))
    if whole := re.fullmatch(r"([+-]?\d+)([.,]0*)?", cell):
        return whole[1].removeprefix("+")
    return "" if _is_number(cell) else cell


def _is_header(path: Path, row: list[str], below: list[list[str]], label: str | None) -> bool:
    """It numbers the columns, has several words, or has one word that is not the label of a row."""
    words = {
        i: cell for i, cell in enumerate(row) if cell and not _is_number(cell) and cell.lower() not in TRUTHS
    }
    if len(words) != 1:
        return bool(words) or row[not row[0] :] == list(map(str, range(len(row) - (not row[0]))))
    ((column, word),) = words.items()
    others = {other[column] for other in below if column < len(other)}
    if word in others:
        return False
    if word.casefold() in (*LABELS, (label or "").strip().casefold()) or all(map(_is_number, others)):
        return True
    raise AdvgeomError(
        f"The first row of {path} may be a header, or the only input of the class {word[:40]!r}. "
        "Name the column of classes with --label, or add a header."
    )


def _records(path: Path, text: str, most: int | None) -> tuple[str, dict[int, list[str]]]:
    """The delimiter, and up to `most` rows by line number, less empty rows, comments and any title."""

    def parse(delimiter: str, most: int | None) -> dict[int, list[str]]:
        source = io.StringIO(text[: most and 1 << 20], newline="")
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [*map(str.strip, row)]) for row in islice(reader, most))
        return {line: row for line, row in rows if any(row) and not row[0].startswith("sep=")}

    def fit(delimiter: str) -> tuple[int, int]:
        """How many of the first rows share the commonest number of cells, and that number."""
        counts = Counter(sum(map(bool, row)) for row in parse(delimiter, HEAD).values())
        return max(((rows, cells) for cells, rows in counts.items() if cells > 1), default=(0, 0))

    try:
        delimiter = max("\t;|,", key=lambda delimiter: fit(delimiter)[0])  # a comma may be a decimal mark
        records, cells = parse(delimiter, most), fit(delimiter)[1]
    except csv.Error as error:
        raise AdvgeomError(f"{path} is not a table ({error}). Save it as CSV.") from error
    if not cells or all(row[0].startswith("# ") for row in records.values()):
        raise AdvgeomError(f"{path} is not a table with several columns. Save it as CSV, in UTF-8.")
    for line in [line for line, row in records.items() if row[0].startswith("# ")]:
        records[line][0] = records[line][0][2:]  # NumPy writes its header as a comment
        if len(records[line]) != cells:
            del records[line]

    def is_title(row: list[str]) -> bool:
        return sum(map(bool, row)) <= max(1, cells - 2) and sum(map(_is_number, row)) < 2

    start = next((line for line, row in records.items() if not is_title(row)), 0)
    return delimiter, {line: row for line, row in records.items() if line >= start}


class _Unreadable(Exception):
    """A cell, and what to do about it."""


def _tidy(cell: str) -> str:
    return " ".join(cell.replace("\N{MINUS SIGN}", "-").split())


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(_tidy(cell)) for pattern in NUMBERS.values())


def _numbers(columns: list[tuple[str, ...]], delimiter: str) -> np.ndarray:
    """(rows, columns). The decimal mark is the one under which every cell is a number."""
    with suppress(ValueError), np.errstate(over="ignore"):
        if delimiter != ";" and np.isfinite(x := np.array(columns, np.float32)).all():
            return np.ascontiguousarray(x.T)
    cells = {cell: TRUTHS.get(cell.lower(), _tidy(cell)) for column in columns for cell in column}
    misfits = {
        mark: [cell for cell, text in cells.items() if not pattern.fullmatch(text)]
        for mark, pattern in NUMBERS.items()
    }
    mark = min(misfits, key=lambda mark: len(misfits[mark]))
    if misfits[mark]:
        raise _Unreadable(
            misfits[mark][0], "Write the plain number that the model takes, or remove the row or column."
        )
    if delimiter != "," and not any(misfits.values()):
        for cell in filter(re.compile(r"[.,]").search, cells):
            raise _Unreadable(cell, "That mark may be a decimal or a thousands mark. Save with commas.")
    plain = str.maketrans({**dict.fromkeys(".,' \u2019"), mark: "."})
    values = {cell: float(text.translate(plain)) for cell, text in cells.items()}
    return np.array([[values[cell] for cell in row] for row in zip(*columns, strict=True)], np.float32)
