"""Rubbish examples: noise that a classifier is sure about."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from advgeom.attacks.goal import Goal
from advgeom.attacks.method import State
from advgeom.attacks.pgd import SignDescent
from advgeom.attacks.result import Adversarial
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Rows, excerpt
from advgeom.core.validation import Bounds, as_inputs, require_count
from advgeom.models.borrowing import Model
from advgeom.models.classifier import open_classifier
from advgeom.models.outputs import Selector
from advgeom.threat import Constraints, ThreatModel

STEPS_PER_RANGE = 255  # a step is one 8-bit level, so that the noise changes little
# Of the steps that a linear model would still need, the share that is taken along one gradient. With more,
# the examples of deep networks end further from their noise.
STRIDE_SHARE = 1 / 3


@dataclass(frozen=True, kw_only=True)
class StridingDescent(SignDescent):
    """Sign steps toward a confidence, of which up to `stride` follow one gradient while the goal is far."""

    stride: int

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        confidence = task.goal.confidence
        assert confidence is not None
        now = task.evaluate(state.perturbation, Goal.cross_entropy, gradient=True)
        one_step = self.step_size * now.gradient.sign()
        gain = (now.gradient * (task.project(state.perturbation + one_step) - state.perturbation)).sum(1)
        needed = task.goal.temperature * math.log(confidence / (1 - confidence)) - now.value
        steps = (STRIDE_SHARE * needed / gain).nan_to_num(1).floor().clamp(1, self.stride)
        state.perturbation = task.project(state.perturbation.addcmul_(one_step, steps[:, None]))
        return index == self.steps or now.met | ~now.gradient.any(1)


def rubbish(
    model: Model,
    like: Any,
    *,
    n: int = 1000,
    start: Literal["uniform", "pixels"] = "uniform",
    confidence: float = 0.95,
    targeted: bool = True,
    temperature: float = 1.0,
    steps: int = 500,
    stride: int = 1,
    bounds: Bounds = (0, 1),
    levels: int | None = None,
    constraints: Constraints | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Adversarial:
    """Push noise along the gradient's sign until the model is sure of a class (Pócoš et al. 2022).

    Parameters
    ----------
    model, temperature, bounds, levels, batch_size, seed, output
        As in `attack`.
    like
        Real inputs, which give the shape. Of inputs that stay on disk, an evenly spread excerpt is used.
    constraints
        As in `attack`. They and the bounds must be the same for all inputs. Where a feature is fixed or has a
        direction, that holds from the noise onward.
    n
        How many examples to grow.
    start
        "uniform" draws each feature between its bounds, or without bounds within the range of `like`.
        "pixels" takes each pixel from the same place in a random row of `like`.
    confidence
        The probability that one class must reach.
    targeted
        Aim at the classes in turn. Otherwise each input goes to the class that already leads.
    steps
        The most steps, each of 1/255 of the range.
    stride
        How many times as long a step may be while the goal is far. With 1 the steps are the paper's. An audit
        uses 16, which saves passes and changes the noise about as little.

    Returns
    -------
    Adversarial
        Its `inputs` are the noise, and it has no `labels`.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, or `like` is empty or lies outside the bounds.
    """
    like = (
        excerpt(like)
        if isinstance(like, Rows)
        else as_inputs(like, "like", missing=Constraints.of(constraints).missing)
    )
    require_count("n", n, 0)
    require_count("stride", stride)
    if start not in ("uniform", "pixels"):
        raise AdvgeomError(f'start is {start!r}, but must be "uniform" or "pixels".')
    if not len(like) or confidence is None:
        raise AdvgeomError("Rubbish needs at least one input in `like`, and a confidence such as 0.95.")
    with open_classifier(model, like, output=output, batch_size=batch_size, seed=seed) as classifier:
        if classifier.access == "labels":
            raise AdvgeomError("Rubbish needs the model's confidence, and this one gives only labels.")
        classes = classifier.real_classes
        threat = ThreatModel.of(like, bounds=bounds, levels=levels, constraints=constraints)
        x, width = _draw_noise(like, threat, n, start, seed)
        options = AttackOptions(
            target=classes[torch.arange(n) % len(classes)] if targeted else None,
            confidence=confidence,
            temperature=temperature,
            bounds=bounds,
            levels=levels,
            constraints=constraints,
            fallback=False,
            seed=seed,
        )
        method = SignDescent(step_size=(width or 1) / STEPS_PER_RANGE, steps=steps)
        if stride > 1:
            method = StridingDescent(step_size=method.step_size, steps=steps, stride=stride)
        result = PlannedAttack(classifier, x, None, method, options).run()
    return replace(result, settings={**result.settings, "start": start})


def _draw_noise(like: Tensor, threat: ThreatModel, n: int, start: str, seed: int) -> tuple[Tensor, float]:
    """Return `n` valid noise inputs, and the largest range of a feature."""
    if threat.per_input:
        raise AdvgeomError(
            "Noise belongs to no input, so its mask and bounds must be the same for all inputs."
        )
    rows = threat.flatten(like)
    lower, upper = threat.lower, threat.upper
    if not threat.bounded:
        lower = lower.where(lower.isfinite(), rows.amin(0))
        upper = upper.where(upper.isfinite(), rows.amax(0))
    generator = torch.Generator().manual_seed(int(seed))
    if start == "uniform":
        draws = lower.lerp(upper, torch.rand(n, rows.shape[1], generator=generator).to(lower))
    else:
        donors = torch.randint(len(like), (n, rows.shape[1] // threat.channels), generator=generator)
        draws = rows.gather(0, donors.repeat(1, threat.channels).to(like.device))
    valid = replace(threat, may_fall=None, may_rise=None).nearest_valid(draws, torch.zeros_like(draws))
    return threat.unflatten(valid).to(like.dtype), float(threat.perturbation(lower, upper).max())
