"""Reading table files and DataFrames as a data set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.data.dataset import PARTS, TEST_NAMES, TRAIN_NAMES, Data
from advgeom.data.frames import (
    PARQUET_SUFFIXES,
    FrameSheet,
    aligned_labels,
    is_frame,
    names_column,
    read_parquet,
)
from advgeom.data.labels import from_text_labels
from advgeom.data.numerals import TRUTH_VALUES, class_name, is_number
from advgeom.data.origins import Origins
from advgeom.data.roles import (
    LABEL_NAMES,
    Reading,
    Roles,
    Table,
    choose_roles,
    feature_roles,
    quoted,
)
from advgeom.data.sheets import MISSING, Sheet, read_sheet
from advgeom.data.survey import survey
from advgeom.models.margins import label_set_indices, label_set_names

if TYPE_CHECKING:
    import pandas as pd

SPLIT_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)
SUFFIXES = (*SPLIT_SUFFIXES, ".txt")
TRUTH_NAMES = ("False", "True")


@dataclass(frozen=True, eq=False)
class _Part:
    """One table, taken apart. `testing` marks the test rows if the table has a column for that."""

    table: Table
    features: "pd.DataFrame"
    labels: list[str]
    origins: Origins
    testing: Tensor | None
    notes: list[str]
    classes: tuple[str, ...] = ()  # The names of the classes, if `labels` are indices that stand for them.


def table_files(folder: Path) -> list[Path]:
    """Find a folder's train.csv and test.csv, unless one is missing or they only list a folder of images."""
    if any(path.name.lower() in TRAIN_NAMES for path in folder.glob("*/")):
        return []
    inside = {
        file.stem.lower(): file for file in sorted(folder.iterdir()) if file.suffix.lower() in SPLIT_SUFFIXES
    }
    splits = [[inside[name] for name in names if name in inside] for names in (TRAIN_NAMES, TEST_NAMES)]
    return [files[0] for files in splits] if all(splits) else []


def read_tables(files: Sequence[Path], name: str, reading: Reading) -> Data:
    """Read one table file, or one for training and one for testing.

    A single table is split by its column `split`, or else by holding out every fifth row.
    """
    label_names = (*LABEL_NAMES, *reading.label_names)
    tables: list[Table] = [
        read_parquet(file) if file.suffix.lower() in PARQUET_SUFFIXES else read_sheet(file, label_names)
        for file in files
    ]
    first, roles = tables[0], choose_roles(tables[0], reading)
    parts = []
    for table in tables:
        alike = table.header == first.header and table.filled == first.filled
        parts.append(_take_apart(table, roles if alike else choose_roles(table, reading), reading))
    if len(parts) > 1:
        if parts[0].features.columns.tolist() != parts[1].features.columns.tolist():
            raise AdvgeomError(
                f"{files[0]} and {files[1]} have different columns. Give both the same, in order."
            )
        parts[1].notes.append(f"The test rows are those of {files[1].name}.")
    return _as_data(parts, name)


def frame_sets(source: Any) -> list[tuple["pd.DataFrame", Any]]:
    """List a source's one or two sets as (frame, labels or None). It has none unless all are DataFrames."""

    def as_set(value: Any) -> "tuple[pd.DataFrame, Any] | None":
        if is_frame(value):
            return value, None
        if isinstance(value, tuple | list) and len(value) == 2 and is_frame(value[0]):
            is_second_set = is_frame(value[1]) and value[1].columns.isin(value[0].columns).sum() > 1
            return None if is_second_set else (value[0], value[1])
        return None

    if isinstance(source, tuple | list) and len(source) == len(PARTS):
        source = source[:2], source[2:]
    elif whole := as_set(source):
        return [whole]
    if not isinstance(source, tuple | list) or len(source) != 2:
        return []
    sets = [one for one in map(as_set, source) if one]
    if len(sets) == 1:
        raise AdvgeomError("Only one split is a DataFrame. Give both as DataFrames with the same columns.")
    return sets


def read_frames(sets: Sequence[tuple["pd.DataFrame", Any]], reading: Reading) -> Data:
    """Read one DataFrame, or one for training and one for testing, as `frame_sets` lists them."""
    parts = []
    for frame, labels in sets:
        table = FrameSheet(frame)
        if labels is None or names_column(frame, labels):
            own = reading if labels is None else replace(reading, label=str(labels))
            parts.append(_take_apart(table, choose_roles(table, own), own))
        else:
            part = _take_apart(table, feature_roles(table, reading), reading)
            given = _given_labels(frame, labels, reading)
            texts, classes = _read_labels(given, given.filled, reading)
            parts.append(replace(part, labels=texts, classes=classes))
    if len(parts) > 1:
        parts[1] = replace(parts[1], features=same_columns(parts[0].features, parts[1].features))
    return _as_data(parts, "table")


def same_columns(first: "pd.DataFrame", second: "pd.DataFrame") -> "pd.DataFrame":
    """Put the second frame's columns in the order of the first's, after checking that they are the same."""
    if odd := first.columns.symmetric_difference(second.columns, sort=False).tolist():
        raise AdvgeomError(f"Only one of the two tables has {quoted(odd)}. Give both the same columns.")
    return second[first.columns]


