"""The locally competitive algorithm in tensors: the definition, which runs on any device.

    u <- u + step (W x - (W W^T - I) a - u),    a = T(u),    E = |x - a W|^2 / 2 + cost(a)

(Rozell et al. 2008; the non-negative form is that of Paiton et al. 2020, equations 2 to 4.)
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from advgeom.core.errors import AdvgeomError
from advgeom.sparse.dictionaries import Dictionary, row_sum


class Rule(NamedTuple):
    """The threshold function T, and the cost that it minimises."""

    threshold: float
    signed: bool
    hard: bool

    def pull(self, u: Tensor) -> Tensor:
        """What is compared with the threshold."""
        return u.abs() if self.signed else u

    def code(self, u: Tensor) -> Tensor:
        if self.hard:
            return torch.where(self.pull(u) > self.threshold, u, 0)
        return functional.softshrink(u, self.threshold) if self.signed else (u - self.threshold).relu_()

    def cost(self, code: Tensor) -> Tensor:
        if self.hard:
            return row_sum((code != 0).to(code.dtype)) * (self.threshold**2 / 2)
        return row_sum(code.abs()) * self.threshold


class Schedule(NamedTuple):
    """A run of Euler steps. It is `watched` if its step is too long to be sure that the energy falls."""

    rule: Rule
    steps: int
    step: float
    watched: bool


class Run(NamedTuple):
    """The end of a run. `pull_back(dictionary, schedule, slopes, shape, *kept)` is the input's gradient."""

    code: Tensor
    energies: Tensor | None  # (n, steps + 1)
    kept: tuple[Tensor, ...]
    pull_back: Callable[..., Tensor]


def evolve(
    dictionary: Dictionary, schedule: Schedule, x: Tensor, start: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """The potentials, the code and (if watched) the energy, at the start and after each step."""
    rule, steps, step, watched = schedule
    drive, inhibit = dictionary.analyse(x), dictionary.inhibition(x.shape[1:], len(x) * steps)
    u, power = torch.zeros_like(drive) if start is None else start, row_sum(x.square()) / 2
    for t in range(steps + 1):
        code, energy = rule.code(u), None
        if watched or t < steps:
            pull = drive - inhibit(code)
        if watched:
            energy = power - row_sum(code * (drive + pull)) / 2 + rule.cost(code)
        yield u, code, energy
        if t < steps:
            u = torch.lerp(u, pull + code, step)


def run(dictionary: Dictionary, schedule: Schedule, x: Tensor, keep: bool) -> Run:
    """With `keep`, remember one bit per neuron and step: all that the input's gradient depends on."""
    energies: list[Tensor] = []
    masks: list[Tensor] = []
    for t, (_, code, energy) in enumerate(evolve(dictionary, schedule, x)):
        if energy is not None:
            energies.append(energy)
        if keep and t % 8:
            masks[-1].add_(code != 0, alpha=1 << t % 8)
        elif keep:
            masks.append((code != 0).to(torch.uint8))
    return Run(code, torch.stack(energies, 1) if energies else None, tuple(masks), pull_back)


def follow(
    dictionary: Dictionary, schedule: Schedule, x: Tensor, start: Tensor | None, record: bool
) -> tuple[Tensor, list[Tensor]]:
    """The last potentials of a checked run and, with `record`, the courses of potentials and energy."""
    potentials: list[Tensor] = []
    energies: list[Tensor] = []
    for u, _, energy in evolve(dictionary, schedule._replace(watched=schedule.watched or record), x, start):
        potentials += [u] if record else []
        energies += [] if energy is None else [energy]
    courses = [torch.stack(course, 1) for course in (potentials, energies) if course]
    require_settling(dictionary, schedule, u, courses[-1] if courses else None)
    return u, courses if record else []


def pull_back(
    dictionary: Dictionary, schedule: Schedule, slopes: Tensor, shape: torch.Size, *masks: Tensor
) -> Tensor:
    """The steps' adjoint: g <- g + step (active (g - G g) - g), whose sum is the drive's gradient."""

    def active(t: int, values: Tensor) -> Tensor:
        return values * (masks[t // 8] & 1 << t % 8).bool()

    inhibit = dictionary.inhibition(shape, len(slopes) * schedule.steps)
    adjoint = active(schedule.steps, slopes)
    summed = adjoint.clone()
    for t in range(schedule.steps - 1, 0, -1):
        summed += adjoint.lerp_(active(t, adjoint - inhibit(adjoint)), schedule.step)
    return dictionary.synthesise(summed * schedule.step, shape)


def holds(condition: Tensor) -> bool:
    """Whether it is true everywhere, also under `torch.func.vmap`."""
    return bool(torch.func.debug_unwrap(condition.all()).all())


def require_settling(
    dictionary: Dictionary, schedule: Schedule, code: Tensor, energies: Tensor | None
) -> None:
    """Refuse a run that overflows, whose energy still rises in its second half, or that never recovers.

    A hard threshold makes the energy jump at any step size, so it is allowed larger rises.
    """
    fine = (code if energies is None else energies[:, -1]).sum().isfinite()
    if schedule.watched and energies is not None:
        first, rises = energies[:, 0], energies.diff()
        slack = (0.1 if schedule.rule.hard else 1e-4) * first
        if not holds(rises.amax(1) <= slack):
            stuck = (energies.amax(1) > first + slack) & (energies[:, -1] > first - slack)
            fine = fine & (rises[:, schedule.steps // 2 :].amax(1) <= slack) & ~stuck
    if holds(fine):
        return
    if not schedule.watched:
        raise AdvgeomError(f"The LCA's values overflow {code.dtype}. Scale the inputs or the weights down.")
    raise AdvgeomError(
        f"The LCA diverges or oscillates with step_size={schedule.step:g}. Pass a step_size of at most "
        f"{dictionary.stable_step:.3g}, or None for one that is always stable."
    )
