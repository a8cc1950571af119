"""The model as an attack sees it: any logits and gradients that help the search.

The search may be as clever as it likes, because only the judge, `OpenClassifier`, decides on success.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.models.classifier import OpenClassifier
from advgeom.models.open_model import differentiate

FOOLED_SHARE = 0.625  # of a stochastic model's passes: far enough above a half to hold in a fresh test


@dataclass(frozen=True)
class SearchModel:
    """A source of logits and gradients.

    Attributes
    ----------
    classifier
        The user's classifier, or an optimised copy of it.
    draws
        The passes over which values and gradients are pooled. More than one is expectation over
        transformation (EOT; Athalye et al. 2018).
    fooled_share
        The share of those passes that a candidate must fool.
    """

    classifier: OpenClassifier
    draws: int = 1
    fooled_share: float = FOOLED_SHARE

    def logits(self, x: Tensor) -> Tensor:
        """Return the logits of one batch."""
        return self.classifier(x)

    def gradient(self, x: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return one batch's logits, each row's loss, and its gradient, which is zero if there is none."""
        seen: list[Tensor] = []

        def objective(inputs: Tensor) -> Tensor:
            logits = self._differentiable_logits(inputs)
            value = loss(logits)
            seen[:] = logits.detach(), value.detach()
            return value

        gradient = differentiate(objective, x)
        return seen[0], seen[1], torch.zeros_like(x) if gradient is None else gradient

    def _differentiable_logits(self, x: Tensor) -> Tensor:
        """With a surrogate, the values are the model's own and the gradient is the surrogate's (BPDA)."""
        if (surrogate := self.classifier.open_surrogate) is None:
            return self.classifier(x)
        with torch.no_grad():
            logits = self.classifier(x.detach())
        guide = surrogate(x).to(logits)
        return logits + (guide - guide.detach())
