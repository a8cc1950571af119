"""Numbering a data set's classes as a model numbers its outputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.data import Data
from advgeom.data.class_names import match_names
from advgeom.data.dataset import renumbered, used_classes, with_notes
from advgeom.data.labels import case_sensitive, class_orders, listing
from advgeom.loading.model_fit import accuracy, clearly_better, draw_sample
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier
from advgeom.models.margins import label_set_names
from advgeom.models.preprocessing import preparation, root

Names = Sequence[str] | str | PathLike[str] | None


class ClassOrderError(AdvgeomError):
    """The classes can be numbered in several orders, and none clearly fits the model."""


def read_names(classes: Names) -> list[str] | None:
    """Read class names from a list, a text with commas, or a file with one name per line."""
    if isinstance(classes, str) and "," in classes:
        return [name.strip() for name in classes.split(",")]
    if isinstance(classes, str | PathLike):
        try:
            lines = Path(classes).expanduser().read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise AdvgeomError(
                f"The class names cannot be read ({error}). List them with commas, or by line in UTF-8."
            ) from error
        return [line.strip() for line in lines if line.strip()]
    return None if classes is None else list(map(str, classes))


def own_names(model: Model, outputs: int) -> Sequence[str] | None:
    """Give the names of a model's outputs, if it comes from a hub or from `train` and has real ones."""
    prepared = preparation(model)
    names = (prepared and prepared.classes) or networks.describe(root(model)).get("classes")
    if not names or len(names) != outputs or list(names) == [str(index) for index in range(outputs)]:
        return None
    return names


def match_classes(data: Data, classifier: OpenClassifier, names: Sequence[str] | None) -> Data:
    """Give the data the class indices of a model, and a name for each of its outputs.

    The `names` of the outputs decide if there are any. Otherwise, where the labels can be numbered in
    several customary orders, the one that the model clearly follows is taken.
    """
    outputs = classifier.classes
    if classifier.multi_label:
        return _with_label_sets(data, outputs, names)
    data = _with_case_if_needed(data, outputs, names)
    matched = match_names(data, outputs, names)
    if matched is not None:
        return matched
    if classifier.class_list is not None:
        _require_indices(data, list(classifier.class_list.places))
    if data.doubts.class_order:
        data = _in_fitting_order(data, classifier)
    if names is not None and all(name.isdecimal() for name in data.classes):
        return replace(data, classes=tuple(names))
    if names is not None:
        data = with_notes(
            data, "The data and the model name their classes differently. The data's indices are used."
        )
    unnamed = map(str, range(len(data.classes), outputs))
    return replace(data, classes=(*data.classes, *unnamed)[:outputs])


def _with_label_sets(data: Data, sets: int, names: Sequence[str] | None) -> Data:
    """Name a multi-label model's classes, which are its sets of labels, unless a table has named them."""
    count = sets.bit_length() - 1
    is_named = not data.classes[0].isdecimal()
    classes = data.classes if is_named and not names else label_set_names(names or [*map(str, range(count))])
    if len(classes) != sets:
        given = len(classes).bit_length() - 1
        raise AdvgeomError(f"There are {given} labels for the model's {count} outputs. Give one for each.")
    return replace(data, classes=classes)


def _require_indices(data: Data, own: list[str]) -> None:
    """Refuse to read labels as indices if some of them are an estimator's own labels, and others are not."""
    labels = [data.classes[index] for index in used_classes(data)]
    unknown = [label for label in labels if label not in own]
    if unknown and len(unknown) < len(labels):
        raise AdvgeomError(
            f"The data has the class {unknown[0]!r}, but the model's classes are {listing(own, 12)}. "
            "Label the data as in the model's training, or drop the rows of that class."
        )


def _with_case_if_needed(data: Data, outputs: int, names: Sequence[str] | None) -> Data:
    """Separate labels such as `A` and `a` again, if the model has an output for each."""
    written = data.doubts.case_sensitive
    if written is None:
        return data
    separate = len(written.classes) == outputs if names is None else set(written.classes) <= set(names)
    return case_sensitive(data) if separate else data


def _in_fitting_order(data: Data, classifier: OpenClassifier) -> Data:
    used = used_classes(data)
    names = [data.classes[index] for index in used]
    orders = class_orders(names, classifier.classes)
    if not orders:  # There are more classes than outputs, which the caller refuses.
        return data
    tables = {}
    for description, order in orders.items():
        tables[description] = torch.zeros(len(data.classes), dtype=torch.int64)
        tables[description][used] = torch.tensor([order[name] for name in names])

    chosen, evidence = next(iter(orders)), ""
    if len(orders) > 1:
        chosen, evidence = _best_order(data, tables, classifier)
    order = orders[chosen]
    if not evidence and all(name == str(index) for name, index in order.items()):
        return data  # Labels that are the indices themselves involve no guess.
    by_index = {index: name for name, index in order.items()}
    shown = listing(by_index[index] for index in sorted(by_index))
    note = f"The classes are numbered {chosen}: {shown}.{evidence}"
    if len(names) < classifier.classes:
        note += f" The data has {len(names)} classes and the model {classifier.classes}."
    classes = [by_index.get(index, str(index)) for index in range(classifier.classes)]
    return with_notes(renumbered(data, tables[chosen], classes), f"{note} --classes gives another order.")


def _best_order(data: Data, tables: dict[str, Tensor], classifier: OpenClassifier) -> tuple[str, str]:
    """Find the numbering under which the model is clearly right most often, and say how often.

    Each table maps the data's class indices to the model's. Every two of them are compared on the classes
    that they number differently, which may be few among many.
    """

    def right_under(first: str, second: str) -> tuple[Tensor, Tensor]:
        sample = draw_sample(data, (tables[first] != tables[second]).nonzero()[:, 0])
        predicted = classifier.predict(sample.x)
        return predicted == tables[first][sample.y], predicted == tables[second][sample.y]

    right: dict[tuple[str, str], Tensor] = {}
    for first, second in combinations(tables, 2):
        right[first, second], right[second, first] = right_under(first, second)
    for order in tables:
        others = [other for other in tables if other != order]
        if all(clearly_better(right[order, other], right[other, order]) for other in others):
            other = others[0]
            return order, (
                f" Where that differs from numbering them {other}, the model is right on "
                f"{accuracy(right[order, other])} of a sample against {accuracy(right[other, order])}."
            )
    raise ClassOrderError(
        f"The order of the classes {listing(data.classes[index] for index in used_classes(data))} is "
        f"ambiguous. They can be numbered {' or '.join(tables)}, and the model clearly fits none of these. "
        "Check its weights, or give the names of its outputs, in order, with --classes."
    )
