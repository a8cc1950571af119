"""`check`: whether a model's gradients can be trusted to find its adversarial examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks.diagnostics.coverage import cover_attacks
from advgeom.attacks.diagnostics.findings import Finding, finding
from advgeom.attacks.diagnostics.masking import compare_attacks, inspect_gradients, transfer_test
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.result import Adversarial, share
from advgeom.attacks.run import AttackOptions, PlannedAttack, chunk_rows
from advgeom.core.progress import progress
from advgeom.core.results import Result
from advgeom.core.validation import (
    Bounds,
    as_box,
    as_inputs,
    as_labels,
    require_count,
    require_positive,
    warn_near_chance,
)
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, open_classifier
from advgeom.models.outputs import Selector
from advgeom.runtime.runner import Job, Runner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEWEST_DRAWN, DRAWN_PER_SAMPLE = 256, 8  # inputs that are classified, to find enough correct ones


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Check(Result):
    """The tests for gradient masking, and their verdict.

    Attributes
    ----------
    findings
        One for each test: its `name`, the measured `value`, its upper `limit`, whether it `passed`, and a
        sentence under `detail`.
    """

    findings: list[Finding]

    @property
    def reliable(self) -> bool:
        """Whether every test passed."""
        return not self.reasons

    @property
    def reasons(self) -> list[str]:
        """A sentence for each test that failed."""
        return [one["detail"] for one in self.findings if not one["passed"]]

    def covering(self, attacks: Mapping[str, Adversarial]) -> "Check":
        """Extend the verdict to every input of some attacks on the same model and inputs, given by name."""
        findings = [*self.findings, *cover_attacks(attacks)]
        return Check(findings=findings, settings=self.settings)

    def plot(self, **options: Any) -> "Figure":
        """Draw each test's value beside its limit."""
        from advgeom.attacks.diagnostics.figures import plot_check

        return plot_check(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        rows: list[Mapping[str, Any]] = list(self.findings)
        return {key: [row[key] for row in rows] for key in rows[0]}

    def summary(self) -> dict[str, Any]:
        """Return the verdict and its reasons."""
        return {"reliable": self.reliable, "reasons": self.reasons}


def check(
    model: Model,
    x: Any,
    y: Any,
    *,
    twin: Model | None = None,
    samples: int = 32,
    effort: float = 1,
    bounds: Bounds = (0, 1),
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Check:
    """Look for signs that gradient attacks overstate a model's robustness.

    The tests follow the signs of gradient masking that Athalye, Carlini and Wagner (2018) list.

    Parameters
    ----------
    model, x, y, bounds, batch_size, seed, output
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
    x = as_inputs(x)
    with open_classifier(model, x, output=output, batch_size=batch_size, seed=seed) as classifier:
        as_box(bounds, x)
        y = as_labels(y, len(x), classifier.classes).to(x.device)
        x, y, broken = _correct_inputs(classifier, x, y, samples, seed)
        if len(x):
            findings = [
                finding("finite outputs", broken, 0, f"The output is NaN for {broken:.0%} of the inputs.")
            ]
            with progress("Checking gradients", None):
                l2, tests = _run_tests(classifier, x, y, AttackOptions(bounds=bounds, seed=seed), effort)
                findings += tests if twin is None else [*tests, transfer_test(classifier, twin, l2, effort)]
        else:
            findings = [
                finding("inputs", 1, 0, "No input is classified correctly, so nothing could be checked.")
            ]
    return Check(findings=findings, settings={"samples": len(x), "effort": effort, "seed": seed})


def _correct_inputs(
    classifier: OpenClassifier, x: Tensor, y: Tensor, samples: int, seed: int
) -> tuple[Tensor, Tensor, float]:
    """Draw correctly classified inputs. Also return the share of those tried whose output is NaN."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(int(seed)))
    drawn = order[: max(FEWEST_DRAWN, DRAWN_PER_SAMPLE * samples)]
    x, y = x[drawn], y[drawn]
    predicted = classifier.predict(x)
    warn_near_chance(predicted, y, classifier.classes)
    return x[predicted == y][:samples], y[predicted == y][:samples], share(predicted < 0)


def _run_tests(
    classifier: OpenClassifier, x: Tensor, y: Tensor, options: AttackOptions, effort: float
) -> tuple[Adversarial, list[Finding]]:
    """Attack the inputs and test the attacks. The L2 attack is returned too."""

    def examine(_: None) -> tuple[Adversarial, list[Finding]]:
        l2, linf = (
            PlannedAttack(classifier, x, y, Minimal(norm, effort=effort), options).run()
            for norm in (2, math.inf)
        )
        return l2, [*inspect_gradients(classifier, l2), *compare_attacks(classifier, l2, linf, effort)]

    if len(x) > chunk_rows(classifier):
        return examine(None)
    job = Job(  # the inputs are too few to share out, so one worker takes all the tests
        title="Testing",
        parts=[None],
        compute=examine,
        key=lambda: (classifier.fingerprint, x, y, options.settings(), effort),
        replay=lambda _, outcome: classifier.logits(outcome[0].examples),
        warm_start=lambda part, _: examine(part),
    )
    return next(iter(list(Runner.current().map(job))))
