"""Comparing audits that have already run."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result, load
from advgeom.core.storage import stored_kind
from advgeom.report import words
from advgeom.runtime.folder import RESULTS
from advgeom.threat import ThreatModel
from advgeom.threat.norms import NAMES, NORMS
from advgeom.workflows.audit.partial import PARTIAL
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.compare.budgets import Budgets
from advgeom.workflows.compare.pairing import merge_notes, paired_inputs, split_attacks
from advgeom.workflows.compare.result import Comparison
from advgeom.workflows.compare.robustness import Evidence, Robustness, described
from advgeom.workflows.evaluation.accuracy import Accuracy

MODEL_SETTINGS = ("weights", "normalisation", "surrogate", "eot_samples", "dropout", "reject", "multi_label")
Audits = Mapping[str, Audit]


def as_audit(value: Any) -> Audit | None:
    """Return the audit that a value is or names, by its folder or its file, or None if it is a model."""
    if isinstance(value, str | os.PathLike):
        if os.path.isfile(Path(value, PARTIAL)):  # noqa: PTH113 (see below)
            raise AdvgeomError(f"The audit in {value} has not finished. Run its command again to resume it.")
        in_folder = Path(value, RESULTS)
        if os.path.isfile(in_folder):  # noqa: PTH113 (unlike Path's, it takes any text that names a model)
            value = load(in_folder)
        elif stored_kind(value) == "result":
            value = load(value)
    if isinstance(value, Result) and not isinstance(value, Audit):
        raise AdvgeomError(f"A {type(value).__name__} cannot be compared. Pass models, or their audits.")
    return value if isinstance(value, Audit) else None


def compare_audits(audits: Audits, budgets: Budgets, units: str | None) -> Comparison:
    """Compare audits of the same inputs under the same rules, at `budgets` or else at their own."""
    _require_comparable(audits)
    first = next(iter(audits.values()))
    _require_units(audits, units, bool(budgets))
    budgets = _supported(audits, budgets)
    evidence = {name: _evidence(audit) for name, audit in audits.items()}
    found = _common_attacks(audits)
    correct = {name: audit.attacked for name, audit in audits.items()}
    attacks, unpaired = split_attacks(found, correct, _inputs(audits))
    certificates = {name: _by_norm(audit.certificate) for name, audit in audits.items()}
    robustness = {
        name: [_robustness(audit, evidence[name], norm, size) for norm in budgets for size in budgets[norm]]
        for name, audit in audits.items()
    }
    return Comparison(
        data=first.data,
        rules=first.rules,
        indices=first.indices,
        labels=first.labels,
        predicted={name: audit.predicted for name, audit in audits.items()},
        attacked=paired_inputs(correct),
        tested=_common_answers(audits),
        attacks=attacks,
        unpaired=unpaired,
        standard={name: _by_norm(audit.standard) for name, audit in audits.items()},
        certificates=certificates,
        robustness=robustness if budgets else {},
        traces={},
        checks={name: audit.check for name, audit in audits.items()},
        calibrations={name: audit.calibration for name, audit in audits.items() if audit.calibration},
        notes=merge_notes({name: audit.notes for name, audit in audits.items()}),
        seconds={},
        versions=_versions(audits),
        settings={
            "from_audits": True,
            "caveats": _missed_budgets(audits, budgets),
            "levels": first.settings.get("levels"),
            "seed": first.settings["seed"],
            "models": {name: _describe(audit, evidence[name], budgets) for name, audit in audits.items()},
        },
    )


def _require_comparable(audits: Audits) -> None:
    for name, audit in audits.items():
        if audit.settings.get("target") is not None or audit.settings.get("confidence") is not None:
            raise AdvgeomError(
                f"The audit “{name}” has a target or a confidence, so its distances are not those to the "
                "nearest error. Run it again without --target and --confidence."
            )
    (baseline, first), *others = audits.items()
    for name, audit in others:
        if differences := _input_differences(first, audit) or _rule_differences(first, audit):
            raise AdvgeomError(
                f"The audits “{baseline}” and “{name}” cannot be compared: {'; '.join(differences)}. "
                "Run them with the same data, --samples, --seed and rules, or pass the models themselves."
            )


def _input_differences(one: Audit, other: Audit) -> list[str]:
    """Say how the audited inputs differ. Each test makes sense only if those before it have passed."""
    shapes = [words.shape(audit.inputs) for audit in (one, other)]
    if len(one) != len(other):
        return [f"they have {len(one):,} and {len(other):,} inputs"]
    if shapes[0] != shapes[1]:
        return [f"their inputs have the shapes {shapes[0]} and {shapes[1]}"]
    if not torch.equal(one.indices, other.indices):
        seeds = f"seeds {one.settings['seed']} and {other.settings['seed']}"
        return [f"they drew other inputs of the test set ({one.data} and {other.data}, with {seeds})"]
    if one.features != other.features:
        return ["their columns have other names, or another order"]
    stored = (one.attacked | (one.unattacked is not None)) & (other.attacked | (other.unattacked is not None))
    same = torch.isclose(one.inputs.float(), other.inputs.float(), 0, 0, equal_nan=True).flatten(1).all(1)
    counts = {"values": stored & ~same, "labels": one.labels != other.labels}
    return [f"the {what} of {int(rows.sum()):,} inputs differ" for what, rows in counts.items() if rows.any()]


def _rule_differences(one: Audit, other: Audit) -> list[str]:
    """Say how the units and rules differ. The hash finds what no sentence shows, such as another mask."""
    if one.rules.units != other.rules.units:
        return [f"their distances are in {one.rules.unit_words} and in {other.rules.unit_words}"]
    threats = [next(iter(audit.attacks.values())).threat for audit in (one, other)]
    facts: dict[str, list[Any]] = {
        "levels": [threat.levels for threat in threats],
        "channel axes": [threat.channel_axis for threat in threats],
        "numbers of classes": [len(one.classes), len(other.classes)],
        "bounds": [_shared_bounds(threat) for threat in threats],
        "rules for columns": [one.rules.listed, other.rules.listed],
    }
    differences = [f"their {what} are {mine} and {its}" for what, (mine, its) in facts.items() if mine != its]
    hashes = [audit.settings.get("rules_hash") for audit in (one, other)]
    unseen = hashes[0] != hashes[1] if all(hashes) else _is_constrained(one) != _is_constrained(other)
    return differences or ["their masks, scales or bounds differ"] * unseen


def _shared_bounds(threat: ThreatModel) -> tuple[Any, ...] | str:
    """Return the bounds if all features share them."""
    sides = [side.unique().tolist() for side in (threat.lower.float(), threat.upper.float())]
    return tuple(side[0] for side in sides) if all(len(side) == 1 for side in sides) else "set by feature"


def _is_constrained(audit: Audit) -> bool:
    return bool(next(iter(audit.attacks.values())).settings.get("constraints", {}).keys() - {"names"})


def _require_units(audits: Audits, units: str | None, has_budget: bool) -> None:
    """Refuse units other than the audits', and a new budget on a table whose units nobody has named."""
    rules = [audit.rules for audit in audits.values()]
    if units is not None and units != rules[0].units:
        raise AdvgeomError(
            f"units is {units!r}, but the audits measured in {rules[0].unit_words}. Name those "
            "units or none, or run the audits again."
        )
    if has_budget and units is None:
        for one in rules:
            one.require_named_units("The budget")


