"""Reading class scores from whatever a classifier returns."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advgeom.core.errors import AdvgeomError
from advgeom.core.synchronisation import all_set
from advgeom.models.borrowing import Model

Selector = int | str | Callable[[Any], Tensor] | None
SOFTMAXES = (torch.softmax, Tensor.softmax, torch.nn.functional.softmax, torch.special.softmax)
SIGMOIDS = (torch.sigmoid, Tensor.sigmoid, torch.special.expit)
WILD_FACTORS = (-100, 100)  # inputs scaled by these drive a logit out of [0, 1], but not a probability
# Where a rule has replaced the probabilities by constants, this share of the gradient from before the
# softmax still shows the search a direction. It is too small to bend a gradient that the rule lets through.
LEAKED_GRADIENT = 1e-3
ZERO_GAP = 17  # a class whose probability a rule has set to zero lies this far down, where float32 loses it
ZERO_SLOPE = 100  # times its log-probability from before the rule: so steep that the gap hardly counts


class Scores(NamedTuple):
    """A model's answer for one batch."""

    returned: Tensor  # the scores as the model gave them, or its class indices; this alone decides the class
    logits: Tensor  # the same ranking on the scale of logits, for margins, confidences and gradients


def decide(scores: Tensor) -> Tensor:
    """Return the class of the highest score in each row, or -1 where a score is NaN. Labels pass through."""
    if not scores.is_floating_point():
        return scores
    return scores.argmax(-1).masked_fill(scores.isnan().any(-1), -1)


def magnitude(logits: Tensor) -> Tensor:
    """Return the size of each row's two leading logits. A masked class, far below them, may sit at -1e9."""
    return logits.nan_to_num(0, 0).topk(2).values.abs().amax(-1).nan_to_num(0, 0).clamp_max(1e30)


def log_probabilities(probabilities: Tensor) -> Tensor:
    """Take logarithms that stay finite where a probability is zero."""
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


