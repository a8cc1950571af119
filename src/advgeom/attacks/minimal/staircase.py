"""A minimal attack on a model whose first step quantises or thresholds each feature.

Behind such a staircase, a feature gains nothing until it crosses an edge, and nothing more until the next.
A straight-through gradient spreads the perturbation over all features and wastes most of it. This search
measures where each feature's edges lie, and treats their crossings as the items of a knapsack.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from advgeom.attacks.method import Method, State, iterate
from advgeom.attacks.minimal.linearised import GRADIENT_MEMORY, Phase
from advgeom.attacks.minimal.rounds import Annealing
from advgeom.attacks.task import Task
from advgeom.core.private_api import run_eagerly

WEIGHTED_LAYERS = (functional.linear, torch.conv1d, torch.conv2d, torch.conv3d, torch.matmul, Tensor.matmul)
EDGES = 4  # on each side of a feature; a staircase that needs more is fine enough for ordinary steps
BISECTIONS = 16  # locate an edge to 2e-5 of the feature's range
FLAT_STEP = 1e-4  # of the range: a move this small leaves nearly all features of a staircase as they were
COARSE = 0.25  # of the best candidate's largest entry: how far the edges must reach to be worth the search
ANNEALING = Annealing(smoothing=0.5, noise=0.3)
STEPS = 50
LOYALTY = 2  # how much an item in use is favoured by the last step, so that the choice settles
SHRINKING = 0.03  # of the items' gain: how much less is tried after a success
GROWTH = 3  # the most by which the items' gain may grow in one step, since the margin may be flat for a while


@dataclass(frozen=True)
class Staircase:
    """The edges of each row's features, as tensors of shape (rows, 2, EDGES, features): up, then down.

    Attributes
    ----------
    reach
        The size of the change that just crosses each edge, or infinity where there is none.
    jump
        What the crossing adds to the quantised feature, in the units of the input.
    """

    reach: Tensor
    jump: Tensor

    @staticmethod
    def measure(task: Task) -> "Staircase | None":
        """Find the edges, or return None if the first layer sees no staircase of each feature."""
        here = _first_layer_input(task, torch.zeros_like(task.clean))
        if here is None or not _is_staircase(task, here):
            return None
        low, high = task.finite_box
        slope = (_seen(task, high) - _seen(task, low)) / (high - low)
        sides = [_edges_toward(task, here, end, slope) for end in (high, low)]
        reach, jump = (torch.stack(parts, 1) for parts in zip(*sides, strict=True))
        return Staircase(reach, jump)

    def coarse(self, task: Task) -> Tensor:
        """Mark the rows whose edges reach far enough to make up an example."""
        return self.reach[:, :, -1].flatten(1).median(1).values >= COARSE * task.best.abs().amax(1)

    def search(self, task: Task, rows: Tensor) -> None:
        """Search on a task that holds these rows of the one that was measured."""
        zero = torch.zeros_like(task.clean)
        reach = self.reach[rows]
        unused = torch.zeros_like(reach, dtype=torch.bool)
        state = State(reach=reach, jump=self.jump[rows], used=unused, perturbation=zero, gradient=zero)
        iterate(_Knapsack(task.threat.norm, ANNEALING.phases(STEPS)), task, state)


@dataclass(frozen=True)
class _Knapsack(Method):
    """Each step takes the crossings of best gain per cost, until they meet the linearised margin."""

    norm: float
    phases: tuple[Phase, ...]

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        phase = self.phases[index]
        now = task.evaluate(state.perturbation, gradient=True, smoothing=phase.smoothing)
        state.gradient = now.gradient.lerp(state.gradient, GRADIENT_MEMORY if index else 0)
        gain = (state.gradient[:, None, None] * state.jump).flatten(1)
        used = state.used.flatten(1)
        present = (gain * used).sum(1)
        needed = present + 2 * task.tolerance - now.value - SHRINKING * phase.rate * present.abs() * now.met
        needed = needed.minimum(GROWTH * present.where(present > 0, math.inf))

        luck = (phase.noise * phase.rate * task.normal(task.clean.shape[1], index)).exp()
        worth = self._worth(gain.view_as(state.reach), state.reach) * luck[:, None, None]
        loyalty = LOYALTY * (1 - phase.rate) if self.norm < math.inf else 0
        worth = (worth.flatten(1) * (1 + loyalty * used)).nan_to_num(0)
        order = worth.argsort(dim=1, descending=True)
        gains = gain.gather(1, order)
        taken = (gains.cumsum(1) - gains < needed[:, None]) & (worth.gather(1, order) > 0)
        taken &= taken.cumprod(1).bool()
        chosen = torch.zeros_like(used).scatter_(1, order, taken).view_as(state.used)
        state.used = chosen.flip(2).cumsum(2).flip(2) > 0  # a far edge is reached only past the near ones
        up, down = state.reach.where(state.used, 0).amax(2).unbind(1)
        state.perturbation = up - down
        return index + 1 == len(self.phases)

    def _worth(self, gain: Tensor, reach: Tensor) -> Tensor:
        """Rank the crossings by gain per added cost. In Linf, any that helps is free once it is in reach."""
        if self.norm == math.inf:
            return (gain > 0) / reach
        cost = reach**self.norm
        return gain / cost.diff(dim=2, prepend=torch.zeros_like(cost[:, :, :1]))


def _edges_toward(task: Task, here: Tensor, end: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """Bisect all features at once for their next edges on the way to the perturbation `end`."""
    reaches, jumps = [], []
    near, at_end = torch.zeros_like(end), _seen(task, end)
    for _ in range(EDGES):
        far, exists = end, at_end != here
        for _ in range(BISECTIONS if exists.any() else 0):
            middle = (near + far) / 2
            crossed = _seen(task, middle) != here
            near, far = near.where(crossed, middle), middle.where(crossed, far)
        beyond = _seen(task, far)
        reaches.append(far.abs().where(exists, math.inf))
        jumps.append(((beyond - here) / slope).nan_to_num(0, 0, 0))
        near, here = far, beyond
    return torch.stack(reaches, 1), torch.stack(jumps, 1)


def _is_staircase(task: Task, here: Tensor) -> bool:
    """Say whether tiny moves mostly change nothing, and large moves change only the features that moved."""
    low, high = task.finite_box
    flat = (_seen(task, FLAT_STEP * (low + high)) == here).float().mean() > 0.5
    moved = task.uniform(task.clean.shape[1]) < 0.5
    return bool(flat and ((_seen(task, (low + high) * moved) == here) | moved).all())


def _seen(task: Task, perturbation: Tensor) -> Tensor:
    """Return `_first_layer_input`, or NaN if another branch of the model has hidden it."""
    seen = _first_layer_input(task, perturbation)
    return torch.full_like(task.clean, math.nan) if seen is None else seen


def _first_layer_input(task: Task, perturbation: Tensor) -> Tensor | None:
    """Run the model up to its first weighted layer. Return what that gets, if it has a value per feature."""
    x = task.threat.unflatten(task.threat.nearest_valid(task.clean, perturbation))
    with suppress(_Arrived), run_eagerly(), _StopAtWeights() as stop:
        task.search.classifier.at(task.source).run(x)
    if stop.input is None or stop.input.numel() != x.numel():
        return None
    return task.threat.flatten(stop.input.reshape(x.shape))


class _Arrived(BaseException):
    """Ends a pass early. A model's own `except Exception` lets it through."""


class _StopAtWeights(TorchFunctionMode):
    input: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and func in WEIGHTED_LAYERS:
            self.input = args[0]
            raise _Arrived
        return func(*args, **(kwargs or {}))
