"""The measurements of Pócoš, Bečková and Farkaš (2022), and the same at equal confidence."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from advgeom import networks
from advgeom.attacks import (
    PGD,
    CarliniWagner,
    ElasticNet,
    GreedyPixel,
    Method,
    Minimal,
    attack,
    calibrate,
    rubbish,
)
from advgeom.attacks.result import Adversarial
from advgeom.data import Data
from advgeom.manifold import trace
from advgeom.papers.inputs import correct, shuffled
from advgeom.papers.shelf import Shelf
from advgeom.threat.norms import NORMS

DATA = {"fc": "mnist", "conv": "mnist", "vgg": "cifar10"}
LAYERS = {
    "fc": ["input", "fc1", "relu1", "fc2", "relu2", "logits"],
    "conv": ["input", "conv1", "relu1", "conv2", "relu2", "logits"],
    "vgg": ["input", *(f"relu{i}" for i in range(1, 8)), "logits"],
}
# In hundredths: PGD's largest budget, from the paper, and the one that stands for Linf, from Polaško's code.
BUDGETS = {"mnist": (15, 12), "cifar10": (5, 4)}
CONFIDENCE = 0.95


@dataclass(frozen=True, kw_only=True)
class Size:
    images: dict[str, int]  # per attack, for each data set; each other PGD budget gets an eighth as many
    pairs: int = 2
    per_pair: int = 100
    k: int = 100
    seeds: int = 3
    equal_images: int  # per attack at equal confidence
    epochs: int | None = None
    effort: float = 1


SIZES = {
    "smoke": Size(
        images={"mnist": 24, "cifar10": 16},
        pairs=1,
        per_pair=3,
        k=5,
        seeds=1,
        equal_images=8,
        epochs=4,
        effort=0.1,
    ),
    "standard": Size(images={"mnist": 2048, "cifar10": 320}, equal_images=250),
    "paper": Size(images={"mnist": 2048, "cifar10": 2048}, pairs=3, equal_images=2048),
}


def measure(shelf: Shelf, sources: dict[str, Any], size: Size, seed: int) -> dict[str, Any]:
    def network(name: str, seed: int) -> nn.Module:
        options: dict[str, Any] = {"epochs": size.epochs, "flip": name == "vgg" or None, "seed": seed}
        return shelf.network(f"{name}-seed{seed}", name, sources[DATA[name]], **options)

    equal = {
        name: [
            shelf.keep(
                f"{name}-seed{s}-equal", _equal, network(name, s), sources["mnist"], LAYERS[name], size, s
            )
            for s in range(seed, seed + size.seeds)
        ]
        for name in ("fc", "conv")
    }
    studies = {
        name: _study(shelf, name, network(name, seed), sources[DATA[name]], size, seed) for name in DATA
    }
    return {"networks": studies, "equal": equal}


def _study(shelf: Shelf, name: str, model: nn.Module, data: Data, size: Size, seed: int) -> dict[str, Any]:
    """One network's examples, rubbish and traces."""

    def fool(key: str, method: Method, rows: Tensor) -> Adversarial:
        return shelf.keep(
            f"{name}-{key}", attack, model, data.x_test[rows], data.y_test[rows], method, seed=seed
        )

    def pgd(hundredths: int) -> Method:
        return PGD(hundredths / 100, keep="strongest")

    n, (largest, chosen) = size.images[DATA[name]], BUDGETS[DATA[name]]
    methods = {"l0": GreedyPixel(), "l1": ElasticNet(), "l2": CarliniWagner(), "linf": pgd(chosen)}
    rows = correct(data, [model], shuffled(data, seed))
    attacks = {key: fool(key, method, rows[:n]) for key, method in methods.items()}
    budgets = {i / 100: fool(f"pgd{i}", pgd(i), rows[: n // 8]) for i in range(1, largest + 1)}
    junk = {
        (start, targeted): shelf.keep(
            f"{name}-rubbish-{start}-{'targeted' if targeted else 'free'}",
            rubbish, model, data.x_train, n=n // 2, start=start, targeted=targeted, seed=seed,
        )
        for start in ("uniform", "pixels")
        for targeted in (True, False)
    }  # fmt: skip

    sets: dict[Any, Adversarial] = {**attacks, **budgets}
    pairs = _commonest(attacks, size.pairs)
    for original, predicted in pairs:  # enough inputs of that class for about `per_pair` examples
        own = rows[data.y_test[rows] == original]
        for key, method in methods.items():
            adv = attacks[key]
            rate = float((adv.predicted[adv.labels == original] == predicted).double().mean())
            adv = fool(
                f"{key}-{original}-{predicted}", method, own[: math.ceil(size.per_pair / max(rate, 0.1))]
            )
            sets[original, predicted, key] = adv[adv.predicted == predicted]
    search = {"reference": (data.x_train, data.y_train), "k": size.k, "seed": seed}
    traces = shelf.keep(
        f"{name}-trace", trace, model, sets, layers=LAYERS[name], controls=0, images=8, **search
    )
    early = shelf.keep(
        f"{name}-controls", trace, model, attacks["l2"], layers="relu1", controls=None, **search
    )
    return {
        "data": data.name,
        "classes": list(data.classes),
        "accuracy": networks.describe(model)["accuracy"],
        "attacks": attacks,
        "budgets": budgets,
        "rubbish": junk,
        "pairs": pairs,
        "traces": traces,
        "clean": early.controls["clean"],
    }


def _commonest(attacks: dict[str, Adversarial], count: int) -> list[tuple[int, int]]:
    """The (original, predicted) pairs with the most examples under the attack that finds the fewest."""
    tallies = [
        Counter((row["label"], row["predicted"]) for row in adv.rows() if row["success"])
        for adv in attacks.values()
    ]
    counts = {pair: sorted(tally[pair] for tally in tallies) for pair in sorted(sum(tallies, Counter()))}
    return sorted(counts, key=counts.__getitem__, reverse=True)[:count]


def _equal(model: nn.Module, data: Data, layers: list[str], size: Size, seed: int) -> Any:
    """Traces of the smallest examples in each norm that reach one calibrated confidence."""
    tested, held_out = shuffled(data, seed).chunk(2)
    temperature = calibrate(model, data.x_test[held_out], data.y_test[held_out]).temperature
    rows = correct(data, [model], tested, size.equal_images)
    goal: dict[str, Any] = {"confidence": CONFIDENCE, "temperature": temperature, "seed": seed}
    sets = {
        key: attack(
            model, data.x_test[rows], data.y_test[rows], Minimal(norm=norm, effort=size.effort), **goal
        )
        for key, norm in NORMS.items()
    }
    reference = data.x_train, data.y_train
    return trace(model, sets, reference=reference, layers=layers, k=size.k, controls=0, images=0, seed=seed)
