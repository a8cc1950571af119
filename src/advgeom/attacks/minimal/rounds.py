"""The kinds of round that `Minimal` is made of."""

import math
from dataclasses import dataclass, replace
from itertools import chain, repeat

import torch
from torch import Tensor

from advgeom.attacks.crossing import shrink
from advgeom.attacks.gradient_error import unexplained_share
from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import iterate
from advgeom.attacks.minimal.exploration import Exploration
from advgeom.attacks.minimal.linearised import GRADIENT_MEMORY, Linearised, Phase
from advgeom.attacks.minimal.pruning import Pruning
from advgeom.attacks.minimal.swap import Swap
from advgeom.attacks.smoothing import TRUE_GRADIENT, Smoothing
from advgeom.attacks.square import ShrinkingSquare
from advgeom.attacks.task import Task

LEAST_RATE = 0.001
SMOOTHED_SHARE = 0.8  # of a run; the rest follows the true gradient
LAST_SMOOTHING = 0.015  # where the annealing ends, since less makes no difference
LEAST_FALL = 0.04  # a run that starts with little smoothing still lowers it to this share
L0_STAGE_STEPS = 6  # the most for one stage of a race in L0
LEAST_PRUNING = 12  # steps, in which `Pruning` usually finds its first candidate
GROWTHS = 8  # of a line search after a round, which starts near the boundary
RACE_TOLERANCE = 0.003  # of the line search after a race, whose winner is refined later
TARGETED_LENGTH = 8  # a targeted optimum often lies where several classes meet, which takes longer to settle
STRETCH = 0.02  # the end of the path on which jumps are looked for; on a longer one, kinks look like jumps
UNEXPLAINED = 0.3  # the share of the margin's change that marks a jump; kinks leave less


@dataclass(frozen=True, kw_only=True)
class Annealing:
    """The settings at the start of a run, which `Phase` and `Smoothing` define. All but `memory` fade."""

    rate: float = 1
    smoothing: float = 0
    smoothed_share: float = SMOOTHED_SHARE
    jitter: float = 0
    noise: float = 0
    memory: float = GRADIENT_MEMORY

    def phases(self, steps: int) -> tuple[Phase, ...]:
        """Let the rate and the jitter fall along a cosine, and the temperature geometrically."""
        phases = []
        for step in range(steps):
            progress = (step + 0.5) / steps
            share = LEAST_RATE + (1 - 2 * LEAST_RATE) * (1 + math.cos(math.pi * progress)) / 2
            smoothing = TRUE_GRADIENT
            if self.smoothing and progress < self.smoothed_share:
                whole_fall = min(LAST_SMOOTHING / self.smoothing, LEAST_FALL)
                fall = whole_fall ** (step / steps / self.smoothed_share)
                smoothing = Smoothing(self.smoothing * fall, self.jitter * share)
            phases.append(Phase(self.rate * share, smoothing, self.noise, self.memory))
        return tuple(phases)


@dataclass(frozen=True, kw_only=True)
class Race(Annealing):
    """An independent start, in which several lanes compete and the nearest is refined.

    Attributes
    ----------
    classes, copies
        The lanes of an input: its nearest classes so far, each that many times under other noise.
    stages
        For each stage, how many lanes stay in the race and how many steps they take.
    behind
        For the first stages, the largest ratio of a staying lane's estimate to the leader's.
    swaps
        For L0, the steps of `Swap` afterwards.
    tolerance
        That of the line search at the end.
    """

    classes: int
    copies: int = 1
    stages: tuple[tuple[int, int], ...]
    behind: tuple[float, ...] = ()
    swaps: int = 0
    tolerance: float = RACE_TOLERANCE

    def run(self, task: Task, classes: Tensor) -> Tensor:
        """Race toward `classes`, of shape (rows, classes), and return the distance estimated for each."""
        lanes = classes.repeat_interleave(self.copies, 1)
        n, width = lanes.shape
        places = torch.arange(n * width, device=lanes.device)
        racing = task.repeat(width).aim(lanes.flatten()).fork(places % width)
        stages, annealing = self.stages, self
        if task.threat.norm == 0:  # `Swap` does most of the work there, and noise would blur the pixels
            stages = tuple((stay, min(steps, L0_STAGE_STEPS)) for stay, steps in stages)
            annealing = replace(self, noise=0)
        phases = annealing.phases(sum(steps for _, steps in stages))
        state = Linearised(task.threat.norm, phases).start(racing)
        estimates = state.estimate.nan_to_num(math.inf, math.inf)
        for (stay, steps), behind in zip(stages, chain(self.behind, repeat(math.inf)), strict=False):
            kept = _leaders(estimates.view(n, width), places, stay, behind)
            racing, state, places = racing[kept], state[kept], places[kept]
            state = iterate(Linearised(task.threat.norm, phases[:steps]), racing, state)
            estimates[places] = state.estimate.nan_to_num(math.inf, math.inf)
            phases = phases[steps:]
        finish(task, state.perturbation, self.swaps, self.smoothing, tolerance=self.tolerance)
        return estimates.view(n, -1, self.copies).amin(2)


