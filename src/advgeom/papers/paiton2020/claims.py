"""The tables of Paiton et al. (2020), and a test of each of their claims."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.result import median
from advgeom.papers.paiton2020 import prediction_claims
from advgeom.papers.paiton2020.lab import CONTROL, LCA
from advgeom.papers.result import Case, Table, exceeds, mean
from advgeom.report.words import NORMS as TITLES
from advgeom.response import Curvature, Selectivity
from advgeom.response.results import FLAT, finite_median
from advgeom.threat.norms import NORMS
from advgeom.workflows import Comparison


class Reported(NamedTuple):
    """The paper's figures for one classifier. The accuracy and the calibration error are in percent."""

    accuracy: float
    temperature: float | None
    calibration_error: float | None
    squared_distance: float


# A contour counts as straight up to this curvature, which leaves room for the noise of the fit.
STRAIGHT = 10 * FLAT
# The share of planes that must bend, or be straight, for the claim on contours to hold.
MOST_PLANES = 0.9
# A curvature in our plane units is this many times the same one in the paper's grid units.
PAPER_UNIT = 7.25
# The patches that an LCA neuron and a linear one select at each overcompleteness, as read off Figure 5.
PAPER_SELECTED = {2: (56, 74), 4: (53, 72), 10: (50, 73)}
# Accuracy, temperature and calibration error from Tables 3 to 5, and the mean squared distance as read off
# Figure 7. The text at hand lacks Table 5's last row.
PAPER: dict[tuple[str, int, int], dict[str, Reported]] = {
    ("mnist", 2, 768): {
        LCA: Reported(98.45, 0.65, 0.009, 0.0134),
        CONTROL: Reported(98.40, 1.0, 0.007, 0.0069),
    },
    ("mnist", 3, 768): {
        LCA: Reported(98.58, 0.75, 0.008, 0.0122),
        CONTROL: Reported(98.10, 1.0, 0.001, 0.0027),
    },
    ("mnist", 2, 1568): {
        LCA: Reported(98.76, 0.68, 0.006, 0.0150),
        CONTROL: Reported(98.04, 0.5, 0.005, 0.0029),
    },
    ("mnist", 3, 1568): {
        LCA: Reported(98.60, 1.0, 0.008, 0.0113),
        CONTROL: Reported(98.16, 1.0, 0.005, 0.0025),
    },
    ("gray-cifar10", 2, 1568): {
        LCA: Reported(56.0, 0.289, 2.101, 0.0018),
        CONTROL: Reported(61.0, 0.2528, 2.232, 0.00087),
    },
    ("gray-cifar10", 3, 1568): {
        LCA: Reported(68.0, 0.48, 2.128, 0.0012),
        CONTROL: Reported(71.0, 0.45, 2.103, 0.00082),
    },
    ("gray-cifar10", 2, 3136): {
        LCA: Reported(59.0, 0.3, 2.172, 0.0012),
        CONTROL: Reported(62.0, 0.29, 2.167, 0.00096),
    },
    ("gray-cifar10", 3, 3136): {
        LCA: Reported(69.0, 0.54, 2.186, 0.00064),
        CONTROL: Reported(70.0, None, None, 0.0010),
    },
}
# The name of the case in which `compare` judges the two-layer MNIST networks.
COMPARED = "mnist, 2 layers, 768"
CLAIMS = {
    "bend": "LCA contours bend outward, and pointwise neurons' are straight",
    "overcomplete": "They bend more as the layer grows more overcomplete",
    "gratings": "LCA neurons are more selective for orientation",
    "natural": "LCA neurons are more selective among natural patches",
    "larger": "An LCA layer makes the paper's attack need larger perturbations",
    "trained": "New: on CIFAR-10, LCA needs larger perturbations than the control that trained longest",
    "minimal": "New: LCA's advantage survives minimal attacks in all four norms",
    "adds": "New: LCA adds to adversarial training",
    "longer": "New: LCA keeps adversarial examples near their true class for longer",
    **prediction_claims.CLAIMS,
}


def cases(part: str, found: Any) -> dict[str, list[Case]]:
    """Test the claims on what `experiments.measure` found in one part with one seed."""
    match part:
        case "neurons":
            return _neuron_cases(found["models"], found["overcomplete"])
        case "mnist" | "cifar10":
            return {"larger": [_larger(_name(key), pair) for key, pair in found["pairs"].items()]}
        case "curves":
            return {"trained": [_against_longest(key, curve) for key, curve in found.items()]}
        case "minimal":
            return {"minimal": [_wins(found)], "longer": [_longer(found)]}
        case "adversarial":
            return {"adds": [_wins(found)]}
    return {part: prediction_claims.cases(part, found)}


