"""The stages of a comparison, in the order in which they run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from advgeom.attacks import Check, Method, SignDescent, transfer
from advgeom.attacks.result import Adversarial, share
from advgeom.attacks.run import PlannedAttack
from advgeom.core.validation import near_chance, require_positive
from advgeom.loading.models import LoadedModel
from advgeom.models.classifier import OpenClassifier
from advgeom.runtime.runner import Runner
from advgeom.runtime.stages import Stages
from advgeom.threat.norms import NORMS
from advgeom.workflows.compare.budgets import Budgets
from advgeom.workflows.compare.pairing import merge_notes, paired_inputs, split_attacks
from advgeom.workflows.compare.result import Comparison
from advgeom.workflows.compare.robustness import Evidence, Robustness, described
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.costs import Workload, announce_duration
from advgeom.workflows.evaluation.evaluator import (
    Evaluator,
    calibrate_on_held_out,
    guided_by_l2,
    measure_accuracy,
    run_attacks,
    with_inputs,
)
from advgeom.workflows.evaluation.proofs import Proofs, extend_check, prove, proven_safe
from advgeom.workflows.evaluation.setup import Setup, describe_model
from advgeom.workflows.evaluation.tracing import Tracing

TRACE_CONTROLS = 50  # clean inputs per model, against which alone a crossing counts
SIGN_STEP = 0.005  # of the data's range, as in the code of Paiton et al.
MANY_UNDECIDED = 0.1  # the share of inputs from which certified accuracy lies visibly below robust accuracy
SHORT_PROOFS_NOTE = (
    "Certified accuracy is only a lower bound, and these proofs had little time. --certify 1 gives them more."
)
ByNorm = dict[str, Adversarial]


@dataclass(frozen=True)
class CompareOptions:
    """The options of `compare` that it does not share with every evaluation."""

    budgets: Budgets
    confidence: float
    certify: float | None

    def __post_init__(self) -> None:
        if self.certify is not None:
            require_positive("certify", self.certify, or_zero=True)


class Contestant:
    """One model, and everything that is found about it as the stages go on.

    Attributes
    ----------
    minimal, standard
        The nearest examples so far, and the attacks within the budgets, each by norm.
    confident
        The sign steps on the inputs that all models get right, if they ran.
    evidence
        Every attack as it ended, in the order in which they ran.
    """

    def __init__(self, classifier: OpenClassifier, setup: Setup) -> None:
        accuracy, logits = measure_accuracy(classifier, setup)
        calibration = calibrate_on_held_out(classifier, setup, logits)
        self.correct = accuracy.correct[: len(setup.labels)]
        self.evaluator = Evaluator(classifier, setup, accuracy, calibration, self.correct)
        self.minimal: ByNorm = {}
        self.standard: ByNorm = {}
        self.confident: Adversarial | None = None
        self.evidence: list[Evidence] = []
        self.proofs: dict[str, Proofs] = {}

    def improve(self, found: ByNorm, name: str | None = None) -> None:
        """Take in new minimal attacks. Each norm then gets the nearest example that any attack has."""
        self.evidence += [Evidence(self.correct, adv, name) for adv in found.values()]
        everything = [*found.values(), *self.standard.values()]
        self.minimal = {norm: adv.nearest(*everything) for norm, adv in found.items()}

    def search_along(self, others: list["Contestant"]) -> ByNorm:
        """Search this model along the examples of the others. Where one has none, it offers the input."""
        improved = {}
        for norm, adv in self.minimal.items():
            offered = []
            for other in others:
                examples = self.evaluator.setup.inputs.index_put(
                    (other.correct,), other.minimal[norm].examples
                )
                offered.append(replace(adv, examples=examples[self.correct]))
            improved[norm] = transfer(self.evaluator.classifier, adv, *offered)
        return improved

    def certify(self, options: CompareOptions) -> None:
        """Prove radii in each norm that has a budget, and seek a verdict at its largest budget."""
        found = list(self.minimal.values())
        for norm, sizes in options.budgets.items():
            self.proofs[norm] = prove(self.evaluator, found, NORMS[norm], sizes[-1], options.certify)

    def robustness(self, norm: str, budget: float) -> Robustness:
        """Count the outcomes at one budget. A stochastic model also answers its examples in single passes."""
        outcome = Robustness.of(self.correct, self.evidence, self.proofs[norm].certificate, norm, budget)
        classifier, setup = self.evaluator.classifier, self.evaluator.setup
        if not classifier.stochastic:
            return outcome
        fooled = self.minimal[norm].fooled_within(budget)
        x = setup.inputs.index_put((self.correct.nonzero()[fooled, 0],), self.minimal[norm].examples[fooled])
        return replace(outcome, single_pass=Accuracy.measure(classifier, x, setup.labels))

    def covered_by(self, gradients: Check) -> Check:
        """Extend the verdict of the check to every input of the attacks."""
        attacks = self.minimal | {f"{norm} budget": adv for norm, adv in self.standard.items()}
        safe = proven_safe((one.certificate for one in self.proofs.values()), self.correct)
        return extend_check(gradients, attacks, safe)

    def notes(self) -> list[str]:
        """Gather the sentences on this model's accuracy and attacks."""
        accuracy = self.evaluator.accuracy
        chance = near_chance(accuracy.predicted, accuracy.labels, self.evaluator.classifier.classes)
        reasons = [one.reason for one in self.proofs.values() if one.reason and self.evaluator.has_gradients]
        unproven = [f"There is no certified accuracy, because {reason}." for reason in reasons]
        for found in filter(None, (one.certificate for one in self.proofs.values())):
            if found.settings["effort"] < 1 and share(~found.verified & ~found.falsified) > MANY_UNDECIDED:
                unproven.append(SHORT_PROOFS_NOTE)
        return [*filter(None, [chance]), *self.evaluator.notes(one.adv for one in self.evidence), *unproven]

    def settings(self) -> dict[str, Any]:
        """Return what the result records of how this model was attacked."""
        return {
            "access": self.evaluator.classifier.access,
            "attacks": described([one for one in self.evidence if one.name is None]),
            "why_uncertified": {norm: proofs.reason for norm, proofs in self.proofs.items() if proofs.reason},
        }


