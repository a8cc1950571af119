"""Reading a table as a data set: which columns are the features, the labels and the split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs
from advgeom.data.dataset import TEST_NAMES, TRAIN_NAMES, Data
from advgeom.data.labels import from_text_labels, listing
from advgeom.data.numerals import class_name, is_number, is_word
from advgeom.data.sheets import Sheet, read_sheet

SUFFIXES = {".csv", ".tsv", ".txt"}
LABEL_NAMES = ("label", "labels", "class", "target", "y")
SPLIT_NAME = "split"
# A last column with such a word in its name holds the labels, whatever the first column looks like.
LABEL_WORDS = re.compile(r"label|class|target|outcome|result|diagnosis|category|species|kind|type|digit")
ROW_NUMBER = re.compile(r"|id|index|unnamed: \d+")  # As the lower-case name of the first column.
IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid)|index|idx|unnamed: \d+)|.*[a-z]I[dD]")
MISSING = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?"}  # These are no classes.
FEW_CLASSES = 10  # A column with more values than this is not suspected of holding the labels.


@dataclass(frozen=True)
class _Columns:
    """The role of each column of a table, by position."""

    features: list[int]
    label: int
    split: int | None
    notes: list[str]


def table_files(folder: Path) -> list[Path]:
    """Find a folder's train.csv and test.csv, unless one is missing or they only list a folder of images."""
    if any(path.name.lower() in TRAIN_NAMES for path in folder.glob("*/")):
        return []
    inside = {file.stem.lower(): file for file in folder.iterdir() if file.suffix.lower() in (".csv", ".tsv")}
    splits = [[inside[name] for name in names if name in inside] for names in (TRAIN_NAMES, TEST_NAMES)]
    return [files[0] for files in splits] if all(splits) else []


def read_tables(files: Sequence[Path], name: str, label: str | None) -> Data:
    """Read one table, or one for training and one for testing.

    A single table is split by its column `split`, or else by holding out every fifth row. `label`
    names the column of classes, and None has it recognised.
    """
    label_names = LABEL_NAMES if label is None else (*LABEL_NAMES, _key(label))
    sheets = [read_sheet(file, label_names) for file in files]
    first = sheets[0]
    columns = _choose_columns(first, label)
    features = _feature_names(first, columns)
    notes = [note for sheet in sheets for note in sheet.notes] + columns.notes

    inputs, labels = [], []
    for sheet in sheets:
        alike = sheet.header == first.header and sheet.filled == first.filled
        own = columns if alike else _choose_columns(sheet, label)
        if _feature_names(sheet, own) != features or len(own.features) != len(columns.features):
            raise AdvgeomError(
                f"{first.path} and {sheet.path} have different columns. Give both the same, in order."
            )
        labels += _read_labels(sheet, own.label)
        inputs.append(sheet.numbers(own.features))

    testing = None
    if len(sheets) > 1:
        testing = torch.arange(len(labels)) >= len(inputs[0])
        notes.append(f"The test rows are those of {files[1].name}.")
    elif columns.split is not None:
        testing = _read_split(first, columns.split)
        notes.append(f"The column {first.names[columns.split]!r} says which rows are for testing.")
    x = as_inputs(np.concatenate(inputs), name)
    return replace(from_text_labels(x, labels, testing, name=name, notes=notes), features=features)


def _key(name: str) -> str:
    """Spell a column's name as it is compared."""
    return " ".join(name.split()).casefold()


def _feature_names(sheet: Sheet, columns: _Columns) -> tuple[str, ...]:
    return () if sheet.header is None else tuple(sheet.names[column] for column in columns.features)


