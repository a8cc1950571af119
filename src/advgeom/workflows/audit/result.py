"""The result of an audit."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks import Calibration, Check
from advgeom.attacks.result import Adversarial, median
from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.manifold import Trace
from advgeom.response import Boundary
from advgeom.threat.norms import NAMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Audit(Result):
    """Everything that the report shows. The attacks and their traces have one row per `attacked` input."""

    model: str
    data: str
    classes: list[str]  # a name for each of the model's classes
    features: list[str] = field(default_factory=list)  # a table's column names
    indices: Tensor  # (n,) the audited rows of the test set
    labels: Tensor
    predicted: Tensor  # on the clean inputs
    attacked: Tensor  # (n,) bool: classified correctly, and not of the target class
    attacks: dict[str, Adversarial]  # the first attack in each norm has that norm's name
    standard: Adversarial | None  # the fixed-budget evaluation, if a budget was given
    standard_target_class: Adversarial | None = None  # the same for the inputs that a target class spares
    confident: Adversarial | None  # for the trace: L2 examples pushed past the boundary, to high confidence
    rubbish: dict[str, Adversarial]  # under "uniform" and "pixels"
    traces: dict[str, Trace]  # under the names in `adversarial` and `rubbish`
    boundaries: dict[str, Boundary] = field(default_factory=dict)  # under the names in `attacks`
    check: Check
    calibration: Calibration
    notes: list[str]  # what limits this run's results
    seconds: dict[str, float]  # by stage

    @property
    def accuracy(self) -> float:
        """On the audited inputs, without an attack."""
        return float((self.predicted == self.labels).double().mean())

    @property
    def adversarial(self) -> dict[str, Adversarial]:
        """`attacks`, and the confident examples under "confident"."""
        return self.attacks if self.confident is None else {**self.attacks, "confident": self.confident}

    @property
    def examples(self) -> dict[str, Adversarial]:
        """`adversarial`, and the examples within the budget under "budget"."""
        return self.adversarial if self.standard is None else {**self.adversarial, "budget": self.standard}

    def shortfalls(self, **least: float) -> list[str]:
        """Why this audit should fail a build: an unreliable check, and each measure below its least value.

        The measures are accuracy, robust_accuracy, and each attack's median distance under its name.
        """
        values = {
            "accuracy": self.accuracy,
            **{name: median(adv.distance) for name, adv in self.attacks.items()},
        }
        if self.robust is not None:
            values["robust_accuracy"] = float(self.robust.double().mean())
        if unknown := set(least) - set(values):
            raise AdvgeomError(f"This audit has no {min(unknown)!r}. Choose from: {', '.join(values)}.")
        return [f"The check is unreliable. {reason}" for reason in self.check.reasons] + [
            f"{name} is {values[name]:.6g}, below {limit:.6g}."
            for name, limit in least.items()
            if not values[name] >= limit * (1 - 1e-5)  # a distance of 8/255 is that only up to rounding
        ]

    def distance(self, attack: str) -> Tensor:
        """(n,) in the attack's norm: 0 for misclassified inputs, and inf for those that were not fooled."""
        found = self.adversarial[attack].distance
        unharmed = torch.where(self.predicted == self.labels, math.inf, 0).to(found)
        return unharmed.masked_scatter(self.attacked, found)

    @property
    def robust(self) -> Tensor | None:
        """(n,) bool: classified correctly, and fooled by no attack of this audit within the budget."""
        if self.standard is None:
            return None
        fooled, norm = self.standard.success, NAMES[self.standard.norm]
        for adv in self.adversarial.values():
            fooled = fooled | (adv.distances[norm] <= self.standard.settings["budget"])
        correct = self.predicted == self.labels
        robust = correct.masked_scatter(self.attacked, ~fooled)
        if (rest := self.standard_target_class) is not None:
            robust = robust.masked_scatter(correct & ~self.attacked, ~rest.success)
        return robust

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.workflows.audit.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.workflows.audit.page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """One record per audited input. None marks what was not measured."""
        table: dict[str, Tensor | list[Any]] = {
            "index": self.indices,
            "label": self.labels,
            "predicted": self.predicted,
        }
        for name, adv in self.adversarial.items():
            table[f"{name}_distance"] = self.distance(name)
            table[f"{name}_predicted"] = self._spread(adv.predicted.tolist())
            if path := self.traces.get(name):
                layers = [path.layers[i] if i >= 0 else None for i in path.crossing.tolist()]
                table[f"{name}_crossing"] = self._spread(layers)
        return table if self.robust is None else {**table, "robust": self.robust}

    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        budget = None
        if self.standard is not None and self.robust is not None:
            budget = {"norm": NAMES[self.standard.norm], "size": self.standard.settings["budget"]}
            budget["robust_accuracy"] = float(self.robust.double().mean())
        return {
            "format": 1,
            "model": self.model,
            "data": self.data,
            "samples": len(self.indices),
            "accuracy": self.accuracy,
            "reliable": self.check.reliable,
            "reasons": list(self.check.reasons),
            "attacks": {name: self._digest(name, adv) for name, adv in self.attacks.items()},
            "budget": budget,
            "confident": self.confident and self._digest("confident", self.confident),
            "rubbish": {name: self._digest(name, adv) for name, adv in self.rubbish.items()},
            "boundaries": {name: boundary.summary() for name, boundary in self.boundaries.items()},
            "calibration": self.calibration.summary(),
            "notes": self.notes,
            "settings": self.settings,
            "seconds": self.seconds,
            "versions": self.versions,
        }

    def _digest(self, name: str, adv: Adversarial) -> dict[str, Any]:
        return {
            **adv.summary(),
            "success_rate": float(adv.success.double().mean()),
            "median_distance": median(adv.distance),
            "median_distances": {norm: median(sizes) for norm, sizes in adv.distances.items()},
            "trace": _crossings(self.traces[name]) if name in self.traces else None,
        }

    def _spread(self, values: list[Any]) -> list[Any]:
        remaining = iter(values)
        return [next(remaining) if attacked else None for attacked in self.attacked.tolist()]

    def __repr__(self) -> str:
        medians = "".join(f", {name}={median(adv.distance):.3g}" for name, adv in self.attacks.items())
        return f"Audit({self.model!r}, accuracy={self.accuracy:.4g}, reliable={self.check.reliable}{medians})"

    def _repr_html_(self) -> str:
        from advgeom.report.findings import as_html
        from advgeom.workflows.audit.findings import findings  # imports matplotlib

        return as_html(self, findings(self))


def _crossings(path: Trace) -> dict[str, Any]:
    """`typical_layer` is the median crossing among the examples that cross at all."""
    crossing = path.crossing[path.crossing >= 0]
    return {**path.summary(), "typical_layer": path.layers[crossing.median()] if len(crossing) else None}
