"""Experiments on four predictions that Paiton et al. (2020) leave open. `neuron_models` has a fifth."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.attacks import DecisionBased, Method, Minimal, SignDescent, attack, check, corruptions, transfer
from advgeom.attacks.corruption import KINDS
from advgeom.attacks.result import Adversarial
from advgeom.data import Data
from advgeom.manifold import neighbours, project
from advgeom.papers.inputs import is_correct
from advgeom.papers.paiton2020.lab import CONFIDENCE, CONTROL, LCA, STEP_SIZES, Lab
from advgeom.papers.paiton2020.sizes import WIDTH

# The training images whose convex hull stands for a class's manifold, as in the other paper's reproduction.
HULL_VERTICES = 100
# The Linf budget of adversarial training on CIFAR-10. The usual 8/255 leaves so small a network too little.
CIFAR_BUDGET = 4 / 255
CONVOLUTIONAL = {CONTROL: "relu-conv", LCA: "lca-conv"}


def labels_only(lab: Lab) -> dict[str, dict[str, Tensor]]:
    """Return both MNIST networks' L2 distances under an attack that sees labels, and under `Minimal`."""
    data, models = lab.sources["mnist"], lab.pair("mnist", 2, WIDTH)
    methods = {
        "labels only": DecisionBased(norm=2, queries=lab.size.queries),
        "with gradients": Minimal(norm=2, effort=lab.size.effort),
    }
    with lab.stage("labels"):
        x, y = lab.inputs(data, models, lab.size.predicted["mnist"])
        options: dict[str, Any] = {"reference": (data.x_train, data.y_train), "seed": lab.seed}
        return {
            access: {name: attack(model, x, y, method, **options).distance for name, model in models.items()}
            for access, method in methods.items()
        }


def corrupted(lab: Lab) -> dict[str, dict[str, Tensor]]:
    """Return, by corruption and network, the share of five severities at which each input stays correct.

    The usual noise for small images hardly troubles a digit classifier, so that of large images runs too.
    """
    data, models = lab.sources["mnist"], lab.pair("mnist", 2, WIDTH)
    found: dict[str, dict[str, Tensor]] = {}
    with lab.stage("corruptions"):
        x, y = lab.inputs(data, models, lab.size.corrupted)
        noisy = [KINDS["noise"].apply(x, size, lab.seed).clamp(0, 1) for size in KINDS["noise"].large]
        for name, model in models.items():
            heavy = torch.stack([is_correct(model, images, y) for images in noisy])
            usual = corruptions(model, x, y, seed=lab.seed).correct
            for kind, correct in {"heavy noise": heavy, **usual}.items():
                found.setdefault(kind, {})[name] = correct.double().mean(0)
    return found


def progress_toward_target(lab: Lab) -> dict[str, dict[str, Tensor]]:
    """Return `approach` by attack and network. Each input has the same random target class in all."""
    data, models = lab.sources["mnist"], lab.pair("mnist", 2, WIDTH)
    methods: dict[str, Method] = {
        "the paper's attack": SignDescent(step_size=STEP_SIZES["mnist"], steps=lab.size.steps),
        "minimal L2 attack": Minimal(norm=2, effort=lab.size.effort),
    }
    found: dict[str, dict[str, Tensor]] = {}
    with lab.stage("meaningful"):
        x, y = lab.inputs(data, models, lab.size.predicted["mnist"])
        for name, model in models.items():
            goal: dict[str, Any] = {"target": "random", "confidence": CONFIDENCE}
            goal["temperature"] = lab.temperature(data, model)
            for title, method in methods.items():
                # The fallback starts from an image of the target class, which would prejudge the answer.
                adv = attack(model, x, y, method, **goal, fallback=False, seed=lab.seed)
                found.setdefault(title, {})[name] = approach(adv, data)
    return found


def approach(adv: Adversarial, data: Data) -> Tensor:
    """Measure how far each example has moved toward its new class's manifold, per unit of L2 distance.

    As in Pócoš et al. (2022), that manifold is the convex hull of a point's nearest training images of the
    class. Going straight toward it gives 1, and going past it at right angles about 0. A failure gives NaN.
    """
    found = torch.full((len(adv.success),), math.nan)
    for label in adv.predicted[adv.success].unique():
        rows = adv.success & (adv.predicted == label)
        members = data.x_train[data.y_train == label].flatten(1)
        clean, examples = adv.inputs[rows].flatten(1), adv.examples[rows].flatten(1)
        points = torch.cat([clean, examples])
        _, nearest = neighbours(points, members, min(HULL_VERTICES, len(members)))
        before, after = project(points, members[nearest])[0].chunk(2)
        found[rows] = (before - after) / (examples - clean).norm(dim=1)
    return found


def convolutional(lab: Lab) -> dict[str, dict[str, dict[str, Any]]]:
    """Train the small CIFAR-10 networks plainly and adversarially, and find their nearest Linf examples."""
    data = lab.sources["cifar10"]
    found = {}
    for title, robust in (("plain training", False), ("adversarial training", True)):
        options = lab.options("fitting", "robust/conv" if robust else "cifar10/conv")
        options.update({"budget": CIFAR_BUDGET if robust else None, "flip": True})
        suffix = f"{'-robust' if robust else ''}-seed{lab.seed}"
        models = {
            name: lab.workspace.network(f"cifar10-{kind}{suffix}", kind, data, **options)
            for name, kind in CONVOLUTIONAL.items()
        }
        with lab.stage(f"convolutional{'-robust' if robust else ''}"):
            nearest = nearest_examples(lab, data, models, math.inf, lab.size.predicted["cifar10"])
        found[title] = {
            name: nearest[name] | {"accuracy": networks.describe(model)["accuracy"]}
            for name, model in models.items()
        }
    return found


def nearest_examples(
    lab: Lab, data: Data, models: Mapping[str, nn.Module], norm: float, count: int
) -> dict[str, Any]:
    """Return each model's minimal "distance" on `count` inputs, and its signs of gradient "masking".

    Each model is also searched along the examples of the others, so that masking gains it little. The signs
    are the failed tests of `check`, or None at a size that leaves out both safeguards.
    """
    x, y = lab.inputs(data, models, count)
    options: dict[str, Any] = {"reference": (data.x_train, data.y_train), "seed": lab.seed}
    method = Minimal(norm=norm, effort=lab.size.effort)
    own = {name: attack(model, x, y, method, **options) for name, model in models.items()}
    if not lab.size.checked:
        return {name: {"distance": adv.distance, "masking": None} for name, adv in own.items()}
    found = {}
    for name, model in models.items():
        nearest = transfer(model, own[name], *(adv for other, adv in own.items() if other != name))
        masking = check(model, x, y, samples=lab.size.checked, **options).reasons
        found[name] = {"distance": nearest.distance, "masking": masking}
    return found