def _measured(audit: Audit, norm: str, budget: float) -> bool:
    """Tell whether the audit ran its attack within a budget at this very one."""
    return audit.standard is not None and NAMES[audit.standard.norm] == norm and budget in audit.budgets


def _supported(audits: Audits, asked: Budgets) -> Budgets:
    """Check that every audit has an attack that bears on each budget. By default, take their own budgets."""

    def lacking(norm: str, budget: float) -> list[str]:
        return [
            name
            for name, audit in audits.items()
            if norm not in audit.attacks and not _measured(audit, norm, budget)
        ]

    for norm, sizes in asked.items():
        for name in (name for size in sizes for name in lacking(norm, size)):
            raise AdvgeomError(
                f"The audit “{name}” has no attack in {norm}, so it says nothing about that budget. Run it "
                f"again with --attacks {norm}, or leave the budget out."
            )
    own = {
        (NAMES[one.standard.norm], size) for one in audits.values() if one.standard for size in one.budgets
    }
    usable = sorted((norm, float(size)) for norm, size in own if not lacking(norm, size))
    return asked or {norm: tuple(size for of, size in usable if of == norm) for norm, _ in usable}


def _effort(audit: Audit) -> float | None:
    """Return the least effort of the attacks that bound an audit's robustness. A method may have its own."""
    attacks = [audit.standard, *audit.attacks.values(), *audit.evidence.values()]
    efforts = [adv.settings["effort"] for adv in attacks if adv is not None and "effort" in adv.settings]
    return min(efforts, default=audit.settings.get("effort"))


