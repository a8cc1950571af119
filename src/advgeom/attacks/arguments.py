"""Bringing the inputs, labels and references of `attack` from the user's forms to tensors and indices."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.references import References
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs
from advgeom.data.objects import labelled
from advgeom.models.adapters import estimator_behind
from advgeom.models.classifier import Classifier, class_indices, with_class_names
from advgeom.models.labels import names_among
from advgeom.threat.constraints import Constraints


class Indexed(NamedTuple):
    """A classifier, with the labels, targets and references as its class indices."""

    model: Classifier
    y: Any
    target: Any
    references: References | None


def inputs_and_rules(model: Classifier, x: Any, constraints: Any) -> tuple[Tensor, Any]:
    """Check the inputs. An estimator decides for itself whether it takes NaN, which then stays missing."""
    rules = Constraints.of(constraints)
    x = as_inputs(x, missing=rules.missing or estimator_behind(model.model) is not None)
    return x, replace(rules, missing=True) if not rules.missing and x.isnan().any() else constraints


def for_classes(model: Classifier, x: Tensor, y: Any, target: Any, reference: Any) -> Indexed:
    """Look up the user's labels. A function that answers in text takes its classes from `y` by default."""
    if _is_pair(reference) and reference[1] is None:  # A table without labels only lends its statistics.
        reference = None
    if (names := names_among(y, *([reference[1]] if _is_pair(reference) else []))) is not None:
        model = with_class_names(model, x, names)
        if model.class_list is None and not all(name.lstrip("-").isdecimal() for name in names):
            raise AdvgeomError(
                f"y holds labels such as {names[0]!r}, but the model's outputs have no names. Pass class "
                "indices, or name the outputs in order with Classifier(model, classes=[...])."
            )
    if not (isinstance(target, str) and target == "random"):
        target = class_indices(model, target, "target")
    return Indexed(
        model, class_indices(model, y), target, _references(model, reference, bool(x.isnan().any()))
    )


def for_margins(model: Classifier, x: Tensor, reference: Any) -> Indexed:
    """Give every input class 0. Any reference may meet a margin, so each gets class 1."""
    references = None
    if reference is not None:
        inputs = as_inputs(reference[0] if _is_pair(reference) else reference, "reference", missing=True)
        references = References(inputs, torch.ones(len(inputs), dtype=torch.int64))
    return Indexed(model, torch.zeros(len(x)), None, references)


def _references(model: Classifier, reference: Any, missing: bool) -> References | None:
    if reference is None or isinstance(reference, References):
        return reference
    missing = missing or estimator_behind(model.model) is not None or model.decode is not None
    if _is_pair(reference):
        pair = reference[0], class_indices(model, reference[1], "reference y")
        return References(*labelled(pair, "reference", missing=missing))
    inputs, labels = labelled(reference, "reference", missing=missing)
    return References(inputs, class_indices(model, labels, "reference y"))


def _is_pair(reference: Any) -> bool:
    """Tell (x, y) from a list of two batches."""
    is_sequence = isinstance(reference, tuple | list)
    return is_sequence and len(reference) == 2 and not isinstance(reference[0], tuple | list)
