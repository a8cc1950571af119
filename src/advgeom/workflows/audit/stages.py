"""The stages of an audit, in the order in which they run."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from advgeom.attacks import Check, Method, Minimal, rubbish
from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError, NearChanceWarning
from advgeom.core.rows import excerpt
from advgeom.core.validation import near_chance
from advgeom.loading.data_matching import match_twin
from advgeom.models.borrowing import Model
from advgeom.models.devices import placed
from advgeom.response import Boundary, boundary_curvature
from advgeom.runtime.runner import Runner
from advgeom.runtime.stages import Stages
from advgeom.workflows.audit.options import AuditModels, AuditOptions
from advgeom.workflows.audit.png import png_levels
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.evaluation import plan
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.evaluator import (
    Evaluator,
    calibrate_on_held_out,
    measure_accuracy,
    run_attacks,
    share_examples,
    with_inputs,
)
from advgeom.workflows.evaluation.methods import choose_methods, evidence_methods
from advgeom.workflows.evaluation.proofs import Proofs, prove
from advgeom.workflows.evaluation.setup import Setup, describe_model
from advgeom.workflows.evaluation.tracing import Traced, Tracing

CONFIDENT = 0.95  # the confidence of the examples that are pushed past the boundary for the trace
NOISE_KINDS = ("uniform", "pixels")
TRACE_CONTROLS = 100  # rows of each traced set that get controls ...
TRACE_IMAGES = 32  # ... and projected images
TRACE_CONTROLS_IF_LARGE = 16
TRACE_IMAGES_IF_LARGE = 4
CONFIDENT_EFFORT = 0.3  # the opening of `Minimal`; these examples are traced, and bound no robustness
SUBSET_NOTE = (
    "The data has {:,} of the model's {:,} classes, so the confident examples aim at the likeliest wrong "
    "class among those."
)


def run_stages(name: str, models: AuditModels, setup: Setup, options: AuditOptions, stage: Stages) -> Audit:
    """Audit the one classifier of a setup."""
    (classifier,) = setup.classifiers
    with stage("Loading"):
        setup = _on_png_levels(setup) if options.png else setup
        twin = _placed_twin(models.twin, setup)
        methods = choose_methods(options.attacks, excerpt(setup.data.x_test), setup.options.effort)
        tracing = None if setup.options.references == 0 else Tracing.of(classifier, setup, options.layers)
    with stage("Classifying"):
        accuracy = measure_accuracy(classifier, setup)
    chance_notes = _warn_if_near_chance(accuracy, classifier.classes)
    attacked = _attackable(accuracy, setup, options)
    with stage("Calibrating"):
        evaluator = Evaluator(classifier, setup, accuracy, calibrate_on_held_out(classifier, setup), attacked)
    auditor = Auditor(evaluator, options, methods, tracing)
    auditor.announce_duration()
    with stage("Attacking"):
        found = auditor.attack()
    with stage("Checking"):
        gradients = evaluator.check(twin)
    with stage("Attacking without gradients"):
        found = auditor.strengthen(found, gradients, twin)
    with stage("Measuring accuracy in single passes"):
        within_budget = auditor.single_pass_accuracy(found)
    with stage("Growing rubbish"):
        grown = auditor.grow_rubbish()
    with stage("Measuring the boundary"):
        boundaries = auditor.measure_boundaries(found)
    with stage("Tracing"):
        traced = auditor.trace(found, grown)
    with stage("Certifying"):
        proofs = auditor.certify(found)

    run_notes = evaluator.notes([*found.on_attacked_inputs, *grown.values()])
    notes = [*chance_notes, *models.notes, *setup.notes, *run_notes, *traced.notes, *Runner.current().notes]
    return Audit(
        model=name,
        data=setup.data.name,
        classes=list(setup.data.classes),
        features=list(setup.data.features),
        indices=setup.sample.indices,
        unattacked=setup.inputs[~attacked],
        labels=setup.labels,
        predicted=evaluator.predicted,
        attacked=attacked,
        tested=accuracy,
        attacks={key: adv for key, adv in found.attacks.items() if key in methods},
        evidence={key: adv for key, adv in found.attacks.items() if key not in methods},
        standard=found.standard,
        standard_target_class=found.standard_target_class,
        within_budget=within_budget,
        confident=found.confident,
        certificate=proofs.certificate,
        why_uncertified=proofs.reason,
        rubbish=grown,
        traces=traced.traces,
        boundaries=boundaries,
        check=found.covered_by(gradients),
        calibration=evaluator.calibration,
        notes=list(dict.fromkeys(notes)),
        seconds=stage.seconds,
        settings=auditor.settings() | describe_model(models.audited),
    )


@dataclass(frozen=True)
class Found:
    """The attacks' results. `attacks` holds the evidence too, and the rest are as in `Audit`."""

    attacks: dict[str, Adversarial]
    standard: Adversarial | None
    standard_target_class: Adversarial | None
    confident: Adversarial | None

    @property
    def on_attacked_inputs(self) -> list[Adversarial]:
        """Every result that has one row per attacked input. `standard` comes last."""
        return [adv for adv in (*self.attacks.values(), self.confident, self.standard) if adv is not None]

    def covered_by(self, gradients: Check) -> Check:
        """Extend the verdict of the check to every input of the attacks that the audit reports."""
        within_budget = {} if self.standard is None else {"budget": self.standard}
        verdict = gradients.covering(self.attacks | within_budget)
        if self.standard_target_class is None:
            return verdict
        # These are other inputs. Their tests repeat those above, so they are listed only if one fails.
        wider = verdict.covering({"budget, in the target class": self.standard_target_class})
        return wider if wider.reasons != verdict.reasons else verdict