def tables(part: str, found: Any) -> dict[str, Table]:
    """Make the rows that one part and seed add to the report's tables."""
    match part:
        case "neurons":
            sizes = found["overcomplete"]
            return {
                "curvature": [
                    _curvature(n, kind, sizes[n].curvature)
                    for kind in ("comparison", "random")
                    for n in sizes
                ],
                "natural": [_natural(n, study.selectivity) for n, study in sizes.items()],
            }
        case "mnist" | "cifar10":
            return _classifier_tables(found["pairs"])
        case "curves":
            return {"curves": [row for key, curve in found.items() for row in _curve(key, curve)]}
        case "minimal":
            return {"minimal": _minimal(found)}
        case "adversarial":
            return {"adds": _minimal(found)}
    return {f"{part} prediction": prediction_claims.table(part, found)}


def _neuron_cases(models: dict[str, Any], sizes: dict[int, Any]) -> dict[str, list[Case]]:
    variances = {
        name: models[name].selectivity.circular_variance for name in ("lca", "linear-ae", "sigmoid-ae")
    }
    return {
        "bend": [_bend(name, study.curvature) for name, study in models.items()],
        "overcomplete": [
            _grows(
                f"{small}x to {large}x, {kind} planes",
                *(_by_neuron(_planes(sizes[n].curvature, kind)) for n in (small, large)),
            )
            for kind in ("comparison", "random")
            for small, large in pairwise(sizes)
        ],
        "gratings": [_sharper(name, variances["lca"], variances[name]) for name in list(variances)[1:]],
        "natural": [_selective(f"{n}x", study.selectivity) for n, study in sizes.items()],
    }


def _classifier_tables(pairs: dict[tuple[str, int, int], Any]) -> dict[str, Table]:
    models = [
        ({"network": _name(key), "first layer": name}, model, PAPER[key][name])
        for key, pair in pairs.items()
        for name, model in pair.items()
    ]
    return {
        "classifiers": [
            {
                **label,
                "accuracy %": 100 * model["accuracy"],
                "paper's accuracy %": paper.accuracy,
                "temperature": model["calibration"].temperature,
                "paper's temperature": paper.temperature,
                "calibration error %": 100 * model["calibration"].error_after,
                "paper's error": paper.calibration_error and f"{paper.calibration_error}%",
            }
            for label, model, paper in models
        ],
        "distances": [
            {
                **label,
                "inputs": len(model["squared"]),
                "success %": 100 * mean(model["squared"].isfinite().double()),
                "median": median(model["squared"]),
                "mean": mean(model["squared"]),
                "paper's mean": paper.squared_distance,
            }
            for label, model, paper in models
        ],
    }


def _name(key: tuple[str, int, int]) -> str:
    return "{}, {} layers, {}".format(*key)


def _planes(curvature: Curvature, kind: str) -> Curvature:
    return curvature.select(curvature.kinds()[kind])


def _by_neuron(planes: Curvature) -> Tensor:
    """Return each neuron's mean curvature, since a neuron's planes are not independent."""
    return torch.stack([planes.iso[planes.units == unit].nanmean() for unit in planes.units.unique()])


def _bend(name: str, curvature: Curvature) -> Case:
    """Test whether nearly all iso-response contours bend outward in the LCA, and are straight elsewhere."""
    iso = curvature.iso[curvature.iso.isfinite()]
    outward = (iso > FLAT).double()
    straight = (iso.abs() <= STRAIGHT).double()
    evidence = (
        f"Of {len(iso):,} planes, {mean(outward):.1%} bend outward and {mean(straight):.1%} are straight."
    )
    return Case(name, mean(outward if name == "lca" else straight) > MOST_PLANES, evidence)


def _grows(name: str, before: Tensor, after: Tensor) -> Case:
    """Test whether the neurons' curvature is greater in the more overcomplete layer."""
    return Case(
        name, exceeds(after, before), f"Mean curvature goes from {mean(before):.3f} to {mean(after):.3f}."
    )


def _sharper(name: str, ours: Tensor, theirs: Tensor) -> Case:
    """Test whether the LCA's orientation tuning has a lower circular variance than another model's."""
    evidence = f"Median circular variance {finite_median(ours):.2f}, against {finite_median(theirs):.2f}."
    return Case(f"against {name}", exceeds(theirs, ours), evidence)


