"""Choosing how a model's output is read: as scores, as labels, as several labels, or through a margin."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.models.borrowing import Model
from advgeom.models.conditions import Conditions
from advgeom.models.labels import ClassList, LabelReader, answers_with_labels, label_text
from advgeom.models.margins import LabelSetReader, MarginReader, PerLabelReader
from advgeom.models.outputs import OutputReader, Selector

Reader = OutputReader | LabelReader | MarginReader | LabelSetReader


class Reading(NamedTuple):
    """The options of a `Classifier` that concern its output, with the same meanings."""

    output: Selector
    class_list: ClassList | None
    reject: Any
    multi_label: bool
    threshold: Any

    @property
    def reject_index(self) -> int | None:
        """The place of `reject` among the listed classes, or else the whole number that it is, or None."""
        text = label_text(self.reject)
        if self.reject is not None and self.class_list is not None and text in self.class_list.places:
            return self.class_list.places[text]
        return int(text) if text.removeprefix("-").isdecimal() else None


def choose_reader(model: Model, sample: Tensor, conditions: Conditions, reading: Reading) -> Reader:
    """Return the reader that suits the user's options, and the model's output for the sample."""
    if conditions.margin is not None:
        return MarginReader(conditions, None, reading.output).measured(model, sample)
    if reading.multi_label:
        per_label = PerLabelReader(model, sample, reading.output, reading.threshold)
        if conditions.y is None:
            return LabelSetReader(per_label)
        return MarginReader(conditions, per_label, reading.output).measured(model, sample)
    output = model(sample)
    if answers_with_labels(model, sample, output, reading.output, reading.class_list):
        return LabelReader(output, len(sample), reading.output, reading.class_list, reading.reject)
    reader = OutputReader(model, sample, reading.output, reading.reject_index)
    if reading.class_list is not None and len(reading.class_list.labels) != reader.classes:
        raise AdvgeomError(
            f"The model gives scores for {reader.classes} classes, but its classes are listed as "
            f"{reading.class_list}. List one class for each score."
        )
    return reader


def find_reject_class(reader: Reader, reading: Reading) -> int | None:
    """Return the index of the reject class, -1 for a label that is none of the classes, or None."""
    if reading.reject is None:
        return None
    index = reading.reject_index
    if isinstance(reader, LabelReader):
        if reader.reject is not None:
            return -1
        reader.include(torch.tensor([index]))
    enough = reader.classes > 2 or reader.open_ended
    if index is None or not (enough and -reader.classes <= index < reader.classes):
        raise AdvgeomError(
            f"reject is {reading.reject!r}, but the model has the classes 0 to {reader.classes - 1}. Pass "
            "the index of the score with which it declines to answer, beside those of two or more classes."
        )
    return index % reader.classes