def _take_apart(table: Table, roles: Roles, reading: Reading) -> _Part:
    labels, classes = _read_labels(table, roles.labels, reading) if roles.labels else ([], ())
    features = table.frame(roles.features, reading.mixed)
    if isinstance(table, Sheet):
        features = features.set_axis(_column_names(table, roles.features), axis=1)
    origins = table.origins
    if roles.identifier is not None:
        origins = origins.with_ids(table.names[roles.identifier] or "index", table.cells(roles.identifier))
    testing = None if roles.split is None else _read_split(table, roles.split)
    notes = [*table.notes, *roles.notes]
    if isinstance(table, Sheet) and table.pads_text(roles.features):
        notes.append("Spaces around text are dropped. If the model was fitted with them, pass a DataFrame.")
    if roles.split is not None:
        notes.append(f"The column {table.names[roles.split]!r} says which rows are for testing.")
    return _Part(table, features, labels, origins, testing, notes, classes)


def _column_names(sheet: Sheet, columns: list[int]) -> list[str]:
    """Name a text file's features. As in pandas, a name that comes again gets `.1`, `.2` and so on."""
    seen: Counter[str] = Counter()
    names = []
    for column in columns:
        name = sheet.names[column]
        names.append(f"{name}.{seen[name]}" if seen[name] else name or f"Unnamed: {column}")
        seen[name] += 1
    return names


def _as_data(parts: list[_Part], name: str) -> Data:
    """Number the classes, divide a single table, and encode the features as float32."""
    first, last = parts[0], parts[-1]
    labels = [label for part in parts for label in part.labels]
    rows = torch.arange(len(labels))
    notes = [note for part in parts for note in part.notes]
    testing = first.testing if len(parts) == 1 else rows >= len(first.labels)
    # The rows' numbers stand in for the inputs, whose encoding depends on which rows are for training.
    data = from_text_labels(rows[:, None], labels, testing, name=name, notes=notes)
    train, test = data.x_train[:, 0], data.x_test[:, 0] - (len(labels) - len(last.labels))
    frames = first.features.iloc[train.numpy()], last.features.iloc[test.numpy()]
    schema, (x_train, x_test) = survey(frames)
    return replace(
        data,
        x_train=x_train.float(),
        x_test=x_test.float(),
        features=() if first.table.header is None else schema.names,
        classes=first.classes or data.classes,
        schema=schema,
        origin_keys=(first.origins[train], last.origins[test]),
        doubts=replace(data.doubts, frames=frames, class_order=not first.classes),
    )


def _given_labels(frame: "pd.DataFrame", labels: Any, reading: Reading) -> FrameSheet:
    """Make a table of the labels that come apart from a frame."""
    import pandas as pd

    values = aligned_labels(frame, labels)
    if values.ndim > 1 + reading.multi_label:
        raise AdvgeomError(
            f"The labels have shape {values.shape}. Pass one class per row, or for a row of zeros and ones "
            "use Classifier(model, multi_label=True)."
        )
    names = labels.columns if is_frame(labels) else ["labels"] if values.ndim == 1 else None
    return FrameSheet(pd.DataFrame(values, frame.index, names))


def _read_labels(table: Table, columns: list[int], reading: Reading) -> tuple[list[str], tuple[str, ...]]:
    """Give each row's class. Truth values and sets of labels become indices, and come with their names."""
    if not reading.multi_label:
        labels = _read_classes(table, columns[0])
        if isinstance(table, FrameSheet) and set(labels) <= set(TRUTH_NAMES):
            return [str(TRUTH_NAMES.index(label)) for label in labels], TRUTH_NAMES
        return labels, ()
    flags = []
    for column in columns:
        cells = table.cells(column)
        values = {cell: TRUTH_VALUES.get(cell.lower(), class_name(cell)) for cell in dict.fromkeys(cells)}
        if odd := [cell for cell, value in values.items() if value not in ("0", "1")]:
            raise table.refusal(column, odd[0], "Write 1 where a label is present, and 0 elsewhere.")
        flags.append([values[cell] == "1" for cell in cells])
    names = label_set_names([table.names[column] for column in columns])
    return list(map(str, label_set_indices(torch.tensor(flags).T).tolist())), names


def _read_classes(table: Table, column: int) -> list[str]:
    """Read the classes. In a DataFrame, unlike a text file, a label such as `NA` is no missing value."""
    is_typed = isinstance(table, FrameSheet)
    cells = table.cells(column)
    names = {cell: class_name(cell) for cell in dict.fromkeys(cells)}
    for cell, name in names.items():
        if not name or (name in MISSING and not is_typed):
            cure = "Give each row a class, or name the column of classes with --label."
            raise table.refusal(column, cell, cure)
    words = [cell for cell in names if not is_number(cell)]
    if len(names) > 2 and len(words) == 1 and cells.count(words[0]) == 1:
        raise table.refusal(column, words[0], "All other labels are numbers. Correct it, or remove the row.")
    return [names[cell] for cell in cells]


def _read_split(table: Table, column: int) -> Tensor:
    cells = table.cells(column)
    for cell in dict.fromkeys(cells):
        if cell.lower() not in TRAIN_NAMES + TEST_NAMES:
            raise table.refusal(column, cell, "Write train or test there.")
    return torch.tensor([cell.lower() in TEST_NAMES for cell in cells])
