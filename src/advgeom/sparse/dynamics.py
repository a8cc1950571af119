"""The locally competitive algorithm in tensors: the definition, which runs on any device.

    u <- u + step (W x - (W W^T - I) a - u),    a = T(u),    E = |x - a W|^2 / 2 + cost(a)

x is the input, W the dictionary, u the membrane potentials, a the code, T the threshold and E the energy.
(Rozell et al. 2008; the non-negative form is that of Paiton et al. 2020, equations 2 to 4.)
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.sparse.dictionaries import Dictionary, row_sum
from advgeom.sparse.thresholds import Rule

SOFT_RISE = 1e-4  # of the first energy; a smaller rise is taken for rounding
HARD_RISE = 0.1  # the same for a hard threshold, which makes the energy jump at any step size
STEPS_PER_MASK = 8  # one byte records whether a neuron was active in this many steps


class Schedule(NamedTuple):
    """A run of Euler steps. It is `monitored` if its step is too long to be sure that the energy falls."""

    rule: Rule
    steps: int
    step: float
    monitored: bool


class Run(NamedTuple):
    """The end of a run.

    Attributes
    ----------
    code
        The last code.
    energies
        The energy at the start and after each step, as (n, steps + 1), if it was computed.
    saved
        What the backward pass needs.
    input_gradient
        The backward pass, which takes the arguments of this module's `input_gradient`, and `saved` last.
    both_gradients
        The same for the gradients of the input and the weights, which takes the input in place of its shape.
        It is None where autograd has to find them.
    """

    code: Tensor
    energies: Tensor | None
    saved: tuple[Tensor, ...]
    input_gradient: Callable[..., Tensor]
    both_gradients: Callable[..., tuple[Tensor, Tensor]] | None = None


def euler_steps(
    dictionary: Dictionary, schedule: Schedule, x: Tensor, start: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Yield the potentials, the code and, if monitored, the energy, at the start and after each step."""
    rule, steps, step, monitored = schedule
    drive = dictionary.analyse(x)
    inhibit = dictionary.inhibition(x.shape[1:], len(x) * steps)
    u = torch.zeros_like(drive) if start is None else start
    silent_energy = row_sum(x.square()) / 2
    for t in range(steps + 1):
        code = rule.code(u)
        energy = None
        if monitored or t < steps:
            residual_drive = drive - inhibit(code)
        if monitored:
            energy = silent_energy - row_sum(code * (drive + residual_drive)) / 2 + rule.cost(code)
        yield u, code, energy
        if t < steps:
            u = torch.lerp(u, residual_drive + code, step)


def run(dictionary: Dictionary, schedule: Schedule, x: Tensor, for_backward: bool) -> Run:
    """Run the steps. For a backward pass, record which neurons were active in each, as bit masks."""
    energies: list[Tensor] = []
    masks: list[Tensor] = []
    for t, (_, code, energy) in enumerate(euler_steps(dictionary, schedule, x)):
        if energy is not None:
            energies.append(energy)
        if for_backward and t % STEPS_PER_MASK:
            masks[-1].add_(code != 0, alpha=1 << t % STEPS_PER_MASK)
        elif for_backward:
            masks.append((code != 0).to(torch.uint8))
    return Run(code, torch.stack(energies, 1) if energies else None, tuple(masks), input_gradient)


def run_under_autograd(
    dictionary: Dictionary, schedule: Schedule, x: Tensor, start: Tensor | None, record: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the last potentials of a checked run and, with `record`, all potentials and energies."""
    potentials: list[Tensor] = []
    energies: list[Tensor] = []
    with_energy = schedule._replace(monitored=schedule.monitored or record)
    for u, _, energy in euler_steps(dictionary, with_energy, x, start):
        if record:
            potentials.append(u)
        if energy is not None:
            energies.append(energy)
    courses = [torch.stack(course, 1) for course in (potentials, energies) if course]
    require_settling(dictionary, schedule, u, courses[-1] if courses else None)
    return u, courses if record else []


def input_gradient(
    dictionary: Dictionary, schedule: Schedule, code_gradient: Tensor, shape: torch.Size, *masks: Tensor
) -> Tensor:
    """Carry the code's gradient back to an input of this shape, through the adjoint of the steps.

    The adjoint runs g <- g + step (active (g - G g) - g) backwards in time. The sum of step g over all
    steps is the gradient with respect to W x.
    """

    def active(t: int, values: Tensor) -> Tensor:
        return values * (masks[t // STEPS_PER_MASK] & 1 << t % STEPS_PER_MASK).bool()

    inhibit = dictionary.inhibition(shape, len(code_gradient) * schedule.steps)
    adjoint = active(schedule.steps, code_gradient)
    summed = adjoint.clone()
    for t in range(schedule.steps - 1, 0, -1):
        summed += adjoint.lerp_(active(t, adjoint - inhibit(adjoint)), schedule.step)
    return dictionary.synthesise(summed * schedule.step, shape)


def all_true(condition: Tensor) -> bool:
    """Say whether a condition is true everywhere. Unlike `all`, this works under `torch.func.vmap`."""
    return bool(torch.func.debug_unwrap(condition.all()).all())


def require_settling(
    dictionary: Dictionary, schedule: Schedule, code: Tensor, energies: Tensor | None
) -> None:
    """Refuse a run that overflows, whose energy still rises in its second half, or that never recovers."""
    fine = (code if energies is None else energies[:, -1]).sum().isfinite()
    if schedule.monitored and energies is not None:
        first = energies[:, 0]
        rises = energies.diff()
        tolerance = (HARD_RISE if schedule.rule.hard else SOFT_RISE) * first
        if not all_true(rises.amax(1) <= tolerance):
            stuck = (energies.amax(1) > first + tolerance) & (energies[:, -1] > first - tolerance)
            fine = fine & (rises[:, schedule.steps // 2 :].amax(1) <= tolerance) & ~stuck
    if all_true(fine):
        return
    if not schedule.monitored:
        raise AdvgeomError(f"The LCA's values overflow {code.dtype}. Scale the inputs or the weights down.")
    raise AdvgeomError(
        f"The LCA diverges or oscillates with step_size={schedule.step:g}. Pass a step_size of at most "
        f"{dictionary.stable_step:.3g}, or None for one that is always stable."
    )