class OutputReader:
    """Turns a model's output into `Scores`, whether it holds logits, probabilities or a single score.

    Probabilities saturate, and their gradient with them. So in each row of each pass where the output is
    exactly that of a softmax or sigmoid, the logits are taken from before it. In every other row, as under
    a reject rule or a prior correction, they are the logarithms of what the model returned.
    """

    multi_label = open_ended = False

    def __init__(self, model: Model, sample: Tensor, selector: Selector, reject: int | None = None) -> None:
        self.selector = selector
        self.reject = reject  # the column of a reject class, which the model may add after its softmax
        with _LastSquash() as squash:
            output = model(sample)
        scores = select(output, len(sample), selector)
        squash.add_column(scores, reject)
        self.precision = torch.finfo(scores.dtype).eps
        self.width = scores.shape[1]
        self.single = self.multi_label or self.width == 1
        self.classes = max(2, scores.shape[1])
        self.has_scores = not (self.multi_label and _holds_whole_numbers(follow(output, selector)))
        self.watches_squash = squash.fits(scores) and (squash.sigmoid or not self.multi_label)
        self.probabilities = self._holds_probabilities(model, sample, scores, squash)

    def __call__(self, model: Model, x: Tensor) -> Scores:
        returned, logits = self.read_columns(model, x)
        if not self.single:
            return Scores(returned, logits)
        threshold = torch.full_like(returned, 0.5 if self.probabilities else 0)
        return Scores(torch.cat([threshold, returned], 1), torch.cat([torch.zeros_like(logits), logits], 1))

    def read_columns(self, model: Model, x: Tensor) -> Scores:
        """Return the scores and their logits, with as many columns as the model has."""
        squash = _LastSquash()
        if self.watches_squash:
            with squash:
                output = model(x)
        else:
            output = model(x)
        scores = beside(select(output, len(x), self.selector), x)
        squash.add_column(scores, self.reject)
        returned = scores.to(torch.promote_types(scores.dtype, torch.float32))
        logits = self._from_probabilities(returned) if self.probabilities else returned
        if squash.fits(scores):
            logits = self._from_before(squash, scores, logits)
        return Scores(returned, logits)

    def require_consistent(self, scores: Scores) -> None:
        """Refuse a single score that was read as a probability and has left [0, 1]."""
        if self.single and self.probabilities and ((scores.returned < 0) | (scores.returned > 1)).any():
            raise AdvgeomError(
                "The model's single score looked like a probability, but it leaves [0, 1], so its threshold "
                "is unknown. Return two scores, as with output=lambda z: torch.stack([0 * z, z], 1). If it "
                "is a label, return it as an integer."
            )

    def _holds_probabilities(
        self, model: Model, sample: Tensor, scores: Tensor, squash: "_LastSquash"
    ) -> bool:
        finite = scores[scores.isfinite().all(1)].float()
        if not len(finite) or (finite < 0).any():
            return False
        if self.single:
            if squash.fits(scores) and squash.gave(scores).all():
                return True
            for factor in WILD_FACTORS:
                with suppress(Exception):  # the model may refuse inputs outside its range
                    wild = select(model(sample * factor), len(sample), self.selector)
                    finite = torch.cat([finite, wild[wild.isfinite().all(1)].float()])
            return bool(((finite >= 0) & (finite <= 1)).all())
        sums_to_one = ((finite.sum(1) - 1).abs() < max(1e-5, 4 * self.precision)).all()
        squashed = squash.fits(scores) or (squash.after is not None and (finite <= 1).all())
        return bool(sums_to_one or squashed)

    def _from_probabilities(self, returned: Tensor) -> Tensor:
        """Take logarithms, except in a row that a negative score shows to hold no probabilities."""
        logits = log_probabilities(returned)
        if self.single:
            return logits - log_probabilities(1 - returned)
        return logits.where((returned >= 0).all(1, keepdim=True), returned)

    def _from_before(self, squash: "_LastSquash", scores: Tensor, logits: Tensor) -> Tensor:
        """Use the values from before the softmax or sigmoid in the rows where nothing came after it."""
        assert squash.before is not None
        before = squash.before.reshape(scores.shape).to(logits)
        slope = (before - before.detach()).nan_to_num(0)
        untouched = squash.gave(scores)[:, None]
        if squash.sigmoid and not self.single:  # classes whose sigmoids round alike are tied
            tiny = torch.finfo(logits.dtype).tiny
            before = scores.detach().to(logits).clamp(tiny, 1 - self.precision / 2).logit() + slope
        elif not self.single:
            untouched = untouched & (before.argmax(1) == scores.argmax(1))[:, None]
        if all_set(untouched):
            return before
        logits = logits + LEAKED_GRADIENT * slope
        if self.probabilities and not squash.sigmoid:
            logits = _rank_zeros(scores, logits, before)
        return before.where(untouched, logits)


def _rank_zeros(scores: Tensor, logits: Tensor, before: Tensor) -> Tensor:
    """Order the classes that a rule has set to zero by their probability before it.

    In a rejected row all of them look equally far away, and a search would aim at the wrong one.
    """
    zeroed = (scores == 0) & (scores.amax(1, keepdim=True) > 0) & before.isfinite()
    ranked = logits.amax(1, keepdim=True).detach() - ZERO_GAP + ZERO_SLOPE * before.log_softmax(1)
    return ranked.where(zeroed, logits)


def select(output: Any, n: int, selector: Selector) -> Tensor:
    """Find the (n, scores) tensor within a model's output for n inputs."""
    if selector is not None:
        output = follow(output, selector)
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping | tuple | list) and not _is_list_of_rows(output, n):
        output = _only_scores(output, n)
    output = tensor_of(output)
    output = output.float() if _holds_whole_numbers(output) else output
    if not _holds_scores(output, n):
        got = f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output)
        raise AdvgeomError(
            f"For {n} inputs the model returns {got}, which is neither {n} labels nor class scores of shape "
            f"({n}, classes). Select the scores with output=, a function of the model's output."
        )
    return output.reshape(n, -1)


