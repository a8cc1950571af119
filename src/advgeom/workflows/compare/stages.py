"""The stages of a comparison, in the order in which they run."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from advgeom.attacks import Method, SignDescent, transfer
from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import near_chance
from advgeom.loading.models import LoadedModel
from advgeom.models.classifier import OpenClassifier
from advgeom.runtime.runner import Runner
from advgeom.runtime.stages import Stages
from advgeom.workflows.compare.result import Comparison
from advgeom.workflows.evaluation.evaluator import (
    Evaluator,
    calibrate_on_held_out,
    measure_accuracy,
    run_attacks,
    share_examples,
    with_inputs,
)
from advgeom.workflows.evaluation.plan import announce_duration
from advgeom.workflows.evaluation.setup import Setup, describe_model
from advgeom.workflows.evaluation.tracing import Tracing

TRACE_CONTROLS = 50  # clean inputs per model, against which alone a crossing counts
SIGN_STEP = 0.005  # of the data's range, as in the code of Paiton et al.
Evaluators = Mapping[str, Evaluator]
Attacks = dict[str, dict[str, Adversarial]]  # by model, and then by norm


def run_stages(
    models: Mapping[str, LoadedModel], setup: Setup, confidence: float, stage: Stages
) -> Comparison:
    """Compare the classifiers of a setup, which are those of `models` in the same order."""
    classifiers = dict(zip(models, setup.classifiers, strict=True))
    with stage("Loading"):
        methods = setup.catalogue(setup.classifiers[0]).minimal
        traced_models = {} if setup.options.references == 0 else classifiers
        tracings = {name: Tracing.of(classifier, setup) for name, classifier in traced_models.items()}
    with stage("Calibrating"):
        evaluators = {name: _calibrated(classifier, setup) for name, classifier in classifiers.items()}
    paired = _paired_inputs(evaluators)
    _announce_duration(evaluators, len(methods) + 1, tracings)
    with stage("Attacking"):
        confident, found = _attack(evaluators, methods, paired, confidence)
    with stage("Checking"):
        checks = {
            name: one.check(_others(evaluators, name)[0].classifier) for name, one in evaluators.items()
        }
    with stage("Transferring"):
        found = {name: _transfer_to(name, evaluators, found) for name in evaluators}
    with stage("Attacking without gradients"):
        for name, evaluator in evaluators.items():
            found[name] = share_examples(
                evaluator.strengthen_where_needed(found[name], checks[name]), methods
            )
    with stage("Tracing"):
        traced = {
            name: one.run({name: confident[name]}, controls=TRACE_CONTROLS, images=0)
            for name, one in tracings.items()
        }

    model_notes = {
        name: [
            *filter(None, [near_chance(one.accuracy.predicted, one.accuracy.labels, one.classifier.classes)]),
            *models[name].notes,
            *one.notes([*found[name].values(), confident[name]]),
            *(traced[name].notes if name in traced else []),
        ]
        for name, one in evaluators.items()
    }
    x = setup.inputs[paired]
    return Comparison(
        data=setup.data.name,
        indices=setup.sample.indices,
        labels=setup.labels,
        predicted={name: one.predicted for name, one in evaluators.items()},
        attacked=paired,
        tested={name: one.accuracy for name, one in evaluators.items()},
        attacks={
            name: with_inputs(_select(found[name], one, paired) | {"confident": confident[name]}, x)
            for name, one in evaluators.items()
        },
        unpaired={name: _select(found[name], one, ~paired) for name, one in evaluators.items()},
        traces={name: path for one in traced.values() for name, path in one.traces.items()},
        checks={name: checks[name].covering(found[name]) for name in evaluators},
        calibrations={name: one.calibration for name, one in evaluators.items()},
        notes=list(dict.fromkeys([*_merge_notes(model_notes), *setup.notes, *Runner.current().notes])),
        seconds=stage.seconds,
        settings={
            "confidence": confidence,
            "effort": setup.options.effort,
            "levels": setup.attack_options.levels,
            "seed": setup.options.seed,
            "models": {name: describe_model(loaded) for name, loaded in models.items()},
        },
    )


def _calibrated(classifier: OpenClassifier, setup: Setup) -> Evaluator:
    """Classify and calibrate. A model is attacked on every sampled input that it gets right."""
    accuracy = measure_accuracy(classifier, setup)
    calibration = calibrate_on_held_out(classifier, setup)
    return Evaluator(classifier, setup, accuracy, calibration, accuracy.correct[: len(setup.labels)])


def _paired_inputs(evaluators: Evaluators) -> Tensor:
    """Mark the sampled inputs that every model gets right."""
    paired = torch.stack([evaluator.attacked for evaluator in evaluators.values()]).all(0)
    if not paired.any():
        raise AdvgeomError(
            f"None of the {len(paired)} inputs is classified correctly by every model. "
            "Check the weights, the inputs' scale and the labels' numbering, or raise --samples."
        )
    return paired


def _announce_duration(evaluators: Evaluators, attacks: int, tracings: Mapping[str, Tracing]) -> None:
    """Print an estimate if the run will be long, going by the model with the most activations."""
    largest = max((one.classifier for one in evaluators.values()), key=lambda one: one.row_bytes)
    passes = sum(
        one.plan.passes(int(one.attacked.sum()), attacks, one.setup.options.effort)
        for one in evaluators.values()
    )
    announce_duration(largest, passes, sum(len(tracing.x) for tracing in tracings.values()))


def _attack(
    evaluators: Evaluators, methods: Mapping[str, Method], paired: Tensor, confidence: float
) -> tuple[dict[str, Adversarial], Attacks]:
    """Run the sign steps on the paired inputs, and `methods` on all inputs that each model gets right."""
    planned = {}
    for name, evaluator in evaluators.items():
        x = evaluator.setup.inputs[paired]
        descent = SignDescent(step_size=SIGN_STEP * (float(x.max() - x.min()) or 1))
        # The protocol measures the path of one attack, so no fallback may finish that path for it.
        planned[name, "confident"] = evaluator.prepare_attack(
            descent, rows=paired, target="random", confidence=confidence, fallback=False
        )
        for norm, method in methods.items():
            planned[name, norm] = evaluator.prepare_attack(method)
    found = run_attacks(planned)
    confident = {name: found[name, "confident"] for name in evaluators}
    return confident, {name: {norm: found[name, norm] for norm in methods} for name in evaluators}


def _others(evaluators: Evaluators, name: str) -> list[Evaluator]:
    return [evaluator for other, evaluator in evaluators.items() if other != name]


def _transfer_to(name: str, evaluators: Evaluators, found: Attacks) -> dict[str, Adversarial]:
    """Search one model along the examples of the others. Where one has none, it offers the clean input."""
    evaluator = evaluators[name]
    improved = {}
    for norm, adv in found[name].items():
        offered = []
        for other in evaluators:
            if other != name:
                examples = evaluator.setup.inputs.clone()
                examples[evaluators[other].attacked] = found[other][norm].examples
                offered.append(replace(adv, examples=examples[evaluator.attacked]))
        improved[norm] = transfer(evaluator.classifier, adv, *offered)
    return improved


def _select(found: Mapping[str, Adversarial], evaluator: Evaluator, rows: Tensor) -> dict[str, Adversarial]:
    """Take from one model's attacks the sampled inputs in the mask `rows`, or nothing if it has none."""
    chosen = rows[evaluator.attacked]
    if not chosen.any():
        return {}
    x = evaluator.setup.inputs[rows & evaluator.attacked]
    return with_inputs({norm: adv[chosen] for norm, adv in found.items()}, x)


def _merge_notes(notes: Mapping[str, list[str]]) -> list[str]:
    """Put each model's name before its notes, except before those that hold for all models."""
    common = set.intersection(*map(set, notes.values()))
    return [note if note in common else f"{name}: {note}" for name, own in notes.items() for note in own]
