"""Tests of the five predictions that Paiton et al. (2020) leave open. Each has the name of its part."""

import math
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor

from advgeom.attacks.result import median
from advgeom.papers.paiton2020.lab import CONTROL, LCA
from advgeom.papers.result import STANDARD_ERRORS, Case, Table, mean
from advgeom.report import words
from advgeom.report.intervals import Interval, mean_interval

# The coverage of every interval.
LEVEL = 0.95
# Curvatures are ranked to this many decimals, so that the noise of the fit does not order the flat models.
CURVATURE_DECIMALS = 3
CLAIMS = {
    "labels": "Prediction: LCA's advantage holds against an attack that sees only labels",
    "corruptions": "Prediction: LCA also helps against noise and other corruptions",
    "meaningful": "Prediction: with LCA, perturbations lead more directly toward the target class",
    "curvature": "Prediction: among neuron models of equal accuracy, more curvature means more robustness",
    "convolutional": "Prediction: a convolutional LCA makes a CIFAR-10 network harder to fool",
}


class Effect(NamedTuple):
    """What LCA changes in one measure, compared input by input.

    Attributes
    ----------
    with_lca, without
        Each network's own figure: a median if the effect is a ratio, and otherwise a mean.
    size
        The geometric mean of the ratios, or the mean of the differences.
    none
        The size that means no effect: 1 for a ratio and 0 for a difference.
    inputs
        How many inputs have a finite value in both networks.
    """

    with_lca: float
    without: float
    size: Interval
    none: int
    inputs: int


def effects(part: str, found: dict[str, Any]) -> dict[str, Effect]:
    """Return the effect in each case of a prediction that sets an LCA network against its control."""
    if part == "convolutional":
        found = {
            title: {name: one["distance"] for name, one in pair.items()} for title, pair in found.items()
        }
    compare = _ratio if part in ("labels", "convolutional") else _difference
    return {title: compare(pair[LCA], pair[CONTROL]) for title, pair in found.items()}


def cases(part: str, found: dict[str, Any]) -> list[Case]:
    """Test one prediction on the measurements of one seed."""
    if part == "curvature":
        return [_correlated(found)]
    sizes = effects(part, found)
    if part == "labels":
        name = "labels only"
        gradients = f"With gradients: {_evidence(sizes['with gradients'])}"
        return [_distance_case(name, sizes[name], [found[name][LCA]], gradients)]
    if part == "convolutional":
        return [_convolutional(title, sizes[title], pair) for title, pair in found.items()]
    return [Case(title, effect.size.low > 0, _evidence(effect)) for title, effect in sizes.items()]


def table(part: str, found: dict[str, Any]) -> Table:
    """Make the rows that one seed adds to a prediction's table."""
    if part == "curvature":
        return [
            {
                "model": kind,
                "curvature": round(one["curvature"], CURVATURE_DECIMALS) + 0.0,
                "accuracy %": 100 * one["accuracy"],
                "reached the common accuracy": "yes" if one["matched"] else "no",
                "median L2 distance": median(one["distance"]),
                "check": _check(one["masking"]),
            }
            for kind, one in found.items()
        ]
    return [
        {
            "case": title,
            "inputs": effect.inputs,
            LCA: effect.with_lca,
            CONTROL: effect.without,
            "ratio" if effect.none else "difference": effect.size.value,
            "95% from": effect.size.low,
            "to": effect.size.high,
        }
        for title, effect in effects(part, found).items()
    ]


def _paired_mean(values: Tensor) -> tuple[Interval, int]:
    finite = values[values.isfinite()]
    size = mean_interval(finite, LEVEL) if len(finite) else Interval(math.nan, -math.inf, math.inf)
    return size, len(finite)


def _ratio(ours: Tensor, theirs: Tensor) -> Effect:
    logs, inputs = _paired_mean((ours / theirs).log())
    return Effect(median(ours), median(theirs), Interval(*map(math.exp, logs)), 1, inputs)


def _difference(ours: Tensor, theirs: Tensor) -> Effect:
    size, inputs = _paired_mean(ours - theirs)
    return Effect(mean(ours), mean(theirs), size, 0, inputs)


def _evidence(effect: Effect) -> str:
    value, low, high = (f"{end:.2f}" if effect.none else f"{end:+.3f}" for end in effect.size)
    return (
        f"{words.size(effect.with_lca)} with LCA and {words.size(effect.without)} without. The "
        f"{'ratio' if effect.none else 'difference'} on {effect.inputs:,} inputs is {value} "
        f"(95% interval {low} to {high})."
    )


def _check(masking: list[str] | None) -> str:
    return "did not run" if masking is None else "fails" if masking else "passes"


def _distance_case(name: str, effect: Effect, distances: list[Tensor], note: str) -> Case:
    """Test whether distances are larger with LCA. An attack that failed on some input proves nothing."""
    failures = sum(int((~values.isfinite()).sum()) for values in distances)
    evidence = f"Median distance {_evidence(effect)} {note}"
    evidence += f" The attack failed on {failures} inputs." if failures else ""
    return Case(name, effect.size.low > 1 and not failures, evidence)


def _convolutional(title: str, effect: Effect, pair: dict[str, Any]) -> Case:
    """Test whether the `ConvLCA` network's distances are larger, and it shows no gradient masking."""
    ours, theirs = pair[LCA], pair[CONTROL]
    note = (
        f"Test accuracy is {ours['accuracy']:.1%} with LCA and {theirs['accuracy']:.1%} without. The check "
        f"for gradient masking {_check(ours['masking'])} with LCA and {_check(theirs['masking'])} without."
    )
    case = _distance_case(title, effect, [ours["distance"]], note)
    return case._replace(holds=case.holds and ours["masking"] == [])


def counted(one: dict[str, Any]) -> bool:
    """Tell whether a neuron model has a curvature, reached the common accuracy, and masks no gradients."""
    return one["matched"] and math.isfinite(one["curvature"]) and not one["masking"]


def _correlated(found: dict[str, Any]) -> Case:
    """Test whether the models' ranks in curvature and in distance go together."""
    models = [one for one in found.values() if counted(one)]
    curvatures = [round(one["curvature"], CURVATURE_DECIMALS) for one in models]
    rho = rank_correlation(curvatures, [median(one["distance"]) for one in models])
    evidence = f"Spearman's correlation over {len(models)} models is {rho.value:.2f} "
    evidence += f"(95% interval {rho.low:.2f} to {rho.high:.2f})."
    left_out = [kind for kind, one in found.items() if not counted(one)]
    evidence += f" Left out: {', '.join(left_out)}." if left_out else ""
    return Case("small digits", rho.low > 0, evidence)


def rank_correlation(first: list[float], second: list[float]) -> Interval:
    """Estimate Spearman's correlation, with a 95% interval.

    The interval takes atanh(rho) as normal, with variance (1 + rho^2 / 2) / (n - 3). The ranks of fewer than
    six pairs agree too often by chance, so their interval is the whole range.
    """
    if min(len(set(first)), len(set(second))) < 2:
        return Interval(math.nan, -1, 1)
    rho = float(stats.spearmanr(first, second).statistic)
    if len(first) < 6:
        return Interval(rho, -1, 1)
    half = STANDARD_ERRORS * math.sqrt((1 + rho**2 / 2) / (len(first) - 3))
    low, high = (torch.tensor(rho).atanh() + torch.tensor([-half, half])).tanh().tolist()
    return Interval(rho, low, high)
