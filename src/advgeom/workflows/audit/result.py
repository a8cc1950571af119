"""The result of an audit."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks import Calibration, Check
from advgeom.attacks.result import Adversarial, median, share
from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.manifold import Trace
from advgeom.response import Boundary
from advgeom.threat.norms import NAMES
from advgeom.verification import Certificate
from advgeom.workflows.audit.invocation import Invocation
from advgeom.workflows.audit.neighbours import Neighbours
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.rules import Rules
from advgeom.workflows.evaluation.verdict import Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GATE_ROUNDING = 1e-5  # the share by which a measure may miss its limit: 8/255 is that only up to rounding


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Audit(Result):
    """Everything that an audit's report shows. `audit[i]` is the record of the i-th audited input.

    The attacks and their traces have one row per `attacked` input.

    Attributes
    ----------
    model, data
        Names for titles.
    classes, features
        A name for each of the model's classes, and a table's column names.
    invocation
        How the model and the data were named, for commands that a report prints.
    access
        What the attacks could get from the model: "gradients", "scores" or "labels".
    rules
        The units of every distance, and what an example may change.
    indices
        The audited rows of the test set.
    sources
        The file name or row of each in the user's own data. Use `names`, which older results have too.
    unattacked
        The clean values of those that were not attacked. Use `inputs`, which holds all.
    labels, predicted
        Their true classes, and the model's.
    attacked
        The mask of those that are classified correctly, and are not of the target class.
    tested
        The model's answers on all test inputs that were run: the audited ones, and those for calibration.
    attacks
        The attacks that were asked for. The first in each norm has that norm's name.
    evidence
        A `Minimal` attack for each norm of `attacks` that has none, under a name such as "minimal_linf".
    standard
        The attack within the budget, if a budget was given.
    standard_target_class
        The same for the correctly classified inputs of the target class.
    within_budget
        For a stochastic model with a budget, its answers on the examples within the budget. An audited input
        that has no such example stands for itself.
    certificate
        The proven radius of each audited input, for any wrong class. It is None if there are no proofs.
    why_uncertified
        The reason for that.
    confident
        For the trace, L2 examples that are pushed past the boundary to high confidence.
    spatial
        The worst rotation and translation of each attacked input, if that was asked for.
    rubbish
        The rubbish examples, under "uniform" and "pixels".
    traces
        Under the names in `adversarial` and `rubbish`.
    neighbours
        The training inputs whose rows the traces hold as their `neighbours`.
    boundaries
        The decision boundary's curvature, under the names in `attacks`.
    check
        The tests for gradient masking, and those on every input of `attacks`, `evidence` and `standard`.
    calibration
        The temperature at which every confidence is measured.
    notes
        Sentences on what was guessed, and on what limits the results.
    seconds
        The time of each stage.
    """

    model: str
    data: str
    classes: list[str]
    features: list[str] = field(default_factory=list)
    invocation: Invocation = field(default_factory=Invocation)
    access: str = "gradients"
    rules: Rules = field(default_factory=Rules)
    indices: Tensor
    sources: list[str] = field(default_factory=list)
    unattacked: Tensor | None = None
    labels: Tensor
    predicted: Tensor
    attacked: Tensor
    tested: Accuracy | None = None
    attacks: dict[str, Adversarial]
    evidence: dict[str, Adversarial] = field(default_factory=dict)
    standard: Adversarial | None
    standard_target_class: Adversarial | None = None
    within_budget: Accuracy | None = None
    certificate: Certificate | None = None
    why_uncertified: str | None = None
    confident: Adversarial | None
    spatial: Adversarial | None = None
    rubbish: dict[str, Adversarial]
    traces: dict[str, Trace]
    neighbours: Neighbours | None = None
    boundaries: dict[str, Boundary] = field(default_factory=dict)
    check: Check
    calibration: Calibration
    notes: list[str]
    seconds: dict[str, float]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return the record of one audited input, as in `rows`."""
        return dict(self._records[index])

    @cached_property
    def names(self) -> list[str]:
        """Each audited input's file name or row in the user's own data, or else its row in the test set."""
        return self.sources or [f"test input {index}" for index in self.indices.tolist()]

    @cached_property
    def inputs(self) -> Tensor:
        """The clean audited inputs. In a file from version 0.1.0, those that were not attacked are NaN."""
        attacked = next(iter(self.attacks.values())).inputs
        inputs = attacked.new_full((len(self), *attacked.shape[1:]), math.nan)
        inputs[self.attacked] = attacked
        if self.unattacked is not None:
            inputs[~self.attacked] = self.unattacked
        return inputs

    @property
    def accuracy(self) -> float:
        """The accuracy on the audited inputs, without an attack. `test_accuracy` rests on more inputs."""
        return share(self.predicted == self.labels)

    @property
    def test_accuracy(self) -> float:
        """The accuracy on all test inputs that were run, without an attack."""
        return self.test_answers.value

    @property
    def test_answers(self) -> Accuracy:
        """`tested`, or for a file from version 0.1.0, which lacks it, the answers on the audited inputs."""
        return self.tested or Accuracy(labels=self.labels, predicted=self.predicted)

    @property
    def adversarial(self) -> dict[str, Adversarial]:
        """`attacks`, and the confident examples under "confident"."""
        return self.attacks if self.confident is None else {**self.attacks, "confident": self.confident}

    @property
    def examples(self) -> dict[str, Adversarial]:
        """`adversarial`, and the examples within the budget under "budget"."""
        return self.adversarial if self.standard is None else {**self.adversarial, "budget": self.standard}

    def distance(self, attack: str) -> Tensor:
        """Return each audited input's distance in one attack.

        Parameters
        ----------
        attack
            A name in `adversarial` or `evidence`.

        Returns
        -------
        Tensor
            In the attack's norm: 0 for a misclassified input, and infinite for one that was not fooled.
        """
        found = (self.adversarial | self.evidence)[attack].distance
        unharmed = torch.where(self.predicted == self.labels, math.inf, 0).to(found)
        return unharmed.masked_scatter(self.attacked, found)

    def nearest(self, norm: str) -> Tensor:
        """Return each attacked input's distance to the nearest of all examples that meet the audit's goal.

        Parameters
        ----------
        norm
            "l0", "l1", "l2" or "linf".

        Returns
        -------
        Tensor
            The tightest upper bound that this audit has. It is infinite where no attack found an example.
        """
        aimed_at_goal = self.attacks | self.evidence
        distances = [adv.distances[norm] for adv in aimed_at_goal.values()]
        for adv in (self.confident, self.standard):
            if adv is not None:
                distances.append(adv.distances[norm].where(self._meets_goal(adv), math.inf))
        any_wrong_class = self.settings.get("target") is None and self.settings["confidence"] is None
        if self.certificate is not None and NAMES[self.certificate.norm] == norm and any_wrong_class:
            distances.append(self.certificate.distance[self.attacked])
        return torch.stack(distances).amin(0)

    @property
    def budgets(self) -> tuple[float, ...]:
        """The budgets at which robust accuracy was measured, from the smallest up."""
        return () if self.standard is None else self.standard.settings.get("budgets", (self.standard.budget,))

    @property
    def robust(self) -> Tensor | None:
        """`robust_within` the largest budget, or None without a budget."""
        return None if self.standard is None else self.robust_within(self.standard.budget)

    def robust_within(self, budget: float) -> Tensor:
        """Mark the audited inputs that are right, and that no attack fooled within one of `budgets`.

        Raises
        ------
        AdvgeomError
            If the audit did not measure that budget.
        """
        if self.standard is None or budget not in self.budgets:
            raise AdvgeomError(f"This audit did not measure the budget {budget!r}. It has: {self.budgets}.")
        fooled = self.standard.fooled_within(budget)
        for adv in (self.adversarial | self.evidence).values():
            fooled = fooled | adv.fooled_within(budget, self.standard.norm)
        target_class = self.standard_target_class
        robust = self._correct_except(
            fooled, None if target_class is None else target_class.fooled_within(budget)
        )
        return robust if self.certificate is None else robust & (self.certificate.distance > budget)

    def certified_accuracy(self, budget: float) -> float:
        """Return the share of audited inputs that are proven within a budget in the certificate's norm."""
        if self.certificate is None:
            return 0.0
        proven = self.certificate.verified_within(budget)
        # On levels, an example counts as within the budget even if rounding puts it just outside.
        return share(proven & self.robust_within(budget) if budget in self.budgets else proven)

    def shortfalls(self, **least: float) -> list[str]:
        """List the reasons why this audit should fail a build.

        Each measure rests on the tightest evidence of the run, and gains nothing from an attack's failure.

        Parameters
        ----------
        **least
            The least acceptable `accuracy`, `robust_accuracy`, `certified_accuracy`, and median distance
            under an attack's name. That median is over `nearest` in the attack's norm, and an input with no
            example counts as 0.

        Returns
        -------
        list of str
            A sentence for each test of the check that failed, and for each measure below its least value.

        Raises
        ------
        AdvgeomError
            If a name is not among this audit's measures.
        """
        within_budget = [] if self.standard is None else ["robust_accuracy", "certified_accuracy"]
        known = ["accuracy", *self.attacks, *within_budget]
        reasons = Verdict.of(self.check).shortfalls()
        for name, limit in least.items():
            if name not in known:
                raise AdvgeomError(f"This audit has no {name!r}. Choose from: {', '.join(known)}.")
            value, unknown = self.gated(name)
            if not value >= limit * (1 - GATE_ROUNDING):
                counted = f" The attacks failed on {unknown:,} inputs, which count as 0." if unknown else ""
                if name == "certified_accuracy" and self.why_uncertified:
                    counted = f" There are no proofs, because {self.why_uncertified}."
                reasons.append(f"{name} is {value:.6g}, below {limit:.6g}.{counted}")
        return reasons

    def gated(self, name: str) -> tuple[float, int]:
        """Return the value that `shortfalls` compares, and on how many of its inputs the attacks failed."""
        if name == "accuracy":
            return self.test_answers.lowest, 0
        if name in self.attacks:
            distances = self.nearest(NAMES[self.attacks[name].norm])
            return median(distances.nan_to_num(posinf=0)), int(distances.isinf().sum())
        assert self.standard is not None and self.robust is not None
        if name == "certified_accuracy":
            return self.certified_accuracy(self.standard.budget), 0
        target_class = self.standard_target_class
        tried = self._correct_except(
            self.standard.failed, None if target_class is None else target_class.failed
        )
        value = share(self.robust & tried)
        if self.within_budget is not None:
            value = min(value, self.within_budget.lowest)
        return value, int((self.robust & ~tried).sum())

    def plot(self, **options: Any) -> "Figure":
        """Draw accuracy against budget in each norm, and where the examples cross."""
        from advgeom.workflows.audit.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.workflows.audit.page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return one record per audited input, in which None marks what was not measured."""
        table: dict[str, Tensor | list[Any]] = {
            "index": self.indices,
            "label": self.labels,
            "predicted": self.predicted,
        }
        for name, adv in (self.adversarial | self.evidence).items():
            table[f"{name}_distance"] = self.distance(name)
            table[f"{name}_predicted"] = self._per_audited_input(adv.predicted.tolist())
            if name in self.traces:
                path = self.traces[name]
                layers = [path.layers[i] if i >= 0 else None for i in path.crossing.tolist()]
                table[f"{name}_crossing"] = self._per_audited_input(layers)
        if self.certificate is not None:
            table["certified_radius"] = self.certificate.radius
        if self.standard is not None:
            table["robust"] = self.robust_within(self.standard.budget)
            table["broken_by"] = self._per_audited_input(self.standard.broken_by)
        return table

    def summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        norms = dict.fromkeys(NAMES[adv.norm] for adv in self.attacks.values())
        return {
            "format": 1,
            "model": self.model,
            "data": self.data,
            "samples": len(self),
            "accuracy": self.accuracy,
            **self.test_answers.summary(),
            **self.check.summary(),
            "median_nearest": {norm: median(self.nearest(norm)) for norm in norms},
            "attacks": self._entries(self.attacks),
            "evidence": self._entries(self.evidence),
            "budget": self._budget_entry(),
            "certified": self._certified_entry(),
            "confident": self._entries(self.adversarial).get("confident"),
            "rubbish": self._entries(self.rubbish),
            "boundaries": {name: boundary.summary() for name, boundary in self.boundaries.items()},
            "calibration": self.calibration.summary(),
            "notes": self.notes,
            "settings": self.settings,
            "seconds": self.seconds,
            "versions": self.versions,
        }

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        return self.rows()

    def _meets_goal(self, adv: Adversarial) -> Tensor:
        """Mark the examples that reach the audit's target and confidence, whatever they were aimed at."""
        targets = next(iter(self.attacks.values())).targets
        met = adv.success & (adv.confidence >= (self.settings["confidence"] or 0))
        return met if targets is None else met & (adv.predicted == targets)

    def _correct_except(self, attacked: Tensor, target_class: Tensor | None) -> Tensor:
        """Mark the correct inputs, less those in a mask over the attacked ones or the target class."""
        correct = self.predicted == self.labels
        left = correct.masked_scatter(self.attacked, ~attacked)
        return left if target_class is None else left.masked_scatter(correct & ~self.attacked, ~target_class)

    def _budget_entry(self) -> dict[str, Any] | None:
        if self.standard is None or self.robust is None:
            return None
        single_pass = self.within_budget and self.within_budget.single_pass
        return {
            "norm": NAMES[self.standard.norm],
            "size": self.standard.budget,
            "robust_accuracy": share(self.robust),
            "certified_accuracy": self.certificate and self.certified_accuracy(self.standard.budget),
            "all": [{"size": one, "robust_accuracy": share(self.robust_within(one))} for one in self.budgets],
            "broken_by": dict(Counter(filter(None, self.standard.broken_by))),
            "single_pass_accuracy": single_pass._asdict() if single_pass else None,
        }

    def _certified_entry(self) -> dict[str, Any] | None:
        if self.certificate is None:
            return None
        return replace(self.certificate, budget=None).summary()

    def _entries(self, attacks: dict[str, Adversarial]) -> dict[str, dict[str, Any]]:
        return {
            name: {
                **adv.summary(),
                "success_rate": share(adv.success),
                "median_distance": median(adv.distance),
                "median_distances": {norm: median(sizes) for norm, sizes in adv.distances.items()},
                "trace": _trace_entry(self.traces[name]) if name in self.traces else None,
            }
            for name, adv in attacks.items()
        }

    def _per_audited_input(self, values: list[Any]) -> list[Any]:
        """Spread the values of the attacked inputs over all audited ones."""
        remaining = iter(values)
        return [next(remaining) if attacked else None for attacked in self.attacked.tolist()]

    def __repr__(self) -> str:
        medians = "".join(f", {norm}={size:.3g}" for norm, size in self.summary()["median_nearest"].items())
        accuracy = self.test_accuracy
        return f"Audit({self.model!r}, test_accuracy={accuracy:.4g}, reliable={self.check.reliable}{medians})"

    def _repr_html_(self) -> str:
        from advgeom.report.findings import as_html
        from advgeom.workflows.audit.findings import findings

        return as_html(self, findings(self))


def _trace_entry(path: Trace) -> dict[str, Any]:
    """Summarise a trace. `typical_layer` is the median crossing among the examples that cross at all."""
    crossing = path.crossing[path.crossing >= 0].cpu()
    return {**path.summary(), "typical_layer": path.layers[crossing.median()] if len(crossing) else None}
