"""The stages that `audit` and `compare` both take a classifier through."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from advgeom.attacks import Calibration, Check, Method, Minimal, strengthen
from advgeom.attacks.confident import Confident
from advgeom.attacks.diagnostics.calibration import calibrate_logits, checked_logits
from advgeom.attacks.diagnostics.check import Checked, run_check
from advgeom.attacks.result import Adversarial, share
from advgeom.attacks.run import Outcome, PlannedAttack, run_together
from advgeom.core.errors import UnreliableAttackWarning
from advgeom.core.rows import subset
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier
from advgeom.runtime.runner import unwatched
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.methods import NEAREST
from advgeom.workflows.evaluation.plan import Plan
from advgeom.workflows.evaluation.setup import Setup

Key = TypeVar("Key")
Watch = Callable[[Key, PlannedAttack, Tensor, Outcome], None]  # sees some rows of an attack as they end
LOOSER_NOTE = (
    "The model gives only {access}, so it is attacked without gradients, in L2 and Linf. These distances are "
    "looser upper bounds than gradient attacks find, and robust accuracy may be lower than measured; "
    "--effort buys more queries. What needs gradients is skipped: the tests of gradient masking, confident "
    "examples, rubbish, the boundary's curvature and proofs."
)


def measure_accuracy(classifier: OpenClassifier, setup: Setup) -> tuple[Accuracy, Tensor]:
    """Classify every test input of the run, and return their logits too. The sampled ones come first."""
    rows = setup.sample.tested
    x = subset(setup.data.x_test, rows)
    scores = classifier.scores(x)
    return Accuracy.measure(classifier, x, setup.data.y_test[rows], scores), scores.logits.cpu()


def calibrate_on_held_out(classifier: OpenClassifier, setup: Setup, logits: Tensor) -> Calibration | None:
    """Fit the temperature at which every confidence of the run is measured, if the model has scores.

    `logits` come from `measure_accuracy`.
    """
    if not classifier.read.has_scores:
        return None
    held_out = torch.isin(setup.sample.tested, setup.sample.held_out)
    rows = setup.sample.tested[held_out]
    logits = checked_logits(logits[held_out], subset(setup.data.x_test, rows))
    labels = classifier.as_labels(setup.data.y_test[rows], len(rows)).cpu()
    return calibrate_logits(logits, labels, seed=setup.options.seed)


@dataclass(frozen=True)
class Evaluator:
    """A calibrated classifier, and the inputs on which it is attacked.

    Attributes
    ----------
    classifier, setup
        The model, and what it is run on.
    accuracy, calibration
        What it does on clean inputs. A model that returns only labels has no calibration.
    attacked
        The mask of the sampled inputs that are attacked. It classifies all of them correctly.
    """

    classifier: OpenClassifier
    setup: Setup
    accuracy: Accuracy
    calibration: Calibration | None
    attacked: Tensor

    @property
    def predicted(self) -> Tensor:
        """The class of each sampled input."""
        return self.accuracy.predicted[: len(self.attacked)]

    @property
    def plan(self) -> Plan:
        """The size of the stages around the attacks."""
        return Plan.of(self.setup.large, int(self.attacked.sum()), self.setup.options.effort)

    @property
    def has_gradients(self) -> bool:
        """Whether attacks can take gradients, from the model or from its surrogate."""
        return self.classifier.access == "gradients"

    @property
    def has_confidence_gradients(self) -> bool:
        """Whether an attack can raise the model's confidence. A surrogate gives no scores to bare labels."""
        return self.has_gradients and self.classifier.read.has_scores

    @property
    def temperature(self) -> float:
        """The temperature at which confidence is measured."""
        return 1.0 if self.calibration is None else self.calibration.temperature

    def minimal_methods(self) -> dict[str, Method]:
        """Return the strongest search for the nearest example in each norm that the model's access allows."""
        return self.setup.catalogue(self.classifier).minimal

    def budget_method(self, budgets: float | Sequence[float], norm: float) -> Method:
        """Return the strongest attack within some budgets. On a table, their units must have been named."""
        self.setup.rules.require_named_units("The budget")
        return self.setup.catalogue(self.classifier).within_budget(budgets, norm)

    def prepare_attack(
        self,
        method: Method,
        *,
        rows: Tensor | None = None,
        target: Any = None,
        confidence: float | None = None,
        fallback: bool = True,
    ) -> PlannedAttack:
        """Plan an attack on the attacked inputs, or on the sampled inputs in the mask `rows`."""
        rows = self.attacked if rows is None else rows
        options = replace(
            self.setup.attack_options.select(rows, self.setup.inputs),
            target=target,
            confidence=confidence,
            temperature=self.temperature,
            fallback=fallback,
        )
        return PlannedAttack(
            self.classifier, self.setup.inputs[rows], self.setup.labels[rows], method, options
        )

    def check(self, twin: Model | None, found: Iterable[Adversarial]) -> Checked:
        """Test some of the attacked inputs for gradient masking. It repeats no search that is in `found`."""
        setup = self.setup
        options = setup.attack_options.select(self.attacked, setup.inputs)
        return run_check(
            self.classifier,
            setup.inputs[self.attacked],
            setup.labels[self.attacked],
            replace(options, levels=None, channel_axis="auto"),
            twin,
            self.plan.checked,
            self.plan.check_effort,
            known=[adv for adv in found if _suits_check(adv)],
        )

    def strengthen_where_needed(
        self, found: Mapping[str, Adversarial], checked: Checked, twin: Model | None = None
    ) -> dict[str, Adversarial]:
        """Take the check's nearer examples, and search without gradients where the attacks are in doubt.

        They are if the check failed, or if an attack failed or met no gradient. Scores without gradients also
        allow Square, which in Linf often beats the search from labels. On a table it does not.
        """
        found = {name: checked.improve(adv) if _suits_check(adv) else adv for name, adv in found.items()}
        suits_square = self.classifier.access == "scores" and self.setup.schema is None
        if not (checked.check.reliable or self._only_cut_short(checked.check)):
            return {name: self._strengthen(adv, twin) for name, adv in found.items()}
        barred = self._barred_by_rules(list(found.values()), twin)
        improved = dict(found)
        for name, adv in found.items():
            met_no_gradient = self.has_gradients and adv.no_gradient is not None and adv.no_gradient.any()
            in_doubt = met_no_gradient or (adv.failed & ~barred).any()
            if in_doubt or (suits_square and adv.norm == math.inf):
                improved[name] = self._strengthen(adv, twin)
        return improved

    def _only_cut_short(self, check: Check) -> bool:
        """Say whether a check failed only because gradient attacks of a low effort had not converged.

        Its own search without gradients has not beaten them then, and more effort is the cheaper cure.
        """
        failed = [one["name"] for one in check.findings if not one["passed"]]
        return self.has_gradients and self.setup.options.effort < 1 and failed == ["convergence"]

    def _barred_by_rules(self, found: Sequence[Adversarial], twin: Model | None) -> Tensor:
        """Mark the inputs that the constraints seem to leave no example, by one more search on them alone.

        A failure there casts no doubt on the other inputs, which would otherwise all be searched again in
        every norm. It still counts in the verdict, unless it is proven.
        """
        lost = ~torch.stack([adv.success for adv in found]).any(0)
        unbounded = [adv for adv in found if adv.budget == math.inf and adv.constraints is not None]
        if not (lost.any() and unbounded) or self._strengthen(unbounded[-1][lost], twin).success.any():
            return torch.zeros_like(lost)
        return lost

    def _strengthen(self, adv: Adversarial, twin: Model | None) -> Adversarial:
        steps = self.plan.gradient_free_steps
        return strengthen(self.classifier, adv, twin=twin, reference=self.setup.reference, steps=steps)

    def notes(self, attacks: Iterable[Adversarial]) -> list[str]:
        """Gather the sentences on how the model was run, calibrated and attacked."""
        from_attacks = [note for adv in attacks for note in adv.notes]
        notes = [*self.classifier.notes, *(self.calibration.notes if self.calibration else []), *from_attacks]
        if not self.has_gradients:
            notes.append(LOOSER_NOTE.format(access=self.classifier.access))
        if self.classifier.reject_class is not None:
            rejected = share(self.accuracy.predicted == self.classifier.reject_class)
            notes.append(
                f"The model declines to answer for {rejected:.1%} of the clean test inputs, which count as "
                "wrong. An example that it rejects does not count as fooling it."
            )
        return notes