Contestants = Mapping[str, Contestant]


def run_stages(
    models: Mapping[str, LoadedModel], setup: Setup, options: CompareOptions, stage: Stages
) -> Comparison:
    """Compare the classifiers of a setup, which are those of `models` in the same order."""
    classifiers = dict(zip(models, setup.classifiers, strict=True))
    # The sign steps need gradients, and the trace follows their examples.
    sign_steps = all(classifier.access == "gradients" for classifier in setup.classifiers)
    with stage("Loading"):
        traced_models = classifiers if sign_steps and setup.options.references != 0 else {}
        tracings = {name: Tracing.of(classifier, setup) for name, classifier in traced_models.items()}
    with stage("Calibrating"):
        field = {name: Contestant(classifier, setup) for name, classifier in classifiers.items()}
    paired = paired_inputs({name: one.correct for name, one in field.items()})
    _announce_duration(field, options, tracings)
    with stage("Attacking"):
        _attack(field, options, paired if sign_steps else None)
    with stage("Checking"):
        checks = {
            name: one.evaluator.check(_twin(field, name), one.minimal.values()) for name, one in field.items()
        }
    with stage("Transferring"):
        transferred = {name: one.search_along(_others(field, name)) for name, one in field.items()}
    with stage("Attacking without gradients"):
        for name, one in field.items():
            one.improve(transferred[name], "transfer")
            one.improve(
                one.evaluator.strengthen_where_needed(one.minimal, checks[name]), "gradient-free search"
            )
    with stage("Certifying"):
        for one in field.values():
            one.certify(options)
    confident = {name: one.confident for name, one in field.items() if one.confident is not None}
    with stage("Tracing"):
        traced = {
            name: one.run({name: confident[name]}, controls=TRACE_CONTROLS, images=0)
            for name, one in tracings.items()
        }
    notes = {
        name: [*models[name].notes, *one.notes(), *(traced[name].notes if name in traced else [])]
        for name, one in field.items()
    }
    return _result(
        field,
        setup,
        options,
        traces={name: path for one in traced.values() for name, path in one.traces.items()},
        checks={name: one.covered_by(checks[name].check) for name, one in field.items()},
        notes=list(dict.fromkeys([*merge_notes(notes), *setup.notes, *Runner.current().notes])),
        seconds=stage.seconds,
        settings={
            **setup.settings(),
            "confidence": options.confidence,
            "certify": options.certify,
            "models": {name: describe_model(models[name]) | one.settings() for name, one in field.items()},
        },
    )


