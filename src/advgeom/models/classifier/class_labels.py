"""Matching the labels of a user's data with a classifier's own classes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from advgeom.models.adapters import (
    Adapter,
)
from advgeom.models.classifier.given import Classifier, as_classifier
from advgeom.models.classifier.opened import OpenClassifier, open_classifier
from advgeom.models.labels import ClassList, UnknownLabelError, label_text
from advgeom.models.margins import label_set_indices
from advgeom.models.outputs import Selector


def with_class_names(model: Any, x: Tensor, names: Sequence[Any], output: Selector = None) -> Classifier:
    """Give a function the data's class names, if it returns labels that are no indices and lists none."""
    classifier = as_classifier(model, output)
    if classifier.class_list or classifier.multi_label or isinstance(classifier.model, torch.nn.Module):
        return classifier
    # The first answer shows nothing if it is 1 and others are -1, or if it is a word for "reject".
    signed = any(str(name).startswith("-") for name in names)
    rejects_in_words = classifier.reject is not None and classifier.reading.reject_index is None
    with suppress(UnknownLabelError), open_classifier(classifier, x[:1]) as opened:
        # Floating-point signs pass for a score, and a score is positive for the second of -1 and 1.
        signs = list(map(label_text, names)) == ["-1", "1"] and isinstance(opened.model, Adapter)
        if not (signs or ((signed or rejects_in_words) and opened.read.open_ended)):
            return classifier
    return classifier.with_options(classes=ClassList(names, complete=False))


def class_indices(model: Any, y: Any, name: str = "y") -> Any:
    """Turn a user's labels into class indices. An open classifier is given indices already."""
    if isinstance(model, OpenClassifier) or y is None:
        return y
    classifier = as_classifier(model)
    if classifier.multi_label:
        return label_set_indices(y, name)
    return y if classifier.class_list is None else classifier.class_list.indices(y, name)
