"""An audit's attacks: those toward its goal, the one within its budget, and what follows from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks import Check, Method
from advgeom.attacks.confident import Confident
from advgeom.attacks.corruption import Corruptions, corruptions
from advgeom.attacks.diagnostics.check import Checked
from advgeom.attacks.result import Adversarial
from advgeom.attacks.spatial import Transformed
from advgeom.models.borrowing import Model
from advgeom.workflows.audit.options import AuditOptions
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.evaluator import (
    Evaluator,
    Watch,
    guided_by_l2,
    run_attacks,
    share_examples,
    with_inputs,
)
from advgeom.workflows.evaluation.proofs import Proofs, extend_check, prove
from advgeom.workflows.evaluation.threats import shared_by_all
from advgeom.workflows.evaluation.tracing import Tracing

CONFIDENT = 0.95  # the confidence of the examples that are pushed past the boundary for the trace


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

    def covered_by(self, gradients: Check, safe: Tensor) -> Check:
        """Extend the check to the attacks that the audit reports. `safe` is as in `extend_check`."""
        reported = self.attacks | ({} if self.standard is None else {"budget": self.standard})
        verdict = extend_check(gradients, reported, safe)
        if self.standard_target_class is None:
            return verdict
        # These are other inputs. Their tests repeat those above, so they are listed only if one fails.
        wider = verdict.covering({"budget, in the target class": self.standard_target_class})
        return wider if wider.reasons != verdict.reasons else verdict


@dataclass(frozen=True)
class Attacker:
    """The stages that look for examples and bound their distances. `methods` are the reported attacks."""

    evaluator: Evaluator
    options: AuditOptions
    methods: dict[str, Method]
    tracing: Tracing | None

    @cached_property
    def all_methods(self) -> dict[str, Method]:
        """The reported attacks, and those that run as evidence."""
        catalogue = self.evaluator.setup.catalogue(self.evaluator.classifier)
        standard = self.options.standard
        return self.methods | catalogue.evidence(self.methods, None if standard is None else standard.norm)

    @property
    def target_class_rows(self) -> Tensor:
        """The mask of the sampled inputs that are classified correctly, and are of the target class."""
        return (self.evaluator.predicted == self.evaluator.setup.labels) & ~self.evaluator.attacked

    def rotate_and_shift(self) -> Transformed | None:
        """Find the worst rotation and translation of every audited input, if that was asked for."""
        if self.options.spatial is None:
            return None
        every_input = torch.ones_like(self.evaluator.attacked)
        found = self.evaluator.prepare_attack(self.options.spatial, rows=every_input).run()
        assert isinstance(found, Transformed)
        return found

    def corrupt(self) -> Corruptions | None:
        """Classify the audited inputs under each corruption, if that was asked for."""
        if not self.options.corruptions:
            return None
        setup = self.evaluator.setup
        valid = shared_by_all(setup.attack_options, setup.inputs)
        return corruptions(
            self.evaluator.classifier,
            setup.inputs,
            setup.labels,
            bounds=valid.bounds,
            levels=valid.levels,
            channel_axis=valid.channel_axis,
            seed=valid.seed,
        )

    def attack(self, watch: Watch[str]) -> Found:
        """Run the attacks toward the audit's goal, those within the budget, and the one for the trace."""
        evaluator, options = self.evaluator, self.options
        planned = {
            name: evaluator.prepare_attack(method, target=options.target, confidence=options.confidence)
            for name, method in self.all_methods.items()
        }
        if options.standard is not None:
            method = evaluator.budget_method(options.standard.budgets, options.standard.norm)
            planned["budget"] = evaluator.prepare_attack(method)
            if self.target_class_rows.any():
                planned["target class"] = evaluator.prepare_attack(method, rows=self.target_class_rows)
        if self.tracing is not None and options.confidence is None and evaluator.has_confidence_gradients:
            # Minimal examples stop on the boundary, where most have not left their class yet. Many large
            # models are never this sure, and the fallback would spend 1,000 passes on each input to see that.
            planned["confident"] = evaluator.prepare_attack(
                Confident(hasty=evaluator.setup.large),
                target=self._confident_target(self.tracing),
                confidence=CONFIDENT,
                fallback=not evaluator.setup.large,
            )
        found = run_attacks(planned, guided_by_l2(planned), watch)
        target_class = found.pop("target class", None)
        found = with_inputs(found, evaluator.setup.inputs[evaluator.attacked])
        attacks = {name: found[name] for name in self.all_methods}
        return Found(attacks, found.get("budget"), target_class, found.get("confident"))

    def strengthen(self, found: Found, checked: Checked, twin: Model | None) -> Found:
        """Search without gradients where they are in doubt, and let the minimal attacks share examples."""
        attacks = self.evaluator.strengthen_where_needed(found.attacks, checked, twin)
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

    def certify(self, found: Found) -> Proofs:
        """Prove radii in the norm of the budget, or else in the first of Linf, L2 and L1 that is attacked."""
        standard = found.standard
        norm = max(adv.norm for adv in found.attacks.values()) if standard is None else standard.norm
        budget = None if standard is None else standard.budget
        return prove(self.evaluator, found.on_attacked_inputs, norm, budget, self.options.proof_effort)

    def _confident_target(self, tracing: Tracing) -> Any:
        if self.options.target is not None or not tracing.lacks_classes:
            return self.options.target
        setup, attacked = self.evaluator.setup, self.evaluator.attacked
        return tracing.traceable_targets(setup.inputs[attacked], setup.labels[attacked])
