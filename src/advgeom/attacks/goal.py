"""What an attack must achieve, and the losses that lead there."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.models.classifier import decide


@dataclass(frozen=True)
class Goal:
    """Reach a target class, or any class but the label, with at least `confidence` if that is set.

    Methods take the rows' labels (-1 for none) and their rival: the class that should win. An
    untargeted attack may aim at a rival of its choice, or pass None for the strongest wrong class.
    """

    targeted: bool
    confidence: float | None
    temperature: float

    def met(self, logits: Tensor, label: Tensor, target: Tensor | None) -> Tensor:
        """The definition of success. NaN logits never meet a goal."""
        predicted = decide(logits)
        met = (predicted == target) if target is not None else (predicted != label) & (predicted >= 0)
        return met if self.confidence is None else met & (self.certainty(logits) >= self.confidence)

    def certainty(self, logits: Tensor) -> Tensor:
        """The probability of the predicted class."""
        return (logits / self.temperature).softmax(1).amax(1)

    def margin(self, logits: Tensor, label: Tensor, rival: Tensor | None) -> Tensor:
        """In units of the logits, and positive where the rival meets the goal."""
        if not self.targeted and self.confidence is None:
            wrong = _without(logits, label).amax(1) if rival is None else _pick(logits, rival)
            return wrong - _pick(logits, label)
        rival = _without(logits, label).argmax(1) if rival is None else rival
        lead = _pick(logits, rival) - _without(logits, rival).amax(1)
        if self.confidence is None:
            return lead
        needed = self.temperature * math.log(self.confidence / (1 - self.confidence))
        return torch.minimum(lead, self._log_odds(logits, rival) - needed)

    def odds(self, logits: Tensor, label: Tensor, rival: Tensor | None) -> Tensor:
        """Log odds for the rival, or else against the label.

        Its gradient is that of the cross-entropy divided by 1 - p: the same direction, but it does
        not vanish when the softmax saturates.
        """
        if rival is None and self.confidence is None:
            return -self._log_odds(logits, label)
        return self._log_odds(logits, _without(logits, label).argmax(1) if rival is None else rival)

    def ratio(self, logits: Tensor, label: Tensor, rival: Tensor | None) -> Tensor:
        """The targeted difference-of-logits ratio of Croce and Hein (2020); the margin below four classes."""
        margin = self.margin(logits, label, rival)
        if logits.shape[1] < 4:
            return margin
        top = logits.topk(4).values
        return margin / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2).nan_to_num(posinf=1).clamp_min(1e-12)

    def _log_odds(self, logits: Tensor, classes: Tensor) -> Tensor:
        others = (_without(logits, classes) / self.temperature).logsumexp(1) * self.temperature
        return _pick(logits, classes) - others


Loss = Callable[[Goal, Tensor, Tensor, Tensor | None], Tensor]  # one of Goal's three; attacks raise it


def rivals(logits: Tensor, label: Tensor, count: int) -> Tensor:
    """The strongest wrong classes of each row, at most `count`."""
    return _without(logits, label).topk(min(count, logits.shape[1] - 1)).indices


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.masked_fill(
        torch.arange(logits.shape[1], device=logits.device) == classes[:, None], -math.inf
    )
