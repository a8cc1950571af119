"""What an attack must achieve, and the losses that lead there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.models.outputs import Scores, decide

# The targeted DLR loss is scaled by the gap between the first and the third and fourth logits.
DLR_CLASSES = 4


class Assessment(NamedTuple):
    """What one batch of logits shows.

    Attributes
    ----------
    margin, value
        Each row's margin toward the goal, and its loss. Neither has a gradient.
    objective
        Terms whose sum has the same gradient as the sum of the losses.
    """

    margin: Tensor
    value: Tensor
    objective: Tensor


@dataclass(frozen=True)
class Goal:
    """Reach a target class, or any class but the label, with at least `confidence` if that is set.

    The three losses take logits, each row's label (-1 for none) and its target class. An untargeted attack
    may aim at a target class of its own choice, or pass None for the strongest wrong class. Attacks raise
    their loss.

    Attributes
    ----------
    targeted
        Whether only the target class counts as a success.
    confidence
        The probability that the new class must reach, or None.
    temperature
        Divides the logits before they become probabilities.
    reject
        The class with which the model declines to answer, or None. It is never a success, and the losses
        treat it as a second label, which the wrong class must lead as well.
    """

    targeted: bool = False
    confidence: float | None = None
    temperature: float = 1.0
    reject: int | None = None

    def met(self, scores: Scores, label: Tensor, target: Tensor | None) -> Tensor:
        """Mark the rows in which a model's answer meets the goal. This is the definition of success.

        `target` is None for an untargeted goal.
        """
        predicted = decide(scores.returned)
        met = (predicted != label) & (predicted >= 0) if target is None else predicted == target
        if self.reject is not None:
            met = met & (predicted != self.reject)
        return met if self.confidence is None else met & (self.certainty(scores.logits) >= self.confidence)

    def certainty(self, logits: Tensor) -> Tensor:
        """Return the probability of the predicted class."""
        return (logits / self.temperature).softmax(1).amax(1)

    def margin(self, logits: Tensor, label: Tensor, target: Tensor | None) -> Tensor:
        """Return the margin loss, which is positive where the target class meets the goal.

        Without a confidence it is z_t - z_y, or for a targeted attack z_t - max_{j != t} z_j (Carlini and
        Wagner 2017). With one, it is no larger than the lead of the target's log odds over those needed.
        """
        if not self.targeted and self.confidence is None:
            wrong = self._wrong(logits, label).amax(1) if target is None else _pick(logits, target)
            return wrong - (
                _pick(logits, label) if self.reject is None else self._safe(logits, label).amax(1)
            )
        target = self._wrong(logits, label).argmax(1) if target is None else target
        lead = _pick(logits, target) - _without(logits, target).amax(1)
        if self.confidence is None:
            return lead
        needed = self.temperature * math.log(self.confidence / (1 - self.confidence))
        return torch.minimum(lead, self._log_odds(logits, target) - needed)

    def cross_entropy(self, logits: Tensor, label: Tensor, target: Tensor | None) -> Tensor:
        """Return the cross-entropy loss in the form of log odds: for the target, or else against the label.

        Its gradient is that of the usual form divided by 1 - p. That is the same direction, but it does
        not vanish when the softmax saturates.
        """
        if target is None and self.confidence is None and self.reject is None:
            return -self._log_odds(logits, label)
        if target is None and self.confidence is None:
            return self._pooled(self._wrong(logits, label)) - self._pooled(self._safe(logits, label))
        return self._log_odds(logits, self._wrong(logits, label).argmax(1) if target is None else target)

    def dlr(self, logits: Tensor, label: Tensor, target: Tensor | None) -> Tensor:
        """Return the targeted difference-of-logits ratio (Croce and Hein 2020).

        It is the margin over z_(1) - (z_(3) + z_(4)) / 2, or with fewer than four classes the margin itself.
        """
        margin = self.margin(logits, label, target)
        if logits.shape[1] < DLR_CLASSES:
            return margin
        top = logits.topk(DLR_CLASSES).values
        return margin / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2).nan_to_num(posinf=1).clamp_min(1e-12)

    def assess(self, loss: "Loss", logits: Tensor, label: Tensor, target: Tensor | None) -> Assessment:
        """Return the goal's margin together with one of the three losses, sharing the work between them."""
        goal_target = target if self.targeted else None
        plain = self.confidence is None and self.reject is None and self.temperature == 1
        if loss is Goal.cross_entropy and plain and goal_target is target:
            if target is None:
                return _against(logits, label)
            return Assessment(*(-part for part in _against(logits, target)))
        objective = loss(self, logits, label, target)
        value = objective.detach()
        if loss is Goal.margin and goal_target is target:
            return Assessment(value, value, objective)
        return Assessment(self.margin(logits.detach(), label, goal_target), value, objective)

    def strongest_wrong_classes(self, logits: Tensor, label: Tensor, count: int) -> Tensor:
        """Return each row's wrong classes of highest logit, at most `count` of them."""
        available = logits.shape[1] - 1 - (self.reject in range(logits.shape[1]))
        return self._wrong(logits, label).topk(min(count, available)).indices

    def _wrong(self, logits: Tensor, label: Tensor) -> Tensor:
        """Keep the logits of the classes that would count as fooled."""
        return logits.masked_fill(self._is_safe(logits, label), -math.inf)

    def _safe(self, logits: Tensor, label: Tensor) -> Tensor:
        """Keep the logits of the label and the reject class."""
        return logits.masked_fill(~self._is_safe(logits, label), -math.inf)

    def _is_safe(self, logits: Tensor, label: Tensor) -> Tensor:
        classes = torch.arange(logits.shape[1], device=logits.device)
        is_label = classes == label[:, None]
        return is_label if self.reject is None else is_label | (classes == self.reject)

    def _log_odds(self, logits: Tensor, classes: Tensor) -> Tensor:
        return _pick(logits, classes) - self._pooled(_without(logits, classes))

    def _pooled(self, logits: Tensor) -> Tensor:
        if self.temperature == 1:
            return logits.logsumexp(1)
        return (logits / self.temperature).logsumexp(1) * self.temperature


Loss = Callable[[Goal, Tensor, Tensor, Tensor | None], Tensor]  # `Goal.margin`, `.cross_entropy` or `.dlr`


def _against(logits: Tensor, classes: Tensor) -> Assessment:
    """Assess the log odds against one class per row, with their gradient in closed form.

    That gradient is the softmax of the other classes, and -1 at the class itself. The classes are put on the
    first axis, since a CPU's softmax over a short last axis is many times slower.
    """
    index = classes[None]
    others = logits.detach().T.clone(memory_format=torch.contiguous_format)
    own = others.gather(0, index)[0]
    shares = others.scatter_(0, index, -math.inf).softmax(0)
    margin = others.amax(0).sub_(own)
    value = margin - shares.amax(0).log_().nan_to_num_(0)  # an infinite logit has no share, but decides alone
    return Assessment(margin, value, logits * shares.scatter_(0, index, -1).T)


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -math.inf)
