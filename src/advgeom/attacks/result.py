"""The result of an attack."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.results import Result
from advgeom.threat.norms import NAMES, NORMS, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Status(IntEnum):
    """How the search ended for one input."""

    FOUND = 0
    ALREADY_MET = 1  # the clean input met the goal
    NOT_FOUND = 2
    NO_GRADIENT = 3  # not found, and every gradient was zero or not finite: says nothing about robustness


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Adversarial(Result):
    """One row per input. Where nothing was found, the example is the clean input and distances are inf."""

    inputs: Tensor  # the clean inputs; for rubbish, the noise that the search began from
    examples: Tensor
    labels: Tensor | None  # None for rubbish, which has no original class
    targets: Tensor | None  # None for an untargeted attack
    predicted: Tensor  # the model's class for each example; -1 where its output is NaN
    confidence: Tensor  # the probability that the model gives to `predicted`
    status: Tensor  # `Status` values
    queries: Tensor  # passes through the model, with or without a gradient
    norm: float  # the norm of `distance`

    @property
    def success(self) -> Tensor:
        """Whether a fresh pass confirmed that the example meets the goal."""
        return self.status <= Status.ALREADY_MET

    @cached_property
    def distances(self) -> dict[str, Tensor]:
        """The size of each perturbation under "l0", "l1", "l2" and "linf"."""
        dtype = torch.promote_types(self.inputs.dtype, torch.float32)
        change = self.examples.to(dtype) - self.inputs.to(dtype)
        return {name: size(change, norm).where(self.success, math.inf) for name, norm in NORMS.items()}

    @property
    def distance(self) -> Tensor:
        return self.distances[NAMES[self.norm]]

    def accuracy(self, budget: Any) -> Tensor:
        """The share of inputs that were not fooled within each budget."""
        budgets = torch.as_tensor(budget, dtype=self.distance.dtype, device=self.distance.device)
        return (self.distance > budgets[..., None]).double().mean(-1)

    def nearest(self, *others: "Adversarial") -> "Adversarial":
        """Per input, the nearest example in this result's norm. All must share model, inputs and goal."""
        results = [self, *others]  # this one first, to win ties
        best = torch.stack([result.distances[NAMES[self.norm]] for result in results]).argmin(0)
        chosen: dict[str, Any] = {
            name: torch.stack([getattr(result, name) for result in results])[best, torch.arange(len(best))]
            for name in ("examples", "predicted", "confidence", "status")
        }
        return replace(self, **chosen)

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.attacks.figures import plot

        return plot(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        goals = {"label": self.labels, "target": self.targets}
        return {
            **{name: column for name, column in goals.items() if column is not None},
            "predicted": self.predicted,
            "confidence": self.confidence,
            "success": self.success,
            "status": [Status(code).name.lower() for code in self.status.tolist()],
            "distance": self.distance,
            **self.distances,
            "queries": self.queries,
        }

    def summary(self) -> dict[str, Any]:
        """Rates and medians over the inputs that needed an attack. A failure counts as inf."""
        attacked = self.status != Status.ALREADY_MET
        return {
            "method": self.settings.get("method"),
            "norm": NAMES[self.norm],
            "inputs": len(attacked),
            "attacked": int(attacked.sum()),
            "success_rate": float(self.success[attacked].double().mean()),
            "median_distance": median(self.distance[attacked]),
        }


def median(values: Tensor) -> float:
    """The usual median, also among infinite values. NaN for no values."""
    n = len(values)
    return float(values.sort().values[[(n - 1) // 2, n // 2]].double().mean()) if n else math.nan