def _result(field: Contestants, setup: Setup, options: CompareOptions, **others: Any) -> Comparison:
    """Gather what the contestants hold, with the `others` of the result's fields."""
    correct = {name: one.correct for name, one in field.items()}
    minimal = {name: one.minimal for name, one in field.items()}
    attacks, unpaired = split_attacks(minimal, correct, setup.inputs)
    for name, one in field.items():
        if one.confident is not None:
            attacks[name] |= with_inputs({"confident": one.confident}, attacks[name]["l2"].inputs)
    budgets = [(norm, size) for norm, sizes in options.budgets.items() for size in sizes]
    return Comparison(
        data=setup.data.name,
        rules=setup.rules,
        indices=setup.sample.indices,
        labels=setup.labels,
        predicted={name: one.evaluator.predicted for name, one in field.items()},
        attacked=paired_inputs(correct),
        tested={name: one.evaluator.accuracy for name, one in field.items()},
        attacks=attacks,
        unpaired=unpaired,
        standard={name: with_inputs(one.standard, setup.inputs[one.correct]) for name, one in field.items()},
        certificates={
            name: {norm: found.certificate for norm, found in one.proofs.items() if found.certificate}
            for name, one in field.items()
        },
        robustness={
            name: [one.robustness(*budget) for budget in budgets] for name, one in field.items() if budgets
        },
        calibrations={name: fit for name, one in field.items() if (fit := one.evaluator.calibration)},
        **others,
    )


def _announce_duration(field: Contestants, options: CompareOptions, tracings: Mapping[str, Tracing]) -> None:
    """Print an estimate if the run will be long."""
    attacks, budgets = len(_common_norms(field)), len(options.budgets)
    certify = options.certify if budgets else 0
    runs = [
        (one.evaluator.classifier, Workload.of(one.evaluator, tracings.get(name), attacks, budgets, certify))
        for name, one in field.items()
    ]
    announce_duration(runs)


def _common_norms(field: Contestants) -> list[str]:
    """List the norms in which every model's access allows a minimal attack."""
    return [norm for norm in NORMS if all(norm in one.evaluator.minimal_methods() for one in field.values())]


def _attack(field: Contestants, options: CompareOptions, paired: Tensor | None) -> None:
    """Attack each model on all inputs that it gets right, and take sign steps on the `paired` ones."""
    norms = _common_norms(field)
    planned: dict[tuple[str, ...], PlannedAttack] = {}
    guides: dict[tuple[str, ...], tuple[str, ...]] = {}
    for name, one in field.items():
        evaluator = one.evaluator
        methods: dict[tuple[str, str], Method] = {
            **{("minimal", norm): evaluator.minimal_methods()[norm] for norm in norms},
            **{
                ("budget", norm): evaluator.budget_method(sizes, NORMS[norm])
                for norm, sizes in options.budgets.items()
            },
        }
        own: dict[tuple[str, ...], PlannedAttack] = {
            (name, *key): evaluator.prepare_attack(method) for key, method in methods.items()
        }
        planned |= own
        guides |= guided_by_l2(own)
        if paired is not None:
            descent = SignDescent(
                step_size=SIGN_STEP * (evaluator.setup.catalogue(evaluator.classifier).span or 1)
            )
            # The protocol measures the path of one attack, so no fallback may finish that path for it.
            planned[name, "confident", "l2"] = evaluator.prepare_attack(
                descent, rows=paired, target="random", confidence=options.confidence, fallback=False
            )
    found = run_attacks(planned, guides)
    for name, one in field.items():
        one.standard = {norm: found[name, "budget", norm] for norm in options.budgets}
        one.improve({norm: found[name, "minimal", norm] for norm in norms})
        one.evidence += [Evidence(one.correct, adv) for adv in one.standard.values()]
        if paired is not None:
            one.confident = found[name, "confident", "l2"]
            one.evidence.append(Evidence(paired, one.confident))


def _others(field: Contestants, name: str) -> list[Contestant]:
    return [one for other, one in field.items() if other != name]


def _twin(field: Contestants, name: str) -> OpenClassifier | None:
    """Choose another model with gradients, from which the check transfers examples."""
    return next(
        (one.evaluator.classifier for one in _others(field, name) if one.evaluator.has_gradients), None
    )
