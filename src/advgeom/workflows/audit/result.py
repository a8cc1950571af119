"""The result of an audit."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks import Calibration, Check
from advgeom.attacks.corruption import Corruptions
from advgeom.attacks.result import Adversarial, share
from advgeom.attacks.spatial import Transformed
from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.data import Schema
from advgeom.data.schema import FeatureUse
from advgeom.manifold import Entanglement, Trace
from advgeom.response import Boundary
from advgeom.threat.norms import NAMES
from advgeom.verification import Certificate
from advgeom.workflows.audit import gates, summary, table_files
from advgeom.workflows.audit.call import Call
from advgeom.workflows.audit.inputs import AuditedInput, AuditedInputs
from advgeom.workflows.audit.neighbours import Neighbours
from advgeom.workflows.audit.time_plan import TimePlan
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.rules import Rules

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from advgeom.workflows.audit.advice import Recommendation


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
    schema
        A table's columns, with the rules applied. It writes inputs and changes in their original units.
    call
        How the audit was called, for the commands that its report suggests.
    plan
        The sizes that were chosen to fit a `time`, or None.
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
        A minimal attack for each norm of `attacks` that has none, under a name such as "minimal_linf".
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
        The worst rotation and translation of each audited input, if that was asked for.
    corruptions
        The answers on the audited inputs under noise, blur, contrast and JPEG, if those were asked for.
    rubbish
        The rubbish examples, under "uniform" and "pixels".
    traces
        Under the names in `adversarial` and `rubbish`.
    neighbours
        The training inputs whose rows the traces hold as their `neighbours`.
    entanglement
        How far the traced sets mix with clean inputs at each layer, and any maps of the layers.
    boundaries
        The decision boundary's curvature, under the names in `attacks`.
    check
        The tests for gradient masking, and those on every input of `attacks`, `evidence` and `standard`.
    calibration
        The temperature at which every confidence is measured. A model that returns only labels has None.
    notes
        Sentences on what was guessed, and on what limits the results.
    seconds
        The time of each stage.
    """

    model: str
    data: str
    classes: list[str]
    features: list[str] = field(default_factory=list)
    schema: Schema | None = None
    call: Call | None = None
    plan: TimePlan | None = None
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
    spatial: Transformed | None = None
    corruptions: Corruptions | None = None
    rubbish: dict[str, Adversarial]
    traces: dict[str, Trace]
    neighbours: Neighbours | None = None
    entanglement: Entanglement | None = None
    boundaries: dict[str, Boundary] = field(default_factory=dict)
    check: Check
    calibration: Calibration | None
    notes: list[str]
    seconds: dict[str, float]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> AuditedInput:
        """Return one audited input: its record in `rows`, with its examples, their paths, and a `plot`."""
        return self.audited[index]

    @cached_property
    def audited(self) -> AuditedInputs:
        """The audited inputs, from which `audit[i]` and the report take their facts."""
        return AuditedInputs(self)

    @property
    def recommendations(self) -> list["Recommendation"]:
        """What to do next, the most urgent first, each with its reason and its command."""
        from advgeom.workflows.audit.advice import recommendations

        return recommendations(self)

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

    @cached_property
    def exploited(self) -> list[FeatureUse]:
        """A table's features by how much the examples of all `attacks` rely on them, the most used first."""
        if self.schema is None:
            return []
        attacks = self.attacks.values()
        clean, examples = (
            torch.cat([adv.inputs for adv in attacks]),
            torch.cat([adv.examples for adv in attacks]),
        )
        return self.schema.exploited(clean, examples)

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
    def in_target_class(self) -> Tensor:
        """The mask of the audited inputs that are right, but were not attacked: those of the target class."""
        return (self.predicted == self.labels) & ~self.attacked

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
        return self.unfooled(budget, self.standard.norm)

    def unfooled(self, budget: float | Tensor, norm: float) -> Tensor:
        """Mark the audited inputs that are right, and that have no example within any budget.

        Parameters
        ----------
        budget
            A distance, or a tensor of several. It need not be one of `budgets`.
        norm
            0, 1, 2 or `math.inf`.

        Returns
        -------
        Tensor
            One entry per audited input, and for several budgets one row for each.
        """
        budgets = torch.as_tensor(budget, dtype=torch.float64)
        left = (self.predicted == self.labels).repeat(*budgets.shape, 1)
        for adv in (self.examples | self.evidence).values():
            left[..., self.attacked] &= ~adv.fooled_within(budgets, norm)
        if self.standard_target_class is not None:
            left[..., self.in_target_class] &= ~self.standard_target_class.fooled_within(budgets, norm)
        if self.certificate is not None and self.certificate.norm == norm:
            left &= self.certificate.distance > budgets[..., None].to(self.certificate.distance)
        return left

    def certified_accuracy(self, budget: float) -> float:
        """Return the share of audited inputs that are proven within a budget in the certificate's norm."""
        if self.certificate is None:
            return 0.0
        proven = self.certificate.verified_within(budget)
        # On levels, an example counts as within the budget even if rounding puts it just outside.
        return share(proven & self.unfooled(budget, self.certificate.norm))

    def shortfalls(self, **least: float) -> list[str]:
        """List the reasons why this audit should fail a build.

        Each measure rests on the tightest evidence of the run, and gains nothing from an attack's failure.

        Parameters
        ----------
        **least
            The least acceptable `accuracy`, `robust_accuracy`, `certified_accuracy`, `spatial_accuracy`, and
            median distance under an attack's name. That median is over `nearest` in the attack's norm, and an
            input with no example counts as 0. They add to the audit's own `fail_under`.

        Returns
        -------
        list of str
            A sentence for each test of the check that failed, and for each measure below its least value.

        Raises
        ------
        AdvgeomError
            If a name is not among this audit's measures, or is a distance on a table and the audit was not
            given `units`.
        """
        return gates.shortfalls(self, self.settings.get("fail_under", {}) | least)

    def gated(self, name: str) -> tuple[float, int]:
        """Return the value that `shortfalls` compares, and on how many of its inputs the attacks failed."""
        return gates.gated(self, name)

    def plot(self, **options: Any) -> "Figure":
        """Draw accuracy against budget in each norm, and where the examples cross."""
        from advgeom.workflows.audit.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.workflows.audit.page import page

        return page(self)

    def files(self) -> dict[str, str]:
        """Return examples.csv and features.csv for a table, and nothing for other data."""
        return table_files.files(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return one record per audited input, in which None marks what was not measured."""
        return summary.columns(self)

    def summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        return summary.summary(self)

    def _meets_goal(self, adv: Adversarial) -> Tensor:
        """Mark the examples that reach the audit's target and confidence, whatever they were aimed at."""
        targets = next(iter(self.attacks.values())).targets
        met = adv.success & (adv.confidence >= (self.settings["confidence"] or 0))
        return met if targets is None else met & (adv.predicted == targets)

    def __repr__(self) -> str:
        medians = "".join(f", {norm}={size:.3g}" for norm, size in self.summary()["median_nearest"].items())
        accuracy = self.test_accuracy
        return f"Audit({self.model!r}, test_accuracy={accuracy:.4g}, reliable={self.check.reliable}{medians})"

    def _repr_html_(self) -> str:
        from advgeom.report.findings import as_html
        from advgeom.workflows.audit.findings import findings

        return as_html(self, findings(self))
