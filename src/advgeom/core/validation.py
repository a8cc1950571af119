"""Checks on what users pass in. Every public function sends its arguments through here."""

import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError, NearChanceWarning

Bounds = tuple[Any, Any] | None

FEWEST_TO_JUDGE = 20  # On fewer inputs, a good model's accuracy is too often near chance by luck.
LEAST_LEAD = 0.05  # An accuracy within this of chance is suspect on any number of inputs.


def as_tensor(value: Any, name: str) -> Tensor:
    """Convert `value` to a tensor outside any autograd graph. It may share memory, so never write to it."""
    if isinstance(value, Tensor):
        return value.detach()
    try:
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise AdvgeomError(
            f"{name} is a {type(value).__name__} that is not an array of numbers. Pass a tensor or an array."
        ) from error


def as_inputs(value: Any, name: str = "x", *, missing: bool = False) -> Tensor:
    """Check that `value` is a finite floating-point batch of shape (n, ...), and return it as a tensor.

    With `missing`, it may also hold NaN.
    """
    x = as_tensor(value, name)
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise AdvgeomError(
            f"{name} has shape {tuple(x.shape)}, but needs a batch axis and features: (n, ...). "
            f"For one input pass {name}[None]."
        )
    if not x.is_floating_point():
        seen = (
            f" with values from {x.min().item()} to {x.max().item()}" if len(x) and not x.is_complex() else ""
        )
        raise AdvgeomError(
            f"{name} is {x.dtype}{seen}, but must be floating point. For 8-bit images pass {name} / 255."
        )
    if len(x) and not all(map(math.isfinite, x.aminmax())):
        bad = (x.isinf() if missing else ~x.isfinite()).flatten(1).any(1).nonzero()[:, 0]
        if len(bad):
            raise AdvgeomError(
                f"{name} has {'' if missing else 'NaN or '}infinite values in {len(bad)} rows, first in row "
                f"{int(bad[0])}. Drop those rows or fill the values in."
            )
    return x


def channels_last(shape: tuple[int, ...]) -> bool:
    """Tell whether an input of this shape looks like a (height, width, channels) image."""
    return len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3)


def as_labels(value: Any, n: int, classes: int | None = None, name: str = "y") -> Tensor:
    """Check that `value` holds n class indices, each below `classes` if given, and return them as int64."""
    y = as_tensor(value, name)
    if y.shape not in ((n,), (n, 1)):
        cure = f"for one-hot labels, {name}.argmax(1)" if y.ndim else "one input is a batch of one, x[None]"
        raise AdvgeomError(
            f"{name} has shape {tuple(y.shape)}, but needs ({n},). Pass one class index per input; {cure}."
        )
    if y.is_floating_point() and not bool((y == y.round()).all()):
        raise AdvgeomError(f"{name} has fractional or NaN values. Pass whole class indices.")
    y = y.reshape(n).long()
    if n and (int(y.min()) < 0 or (classes is not None and int(y.max()) >= classes)):
        have = "classes count from 0" if classes is None else f"the model has classes 0 to {classes - 1}"
        raise AdvgeomError(
            f"{name} runs from {int(y.min())} to {int(y.max())}, but {have}. "
            "Number the labels as the model's outputs are."
        )
    return y


def broadcast_to_inputs(value: Tensor, x: Tensor, name: str) -> Tensor:
    """Expand a value to the shape of `x`. If it is the same for all inputs, the result has one row."""
    per_input = value.ndim == x.ndim and len(value) != 1
    try:
        return value.broadcast_to(len(x) if per_input else 1, *x.shape[1:])
    except RuntimeError as error:
        raise AdvgeomError(
            f"{name} has shape {tuple(value.shape)}, but must be a number or a tensor that broadcasts to "
            f"one input's shape {tuple(x.shape[1:])} or to that of all inputs, {tuple(x.shape)}."
        ) from error


def as_box(
    bounds: Bounds, x: Tensor, describe: Callable[[int], str] = "column {}".format
) -> tuple[Tensor, Tensor]:
    """Check that `x` lies within `bounds`, and return the lower and upper bound.

    They have the shape of `x`, with one row if they are the same for all inputs. `describe` names a column of
    a table.
    """
    try:
        low, high = (None, None) if bounds is None else bounds
        sides = [
            torch.as_tensor(default if side is None else side, dtype=x.dtype, device=x.device).detach()
            for side, default in ((low, -math.inf), (high, math.inf))
        ]
    except (TypeError, ValueError, RuntimeError) as error:
        raise AdvgeomError("bounds must be None or (lower, upper), each a number or a tensor.") from error
    lower, upper = torch.broadcast_tensors(*(broadcast_to_inputs(side, x, "bounds") for side in sides))
    for place in (~(lower <= upper)).nonzero()[:1].tolist():
        where = f" in {describe(place[1])}" if x.ndim == 2 else ""
        raise AdvgeomError(
            f"A lower bound is above its upper bound{where}, or is NaN. Pass bounds=(lower, upper)."
        )
    outside = (x < lower) | (x > upper)
    if outside.any():
        row, feature = divmod(int(outside.flatten().byte().argmax()), x.shape[1:].numel())
        value, least, most = (float(one.expand_as(x)[row].flatten()[feature]) for one in (x, lower, upper))
        where = f" in {describe(feature)}" if x.ndim == 2 else ""
        present = x[~x.isnan()]
        raise AdvgeomError(
            f"The inputs range from {float(present.min()):.7g} to {float(present.max()):.7g}, and some lie "
            f"outside the bounds ({least:g}, {most:g}): input {row} has {value:.7g}{where}. Scale them into "
            "the bounds and move any normalisation into the model, or pass the bounds that they have (None "
            "for no bounds)."
        )
    return lower, upper


def require_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise AdvgeomError(f"{name} is {value!r}, but must be a whole number of at least {least}.")


def require_given_counts(least: int, **counts: Any) -> None:
    """Apply `require_count` to each option that is not None."""
    for name, value in counts.items():
        require_count(name, least if value is None else value, least)


def require_positive(name: str, value: Any, *, or_zero: bool = False) -> None:
    """Refuse anything but a finite number above zero, or with `or_zero` from zero on."""
    if not isinstance(value, numbers.Real) or not (0 < float(value) < math.inf or (or_zero and value == 0)):
        least = "0 or more" if or_zero else "above 0"
        raise AdvgeomError(f"{name} is {value!r}, but must be a finite number, {least}.")


def near_chance(predicted: Tensor, labels: Tensor, classes: int) -> str | None:
    """Give a sentence to show if the accuracy is so low that the model and the data probably do not match."""
    if len(labels) < FEWEST_TO_JUDGE:
        return None
    accuracy = float((predicted == labels).float().mean())
    chance = 1 / classes
    standard_error = math.sqrt(chance * (1 - chance) / len(labels))
    if accuracy > chance + max(LEAST_LEAD, 2 * standard_error):
        return None
    return (
        f"Accuracy is {accuracy:.1%}, near chance ({chance:.1%}). Check that the weights are loaded, that "
        "the inputs are scaled as in training, and that the labels are numbered as the model's outputs are."
    )


def warn_near_chance(predicted: Tensor, labels: Tensor, classes: int) -> None:
    """Warn the caller of a public function if `near_chance` has something to say."""
    if message := near_chance(predicted, labels, classes):
        warnings.warn(message, NearChanceWarning, stacklevel=3)