def _choose_columns(sheet: Sheet, label: str | None) -> _Columns:
    keys = {column: _key(sheet.names[column]) for column in sheet.filled}
    wanted = None if label is None else _key(label)
    split = next((column for column, key in keys.items() if key == SPLIT_NAME != wanted), None)
    dropped = [column for column, key in keys.items() if key != wanted and _is_identifier(sheet, column)]
    used = [column for column in keys if column != split and column not in dropped]
    for column in used:
        if not keys[column]:
            cell = next(filter(None, sheet.cells(column)))
            raise sheet.refusal(column, cell, "Name that column, or quote the stray delimiter.")

    named = [column for column in used if keys[column] in (LABEL_NAMES if wanted is None else (wanted,))]
    if wanted is None and (len(named) > 1 or "x" in keys.values()):  # Then y is a coordinate.
        named = [column for column in named if keys[column] != "y"]
    if len(used) < 2 or len(named) > 1 or (wanted is not None and not named):
        raise AdvgeomError(
            f"{sheet.path} needs features and one column of labels, and has the columns "
            f"{listing((repr(sheet.names[column]) for column in keys), 12)}. Name that column with --label."
        )
    notes = []
    if not named:
        _require_last_is_label(sheet, used)
        notes.append(
            f"The labels are taken from the last column, {sheet.names[used[-1]]!r}; --label names another."
        )
    elif wanted is None:
        notes.append(f"The labels are taken from the column {sheet.names[named[0]]!r}.")
    if dropped:
        names = listing(repr(sheet.names[column] or f"column {column + 1}") for column in dropped)
        notes.append(f"Columns that only identify the rows are not used as features: {names}.")
    chosen = (named or used)[-1]
    return _Columns([column for column in used if column != chosen], chosen, split, notes)


def _is_identifier(sheet: Sheet, column: int) -> bool:
    """Tell whether a column only names or numbers the rows.

    A name such as `customer_id` is not enough, since it may be a category that the model takes. Its
    values must also all differ, and none may be a fraction.
    """
    name = sheet.names[column]
    if _key(name) == "id" or (column == sheet.filled[0] and ROW_NUMBER.fullmatch(_key(name))):
        return True
    if not IDENTIFIER.fullmatch(name):
        return False
    cells = sheet.cells(column)
    return len(set(cells)) == len(cells) and all(map(class_name, cells))


def _require_last_is_label(sheet: Sheet, used: list[int]) -> None:
    """Refuse a table whose first column is as likely to hold the labels as its last.

    Both places are customary. Text in the last column settles the matter, since features are numbers.
    So does a table of nothing but small codes, in which the first column does not stand out.
    """
    last = set(sheet.cells(used[-1]))
    if any(map(is_word, last)) or LABEL_WORDS.search(_key(sheet.names[used[-1]])):
        return
    first = sheet.cells(used[0])
    if all(map(is_word, set(first))):
        doubtful = True
    elif not all(map(is_number, set(first))) or not _looks_like_classes(sheet.numbers(used[:1])):
        doubtful = False
    elif sheet.header is None:  # A last pixel is constant, or has far more values than there are classes.
        doubtful = not 2 <= len(last) <= max(FEW_CLASSES, len(set(first)))
    else:
        doubtful = not all(map(_looks_like_classes, sheet.numbers(used[:-1]).T))
    if doubtful:
        raise AdvgeomError(
            f"It is ambiguous whether the labels of {sheet.path} are under {sheet.names[used[0]]!r} or "
            f"under {sheet.names[used[-1]]!r}. Name the column of classes with --label."
        )


def _looks_like_classes(values: np.ndarray) -> bool:
    """Tell whether a column holds a few repeated whole numbers that count from 0 or 1, or are ±1."""
    distinct = np.unique(values).tolist()
    counting = [list(range(start, start + len(distinct))) for start in (0, 1)]
    return 2 <= len(distinct) <= min(FEW_CLASSES, len(values) / 2) and distinct in (*counting, [-1, 1])


def _read_labels(sheet: Sheet, column: int) -> list[str]:
    cells = sheet.cells(column)
    names = {cell: class_name(cell) for cell in dict.fromkeys(cells)}
    for cell, name in names.items():
        if not name or name in MISSING:
            cure = "Give each row a class, or name the column of classes with --label."
            raise sheet.refusal(column, cell, cure)
    words = [cell for cell in names if not is_number(cell)]
    if len(names) > 2 and len(words) == 1 and cells.count(words[0]) == 1:
        raise sheet.refusal(column, words[0], "All other labels are numbers. Correct it, or remove the row.")
    return [names[cell] for cell in cells]


def _read_split(sheet: Sheet, column: int) -> torch.Tensor:
    cells = sheet.cells(column)
    for cell in dict.fromkeys(cells):
        if cell.lower() not in TRAIN_NAMES + TEST_NAMES:
            raise sheet.refusal(column, cell, "Write train or test there.")
    return torch.tensor([cell.lower() in TEST_NAMES for cell in cells])
