"""The model as an attack sees it: any logits and gradients that help the search.

The search may be as clever as it likes, because only the judge, `OpenClassifier`, decides on success.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.attacks.bpda import run_with_bpda
from advgeom.attacks.smoothing import SmoothedBackward
from advgeom.core.private_api import run_eagerly
from advgeom.models.adapters import Adapter
from advgeom.models.classifier import OpenClassifier
from advgeom.models.open_model import differentiate

FOOLED_SHARE = 0.66  # of a stochastic model's passes: far enough above a half to hold in a fresh test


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
    bpda
        Whether gradients pass straight through the steps that would cut them (Athalye, Carlini and Wagner
        2018).
    """

    classifier: OpenClassifier
    draws: int = 1
    fooled_share: float = FOOLED_SHARE
    bpda: bool = False

    def logits(self, x: Tensor) -> Tensor:
        """Return the logits of one batch."""
        return self.classifier(x)

    def at(self, inputs: Tensor) -> "SearchModel":
        """Return the same source for a batch that stands for these inputs. See `OpenClassifier.at`."""
        classifier = self.classifier.at(inputs)
        return self if classifier is self.classifier else replace(self, classifier=classifier)

    def without_scores(self) -> "SearchModel":
        """Return the same source for a method that reads only labels. An estimator is then called once."""
        return replace(self, classifier=self.classifier.without_scores())

    def gradient(
        self, x: Tensor, loss: Callable[[Tensor], Tensor], smoothed: SmoothedBackward | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return one batch's logits, each row's loss, and its gradient, which is zero if there is none."""
        seen: list[Tensor] = []

        def objective(inputs: Tensor) -> Tensor:
            # A compiler would trace the altered backward pass, and do so anew for each temperature.
            with run_eagerly() if smoothed or self.bpda else nullcontext(), smoothed or nullcontext():
                logits = self._differentiable_logits(inputs)
            value = loss(logits)
            seen[:] = logits.detach(), value.detach()
            return value

        gradient = differentiate(objective, x)
        return seen[0], seen[1], torch.zeros_like(x) if gradient is None else gradient

    def gradient_cuts(self, x: Tensor) -> set[str]:
        """Name the steps that cut the gradient for these inputs, and that BPDA can pass through."""
        cuts: set[str] = set()
        adapted = isinstance(self.classifier.model, Adapter)

        def look(rows: slice) -> None:
            # A model that takes gradients with `torch.func` cannot run under BPDA, and needs none.
            with suppress(RuntimeError), run_eagerly(), torch.enable_grad():
                batch = self.at(self.classifier.rows[rows])
                cuts.update(batch._run_bridged(x[rows].detach().requires_grad_()).bridged)

        if self.classifier.open_surrogate is None and self.classifier.read.has_scores and not adapted:
            list(self.classifier.batches.map(look, len(x)))
        return cuts

    def _differentiable_logits(self, x: Tensor) -> Tensor:
        """With a surrogate, the values are the model's own and the gradient is the surrogate's."""
        if self.bpda and x.requires_grad:
            return self.classifier.read(lambda inputs: self._run_bridged(inputs).output, x).logits
        if (surrogate := self.classifier.open_surrogate) is None:
            return self.classifier(x)
        with torch.no_grad():
            logits = self.classifier(x.detach())
        guide = surrogate(x).to(logits)
        return logits + (guide - guide.detach())

    def _run_bridged(self, x: Tensor) -> Any:
        def run(inputs: Tensor) -> Any:
            output = model(inputs)
            return torch.tensor(output) if isinstance(output, np.ndarray) else output

        self.classifier.loan.restore_buffers()
        model = self.classifier.bind(self.classifier.model)
        return run_with_bpda(model if isinstance(model, torch.nn.Module) else run, self.classifier.place(x))
