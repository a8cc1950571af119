"""Telling which columns of a table are the features, the labels, the split and the rows' identifiers."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from advgeom.core.errors import AdvgeomError
from advgeom.data.frames import FrameSheet
from advgeom.data.labels import listing
from advgeom.data.numerals import class_name, is_number, is_word
from advgeom.data.sheets import Sheet

LABEL_NAMES = ("label", "labels", "class", "target", "y")
SPLIT_NAME = "split"
# A last column with such a word in its name holds the labels, whatever the first column looks like.
LABEL_WORDS = re.compile(r"label|class|target|outcome|result|diagnosis|category|species|kind|type|digit")
ROW_NUMBER = re.compile(r"|id|index|unnamed: \d+")  # As the lower-case name of the first column.
IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid)|index|idx|unnamed: \d+)|.*[a-z]I[dD]")
FEW_CLASSES = 10  # A column with more values than this is not suspected of holding the labels.

Table = Sheet | FrameSheet


@dataclass(frozen=True)
class Reading:
    """What the user and the models say about how to read a table.

    Attributes
    ----------
    label
        The name of the column of classes, or None to have it recognised.
    wanted
        The names of the columns that the models take, if all of them know theirs.
    mixed
        Whether the models need not be PyTorch's. A text file may then hold text categories and missing
        values, and labels in arrays may be negative.
    multi_label
        Whether each input has a row of zeros and ones, whose columns `label` names with commas between.
        Each set of labels is then one class.
    """

    label: str | None = None
    wanted: tuple[str, ...] = ()
    mixed: bool = False
    multi_label: bool = False

    @property
    def label_names(self) -> list[str]:
        """The names of the columns of labels, as they are compared."""
        if self.label is None:
            return []
        return list(map(name_key, self.label.split(",") if self.multi_label else [self.label]))


@dataclass(frozen=True)
class Roles:
    """The role of each column of a table, by position."""

    features: list[int]
    labels: list[int]
    split: int | None
    identifier: int | None
    notes: list[str]


def name_key(name: str) -> str:
    """Spell a column's name as it is compared."""
    return " ".join(name.split()).casefold()


def near_names(name: str, names: Sequence[str]) -> str:
    """Write a sentence that offers the names nearest to a misspelt one, or else the first few."""
    by_key = {name_key(one): one for one in names}
    if near := difflib.get_close_matches(name_key(name), by_key):
        return f"Did you mean {' or '.join(repr(by_key[key]) for key in near)}?"
    return f"The columns are {quoted(names, 12)}."


def quoted(names: Iterable[str], most: int = 6) -> str:
    """List some names in quotes, for a note or an error."""
    return listing(map(repr, names), most)


def unused_note(names: Iterable[str]) -> str:
    """Write the note for columns that no model was fitted on."""
    return f"Columns that the model was not fitted on are not used as features: {quoted(names)}."


def feature_roles(table: Table, reading: Reading) -> Roles:
    """Give the roles in a table whose labels come apart from it, so that its columns are features."""
    taken = _wanted_columns(table, reading)
    unused = [column for column in table.filled if taken and column not in taken]
    identifier = next((column for column in unused if _is_identifier(table, column)), None)
    notes = [unused_note(table.names[column] for column in unused)] if unused else []
    return Roles(taken or table.filled, [], None, identifier, notes)


def choose_roles(table: Table, reading: Reading) -> Roles:
    """Give the roles in a table that holds its own labels."""
    keys = {column: name_key(table.names[column]) for column in table.filled}
    taken = _wanted_columns(table, reading)
    free = sorted({column for column in keys if keys[column] not in reading.label_names}.difference(taken))
    split = next((column for column in free if keys[column] == SPLIT_NAME), None)
    ids = [column for column in free if _is_identifier(table, column)]
    used = [column for column in keys if column != split and column not in ids]
    for column in used:
        if not keys[column]:
            cell = next(filter(None, table.cells(column)), "")
            raise table.refusal(column, cell, "Name that column, or quote the stray delimiter.")

    notes: list[str] = []
    if reading.multi_label:
        chosen = _find_labels(table, reading)
    else:
        label, notes = _choose_label(table, used, taken, reading)
        chosen = [label]
    if ids:
        names = quoted(table.names[column] or f"column {column + 1}" for column in ids)
        notes.append(f"Columns that only identify the rows are not used as features: {names}.")
    features = [column for column in taken or used if column not in chosen]
    if taken and (unused := sorted(set(used).intersection(free).difference(chosen))):
        notes.append(unused_note(table.names[column] for column in unused))
    # A column that the user named says more than the row numbers that pandas saves.
    identifier = min(ids, key=lambda column: not keys[column] or "unnamed" in keys[column], default=None)
    return Roles(features, chosen, split, identifier, notes)


