"""The result of an attack."""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import RowResult
from advgeom.data.schema import Schema
from advgeom.threat import Constraints, ThreatModel
from advgeom.threat.constraints import select_settings
from advgeom.threat.norms import NAMES, NORMS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Status(IntEnum):
    """How the search ended for one input.

    Attributes
    ----------
    FOUND
        The model's own output confirmed an example.
    ALREADY_MET
        The clean input met the goal.
    NOT_FOUND
        Nothing was found, which is no proof that nothing exists.
    NO_GRADIENT
        Nothing was found and every gradient was zero or not finite, which says nothing about robustness.
    """

    FOUND = 0
    ALREADY_MET = 1
    NOT_FOUND = 2
    NO_GRADIENT = 3


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Adversarial(RowResult):
    """An attack's result, with one row per input. Index it as a tensor to select inputs.

    Where nothing was found, the example is the clean input and every distance is infinite. The tensors from
    `no_gradient` on are None in results that an earlier version stored.

    Attributes
    ----------
    inputs
        The clean inputs; for rubbish, the noise that the search began from.
    examples
        The adversarial examples.
    labels
        The true classes, or None for rubbish, a multi-label model and a margin of the user's. Every class is
        an index, also where the model has labels of its own, which `settings["classes"]` then lists.
    targets
        The target classes, or None for an untargeted attack.
    predicted, confidence
        The model's class for each example, or -1 where its output is NaN, and the probability of that class.
        For a multi-label model or a margin, they are the column that has flipped or is positive (else -1),
        and NaN.
    status
        `Status` values.
    queries
        Passes through the model, with or without a gradient.
    norm
        The norm of `distance`.
    no_gradient
        Every gradient that the attack took was zero or not finite.
    fell_back
        The method found nothing, so the search from a point of another class took over.
    rejected
        The model rejected the search's first candidate.
    spread
        For `Minimal`, how far the best independent start lies below the second best, as a share of that. It
        estimates how far the distance may still fall. It is NaN for other methods, and for an input that
        got only one start.
    stage
        For `Standard`, the index in `settings["attacks"]` of the attack that came closest. See `broken_by`.
    abstained
        The model gave its reject class for the clean input. It is None for a model without one.
    schema
        For inputs from a DataFrame, its columns: `schema.decode(examples)` is a DataFrame again.
    adaptations
        What was done about gradient masking, such as "BPDA through rounding" or "EOT over 16 passes".
    notes
        Sentences on how the model was attacked and judged, where that was not the plain way.
    """

    inputs: Tensor
    examples: Tensor
    labels: Tensor | None
    targets: Tensor | None
    predicted: Tensor
    confidence: Tensor
    status: Tensor
    queries: Tensor
    norm: float
    no_gradient: Tensor | None = None
    fell_back: Tensor | None = None
    rejected: Tensor | None = None
    spread: Tensor | None = None
    stage: Tensor | None = None
    abstained: Tensor | None = None
    schema: Schema | None = None
    adaptations: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.status)

    def _settings_of(self, rows: Tensor | slice) -> dict[str, Any]:
        return select_settings(self.settings, rows, self.inputs)

    @property
    def success(self) -> Tensor:
        """Whether the model's own output confirmed that each example meets the goal."""
        return self.status <= Status.ALREADY_MET

    @property
    def budget(self) -> float:
        """The largest distance at which the attack searched. It is infinite for a minimal attack."""
        return max(self.settings.get("budgets") or [self.settings.get("budget", math.inf)])

    @property
    def constraints(self) -> Constraints | None:
        """The constraints under which the attack ran, or None."""
        return Constraints.of(self.settings["constraints"]) if "constraints" in self.settings else None

    @cached_property
    def threat(self) -> ThreatModel:
        """The threat model under which the attack ran."""
        names = self.settings.keys() & {"levels", "channel_axis", "constraints"}
        options = {name: self.settings[name] for name in names}
        bounds = self.settings.get("bounds")
        return ThreatModel.of(self.inputs, norm=self.norm, budget=self.budget, bounds=bounds, **options)

    @cached_property
    def distances(self) -> dict[str, Tensor]:
        """The size of each perturbation under "l0", "l1", "l2" and "linf"."""
        perturbation = self.threat.perturbation(*map(self.threat.flatten, (self.inputs, self.examples)))
        sizes = {name: self.threat.distance(perturbation, norm) for name, norm in NORMS.items()}
        return {name: size.where(self.success, math.inf) for name, size in sizes.items()}

    @property
    def distance(self) -> Tensor:
        """The size of each perturbation in the attack's own norm."""
        return self.distances[NAMES[self.norm]]

    def fooled_within(self, budget: Any, norm: float | None = None) -> Tensor:
        """Mark the inputs whose example lies within a budget, in the attack's norm or another.

        For several budgets, the result has one row for each.
        """
        distance = self.distances[NAMES[self.norm if norm is None else norm]]
        budgets = torch.as_tensor(budget, dtype=distance.dtype, device=distance.device)
        return self.success & self.threat.within(distance, budgets[..., None])

    def accuracy(self, budget: Any) -> Tensor:
        """Return the share of inputs that were not fooled within each budget, on the CPU.

        An input that the model rejects although it is clean has no correct answer at any budget.
        """
        lost = self.fooled_within(budget) | (False if self.abstained is None else self.abstained)
        return (~lost).cpu().double().mean(-1)

    def require_plain_goal(self, use: str) -> None:
        """Refuse a `use` of this result that would need the margin or the further inputs, which it lacks."""
        if "goal" in self.settings or "extra_inputs" in self.settings:
            raise AdvgeomError(
                f"This result comes from a multi-label goal, a margin or a model with extra_inputs. {use} "
                "needs a model with one input and classes. Call advgeom.attack with another method instead."
            )

    def nearest(self, *others: "Adversarial") -> "Adversarial":
        """Take each input's nearest example in this norm, among results with one model, inputs and goal.

        If this result has constraints, an example of another counts only if it obeys them and the bounds.
        """
        results = [self, *others]  # this one first, to win ties
        if len({(result.settings.get("reject"), result.settings.get("goal")) for result in results}) > 1:
            raise AdvgeomError(
                "These results have different goals. Use one Classifier, with its reject class."
            )
        best = torch.stack([self._distance_of(result) for result in results]).argmin(0)
        rows = torch.arange(len(best), device=best.device)
        chosen: dict[str, Any] = {
            name: torch.stack([getattr(result, name) for result in results])[best, rows]
            for name in ("examples", "predicted", "confidence", "status")
        }
        notes = list(dict.fromkeys(note for result in results for note in result.notes))
        adaptations = list(dict.fromkeys(one for result in results for one in result.adaptations))
        return replace(self, **chosen, notes=notes, adaptations=adaptations)

    def _distance_of(self, other: "Adversarial") -> Tensor:
        """Measure another result's examples in this one's norm and units, and under its constraints."""
        threat = replace(self.threat, budget=math.inf)
        clean, points = threat.flatten(self.inputs), threat.flatten(other.examples)
        counts = other.success
        if other is not self and "constraints" in self.settings:
            counts = counts & threat.contains(clean, points)
        return threat.distance(threat.perturbation(clean, points)).where(counts, math.inf)

    @property
    def failed(self) -> Tensor:
        """The inputs whose lack of an example is the attack's failure, and says nothing about the model.

        Without a budget that is every input with no example. Within one, it is those that had no gradient
        or whose candidate was rejected.
        """
        if self.budget == math.inf:
            return ~self.success
        rejected = False if self.rejected is None else self.rejected
        return ~self.success & ((self.status == Status.NO_GRADIENT) | rejected)

    @property
    def broken_by(self) -> list[str | None]:
        """The name of the attack that fooled each input, or None where none did or none was needed."""
        names = self.settings.get("attacks", ())
        stages = [-1] * len(self) if self.stage is None else self.stage.tolist()
        return [
            None if status != Status.FOUND else names[stage] if stage >= 0 else self.settings.get("method")
            for status, stage in zip(self.status.tolist(), stages, strict=True)
        ]

    @property
    def possible_fall(self) -> float:
        """The mean of `spread`: by what share the distances may still fall, or NaN if that is not known.

        Beside inputs with several starts, one that needed only a single start counts as 0.
        """
        if self.spread is None or self.spread.isnan().all():
            return math.nan
        return float(self.spread[self.status != Status.ALREADY_MET].nan_to_num(0).mean())

    @property
    def doubts(self) -> list[str]:
        """Sentences on why these results may overstate robustness. `attack` gives them as a warning."""
        doubts = []
        if self.no_gradient is not None and (count := int(self.no_gradient.sum())):
            advice = "Run advgeom.check, then attacks.strengthen."
            if "access" in self.settings:
                advice = f"The model gives only {self.settings['access']}, so use attacks.DecisionBased."
            doubts.append(
                f"The gradient was zero or missing for {count} of {len(self)} inputs, so their results are "
                f"unreliable and say nothing about robustness. {advice}"
            )
        if self.fell_back is not None and (count := int((self.fell_back & ~self.success).sum())):
            doubts.append(f"No input that meets the goal could be found for {count} of {len(self)} inputs.")
        return doubts

    def plot(self, **options: Any) -> "Figure":
        """Draw accuracy against budget."""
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
            **({"broken_by": self.broken_by} if "attacks" in self.settings else {}),
        }

    def summary(self) -> dict[str, Any]:
        """Return rates and medians over the inputs that needed an attack. A failure counts as infinite."""
        attacked = self.status != Status.ALREADY_MET
        return {
            "method": self.settings.get("method"),
            "norm": NAMES[self.norm],
            "inputs": len(attacked),
            "attacked": int(attacked.sum()),
            "success_rate": share(self.success[attacked]),
            "median_distance": median(self.distance[attacked]),
            "possible_fall": self.possible_fall,
        }


def median(values: Tensor) -> float:
    """Return the usual median, also among infinite values, or NaN for no values."""
    n = len(values)
    return float(values.cpu().sort().values[[(n - 1) // 2, n // 2]].double().mean()) if n else math.nan


def share(mask: Tensor) -> float:
    """Return the share of a mask that is set, or NaN for an empty one."""
    return float(mask.cpu().double().mean())