def _selective(name: str, found: Selectivity) -> Case:
    """Test whether LCA neurons select fewer patches than linear ones, and nearer to their weights."""
    measures = {key: values.double() for key, values in found.measures().items()}
    fewer = exceeds((measures["linear_selected"] / measures["selected"]).log(), 0)
    row = {key: finite_median(values) for key, values in measures.items()}
    evidence = (
        f"A median of {row['selected']:.0f} patches at {row['angle']:.0f}° from the weights, against "
        f"{row['linear_selected']:.0f} at {row['linear_angle']:.0f}° for a linear neuron."
    )
    return Case(name, fewer and exceeds(measures["linear_angle"] - measures["angle"], 0), evidence)


def _larger(name: str, pair: dict[str, Any]) -> Case:
    """Test whether the paper's attack needs larger perturbations with LCA, input by input.

    As in `compare`, a failure counts as the largest distance that was found in either model.
    """
    both = torch.stack([pair[LCA]["squared"], pair[CONTROL]["squared"]])
    ours, theirs = both.clamp(max=float(both.nan_to_num(posinf=0).max()))
    ratio = float(ours.sum() / theirs.sum())
    evidence = f"Mean squared distance is {ratio:.2f} times the control network's, on {len(ours):,} inputs."
    return Case(name, exceeds(ours - theirs, 0), evidence)


def _against_longest(key: tuple[str, int, int], curve: dict[Any, Any]) -> Case:
    epochs = max(name for name in curve if name != LCA)
    return _larger(f"{_name(key)}, {epochs:,} epochs", {LCA: curve[LCA], CONTROL: curve[epochs]})


def _curve(key: tuple[str, int, int], curve: dict[Any, Any]) -> Table:
    return [
        {
            "network": _name(key),
            "control's epochs": epochs,
            "training accuracy %": 100 * control["training_accuracy"],
            "test accuracy %": 100 * control["accuracy"],
            "paper's accuracy %": PAPER[key][CONTROL].accuracy,
            "success %": 100 * mean(control["squared"].isfinite().double()),
            "mean squared distance": mean(control["squared"]),
            "with LCA": mean(curve[LCA]["squared"]),
        }
        for epochs, control in curve.items()
        if epochs != LCA
    ]


def _wins(result: Comparison) -> Case:
    """Test whether distances are measurably larger with LCA in all four norms, and both checks pass."""
    ratios = ", ".join(f"{TITLES[norm]} {result.differences[LCA][norm].value:.2f}" for norm in NORMS)
    failed = [name for name, check in result.checks.items() if not check.reliable]
    checks = f"The check fails {' and '.join(failed)}." if failed else "Both checks pass."
    holds = len(result.norms(LCA)[0]) == len(NORMS) and not failed
    return Case(COMPARED, holds, f"Distance over the control network's: {ratios}. {checks}")


def _longer(result: Comparison) -> Case:
    """Test whether examples keep more true neighbours in the hidden layer with LCA than without."""
    if len(result.traces) < 2:
        return Case(COMPARED, False, "There were no confident examples to trace.")
    ours, theirs = (result.traces[model].ratio[:, [0, -2, -1]] for model in (LCA, CONTROL))
    with_lca, without = (", ".join(f"{mean(column):.0%}" for column in ratio.T) for ratio in (ours, theirs))
    evidence = f"True neighbours at the input, the hidden layer and the logits: {with_lca} with LCA; "
    evidence += f"{without} without."
    return Case(COMPARED, exceeds(ours[:, 1] - theirs[:, 1], 0), evidence)


def _curvature(times: int, kind: str, curvature: Curvature) -> dict[str, Any]:
    found = _planes(curvature, kind).summary()
    return {
        "planes": kind,
        "overcomplete": f"{times}x",
        "fitted": found["measured"],
        "outward %": 100 * found["exo_origin"],
        "median iso-response": found["median_iso"],
        "in the paper's units": found["median_iso"] / PAPER_UNIT,
        "median attenuation": found["median_attenuation"],
    }


def _natural(times: int, found: Selectivity) -> dict[str, Any]:
    ours = found.summary()
    paper_selected, paper_linear = PAPER_SELECTED[times]
    return {
        "overcomplete": f"{times}x",
        "selected": ours["median_selected"],
        "paper's selected": paper_selected,
        "linear": ours["median_linear_selected"],
        "paper's linear": paper_linear,
        "angle": ours["median_angle"],
        "linear angle": ours["median_linear_angle"],
    }


def _minimal(result: Comparison) -> Table:
    return [
        {
            "first layer": name,
            **{TITLES[norm]: median(result.attacks[name][norm].distance) for norm in NORMS},
            "check": "passes" if result.checks[name].reliable else "fails",
        }
        for name in result.models
    ]
