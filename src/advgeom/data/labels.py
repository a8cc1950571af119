"""Numbering labels that come as text: the names of class folders, and a table's column of classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advgeom.core.rows import Inputs
from advgeom.data.arrays import LabelledSet
from advgeom.data.dataset import Data, Doubts, from_splits, renumbered, with_notes
from advgeom.data.origins import Origins

CLASS_INDEX = re.compile(r"0|[1-9][0-9]{0,3}")  # Longer numbers are codes, and are treated as names.
WHOLE_NUMBER = re.compile(r"-?[0-9]+")
CASE_NOTE = "Labels that differ only in letter case or a like slip of typing are one class"
ALPHABET = 10  # So many single letters in both cases are a set of characters, and not typing slips.


def from_text_labels(
    x: Inputs,
    labels: Sequence[str],
    testing: Tensor | None,
    *,
    name: str,
    notes: Sequence[str],
    origins: Origins | None = None,
) -> Data[Any]:
    """Make a data set from inputs with one text label each.

    Classes are numbered in sorted order, but plain numbers keep their value. Labels that differ only
    in letter case are one class. `testing` marks the test inputs; None holds out every fifth.
    """
    written, numbered = _sorted_classes(set(labels))
    train, test = LabelledSet(x, _indices(labels, written), tuple(notes), origins=origins).split(testing)
    data = from_splits(train, test, name=name, classes=written)
    data = replace(data, numbered=numbered, doubts=Doubts(class_order=True))
    usual = _usual_spellings(labels)
    if not usual:
        return data
    classes = [label for label in written if label not in usual]
    merged = renumbered(data, _indices([usual.get(label, label) for label in written], classes), classes)
    pairs = listing(f"{rare!r} is {common!r}" for rare, common in usual.items())
    merged = replace(merged, doubts=Doubts(class_order=True, case_sensitive=data))
    return with_notes(merged, f"{CASE_NOTE}: {pairs}.")


def numbered_labels(splits: Sequence[Sequence[str]]) -> tuple[list[Tensor], list[str]]:
    """Number the text labels of several splits alike, and give the name of each class index."""
    classes, _ = _sorted_classes({label for labels in splits for label in labels})
    return [_indices(labels, classes) for labels in splits], classes


def case_sensitive(data: Data) -> Data:
    """Undo the merging of labels that differ only in letter case."""
    written = data.doubts.case_sensitive
    if written is None:
        return data
    notes = [note for note in data.notes if not note.startswith(CASE_NOTE)]
    notes.append("Labels that differ only in letter case stay apart, since the model has an output for each.")
    return replace(
        data, y_train=written.y_train, y_test=written.y_test, classes=written.classes, notes=tuple(notes)
    )


def class_orders(names: Sequence[str], outputs: int) -> dict[str, dict[str, int]]:
    """List the different ways in which common programs number these classes, the likeliest first.

    Each entry maps a description, such as "in text order", to the class index of every name. Only
    numberings that fit a model with that many `outputs` are listed.
    """
    orders: dict[str, dict[str, int]] = {}
    numbers = all(WHOLE_NUMBER.fullmatch(name) for name in names)
    if numbers and len(set(map(int, names))) == len(names):
        orders["by their own numbers"] = {name: int(name) for name in names}
    # Some of a model's class numbers, such as 3 and 7 of ten, are not to be renumbered as 0 and 1.
    if len(names) == outputs or not all(CLASS_INDEX.fullmatch(name) for name in names):
        sortings = {
            "in text order": sorted(names),
            "in text order, ignoring case": sorted(names, key=str.casefold),
            "in numeric order": sorted(names, key=int if numbers else _natural_key),
            "in numeric order, ignoring case": sorted(names, key=lambda name: _natural_key(name.casefold())),
        }
        for description, ordered in sortings.items():
            orders[description] = {name: index for index, name in enumerate(ordered)}
    different: dict[str, dict[str, int]] = {}
    for description, order in orders.items():
        if order not in different.values() and all(0 <= index < outputs for index in order.values()):
            different[description] = order
    return different


def listing(items: Iterable[str], most: int = 6) -> str:
    """Join the first few items with commas, for a note or an error."""
    items = list(items)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def _natural_key(name: str) -> list[Any]:
    """Sort the digits within a name by their value, so that `class2` comes before `class10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def _usual_spellings(labels: Sequence[str]) -> dict[str, str]:
    """Map each label that differs from a commoner one only in case, width or a final period to that one."""
    spellings = defaultdict(list)
    for label, _ in Counter(labels).most_common():
        spellings[unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")].append(label)
    usual = {rare: common for common, *others in spellings.values() for rare in others}
    return {} if sum(len(label) == 1 for label in usual) >= ALPHABET else usual


def _sorted_classes(labels: set[str]) -> tuple[list[str], bool]:
    """Give the name of each class index, and whether the labels are those indices themselves."""
    if all(CLASS_INDEX.fullmatch(label) for label in labels):
        return [str(index) for index in range(max(map(int, labels)) + 1)], True
    signed = any(label.startswith("-") for label in labels)
    if signed and all(WHOLE_NUMBER.fullmatch(label) for label in labels):
        return sorted(sorted(labels), key=int), False
    return sorted(labels), False


def _indices(labels: Sequence[str], classes: Sequence[str]) -> Tensor:
    index = {name: place for place, name in enumerate(classes)}
    return torch.tensor([index[label] for label in labels])