def _is_list_of_rows(output: Any, n: int) -> bool:
    """Tell a list with one number or one row of numbers per input from a list of several outputs."""
    if not isinstance(output, list) or len(output) != n:
        return False
    return all(not isinstance(row, Tensor | Mapping) and np.ndim(row) <= 1 for row in output)


def tensor_of(output: Any) -> Any:
    """Make a tensor of an array, a data frame or a list of numbers, and leave anything else as it is."""
    is_plain_list = isinstance(output, list) and not any(isinstance(part, Tensor) for part in output)
    if is_plain_list or (hasattr(output, "__array__") and not isinstance(output, Tensor)):
        with suppress(TypeError, ValueError):  # It holds something other than numbers.
            return torch.from_numpy(np.array(output))
    return output


def beside(output: Any, x: Tensor) -> Any:
    """Move a tensor that was made from an array to the device of the inputs, which may have no float64."""
    if not isinstance(output, Tensor) or not output.is_cpu or x.is_cpu:
        return output
    return output.to(x.device, x.dtype if output.dtype == torch.float64 else None)


def _holds_whole_numbers(output: Any) -> bool:
    """Say whether an output is a table of integers or booleans, such as votes or flags."""
    output = tensor_of(output)
    return isinstance(output, Tensor) and not output.is_floating_point() and output.shape[1:] > (1,)


def _only_scores(output: Mapping[Any, Any] | tuple[Any, ...] | list[Any], n: int) -> Any:
    """Return the one part of a compound output that can hold class scores."""
    parts = dict(output) if isinstance(output, Mapping) else dict(enumerate(output))
    if "logits" in parts:
        return parts["logits"]
    arrays = (torch.tensor(part) if _is_float_array(part) else part for part in parts.values())
    fitting = [part for part in arrays if _holds_scores(part, n) and part.ndim]
    if len(fitting) != 1:
        raise AdvgeomError(
            f"The model returns several values ({list(parts)}), and it is ambiguous which holds the "
            "class scores. Select one with output=: an index, a key, or a function of the output."
        )
    return fitting[0]


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def follow(output: Any, selector: Selector) -> Any:
    """Return the part of a model's output that the user has selected."""
    if selector is None:
        return output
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
    """Remembers what went into and came out of the last softmax or sigmoid of a pass."""

    before: Tensor | None = None
    after: Tensor | None = None
    sigmoid = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (func in SOFTMAXES or func in SIGMOIDS) and result.shape[2:].numel() == 1:
            # Copies, because a rule may go on to write to either.
            self.before = args[0].clone()
            self.after = result.detach().clone()
            self.sigmoid = func in SIGMOIDS
        return result

    def add_column(self, scores: Tensor, column: int | None) -> None:
        """Insert a class of probability zero, if the scores have just that column more than the softmax."""
        if column is None or self.before is None or self.after is None or self.sigmoid:
            return
        if self.after.shape == (len(scores), scores.shape[1] - 1):
            column %= scores.shape[1]
            lowest = self.before.detach().amin(1, keepdim=True) - ZERO_GAP
            self.before, self.after = (
                torch.cat([values[:, :column], filler, values[:, column:]], 1)
                for values, filler in (
                    (self.before, lowest),
                    (self.after, torch.zeros_like(self.after[:, :1])),
                )
            )

    def fits(self, scores: Tensor) -> bool:
        """Say whether there was one, with a value for each score."""
        return self.after is not None and self.after.numel() == scores.numel()

    def gave(self, scores: Tensor) -> Tensor:
        """Mark the rows whose scores are exactly its result, or for a softmax the logarithm of that."""
        assert self.after is not None
        after = self.after.reshape(scores.shape).to(scores)
        same = (after == scores).all(1)
        return same if self.sigmoid else same | (after.log() == scores).all(1)
