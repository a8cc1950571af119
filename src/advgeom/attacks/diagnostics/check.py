"""`check`: whether a model's gradients can be trusted to find its adversarial examples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.arguments import for_classes, inputs_and_rules
from advgeom.attacks.diagnostics.black_box import examine_without_gradients
from advgeom.attacks.diagnostics.coverage import cover_attacks
from advgeom.attacks.diagnostics.findings import Finding, finding
from advgeom.attacks.diagnostics.masking import Rivals, examine_gradients
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.result import Adversarial, share
from advgeom.attacks.run import AttackOptions, chunk_rows
from advgeom.attacks.strengthen import with_nearer
from advgeom.core.progress import progress
from advgeom.core.results import Result
from advgeom.core.validation import require_count, require_positive, warn_near_chance
from advgeom.data.limits import AutoBounds, Rules
from advgeom.data.schema import Schema
from advgeom.data.table_inputs import read_inputs
from advgeom.models.borrowing import Model
from advgeom.models.classifier import Access, OpenClassifier, as_classifier, open_classifier
from advgeom.models.outputs import Selector
from advgeom.runtime.runner import Job, Runner
from advgeom.threat import ThreatModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEWEST_DRAWN = 256  # inputs that are classified to find enough correct ones ...
DRAWN_PER_SAMPLE = 8  # ... or this many for each that is wanted
LEAST_EFFORT = 0.3  # of `Minimal`: with less it lacks the two starts from which convergence is judged
# The tests that describe the masking itself, under the method that answers them. The tests that set attacks
# against each other run with that method, and must still pass.
REPAIRS = {
    "BPDA": ("nonzero gradients", "true gradients", "whole gradients", "steady gradients"),
    "EOT": ("repeatable",),
}
Tested = tuple[Adversarial, list[Finding], list[Adversarial]]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Check(Result):
    """The tests for gradient masking, and their verdict.

    Attributes
    ----------
    findings
        One for each test: its `name`, the measured `value`, its upper `limit`, whether it `passed`, and a
        sentence under `detail`.
    adaptations
        What the attacks did about gradient masking, as in `Adversarial`.
    access
        The most that the model gives an attack: "gradients", "scores" or "labels".
    """

    findings: list[Finding]
    adaptations: list[str] = field(default_factory=list)
    access: Access = "gradients"

    @property
    def verdict(self) -> Literal["sound", "adaptive", "gradient-free", "unreliable"]:
        """Whether the gradients are "sound", the attacks "adaptive", or the result "unreliable".

        A model without gradients that passes its tests is "gradient-free": its distances are looser.
        """
        if self.reasons:
            return "unreliable"
        if self.access != "gradients":
            return "gradient-free"
        return "adaptive" if self.adaptations else "sound"

    @property
    def reliable(self) -> bool:
        """Whether the verdict is any but "unreliable"."""
        return not self.reasons

    @property
    def repaired(self) -> list[Finding]:
        """The failed tests of the model's own gradient and repeatability that the `adaptations` answer."""
        answered = [name for method, names in REPAIRS.items() for name in names if self._adapted_by(method)]
        return [one for one in self.findings if not one["passed"] and one["name"] in answered]

    @property
    def reasons(self) -> list[str]:
        """A sentence for each failed test that is not `repaired`."""
        repaired = self.repaired
        return [one["detail"] for one in self.findings if not one["passed"] and one not in repaired]

    def outcome(self, test: Finding) -> Literal["passed", "repaired", "failed"]:
        """Say how one of the `findings` counts."""
        return "passed" if test["passed"] else "repaired" if test in self.repaired else "failed"

    def covering(self, attacks: Mapping[str, Adversarial]) -> "Check":
        """Extend the verdict to every input of some attacks on the same model and inputs, given by name."""
        adaptations = [*self.adaptations, *(one for result in attacks.values() for one in result.adaptations)]
        findings = [*self.findings, *cover_attacks(attacks, gradients=self.access == "gradients")]
        return replace(self, findings=findings, adaptations=list(dict.fromkeys(adaptations)))

    def _adapted_by(self, method: str) -> bool:
        return any(one.startswith(method) for one in self.adaptations)

    def plot(self, **options: Any) -> "Figure":
        """Draw each test's value beside its limit."""
        from advgeom.attacks.diagnostics.figures import plot_check

        return plot_check(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        rows: list[Mapping[str, Any]] = list(self.findings)
        return {key: [row[key] for row in rows] for key in rows[0]}

    def summary(self) -> dict[str, Any]:
        """Return the verdict and its reasons."""
        return {
            "reliable": self.reliable,
            "verdict": self.verdict,
            "adaptations": self.adaptations,
            "reasons": self.reasons,
        }


class Checked(NamedTuple):
    """A check, the rows that it tested, and its own attacks on them, which may hold nearer examples."""

    check: Check
    rows: Tensor
    nearer: Sequence[Adversarial] = ()

    def improve(self, adv: Adversarial) -> Adversarial:
        """Give an attack with the check's inputs and goal the check's examples, where those are nearer."""
        return with_nearer(adv, self.rows, *self.nearer) if self.nearer else adv


def check(
    model: Model,
    x: Any,
    y: Any,
    *,
    twin: Model | None = None,
    samples: int = 32,
    effort: float = 1,
    bounds: AutoBounds = "auto",
    constraints: Rules = None,
    reference: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Check:
    """Look for signs that gradient attacks overstate a model's robustness.

    The tests follow the signs of gradient masking that Athalye, Carlini and Wagner (2018) list. A model
    that gives only scores or labels has no gradient to mask, so `DecisionBased` is tested on it instead.

    Parameters
    ----------
    model, x, y, bounds, constraints, reference, batch_size, seed, output
        As in `attack`.
    twin
        A similar model with sound gradients. Its examples should not fool `model` sooner than its own do.
    samples
        How many correctly classified inputs to test.
    effort
        Scales the steps of the tests' attacks.

    Returns
    -------
    Check
        Passing is evidence and no proof: every distance remains an upper bound.

    Raises
    ------
    AdvgeomError
        In the same cases as `attack`.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x = torch.rand(8, 3, generator=torch.Generator().manual_seed(0))
    >>> ag.check(lambda v: v, x, x.argmax(1), effort=0.3).reliable
    True
    """
    require_count("samples", samples)
    require_positive("effort", effort)
    model = as_classifier(model, output)
    given = read_inputs(model, x, y, reference=reference, bounds=bounds, constraints=constraints)
    x, rules = inputs_and_rules(given.model, given.x, given.constraints)
    model, y, _, references = for_classes(given.model, x, given.y, None, given.reference)
    options = AttackOptions(bounds=given.bounds, constraints=rules, references=references, seed=seed)
    with open_classifier(model, x, batch_size=batch_size, seed=seed) as classifier:
        ThreatModel.of(x, bounds=options.bounds, constraints=rules)  # names an input that breaks the rules
        y = classifier.as_labels(y, len(x)).to(x.device)
        return run_check(classifier, x, y, options, twin, samples, effort, schema=given.schema).check


def run_check(
    classifier: OpenClassifier,
    x: Tensor,
    y: Tensor,
    options: AttackOptions,
    twin: Model | None,
    samples: int,
    effort: float,
    *,
    schema: Schema | None = None,
    known: Sequence[Adversarial] = (),
) -> Checked:
    """Run `check` on an open classifier.

    `known` holds attacks that have run on `x` under these options. The tests take them in place of their own.
    """
    rows, broken = _correct_inputs(classifier, x, y, samples, options.seed)
    settings = {"samples": len(rows), "effort": effort, "seed": options.seed}
    if not len(rows):
        nothing = finding("inputs", 1, 0, "No input is classified correctly, so nothing could be checked.")
        return Checked(Check(findings=[nothing], access=classifier.access, settings=settings), rows)
    findings = [finding("finite outputs", broken, 0, f"The output is NaN for {broken:.0%} of the inputs.")]
    with progress("Checking gradients" if classifier.access == "gradients" else "Checking attacks", None):
        known = [adv[rows] for adv in known]
        l2, tests, nearer = _run_tests(classifier, x[rows], y[rows], options.select(rows, x), effort, known)
        findings += tests
        if twin is not None:  # With the schema, it gets DataFrames too.
            findings.append(
                Rivals(classifier, nearer).transfer_test(twin, replace(l2, schema=schema), effort)
            )
    result = Check(findings=findings, adaptations=l2.adaptations, access=classifier.access, settings=settings)
    return Checked(result, rows, nearer)


def _correct_inputs(
    classifier: OpenClassifier, x: Tensor, y: Tensor, samples: int, seed: int
) -> tuple[Tensor, float]:
    """Draw the rows of correctly classified inputs. Also return the share of those tried that give NaN."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(int(seed))).to(x.device)
    drawn = order[: max(FEWEST_DRAWN, DRAWN_PER_SAMPLE * samples)]
    predicted = classifier.predict(x[drawn])
    warn_near_chance(predicted, y[drawn], classifier.classes)
    broken = (predicted < 0) & (classifier.reject_class != -1)
    return drawn[predicted == y[drawn]][:samples], share(broken)


def _run_tests(
    classifier: OpenClassifier,
    x: Tensor,
    y: Tensor,
    options: AttackOptions,
    effort: float,
    known: Sequence[Adversarial],
) -> Tested:
    """Test the `known` attacks, or else new ones. Return the L2 attack, the findings and `Rivals.nearer`."""

    def minimal(rivals: Rivals, norm: float) -> Adversarial:
        for adv in known:
            is_minimal = adv.settings["method"] == Minimal.__name__
            if is_minimal and adv.norm == norm and adv.settings["effort"] >= LEAST_EFFORT:
                return adv
        return rivals.run(x, y, Minimal(norm, effort=max(effort, LEAST_EFFORT)), options)

    def examine(_: None) -> Tested:
        rivals = Rivals(classifier)
        if classifier.access != "gradients":
            return *examine_without_gradients(rivals, x, y, options, effort, known), rivals.nearer
        l2, linf = minimal(rivals, 2), minimal(rivals, math.inf)
        return l2, examine_gradients(rivals, l2, linf, effort), rivals.nearer

    def replay(_: None, outcome: Tested) -> Tensor:
        l2, _findings, nearer = outcome
        return torch.cat([classifier.logits(adv.examples) for adv in (l2, *nearer)])

    if len(x) > chunk_rows(classifier):
        return examine(None)
    references = options.references
    job = Job(  # the inputs are too few to share out, so one worker takes all the tests
        title="Testing",
        parts=[None],
        compute=examine,
        key=lambda: (
            classifier.fingerprint,
            x,
            y,
            options.settings(),
            effort,
            references and references.excerpt(),
            [(adv.settings, adv.examples, adv.spread, adv.fell_back) for adv in known],
        ),
        replay=replay,
        warm_start=lambda part, _: examine(part),
    )
    return next(iter(list(Runner.current().map(job))))