@dataclass(frozen=True, kw_only=True)
class Refinement(Annealing):
    """A run that goes on from the best candidate, and so is no independent start. In L0 it is only `Swap`."""

    steps: int
    swaps: int = 0
    swap_smoothing: float = 0

    def run(self, task: Task) -> None:
        """Refine each row's candidate."""
        task = task[task.found]
        if not len(task):
            return
        if task.threat.norm == 0:
            finish(task, task.best, self.swaps, self.swap_smoothing)
            return
        steps = self.steps * (TARGETED_LENGTH if task.goal.targeted else 1)
        method = Linearised(task.threat.norm, self.phases(steps))
        finish(task, iterate(method, task, method.start_at(task, task.best)).perturbation)


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """For rows where the linear picture fails: steps steered by success alone, and a gradient-free search."""

    steps: int
    queries: int

    def run(self, task: Task) -> None:
        """Improve the rows whose margin jumps on the way to their candidate, or has no gradient there."""
        if not len(task := task[task.found]):
            return
        jumps, flat = _inspect_path(task)
        if flat.any():
            ShrinkingSquare(task.threat.norm, self.queries).run(task[flat])
        if (jumps | flat).any():
            task = task[jumps | flat]
            method = Linearised(task.threat.norm, Annealing().phases(self.steps), cautious=True)
            iterate(method, task, method.start_at(task, task.best))
            finish(task, task.best, self.steps)


Round = Race | Refinement | Recovery | Exploration


def finish(
    task: Task, perturbation: Tensor, swaps: int = 0, smoothing: float = 0, tolerance: float = 1e-4
) -> None:
    """Turn the end of a run into a candidate: by a line search, and in L0 by removing pixels."""
    if task.threat.norm == math.inf:  # rounding a large feature must not set the size of a small perturbation
        rounding = torch.finfo(task.clean.dtype).eps * task.clean.abs()
        perturbation = shrink(perturbation, rounding.where(rounding > tolerance * perturbation.abs(), 0))
    if task.threat.norm != 0:
        search_line(task, perturbation, growths=GROWTHS, tolerance=tolerance)
        return
    if Pruning.suits(task):
        pruning, swaps = Pruning(max(LEAST_PRUNING, swaps // 2)), max(1, swaps // 4)
        iterate(pruning, task, pruning.start_from(task, perturbation))
        perturbation = task.best.where(task.found[:, None], perturbation)
    swap = Swap(swaps, smoothing)
    iterate(swap, task, swap.start_from(task, perturbation))


def _leaders(estimates: Tensor, places: Tensor, stay: int, behind: float) -> Tensor:
    """Choose among the running lanes, which have these places in the flattened (rows, lanes) estimates."""
    running = (
        torch.full_like(estimates, math.nan).flatten().index_copy_(0, places, estimates.flatten()[places])
    )
    nearest, order = running.view_as(estimates).sort(dim=1, stable=True)  # NaN sorts last
    close = ~(nearest[:, :stay] > behind * nearest[:, :1])
    staying = torch.zeros_like(order, dtype=torch.bool).scatter_(1, order[:, :stay], close)
    return staying.flatten()[places].nonzero()[:, 0]


def _inspect_path(task: Task) -> tuple[Tensor, Tensor]:
    """Mark the rows whose gradient does not explain the margin along their candidate, and those with none."""
    best = task.best
    passes = [task.evaluate(share * best, gradient=True) for share in (1 - STRETCH, 1 - STRETCH / 2, 1)]
    slopes = [STRETCH * (one.gradient * best).sum(1) for one in passes]
    jumps = unexplained_share([one.value for one in passes], slopes) > UNEXPLAINED
    # L0 has no use for cautious steps, and a stochastic margin always seems to jump.
    return jumps & (task.threat.norm != 0 and task.search.draws == 1), ~passes[-1].gradient.any(1)