def _suits_check(adv: Adversarial) -> bool:
    """Say whether an attack seeks what the check's do: the nearest example of any class, on no levels."""
    nearest = adv.settings["method"] in (kind.__name__ for kind in NEAREST)
    any_wrong_class = adv.targets is None and adv.settings["confidence"] is None
    return nearest and any_wrong_class and adv.settings["levels"] is None


def run_attacks(
    planned: Mapping[Key, PlannedAttack], guides: Mapping[Key, Key], watch: Watch[Key] = unwatched
) -> dict[Key, Adversarial]:
    """Run attacks. What `attack` would say about their inputs as a warning becomes a note.

    An attack that is a key of `guides` waits for the one that is named there, and is guided by its examples.
    """
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", UnreliableAttackWarning)
        next(iter(planned.values())).warn_about_inputs()
    notes = [str(warning.message) for warning in caught]
    found = _run_independent({key: one for key, one in planned.items() if key not in guides}, watch)
    for key, guide in guides.items():
        planned[key].guide = _as_guide(found[guide])
    found |= _run_independent({key: one for key, one in planned.items() if key in guides}, watch)
    return {key: replace(found[key], notes=found[key].notes + notes) for key in planned}


def _run_independent(planned: Mapping[Key, PlannedAttack], watch: Watch[Key]) -> dict[Key, Adversarial]:
    named = list(planned.items())
    results = run_together(list(planned.values()), lambda place, *chunk: watch(*named[place], *chunk))
    return dict(zip(planned, results, strict=True))


def _as_guide(adv: Adversarial) -> Tensor:
    """Return an attack's examples, less those of its fallback, which say nothing about the nearest class."""
    if adv.fell_back is None or not adv.fell_back.any():
        return adv.examples
    return adv.examples.index_put((adv.fell_back,), adv.inputs[adv.fell_back])


def guided_by_l2(planned: Mapping[Key, PlannedAttack]) -> dict[Key, Key]:
    """Choose the `guides` for attacks on one model. `Minimal` in L2 guides all that can use a guide."""
    leaders = [
        key for key, one in planned.items() if isinstance(one.method, Minimal) and one.method.norm == 2
    ]
    return {
        key: leaders[0]
        for key, one in planned.items()
        if leaders and isinstance(one.method, Minimal | Confident) and key not in leaders
    }


def share_examples(found: Mapping[str, Adversarial], methods: Mapping[str, Method]) -> dict[str, Adversarial]:
    """Give each minimal attack the examples of the others, where those are nearer in its own norm."""
    minimal = {name: adv for name, adv in found.items() if isinstance(methods[name], NEAREST)}
    return {**found, **{name: adv.nearest(*minimal.values()) for name, adv in minimal.items()}}


def with_inputs(found: Mapping[str, Adversarial], x: Tensor) -> dict[str, Adversarial]:
    """Make attacks on the same inputs share one tensor of them, which a file then holds only once."""
    return {name: replace(adv, inputs=x) for name, adv in found.items()}
