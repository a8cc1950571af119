"""Attacks that do not rely on the model's own gradient, for when it misleads."""

import math
from dataclasses import dataclass, replace
from typing import Any

from advgeom.attacks.method import Method
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.ray import search_ray
from advgeom.attacks.run import search
from advgeom.attacks.square import ShrinkingSquare, Square
from advgeom.attacks.task import Task
from advgeom.core.adversarial import Adversarial
from advgeom.core.classifier import Classifier, classifier
from advgeom.core.inputs import require_count
from advgeom.core.model import Model
from advgeom.core.outputs import Selector


@dataclass(frozen=True)
class Transfer(Method):
    """Search along the changes that fooled another model, which arrive as the task's hint."""

    norm: float
    budget: float

    def run(self, task: Task) -> None:
        search_ray(task, task.hint)


@dataclass(frozen=True)
class Noise(Method):
    """Random signs, as large in Linf as `share` of the best example so far."""

    share: float
    draws: int
    norm: float = math.inf

    def run(self, task: Task) -> None:
        radius = self.share * task.best.abs().amax(1, keepdim=True)
        for draw in range(self.draws):
            task.evaluate(radius * task.normal(task.clean.shape[1], draw).sign())


def again(net: Classifier, adv: Adversarial, method: Method, hint: Adversarial | None = None) -> Adversarial:
    """Run another method on the inputs and goal of `adv`, knowing its examples or those of `hint`."""
    options: dict[str, Any] = {
        k: adv.settings[k] for k in ("confidence", "temperature", "bounds", "levels", "seed")
    }
    examples = None if hint is None else hint.examples
    return search(net, adv.inputs, adv.labels, method, target=adv.targets, hint=examples, **options)


def transfer(net: Classifier, twin: Model, adv: Adversarial, output: Selector) -> Adversarial:
    """The nearest examples for `net` in the directions that fool `twin`."""
    with classifier(twin, adv.inputs, output=output, seed=adv.settings["seed"]) as other:
        hint = again(other, adv, Minimal(adv.norm))
    return again(net, adv, Transfer(adv.norm, _budget(adv)), hint)


def strengthen(
    model: Model,
    adv: Adversarial,
    *,
    twin: Model | None = None,
    steps: int = 2000,
    batch_size: int | None = None,
    output: Selector = None,
) -> Adversarial:
    """Per input, the nearest of `adv`, a gradient-free search of `steps` queries, and transfer from `twin`.

    The goal, bounds, levels and any budget are those of `adv`.
    """
    require_count("steps", steps)
    with classifier(
        model, adv.inputs, output=output, batch_size=batch_size, seed=adv.settings["seed"]
    ) as net:
        if twin is not None:
            adv = _nearest(adv, transfer(net, twin, adv, output))
        budget = _budget(adv)
        method = (
            Square(budget, norm=adv.norm, steps=steps)
            if budget < math.inf
            else ShrinkingSquare(adv.norm, steps)
        )
        return _nearest(adv, again(net, adv, method, adv))


def _budget(adv: Adversarial) -> float:
    return adv.settings.get("budget", math.inf)


def _nearest(first: Adversarial, second: Adversarial) -> Adversarial:
    nearer = second.distance < first.distance
    merged = {
        name: getattr(first, name).clone() for name in ("examples", "predicted", "confidence", "status")
    }
    for name, values in merged.items():
        values[nearer] = getattr(second, name)[nearer]
    settings = {**first.settings, "strengthened": True}
    return replace(first, **merged, queries=first.queries + second.queries, settings=settings)