def _wanted_columns(table: Table, reading: Reading) -> list[int]:
    """Find the columns that the models take. If one is missing there are none, and matching says which."""
    wanted = {name_key(name) for name in reading.wanted}
    places = [
        column
        for column in table.filled
        if name_key(table.names[column] or f"Unnamed: {column}") in wanted  # As pandas names it.
    ]
    return places if len(places) >= len(wanted) else []


def _find_labels(table: Table, reading: Reading) -> list[int]:
    """Find the columns of a multi-label model's labels, in the order given."""
    places = {name_key(name): column for column, name in enumerate(table.names)}
    unknown = [name for name in reading.label_names if name not in places]
    if unknown or not reading.label_names:
        raise AdvgeomError(
            f"A multi-label model needs a column of {table.path} for each output. Name them in order with "
            f"--label a,b,c. {near_names(''.join(unknown[:1]), table.names)}"
        )
    return [places[name] for name in reading.label_names]


def _choose_label(table: Table, used: list[int], taken: list[int], reading: Reading) -> tuple[int, list[str]]:
    """Find the column of classes among `used`, with a note if that is a guess."""
    keys = {column: name_key(table.names[column]) for column in used}
    others = sorted(set(used).difference(taken))
    if reading.label is not None:
        named = [column for column in used if keys[column] == name_key(reading.label)]
    else:
        named = [column for column in others if keys[column] in LABEL_NAMES]
        if len(named) > 1 or "x" in keys.values():  # Then y is a coordinate.
            named = [column for column in named if keys[column] != "y"]
    is_open = reading.label is not None or (taken and len(others) != 1)
    if len(used) < 2 or len(named) > 1 or (is_open and not named):
        raise AdvgeomError(
            f"{table.path} needs features and one column of labels, and has the columns "
            f"{quoted((table.names[column] for column in table.filled), 12)}. Name that column with --label."
        )
    if reading.label is not None:
        return named[0], []
    if named or taken:
        chosen = (named or others)[0]
        return chosen, [f"The labels are taken from the column {table.names[chosen]!r}."]
    _require_last_is_label(table, used, reading.mixed or isinstance(table, FrameSheet))
    note = f"The labels are taken from the last column, {table.names[used[-1]]!r}; --label names another."
    return used[-1], [note]


def _is_identifier(table: Table, column: int) -> bool:
    """Tell whether a column only names or numbers the rows.

    A name such as `customer_id` is not enough, since it may be a category that the model takes. Its
    values must also all differ, and none may be a fraction.
    """
    name = table.names[column]
    if name_key(name) == "id" or (column == table.filled[0] and ROW_NUMBER.fullmatch(name_key(name))):
        return True
    if not IDENTIFIER.fullmatch(name):
        return False
    cells = table.cells(column)
    return len(set(cells)) == len(cells) and all(map(class_name, cells))


def _require_last_is_label(table: Table, used: list[int], mixed: bool) -> None:
    """Refuse a table whose first column is as likely to hold the labels as its last.

    Both places are customary. Text in the last column settles the matter, if no feature holds any.
    So does a table of nothing but small codes, in which the first column does not stand out.
    """
    last = set(table.cells(used[-1]))
    has_text = mixed and any(map(table.is_text, used[:-1]))
    if (any(map(is_word, last)) and not has_text) or LABEL_WORDS.search(name_key(table.names[used[-1]])):
        return
    first = set(table.cells(used[0]))

    def like_classes(columns: list[int]) -> bool:
        return all(map(_looks_like_classes, table.frame(columns, mixed).to_numpy(float, na_value=np.nan).T))

    if all(map(is_word, first)):
        doubtful = True
    elif not all(map(is_number, first)) or table.is_text(used[0]) or not like_classes(used[:1]):
        doubtful = False
    elif table.header is None:  # A last pixel is constant, or has far more values than there are classes.
        doubtful = not 2 <= len(last) <= max(FEW_CLASSES, len(first))
    else:
        doubtful = has_text or not like_classes(used[:-1])
    if doubtful:
        raise AdvgeomError(
            f"It is ambiguous whether the labels of {table.path} are under {table.names[used[0]]!r} or "
            f"under {table.names[used[-1]]!r}. Name the column of classes with --label."
        )


def _looks_like_classes(values: np.ndarray) -> bool:
    """Tell whether a column holds a few repeated whole numbers that count from 0 or 1, or are ±1."""
    distinct = np.unique(values).tolist()
    counting = [list(range(start, start + len(distinct))) for start in (0, 1)]
    return 2 <= len(distinct) <= min(FEW_CLASSES, len(values) / 2) and distinct in (*counting, [-1, 1])
