"""Attacks that do not rely on the model's own gradient, for when it misleads."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from advgeom.attacks.method import Method
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.ray import search_ray
from advgeom.attacks.result import Adversarial
from advgeom.attacks.run import search
from advgeom.attacks.square import ShrinkingSquare, Square
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, open_classifier
from advgeom.models.outputs import Selector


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


def again(
    net: OpenClassifier, adv: Adversarial, method: Method, hint: Adversarial | None = None
) -> Adversarial:
    """Run another method on the inputs and goal of `adv`, knowing its examples or those of `hint`."""
    options: dict[str, Any] = {
        k: adv.settings[k] for k in ("confidence", "temperature", "bounds", "levels", "seed")
    }
    examples = None if hint is None else hint.examples
    return search(net, adv.inputs, adv.labels, method, target=adv.targets, hint=examples, **options)


def from_twin(
    net: OpenClassifier, twin: Model, adv: Adversarial, output: Selector, effort: float = 1
) -> Adversarial:
    """The nearest examples for `net` in the directions that fool `twin`."""
    with open_classifier(twin, adv.inputs, output=output, seed=adv.settings["seed"]) as other:
        hint = again(other, adv, Minimal(adv.norm, effort=effort))
    return again(net, adv, Transfer(adv.norm, _budget(adv)), hint)


def transfer(
    model: Model,
    adv: Adversarial,
    *others: Adversarial,
    batch_size: int | None = None,
    output: Selector = None,
) -> Adversarial:
    """Per input, the nearest of `adv` and of what fools `model` along the changes that `others` made.

    `others` are attacks on other models, from the same inputs.
    """
    if not all(torch.equal(other.inputs, adv.inputs) for other in others):
        raise AdvgeomError("These results come from different inputs. Attack every model on the same ones.")
    seed, method = adv.settings["seed"], Transfer(adv.norm, _budget(adv))
    with open_classifier(model, adv.inputs, output=output, batch_size=batch_size, seed=seed) as net:
        return _improved(adv, [again(net, adv, method, other) for other in others])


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
    seed, budget = adv.settings["seed"], _budget(adv)
    method = (
        ShrinkingSquare(adv.norm, steps) if budget == math.inf else Square(budget, norm=adv.norm, steps=steps)
    )
    with open_classifier(model, adv.inputs, output=output, batch_size=batch_size, seed=seed) as net:
        if twin is not None:
            adv = _improved(adv, [from_twin(net, twin, adv, output)])
        adv = _improved(adv, [again(net, adv, method, adv)])
    return replace(adv, settings={**adv.settings, "strengthened": True})


def _budget(adv: Adversarial) -> float:
    return adv.settings.get("budget", math.inf)


def _improved(adv: Adversarial, attempts: list[Adversarial]) -> Adversarial:
    return replace(adv.nearest(*attempts), queries=adv.queries + sum(attempt.queries for attempt in attempts))
