"""`attack`: read what the user passed, and run it as a `PlannedAttack`."""

import math
import warnings
from dataclasses import replace
from typing import Any

from advgeom.attacks.arguments import for_classes, for_margins, inputs_and_rules
from advgeom.attacks.margin_goals import margin_goal, restated
from advgeom.attacks.method import Method
from advgeom.attacks.result import Adversarial, Status
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.core.errors import AdvgeomError, UnreliableAttackWarning
from advgeom.data.limits import AutoBounds, Rules, Units
from advgeom.data.table_inputs import read_inputs
from advgeom.models.classifier import (
    as_classifier,
    open_classifier,
)
from advgeom.models.conditions import Margin, as_extra_inputs
from advgeom.models.outputs import Selector
from advgeom.threat.model import ChannelAxis


def attack(
    model: Any,
    x: Any,
    y: Any,
    method: Method,
    *,
    target: Any = None,
    confidence: float | None = None,
    temperature: float = 1.0,
    bounds: AutoBounds = "auto",
    levels: int | None = None,
    channel_axis: ChannelAxis = "auto",
    constraints: Rules = None,
    units: Units | None = None,
    extra_inputs: Any = None,
    margin: Margin | None = None,
    reference: Any = None,
    fallback: bool = True,
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Adversarial:
    """Search for inputs near `x` that `model` does not classify as `y`.

    Parameters
    ----------
    model
        A module, a function, an estimator or a `Classifier`. It is left as it was.
    x, y
        The inputs, of shape (n, ...) or as a DataFrame, and their classes, which `y` may name as a column. An
        estimator's classes go by its own labels. A multi-label model has a row of zeros and ones per input.
    method
        The attack, such as `attacks.Minimal(norm=2)` or `attacks.Standard(8 / 255)`.
    target
        One class, one per input, or "random" for a wrong class each. None accepts any wrong class. For a
        multi-label model, it is the column of the label that must flip.
    confidence
        The probability that the new class must reach.
    temperature
        Divides the logits before they become probabilities. `calibrate` finds it.
    bounds
        (lower, upper), or None. Each is a number or broadcasts to `x`, so it can differ by feature and input.
        "auto" is (0, 1), or for a DataFrame each column's observed range.
    levels
        The number of evenly spaced values that a feature can take; 256 for 8-bit images.
    channel_axis
        The axis of one input along which features form a pixel, for L0; None counts features. "auto" takes
        the first of three axes, or the last if the shape is that of a channels-last image.
    constraints
        Masks, units and discrete columns that every example obeys. A DataFrame has rules by default, which
        `ColumnRules` changes.
    units
        For a DataFrame, "std" measures distances in standard deviations, and "raw" in the columns' own units.
        The first is the default, but with a budget one of them must be named.
    extra_inputs
        The model's further inputs, which stay fixed: a tensor, a tuple of tensors, or a dict of keyword
        arguments. Each has one row per input.
    margin
        A goal of your own, as a function `margin(output, y)` of a batch. It returns one value or one row per
        input, and the attack succeeds where a value is above zero. `y` then holds whatever it needs.
    reference
        Labelled inputs, as (x, y), a `Dataset` or a `DataLoader`, from which the fallback starts.
    fallback
        Where a method without a budget finds nothing, search from a point of another class. Turn this off
        only to measure a method as it was published.
    batch_size
        Inputs per pass. By default it follows from the model's size.
    seed
        Decides each row's random numbers, together with that row's own values.
    output
        Where the class scores are in the model's output: an index, a key or a function.

    Returns
    -------
    Adversarial
        One row per input. Each success has been confirmed by the model's own output.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, `x` breaks its bounds or constraints, or the model's answer for an input
        depends on the rest of its batch.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    >>> result = ag.attack(lambda v: v, x, y, ag.attacks.Minimal(norm=1), bounds=None)
    >>> round(result.distance.item(), 3)
    0.6
    """
    if y is None and margin is None:
        raise AdvgeomError("y is None. Pass the labels, or the model's own predictions if there are none.")
    model = as_classifier(model, output)
    rows_before = model.tally.rows
    given = read_inputs(
        model,
        x,
        y,
        reference=reference,
        bounds=bounds,
        constraints=constraints,
        units=units,
        has_budget=isinstance(method, Method) and method.limit < math.inf,
    )
    model = given.model
    x, constraints = inputs_and_rules(model, given.x, given.constraints)
    goal = margin_goal(model, len(x), given.y, margin, target, confidence)
    conditions = replace(goal, extra_inputs=as_extra_inputs(extra_inputs, len(x)))
    model, y, target, references = (
        for_margins(model, x, given.reference)
        if goal
        else for_classes(model, x, given.y, target, given.reference)
    )
    options = AttackOptions(
        target=target,
        confidence=confidence,
        temperature=temperature,
        bounds=given.bounds,
        levels=levels,
        channel_axis=channel_axis,
        constraints=constraints,
        references=references,
        fallback=fallback,
        seed=seed,
    )
    with open_classifier(model, x, batch_size=batch_size, seed=seed, conditions=conditions) as classifier:
        labels = classifier.as_labels(y, len(x))
        planned = PlannedAttack(classifier, x, labels, method, options, rows_before=rows_before)
        planned.warn_about_inputs()
        result = restated(planned.run(), goal) if goal else planned.run()
    if classifier.access == "labels" and method.query_cap is None and method.in_norm:
        result = _unguided(result)
    if given.schema is not None:
        result = replace(result, schema=given.schema, settings=result.settings | {"rules": list(given.notes)})
    if result.doubts:
        warnings.warn(" ".join(result.doubts), UnreliableAttackWarning, stacklevel=2)
    return result


def _unguided(result: Adversarial) -> Adversarial:
    """Mark the failures of a method that follows scores, on a model that gives none, as no evidence."""
    assert result.no_gradient is not None
    status = result.status.masked_fill(~result.success, Status.NO_GRADIENT)
    return replace(result, status=status, no_gradient=result.no_gradient | ~result.success)
