"""The goals of `attack` that are no change of class: a label that flips, or the user's own margin.

`models/margins.py` makes a classifier of either. Here its labels are set up, and its result is restated.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_labels, as_tensor
from advgeom.models.classifier import Classifier
from advgeom.models.conditions import Conditions, Margin, as_rows
from advgeom.models.margins import as_label_matrix


def margin_goal(
    classifier: Classifier, n: int, y: Any, margin: Margin | None, target: Any, confidence: float | None
) -> Conditions:
    """Check the arguments of `attack` for one of these goals. For a change of class, the result is empty."""
    if margin is None and not classifier.multi_label:
        return Conditions()
    if confidence is not None:
        raise AdvgeomError("confidence needs a model with classes. Move the threshold or the margin instead.")
    if margin is None:
        matrix = as_rows(as_label_matrix(y), n, "y")
        return Conditions(y=matrix, chosen=None if target is None else _chosen_labels(target, matrix))
    if not callable(margin):
        raise AdvgeomError(f"margin is {margin!r}. Pass a function of the model's output and y.")
    if target is not None or classifier.multi_label or classifier.reject is not None:
        raise AdvgeomError("margin states the whole goal. Leave out target, multi_label and reject.")
    return Conditions(y=None if y is None else as_rows(y, n, "y"), margin=margin)


def restated(result: Adversarial, conditions: Conditions) -> Adversarial:
    """Describe a result by its labels or margins, in place of the classes that stood for them."""
    chosen = None if conditions.chosen is None else conditions.chosen.to(result.predicted)
    crossed = result.predicted - 1 if chosen is None else chosen
    return replace(
        result,
        labels=None,
        targets=chosen,
        predicted=crossed.where(result.success, -1),
        confidence=torch.full_like(result.confidence, math.nan),
        settings=result.settings | {"goal": "multi_label" if conditions.margin is None else "margin"},
    )


def _chosen_labels(target: Any, matrix: Tensor) -> Tensor:
    if isinstance(target, str):
        raise AdvgeomError(f"target is {target!r}. Pass the column of the label to flip, or one per input.")
    target = as_tensor(target, "target")
    n, labels = matrix.shape
    return as_labels(target.expand(n) if target.ndim == 0 else target, n, labels, "target")
