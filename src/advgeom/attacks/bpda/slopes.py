"""The differentiable function that replaces each discrete operation in the backward pass.

A rule returns a guide: a tensor whose gradient the operation's result takes on. This is the
straight-through estimator (Bengio, Léonard and Courville 2013). Rules are keyed by the operation's name
without underscores, so that one covers the function, the method, the operator and their in-place forms.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROUNDING = "rounding"
THRESHOLD = "a threshold"


class Rule(NamedTuple):
    """The name of a cut, and its guide as a function of the operation's leading arguments."""

    cut: str | None
    operands: int
    guide: Callable[..., Tensor]


def step(excess: Tensor) -> Tensor:
    """Return the guide of `excess > 0`, a line that rises by 1 over the range of each row."""
    if excess.ndim < 2 or not excess.numel():
        return excess
    values = excess.detach().nan_to_num(0, 0, 0)
    axes = tuple(range(1, excess.ndim))
    span = values.amax(axes, keepdim=True) - values.amin(axes, keepdim=True)
    return excess / span.where(span > 0, 1)


def mean_spacing(levels: Tensor) -> Tensor:
    """Return the mean difference between neighbours in the last axis, or 1 if there is none."""
    levels = levels.detach().float()
    spacing = (levels[..., -1] - levels[..., 0]).mean() / max(1, levels.shape[-1] - 1)
    return spacing.where(spacing.isfinite() & (spacing != 0), 1)


def towards_next(one_hot: Tensor) -> Tensor:
    """Return the slope of a one-hot code in its index, as the central difference of its neighbours."""
    padded = torch.nn.functional.pad(one_hot, (1, 1))
    return (padded[..., :-2] - padded[..., 2:]) / 2


def _rules(names: str, cut: str | None, operands: int, guide: Callable[..., Any]) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(cut, operands, guide))


ABOVE = _rules("gt ge greater greater_equal", THRESHOLD, 2, lambda a, b: step(a - b))
BELOW = _rules("lt le less less_equal", THRESHOLD, 2, lambda a, b: step(b - a))
COMPARISONS = ABOVE | BELOW
RULES = {
    **COMPARISONS,
    **_rules("sign sgn", THRESHOLD, 1, lambda a: 2 * step(a)),
    **_rules("heaviside", THRESHOLD, 1, step),
    **_rules("threshold hardshrink", THRESHOLD, 1, lambda a: a),
    **_rules("round floor ceil trunc fix", ROUNDING, 1, lambda a: a),
    **_rules("quantize_per_tensor quantize_per_channel", ROUNDING, 1, lambda a: a),
    **_rules("floordiv floor_divide", ROUNDING, 2, lambda a, b: a / b),
    **_rules("bucketize", ROUNDING, 2, lambda a, edges: a / mean_spacing(edges)),
    **_rules("searchsorted", ROUNDING, 2, lambda edges, a: a / mean_spacing(edges)),
    **_rules("rshift bitwise_right_shift", None, 2, lambda a, bits: a / 2**bits),
    **_rules("lshift bitwise_left_shift", None, 2, lambda a, bits: a * 2**bits),
    **_rules("and bitwise_and", None, 1, lambda a: a),  # as when the low bits are cleared
    **_rules("or bitwise_or", None, 2, lambda a, b: a + b),
    **_rules("mod remainder fmod", None, 1, lambda a: a),
}
BOOLEAN_RULES = {
    **_rules("invert bitwise_not logical_not", None, 1, lambda a: 1 - a),
    **_rules("and bitwise_and logical_and", None, 2, lambda a, b: a * b),
    **_rules("or bitwise_or logical_or", None, 2, lambda a, b: a + b - a * b),
}

# Operations on integers that are their own guide, when they are run again on floating-point numbers.
ARITHMETIC = frozenset(
    """add radd sub rsub subtract mul rmul multiply div truediv divide true_divide neg abs pow sum cumsum
    clamp clip clamp_min clamp_max minimum maximum cat concat concatenate stack""".split()  # noqa: SIM905
)
# The same holds for these, in which only the first argument holds values.
REARRANGEMENTS = frozenset(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t T mT movedim
    moveaxis swapaxes expand expand_as repeat repeat_interleave tile flip roll narrow select index_select
    gather getitem split chunk unbind contiguous clone pad interpolate""".split()  # noqa: SIM905
)
CASTS = frozenset(
    """to type type_as float double half bfloat16 byte char short int long cpu cuda
    as_tensor asarray dequantize""".split()  # noqa: SIM905
)
