"""The result of `certify`."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks.result import median, share
from advgeom.core.errors import AdvgeomError
from advgeom.core.results import RowResult
from advgeom.threat.constraints import select_settings
from advgeom.threat.norms import NAMES
from advgeom.verification.errors import UnsoundProofError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Certificate(RowResult):
    """Each input's distance to an adversarial example, bracketed by a proof and by an attack.

    Index it as a tensor to select inputs.

    Attributes
    ----------
    labels
        The true classes.
    radius
        No adversarial example is nearer than this. It is 0 for a misclassified input, and infinite if the
        model gives the label to every input within the bounds.
    distance
        The distance of the nearest example that the model has confirmed, or infinity if none was found.
    examples
        Those examples. Where there is none, this holds the clean input.
    norm
        The norm of `radius` and `distance`.
    budget
        The budget for `verified` and `falsified`, or None.
    """

    labels: Tensor
    radius: Tensor
    distance: Tensor
    examples: Tensor
    norm: float
    budget: float | None

    def __post_init__(self) -> None:
        for row in (self.radius > self.distance).nonzero()[:1, 0].tolist():
            raise UnsoundProofError(
                f"Internal error: input {row} was proven up to {float(self.radius[row]):.7g}, but the model "
                f"misclassifies an example at {float(self.distance[row]):.7g}. Trust none of these proofs, "
                "and please report this."
            )

    def __len__(self) -> int:
        return len(self.radius)

    def _settings_of(self, rows: Tensor | slice) -> dict[str, Any]:
        return select_settings(self.settings, rows, self.examples)

    @property
    def verified(self) -> Tensor:
        """Whether it is proven that no adversarial example lies within the budget."""
        return self.verified_within(self._required_budget())

    @property
    def falsified(self) -> Tensor:
        """Whether an example within the budget is confirmed. A misclassified input is its own example."""
        return self.distance <= self._required_budget()

    def verified_within(self, budget: Any) -> Tensor:
        """Mark the inputs that are proven within a budget. For several budgets there is one row for each."""
        budgets = torch.as_tensor(budget, dtype=self.radius.dtype, device=self.radius.device)
        return self.radius > budgets[..., None]

    def accuracy(self, budget: Any) -> Tensor:
        """Return the certified accuracy at each budget, on the CPU: the share of inputs that are proven."""
        return self.verified_within(budget).cpu().double().mean(-1)

    def tightness(self) -> float:
        """Return the median of radius over distance, for the correct inputs with an example. 1 is exact."""
        bracketed = (self.distance > 0) & (self.distance < math.inf)
        return median((self.radius / self.distance)[bracketed])

    def tightened(self, rows: Tensor, other: "Certificate") -> "Certificate":
        """Take in a second certificate for some rows, whose search began from this one's examples."""
        radius = self.radius.index_copy(0, rows, self.radius[rows].maximum(other.radius))
        distance = self.distance.index_copy(0, rows, other.distance)
        return replace(
            self, radius=radius, distance=distance, examples=self.examples.index_copy(0, rows, other.examples)
        )

    def plot(self, **options: Any) -> "Figure":
        """Draw the band in which the robust accuracy lies, against the budget."""
        from advgeom.verification.figures import plot

        return plot(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        verdicts = {} if self.budget is None else {"verified": self.verified, "falsified": self.falsified}
        return {"label": self.labels, "radius": self.radius, "distance": self.distance, **verdicts}

    def summary(self) -> dict[str, Any]:
        """Return medians over the correctly classified inputs, or with a budget the share of each verdict."""
        summary: dict[str, Any] = {"norm": NAMES[self.norm], "inputs": len(self)}
        if self.budget is None:
            correct = self.distance > 0
            medians = {
                "median_radius": median(self.radius[correct]),
                "median_distance": median(self.distance[correct]),
            }
            return summary | medians | {"tightness": self.tightness()}
        return summary | {
            "budget": self.budget,
            "verified": share(self.verified),
            "falsified": share(self.falsified),
            "unknown": share(~self.verified & ~self.falsified),
        }

    def _required_budget(self) -> float:
        if self.budget is None:
            raise AdvgeomError(
                "This certificate has no budget. Pass budget= to certify, or call verified_within."
            )
        return self.budget
