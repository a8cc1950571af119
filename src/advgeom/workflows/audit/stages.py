"""The stages of an audit, in the order in which they run."""

from dataclasses import replace
from typing import Any

from advgeom.attacks.result import Adversarial
from advgeom.core.storage import PathLike
from advgeom.runtime.runner import Runner
from advgeom.runtime.stages import Stages
from advgeom.workflows.audit import preparation
from advgeom.workflows.audit.attacking import Attacker
from advgeom.workflows.audit.geometry import NOISE_KINDS, Geometry
from advgeom.workflows.audit.options import AuditModels, AuditOptions
from advgeom.workflows.audit.partial import PartialPage
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.costs import Workload, announce_duration
from advgeom.workflows.evaluation.evaluator import Evaluator, calibrate_on_held_out, measure_accuracy
from advgeom.workflows.evaluation.proofs import proven_safe
from advgeom.workflows.evaluation.setup import Setup, describe_model
from advgeom.workflows.evaluation.tracing import Tracing


def prepare(setup: Setup, options: AuditOptions, stage: Stages) -> tuple[Attacker, Geometry, list[str]]:
    """Run the stages before the attacks. Their notes come back too."""
    (classifier,) = setup.classifiers
    with stage("Loading"):
        setup = preparation.on_png_levels(setup) if options.png else setup
        methods = preparation.checked_methods(setup, options)
        planned = None if setup.options.references == 0 else Tracing.of(classifier, setup, options.layers)
        tracing = planned if planned and planned.possible else None
    with stage("Classifying"):
        accuracy, logits = measure_accuracy(classifier, setup)
    chance_notes = preparation.warn_if_near_chance(accuracy, classifier.classes)
    attacked = preparation.attackable(accuracy, setup, options)
    with stage("Calibrating"):
        calibration = calibrate_on_held_out(classifier, setup, logits)
    evaluator = Evaluator(classifier, setup, accuracy, calibration, attacked)
    notes = [*chance_notes, *(planned.notes if planned else [])]
    return Attacker(evaluator, options, methods, tracing), Geometry(evaluator, options, tracing), notes


def run_stages(
    name: str,
    models: AuditModels,
    setup: Setup,
    options: AuditOptions,
    stage: Stages,
    out: PathLike | None,
    expected: float | None,
) -> Audit:
    """Audit the one classifier of a setup. If that takes long, `out` gets a page of the results so far.

    `expected` is the audit's duration in seconds. With None it is estimated, and printed if it is long.
    """
    with stage("Loading"):
        twin = preparation.placed_twin(models.twin, setup)
    attacker, geometry, first_notes = prepare(setup, options, stage)
    evaluator, methods, tracing = attacker.evaluator, attacker.methods, attacker.tracing
    classifier, accuracy, attacked = evaluator.classifier, evaluator.accuracy, evaluator.attacked
    setup = evaluator.setup  # With `png`, it has got levels.
    if expected is None:
        expected = announce_duration([(classifier, count_work(attacker, geometry))])
    early = PartialPage(out, name, attacker, stage, expected)
    # These two come first, since they refuse inputs that are no images.
    with stage("Rotating and shifting"):
        spatial = attacker.rotate_and_shift()
    with stage("Corrupting"):
        corrupted = attacker.corrupt()
    with stage("Attacking"):
        found = attacker.attack(early.add)
    with stage("Checking"):
        checked = evaluator.check(twin, found.attacks.values())
    with stage("Attacking without gradients"):
        found = attacker.strengthen(found, checked, twin)
    with stage("Measuring accuracy in single passes"):
        within_budget = attacker.single_pass_accuracy(found)
    with stage("Growing rubbish"):
        grown = geometry.grow_rubbish()
    reported = {key: adv for key, adv in found.attacks.items() if key in methods}
    with stage("Measuring the boundary"):
        boundaries = geometry.measure_boundaries(reported)
    sets = reported | ({} if found.confident is None else {"confident": found.confident}) | grown
    with stage("Tracing"):
        traced = geometry.trace(sets)
    with stage("Measuring entanglement"):
        entanglement = geometry.entangle({key: sets[key] for key in traced.traces})
    with stage("Certifying"):
        proofs = attacker.certify(found)

    notes = [
        *first_notes,
        *models.notes,
        *setup.notes,
        *evaluator.notes([*found.on_attacked_inputs, *grown.values()]),
        *traced.notes,
        *Runner.current().notes,
    ]
    audit = Audit(
        model=name,
        data=setup.data.name,
        classes=_class_names(setup, [accuracy, *found.on_attacked_inputs, *filter(None, [spatial])]),
        features=list(setup.data.features),
        schema=setup.schema,
        access=classifier.access,
        rules=setup.rules,
        indices=setup.sample.indices,
        sources=setup.data.origins("test", setup.sample.indices),
        unattacked=setup.inputs[~attacked],
        labels=setup.labels,
        predicted=evaluator.predicted,
        attacked=attacked,
        tested=accuracy,
        attacks=reported,
        evidence={key: adv for key, adv in found.attacks.items() if key not in methods},
        standard=found.standard,
        standard_target_class=found.standard_target_class,
        within_budget=within_budget,
        confident=found.confident,
        certificate=proofs.certificate,
        why_uncertified=proofs.reason,
        spatial=spatial,
        corruptions=corrupted,
        rubbish=grown,
        traces=traced.traces,
        entanglement=entanglement,
        boundaries=boundaries,
        check=found.covered_by(checked.check, proven_safe([proofs.certificate], attacked)),
        calibration=evaluator.calibration,
        notes=list(dict.fromkeys(notes)),
        seconds=stage.seconds,
        settings=_settings(evaluator, options, tracing) | describe_model(models.audited),
    )
    return replace(audit, neighbours=geometry.neighbours(audit))


def count_work(attacker: Attacker, geometry: Geometry) -> Workload:
    """Count what decides the duration of all the stages."""
    evaluator, options, reported = attacker.evaluator, attacker.options, len(attacker.methods)
    budgets = int(options.standard is not None)
    shared = Workload.of(
        evaluator, attacker.tracing, len(attacker.all_methods), budgets, options.proof_effort
    )
    return replace(
        shared,
        rubbish=len(NOISE_KINDS) * geometry.rubbish_count,
        boundaries=geometry.measures_boundary * (1 if evaluator.setup.large else reported),
        spatial=options.spatial is not None,
        corruptions=options.corruptions,
        traced=reported + 1,
    )


def _class_names(setup: Setup, answers: list[Accuracy | Adversarial]) -> list[str]:
    """Name every class. A model that returns only labels may give some that the data does not have."""
    names = list(setup.data.classes)
    highest = max(int(one.predicted.max()) for one in answers)
    return names + [str(index) for index in range(len(names), highest + 1)]


def _settings(evaluator: Evaluator, options: AuditOptions, tracing: Tracing | None) -> dict[str, Any]:
    """Return what the result records of the options."""
    return evaluator.setup.settings() | {
        "access": evaluator.classifier.access,
        "target": options.target,
        "confidence": options.confidence,
        "temperature": evaluator.temperature,
        "calibration_inputs": len(evaluator.setup.sample.held_out),
        "references": len(tracing.x) if tracing else 0,
        "k": tracing.k if tracing else None,
        "fail_under": dict(options.fail_under),
    }
