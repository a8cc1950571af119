"""Turning whatever a classifier returns into logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advgeom.core.errors import AdvgeomError
from advgeom.models.borrowing import Model

Selector = int | str | Callable[[Any], Tensor] | None


def select(output: Any, n: int, selector: Selector) -> Tensor:
    """The (n, scores) tensor within a model's output for n inputs."""
    if selector is not None:
        output = _follow(output, selector)
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping | tuple | list):
        parts = dict(output) if isinstance(output, Mapping) else dict(enumerate(output))
        fitting = (
            ["logits"]
            if "logits" in parts
            else [k for k, v in parts.items() if _holds_scores(v, n) and v.ndim]
        )
        if len(fitting) != 1:
            raise AdvgeomError(
                f"The model returns several values ({list(parts)}), and it is ambiguous which holds the "
                "class scores. Select one with output=: an index, a key, or a function of the output."
            )
        output = parts[fitting[0]]
    if not _holds_scores(output, n):
        got = f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output)
        raise AdvgeomError(
            f"For {n} inputs the model returns {got}, not floating-point class scores of shape "
            f"({n}, classes). Select the scores with output=, a function of the model's output."
        )
    return output.reshape(n, -1)


def _follow(output: Any, selector: int | str | Callable[[Any], Tensor]) -> Any:
    if callable(selector):
        return selector(output)
    try:
        by_name = isinstance(selector, str) and not isinstance(output, Mapping)
        return getattr(output, str(selector)) if by_name else output[selector]
    except (LookupError, AttributeError) as error:
        raise AdvgeomError(
            f"The model's output, a {type(output).__name__}, has no part {selector!r}. Correct output=."
        ) from error


def _holds_scores(value: Any, n: int) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    batched = value.shape[:1] == (n,) and all(side == 1 for side in value.shape[2:])
    return batched or (n == 1 and value.ndim <= 1)  # a bare squeeze() drops a batch axis of one


class _LastSquash(TorchFunctionMode):
    """Remembers what went into and came out of the last softmax or sigmoid."""

    before: Tensor | None = None
    after: Tensor | None = None
    sigmoid = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in ("softmax", "sigmoid", "expit"):
            self.before, self.after, self.sigmoid = args[0], result, func.__name__ != "softmax"
        return result


class Reader:
    """Runs a model and returns (n, classes) logits, whichever form its output takes.

    Probabilities saturate, and their gradient with them, so the logits are taken from before the
    final softmax or sigmoid. Where that cannot be seen (TorchScript, an ensemble's mean), they are
    worked out from the probabilities. One logit z becomes the two classes (0, z).
    """

    def __init__(self, model: Model, sample: Tensor, selector: Selector) -> None:
        self.selector = selector
        scores, hidden, self.sigmoid = self._watch(model, sample.clone())
        self.precision, self.squashed = torch.finfo(scores.dtype).eps, hidden is not None
        one = scores.shape[1] == 1
        if one and not self.squashed and _within_unit(scores):  # a logit would leave [0, 1] on wild inputs
            scores = torch.cat([self._watch(model, sample * factor)[0] for factor in (-100, 100)])
        total = scores.double().sum(1)
        sums_to_one = bool(((total[total.isfinite()] - 1).abs() < max(1e-5, 4 * self.precision)).all())
        self.probabilities = _within_unit(scores) and (one or sums_to_one)

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        if self.squashed:
            scores, hidden, _ = self._watch(model, x, known=True)
        else:
            scores, hidden = select(model(x), len(x), self.selector), None
        logits = (scores if hidden is None else hidden).to(torch.promote_types(scores.dtype, torch.float32))
        tiny, one = torch.finfo(logits.dtype).tiny, logits.shape[1] == 1
        if hidden is None and self.probabilities:
            logits = logits.clamp_min(tiny).log() - ((1 - logits).clamp_min(tiny).log() if one else 0)
        elif hidden is not None and self.sigmoid and not one:  # classes whose sigmoids round alike are tied
            told = scores.to(logits).clamp(tiny, 1 - self.precision / 2).logit()
            logits = told.detach() + (logits - logits.detach())
        return torch.cat([torch.zeros_like(logits), logits], 1) if one else logits

    def _watch(self, model: Model, x: Tensor, *, known: bool = False) -> tuple[Tensor, Tensor | None, bool]:
        """The scores; the values behind them if they came from a softmax or sigmoid; and which of the two.

        Once that is `known`, no values are compared, which would make a GPU wait.
        """
        with _LastSquash() as last:
            output = model(x)
        scores = select(output, len(x), self.selector)
        if last.before is None or last.after is None or last.after.numel() != scores.numel():
            return scores, None, False
        if known:
            return scores, last.before.reshape(scores.shape), last.sigmoid
        after = last.after.reshape(scores.shape).to(scores)
        forms = (after,) if last.sigmoid else (after, after.log())
        direct = any(torch.allclose(form, scores, 0, 0, equal_nan=True) for form in forms)
        return scores, last.before.reshape(scores.shape) if direct else None, last.sigmoid


def _within_unit(scores: Tensor) -> bool:
    finite = scores[scores.isfinite()]
    return len(finite) > 0 and bool(((finite >= 0) & (finite <= 1)).all())
