"""A comparison's methods paragraph: every setting that its table depends on, in sentences for a paper."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from advgeom.report import words
from advgeom.threat.norms import NAMES
from advgeom.workflows.compare.table import by_budget, has_single_pass
from advgeom.workflows.evaluation.verdict import Verdict

if TYPE_CHECKING:
    from advgeom.workflows.compare.result import Comparison

HASH_DIGITS = 12  # enough to tell any two checkpoints apart
STATED_ELSEWHERE = {
    "weights",
    "normalisation",
    "trainable",
    "access",
    "effort",
    "attacks",
    "why_uncertified",
}  # of a model's settings
HINT = " The rule `"  # begins the advice on how to undo a guessed rule, which is not for a paper's reader
ACCESS = {"gradients": "its gradients", "scores": "only its scores", "labels": "only its predicted labels"}


def paragraph(result: "Comparison") -> str:
    """Write the paragraph as plain text."""
    sentences = [*_data(result), *_threat(result), *_attacks(result), *_proofs(result)]
    sentences += [_model(result, name) for name in result.models]
    sentences += result.caveats
    return " ".join([*sentences, "Intervals of accuracies are exact (Clopper-Pearson) 95% intervals."])


def _data(result: "Comparison") -> Iterator[str]:
    tested = len(result.test_answers(result.models[0]))
    versions = words.listing([f"{name} {version}" for name, version in result.versions.items()])
    source = "from saved audits of" if result.settings.get("from_audits") else "on"
    yield (
        f"We compared {len(result.models)} models {source} {len(result):,} test inputs of {result.data}, "
        f"drawn at random with seed {result.settings['seed']}, using {versions}."
    )
    if tested > len(result):
        yield f"Accuracy without an attack was also measured on {tested:,} test inputs, which include those."


def _threat(result: "Comparison") -> Iterator[str]:
    settings = result.attacks[result.models[0]][result.measures[0]].settings
    levels = "" if settings.get("levels") is None else f", on {settings['levels']} evenly spaced levels"
    axis = settings.get("channel_axis", "auto")
    pixels = "" if axis == "auto" else f", with the channel axis set to {axis}"
    yield f"Examples were {_bounds(settings.get('bounds'))}{levels}{pixels}."
    for sentence in result.rules.sentences or [f"Distances are in {result.rules.unit_words}."]:
        yield sentence.partition(HINT)[0]


def _bounds(bounds: Any) -> str:
    if bounds is None or all(side is None for side in bounds):
        return "not bounded"
    sides = [
        torch.as_tensor(endless if side is None else side).unique()
        for side, endless in zip(bounds, (-math.inf, math.inf), strict=True)
    ]
    if any(len(side) > 1 for side in sides):
        return "kept within bounds that differ by feature or by input"
    return f"kept within [{float(sides[0]):g}, {float(sides[1]):g}]"


def _attacks(result: "Comparison") -> Iterator[str]:
    used = {name: result.model_settings(name).get("attacks", ()) for name in result.models}
    for subject, attacks in _grouped({name: words.listing([*map(_call, one)]) for name, one in used.items()}):
        if attacks:
            yield f"On {subject}, every correctly classified input was attacked with {attacks}."
    if "confident" in result.measures:
        yield "The sign descent went toward a random class, on the inputs that all models classify correctly."
    if not result.settings.get("from_audits"):
        yield "Each model was also searched along the others' examples."
    yield "A search without gradients followed wherever an attack or the check of the attacks failed."
    titles = [next(iter(outcomes.values())).title for outcomes in by_budget(result)]
    if titles:
        yield (
            f"Robust accuracy, at {words.listing(titles)}, is the share of inputs that are classified "
            "correctly and for which no attack of the run found an example within the budget. Every example "
            "was confirmed on the model itself, so the true robust accuracy on these inputs is at most this."
        )
    if has_single_pass(result):
        yield "A stochastic model answers by a vote, and its accuracy in one pass is given beside that."


def _proofs(result: "Comparison") -> Iterator[str]:
    for norm in dict.fromkeys(one.norm for one in result.robustness.get(result.models[0], ())):
        outcomes = {name: _proof(result, name, norm) for name in result.models}
        for subject, outcome in _grouped(outcomes):
            yield f"For {subject}, certified accuracy in {words.NORMS[norm]} {outcome}."


def _proof(result: "Comparison", name: str, norm: str) -> str:
    certificate = result.certificates.get(name, {}).get(norm)
    if certificate is None:
        reason, _, _advice = result.model_settings(name)["why_uncertified"][norm].partition(";")
        return f"was not measured, because {reason}"
    options = {key: certificate.settings[key] for key in ("method", "effort", "crown_trials")}
    options["effort"] = float(f"{options['effort']:.2g}")
    return f"counts the inputs that advgeom's verifier proved ({_options(options)})"


def _model(result: "Comparison", name: str) -> str:
    settings = result.model_settings(name)
    facts = [f"was attacked with {ACCESS[result.access(name)]}"]
    if digest := settings.get("weights", {}).get("sha256"):
        facts.insert(0, f"had weights with the SHA-256 prefix {digest[:HASH_DIGITS]}")
    if normalisation := settings.get("normalisation"):
        facts.append(f"normalised its inputs ({_options(normalisation)})")
    how = {
        key: value
        for key, value in settings.items()
        if key not in STATED_ELSEWHERE and value not in (None, False)
    }
    if how:
        facts.append(f"was run with {_options(how)}")
    if calibration := result.calibrations.get(name):
        facts.append(f"was calibrated to a temperature of {calibration.temperature:.3g}")
    verdict = Verdict.of(result.checks[name])
    return f"The model “{name}” {words.listing(facts)}. {verdict.meaning}"


def _grouped(texts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Pair each distinct text with the models for which it holds, so that it is said once."""
    for text in dict.fromkeys(texts.values()):
        names = [f"“{name}”" for name, own in texts.items() if own == text]
        yield "each model" if len(names) == len(texts) else words.listing(names), text


def _call(options: Mapping[str, Any]) -> str:
    """Write an attack's method with its options."""
    left_out = {"method", "budget"} if "budgets" in options else {"method"}
    return f"{options['method']} ({_options({key: options[key] for key in options if key not in left_out})})"


def _options(options: Mapping[str, Any]) -> str:
    return "; ".join(f"{key.replace('_', ' ')} {_value(key, value)}" for key, value in options.items())


def _value(key: str, value: Any) -> str:
    match value:
        case int() | float() if key == "norm":
            return words.NORMS[NAMES[value]]
        case float():
            return f"{value:.6g}"
        case list() | tuple():
            return ", ".join(_value(key, item) for item in value)
        case {"method": _}:
            return _call(value)
    return str(value)
