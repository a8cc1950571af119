"""The tables of Pócoš, Bečková and Farkaš (2022), and a test of each of their claims."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.manifold import Entanglement, Trace
from advgeom.manifold.entanglement_result import PAIR_WIDENING
from advgeom.manifold.result import mean_curve
from advgeom.papers.result import Case, Table, exceeds, mean
from advgeom.report.words import NORMS as TITLES
from advgeom.report.words import title
from advgeom.threat.norms import NORMS

# The paper's test accuracies, in percent.
ACCURACY = {"fc": 98.0, "conv": 98.9, "vgg": 87.2}
# The class that the paper's untargeted rubbish went to.
RUBBISH_CLASS = {"fc": "8", "conv": "8", "vgg": "frog"}
# The place of the last hidden layer among the traced ones, just before the logits.
LAST_HIDDEN = -2
CLAIMS = {
    "early": "Early layers keep adversarial examples in their true class",
    "nearest": "L1 and L2 examples stay nearest to the true class",
    "flips": "L∞ examples have the most neighbours in the wrong class",
    "falls": "The distance to the predicted class falls with depth",
    "collapse": "Untargeted rubbish collapses onto one class",
    "entangled": "Adversarial examples are more entangled with test inputs than rubbish is",
    "equal": "New: L∞ examples have the most neighbours in the wrong class at equal confidence too",
}


def cases(name: str, study: dict[str, Any]) -> dict[str, list[Case]]:
    """Test each claim on what `experiments.measure` found for one network and seed."""
    paths = {key: study["traces"][key] for key in NORMS}
    found = {
        "early": [_early(name, paths, study["clean"])],
        "nearest": [_ahead(name, paths, ["l1", "l2"], ["l0", "linf"])],
        "flips": [_ahead(name, paths, ["l0", "l1", "l2"], ["linf"])],
        "falls": [_falls(f"{name}, {TITLES[key]}", path) for key, path in paths.items()],
        "collapse": [_collapse(name, start, study) for start in ("uniform", "pixels")],
        "entangled": [_entangled(name, study["entanglement"])],
    }
    if "equal" in study:
        found["equal"] = [_ahead(name, study["equal"], ["l0", "l1", "l2"], ["linf"])]
    return found


def tables(name: str, study: dict[str, Any]) -> dict[str, Table]:
    """Make the rows that one network and seed add to the report's tables."""
    return {
        "accuracy": [
            {
                "network": name,
                "data": study["data"],
                "accuracy %": 100 * study["accuracy"],
                "paper %": ACCURACY[name],
                "examples": sum(int(adv.success.sum()) for adv in _sets(study)),
            }
        ],
        "distances": [
            {"network": name, "attack": TITLES[key], **_sizes(adv)} for key, adv in study["attacks"].items()
        ],
        "budgets": [
            {
                "network": name,
                "budget": budget,
                "fooled %": 100 * mean(adv.success.double()),
                "confidence %": 100 * mean(adv.confidence[adv.success]),
                "true class %": 100 * mean(study["traces"][budget].ratio[:, LAST_HIDDEN]),
            }
            for budget, adv in study["budgets"].items()
        ],
        "rubbish": [
            {"network": name, "start": start, **_sizes(adv)}
            for (start, targeted), adv in study["rubbish"].items()
            if targeted
        ],
    }


def _sets(study: dict[str, Any]) -> list[Adversarial]:
    return [*study["attacks"].values(), *study["budgets"].values(), *study["rubbish"].values()]


def _sizes(adv: Adversarial) -> dict[str, Any]:
    """Give an attack's success rate, and its mean confidence and distances over the successes."""
    return {
        "inputs": len(adv.success),
        "success %": 100 * mean(adv.success.double()),
        "confidence %": 100 * mean(adv.confidence[adv.success]),
        **{TITLES[norm]: mean(distance) for norm, distance in adv.distances.items()},
    }


def _shares(layer: str, ratios: dict[str, Tensor]) -> str:
    shares = ", ".join(f"{TITLES[key]} {mean(ratio):.0%}" for key, ratio in ratios.items())
    return f"Neighbours in the true class at {layer}: {shares}."


def _early(name: str, paths: dict[str, Trace], clean: Trace) -> Case:
    """Test whether, at the first hidden layer, most neighbours of every attack are in the true class."""
    ratios = {key: path.ratio[:, path.layers.index("relu1")] for key, path in paths.items()}
    evidence = f"{_shares('relu1', ratios)} The clean inputs have {mean(clean.ratio[:, -1]):.0%}."
    return Case(name, all(exceeds(ratio, 0.5) for ratio in ratios.values()), evidence)


def _ahead(name: str, paths: dict[str, Trace], more: list[str], fewer: list[str]) -> Case:
    """Test whether each attack in `more` keeps more true neighbours than each in `fewer`, input by input.

    Only the inputs that every attack fooled count, because a budget lets PGD fool only the easier ones.
    """
    ratios = {key: path.ratio[:, LAST_HIDDEN] for key, path in paths.items()}
    shared = torch.stack(list(ratios.values())).isfinite().all(0)
    ratios = {key: ratio[shared] for key, ratio in ratios.items()}
    holds = all(exceeds(ratios[high] - ratios[low], 0) for high in more for low in fewer)
    evidence = f"{_shares(paths['l2'].layers[LAST_HIDDEN], ratios)} "
    return Case(
        name, holds, evidence + f"These are the {int(shared.sum()):,} inputs that every attack fooled."
    )


def _falls(name: str, path: Trace) -> Case:
    """Test whether the distance to the predicted class falls from the input to the last hidden layer.

    It must also fall from the first hidden layer on, since a blurred projection is nearer to every class.
    """
    start, first, last = path.distance_predicted[:, [0, 1, LAST_HIDDEN]].T
    evidence = (
        f"{mean(start):.2f} at the input, {mean(first):.2f} at {path.layers[1]} "
        f"and {mean(last):.2f} at {path.layers[LAST_HIDDEN]}."
    )
    return Case(name, exceeds(start - last, 0) and exceeds(first - last, 0), evidence)


def _entangled(name: str, found: Entanglement) -> Case:
    """Test whether each attack's loss lies above each kind of rubbish's, averaged over the hidden layers."""
    starts = ("uniform", "pixels")
    terms = {key: found.losses[key][:, 1:-1].mean(1, keepdim=True) for key in (*NORMS, *starts)}
    curves = {key: mean_curve(values, 0.95, 0, math.inf, PAIR_WIDENING) for key, values in terms.items()}
    holds = all(bool(curves[key].low > curves[start].high) for key in NORMS for start in starts)
    losses = ", ".join(f"{title(key)} {float(curve.mean):.2f}" for key, curve in curves.items())
    return Case(name, holds, f"Mean soft nearest-neighbour loss over the hidden layers: {losses}.")


def _collapse(name: str, start: str, study: dict[str, Any]) -> Case:
    """Test whether over half of the untargeted rubbish goes to one class."""
    adv = study["rubbish"][start, False]
    classes = adv.predicted[adv.success]
    ((top, _),) = Counter(classes.tolist() or [0]).most_common(1)
    there = (classes == top).double()
    evidence = f"{mean(there):.0%} of {len(there):,} go to “{study['classes'][top]}”. "
    evidence += f"The paper's went to “{RUBBISH_CLASS[name]}”."
    return Case(f"{name}, {start}", exceeds(there, 0.5), evidence)