@dataclass(frozen=True)
class Auditor:
    """The stages that only an audit has. `methods` are the attacks that it reports."""

    evaluator: Evaluator
    options: AuditOptions
    methods: dict[str, Method]
    tracing: Tracing | None

    @property
    def all_methods(self) -> dict[str, Method]:
        """The reported attacks, and those that run as evidence."""
        return self.methods | evidence_methods(self.methods, self.evaluator.setup.options.effort)

    @property
    def target_class_rows(self) -> Tensor:
        """The mask of the sampled inputs that are classified correctly, and are of the target class."""
        return (self.evaluator.predicted == self.evaluator.setup.labels) & ~self.evaluator.attacked

    @property
    def rubbish_count(self) -> int:
        """How many examples are grown from each kind of noise."""
        return self.evaluator.plan.rubbish if self.options.rubbish is None else self.options.rubbish

    def announce_duration(self) -> None:
        """Print an estimate if the remaining stages will take long."""
        evaluator = self.evaluator
        attacked = int(evaluator.attacked.sum())
        attacks = len(self.all_methods) + (self.tracing is not None)
        passes = evaluator.plan.passes(attacked, attacks, evaluator.setup.options.effort)
        passes += plan.BOUNDARY_PASSES * min(evaluator.plan.boundaries, attacked)
        passes += plan.RUBBISH_PASSES * len(NOISE_KINDS) * self.rubbish_count
        passes += plan.STANDARD_PASSES * attacked * (self.options.standard is not None)
        plan.announce_duration(evaluator.classifier, passes, len(self.tracing.x) if self.tracing else 0)

    def attack(self) -> Found:
        """Run the attacks toward the audit's goal, those within the budget, and the one for the trace."""
        evaluator, options = self.evaluator, self.options
        planned = {
            name: evaluator.prepare_attack(method, target=options.target, confidence=options.confidence)
            for name, method in self.all_methods.items()
        }
        if options.standard is not None:
            planned["budget"] = evaluator.prepare_attack(options.standard)
            if self.target_class_rows.any():
                planned["target class"] = evaluator.prepare_attack(
                    options.standard, rows=self.target_class_rows
                )
        if self.tracing is not None and options.confidence is None:
            # Minimal examples stop on the boundary, where most have not left their class yet.
            method = Minimal(norm=2, effort=min(evaluator.setup.options.effort, CONFIDENT_EFFORT))
            planned["confident"] = evaluator.prepare_attack(
                method, target=self._confident_target(self.tracing), confidence=CONFIDENT
            )
        found = run_attacks(planned)
        target_class = found.pop("target class", None)
        found = with_inputs(found, evaluator.setup.inputs[evaluator.attacked])
        attacks = {name: found[name] for name in self.all_methods}
        return Found(attacks, found.get("budget"), target_class, found.get("confident"))

    def strengthen(self, found: Found, gradients: Check, twin: Model | None) -> Found:
        """Search without gradients where they are in doubt, and let the minimal attacks share examples."""
        attacks = self.evaluator.strengthen_where_needed(found.attacks, gradients, twin)
        return replace(found, attacks=share_examples(attacks, self.all_methods))

    def single_pass_accuracy(self, found: Found) -> Accuracy | None:
        """Run a stochastic model on the examples within the budget, and on the inputs that have none."""
        evaluator, standard = self.evaluator, self.options.standard
        if standard is None or not evaluator.classifier.stochastic:
            return None
        results = [(evaluator.attacked, adv) for adv in found.on_attacked_inputs]
        if found.standard_target_class is not None:
            results.append((self.target_class_rows, found.standard_target_class))
        x = evaluator.setup.inputs.clone()
        for rows, adv in results:
            fooled = adv.fooled_within(standard.limit, standard.norm)
            x[rows.nonzero()[fooled, 0]] = adv.examples[fooled]
        return Accuracy.measure(evaluator.classifier, x, evaluator.setup.labels)

    def grow_rubbish(self) -> dict[str, Adversarial]:
        """Push each kind of noise to high confidence."""
        evaluator, setup = self.evaluator, self.evaluator.setup
        kinds: tuple[Any, ...] = NOISE_KINDS if self.rubbish_count else ()
        return {
            kind: rubbish(
                evaluator.classifier,
                setup.data.x_train,
                n=self.rubbish_count,
                start=kind,
                temperature=evaluator.calibration.temperature,
                bounds=setup.attack_options.bounds,
                levels=setup.attack_options.levels,
                seed=setup.options.seed,
            )
            for kind in kinds
        }

    def measure_boundaries(self, found: Found) -> dict[str, Boundary]:
        """Measure the boundary's curvature at examples of each attack, or for a large model of one."""
        evaluator = self.evaluator
        names = list(self.methods)
        if evaluator.setup.large:
            names = ["l2"] if "l2" in names else names[:1]
        return {
            name: boundary_curvature(
                evaluator.classifier,
                found.attacks[name],
                samples=evaluator.plan.boundaries,
                seed=evaluator.setup.options.seed,
            )
            for name in names
        }

    def trace(self, found: Found, grown: dict[str, Adversarial]) -> Traced:
        """Follow the reported examples, the confident ones and the rubbish through the layers."""
        if self.tracing is None:
            return Traced({}, [])
        sets = {name: found.attacks[name] for name in self.methods}
        if found.confident is not None:
            sets["confident"] = found.confident
        large = self.evaluator.setup.large
        traced = self.tracing.run(
            sets | grown,
            controls=TRACE_CONTROLS_IF_LARGE if large else TRACE_CONTROLS,
            images=TRACE_IMAGES_IF_LARGE if large else TRACE_IMAGES,
        )
        if found.confident is None or self.options.target is not None or not self.tracing.lacks_classes:
            return traced
        sizes = self.tracing.class_sizes
        return Traced(
            traced.traces, [SUBSET_NOTE.format(int(sizes.count_nonzero()), len(sizes)), *traced.notes]
        )

    def certify(self, found: Found) -> Proofs:
        """Prove radii in the norm of the budget, or else in the first of Linf, L2 and L1 that is attacked."""
        standard = found.standard
        norm = max(adv.norm for adv in found.attacks.values()) if standard is None else standard.norm
        budget = None if standard is None else standard.budget
        return prove(self.evaluator, found.on_attacked_inputs, norm, budget, self.options.certify)

    def settings(self) -> dict[str, Any]:
        """Return what the result records of the options."""
        setup = self.evaluator.setup
        return setup.attack_options.settings() | {
            "target": self.options.target,
            "confidence": self.options.confidence,
            "temperature": self.evaluator.calibration.temperature,
            "effort": setup.options.effort,
            "calibration_inputs": len(setup.sample.held_out),
            "references": len(self.tracing.x) if self.tracing else 0,
            "k": self.tracing.k if self.tracing else None,
        }

    def _confident_target(self, tracing: Tracing) -> Any:
        if self.options.target is not None or not tracing.lacks_classes:
            return self.options.target
        setup, attacked = self.evaluator.setup, self.evaluator.attacked
        return tracing.traceable_targets(setup.inputs[attacked], setup.labels[attacked])