def _missed_budgets(audits: Audits, budgets: Budgets) -> list[str]:
    """Say where an audit did not search at a budget itself."""
    notes = []
    for name, audit in audits.items():
        missed = [
            f"{words.NORMS[n]} {size:g}"
            for n in budgets
            for size in budgets[n]
            if not _measured(audit, n, size)
        ]
        if missed:
            notes.append(
                f"The audit “{name}” did not run at {words.listing(missed)}. Its robust accuracy there rests "
                "on the examples that it has, and an attack at that budget might lower it."
            )
    return notes


def _evidence(audit: Audit) -> list[Evidence]:
    attacks = [audit.standard, *audit.attacks.values(), *audit.evidence.values(), audit.confident]
    return [Evidence(audit.attacked, adv) for adv in attacks if adv is not None]


def _inputs(audits: Audits) -> Tensor:
    """Return the audited inputs. A file from version 0.1.0 holds only those that its model gets right."""
    inputs = next(iter(audits.values())).inputs
    for audit in audits.values():
        inputs = inputs.where(~inputs.isnan(), audit.inputs.to(inputs))
    return inputs


def _common_attacks(audits: Audits) -> dict[str, dict[str, Adversarial]]:
    """Give each audit's nearest examples, in the norms that all of them attacked."""
    norms = [norm for norm in NORMS if all(norm in audit.attacks for audit in audits.values())]
    if not norms:
        listed = "; ".join(f"“{name}” has {', '.join(audit.attacks)}" for name, audit in audits.items())
        raise AdvgeomError(
            f"The audits attacked in no common norm: {listed}. Run them with the same --attacks."
        )
    return {
        name: {
            norm: audit.evidence.get(f"minimal_{norm}", audit.attacks[norm]).nearest(
                *(one.adv for one in _evidence(audit))
            )
            for norm in norms
        }
        for name, audit in audits.items()
    }


def _common_answers(audits: Audits) -> dict[str, Accuracy]:
    """Keep the answers on the test inputs that all audits ran. With one seed they come in the same order."""
    answers = {name: audit.test_answers for name, audit in audits.items()}
    count = min(map(len, answers.values()))
    first = next(iter(answers.values()))
    if not all(torch.equal(one.labels[:count], first.labels[:count]) for one in answers.values()):
        count = len(next(iter(audits.values())))
    return {name: _first(one, count) for name, one in answers.items()}


def _first(answers: Accuracy, count: int) -> Accuracy:
    passes: Tensor | None = None if answers.passes is None else answers.passes[:, :count]
    return replace(answers, labels=answers.labels[:count], predicted=answers.predicted[:count], passes=passes)


def _by_norm(result: Any) -> dict[str, Any]:
    return {} if result is None else {NAMES[result.norm]: result}


def _robustness(audit: Audit, evidence: list[Evidence], norm: str, budget: float) -> Robustness:
    outcome = Robustness.of(audit.attacked, evidence, _by_norm(audit.certificate).get(norm), norm, budget)
    at_largest = _measured(audit, norm, budget) and budget == audit.budgets[-1]
    return replace(outcome, single_pass=audit.within_budget) if at_largest else outcome


def _describe(audit: Audit, evidence: list[Evidence], budgets: Budgets) -> dict[str, Any]:
    reason = audit.why_uncertified or "the audit has no proofs in that norm"
    return {
        **{key: audit.settings[key] for key in MODEL_SETTINGS if key in audit.settings},
        "access": audit.access,
        "effort": _effort(audit),
        "attacks": described(evidence),
        "why_uncertified": {norm: reason for norm in budgets if norm not in _by_norm(audit.certificate)},
    }


def _versions(audits: Audits) -> dict[str, str]:
    """Return the versions that made the audits, with all of them where they differ."""
    first = next(iter(audits.values())).versions
    return {key: "/".join(dict.fromkeys(audit.versions[key] for audit in audits.values())) for key in first}