def _on_png_levels(setup: Setup) -> Setup:
    options = setup.attack_options
    levels = png_levels(setup.data.shape, options.bounds, options.levels)
    return replace(setup, attack_options=replace(options, levels=levels))


def _placed_twin(twin: Model | None, setup: Setup) -> Model | None:
    if twin is None:
        return None
    return placed(match_twin(twin, setup.data), setup.model_options.device, setup.data.x_test[:2])


def _warn_if_near_chance(accuracy: Accuracy, classes: int) -> list[str]:
    """Warn at once if the model and the data seem not to match, and return the same words as a note."""
    message = near_chance(accuracy.predicted, accuracy.labels, classes)
    if message is None:
        return []
    warnings.warn(message, NearChanceWarning, stacklevel=5)
    return [message]


def _attackable(accuracy: Accuracy, setup: Setup, options: AuditOptions) -> Tensor:
    """Mark the sampled inputs that are classified correctly and are not of the target class."""
    attacked = accuracy.correct[: len(setup.labels)]
    if options.target_class is not None:
        attacked &= setup.labels != options.target_class
    if not attacked.any():
        outside = "" if options.target_class is None else " and outside the target class"
        raise AdvgeomError(
            f"None of the {len(attacked)} inputs is classified correctly{outside}, so there is nothing to "
            "attack. Check the weights, the inputs' scale and the labels' numbering, or raise --samples."
        )
    return attacked
