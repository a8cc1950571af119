"""The step behind `Minimal`: linearise the margin, shrink the perturbation, and return to the plane."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from advgeom.attacks.crossing import cross
from advgeom.attacks.method import Method, State
from advgeom.attacks.task import Task
from advgeom.core.synchronisation import may_have_any


@dataclass(frozen=True)
class Linearised(Method):
    """A proximal step on the norm, subject to the linearised margin and the box.

    Each step gives up the share `rate` of the current perturbation (in L1, by a soft threshold) and moves
    along the averaged gradient exactly as far as the linearised margin demands. From zero, that
    solves the linear problem. L0 is L1 with weights that favour the pixels in use. `estimate` is
    the size that the perturbation would have on the boundary.

    Adversarial training often leaves features with no gradient until they pass a threshold. The
    larger the share of such `blind` features, the more noise the early gradients are taken under.

    With `cautious`, the margin's value is not trusted: the plane moves a set share outwards after a
    failure and inwards after a success, as in DDN (Rony et al. 2019).
    """

    norm: float
    rates: tuple[float, ...] = ()
    cautious: bool = False

    def start(self, task: Task) -> State:
        """The first step, from the clean input."""
        zero = torch.zeros_like(task.clean)
        now = task.evaluate(zero, gradient=True)
        gap, slopes = 2 * task.tolerance - now.value, now.gradient.abs()
        perturbation = self._move(task, zero, now.gradient, gap, None)
        flat = (slopes <= 0.01 * slopes.mean(1, keepdim=True)).mean(1, keepdim=True, dtype=zero.dtype)
        estimate = self._estimate(task, perturbation, now.gradient, gap)
        return State(
            perturbation=perturbation,
            gradient=now.gradient,
            estimate=estimate,
            gap=gap,
            blind=(flat - 0.05).relu(),
        )

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        perturbation, rate = state.perturbation, self.rates[index]
        probe = perturbation
        if rate > 0.1 and not self.cautious and may_have_any(state.blind):
            spread = 0.4 * math.sqrt(rate) * state.blind * perturbation.abs().amax(1, keepdim=True)
            probe = perturbation.addcmul(spread, task.normal(perturbation.shape[1], round(rate * 1e6)))
        now = task.evaluate(probe, gradient=True)
        gradient = state.gradient = now.gradient.lerp(state.gradient, 0.5)
        if self.cautious:
            radial = vecdot(gradient, perturbation)
            needed = radial + radial.abs() * torch.where(now.met, -1, 1) * torch.where(
                task.found, 0.1 * rate, 0.3
            )
        else:
            needed = vecdot(gradient, now.perturbation) + 2 * task.tolerance - now.value
        if self.norm == 0:  # no later search can stretch a saturated pixel, so aim past the boundary
            needed += 0.02 * state.gap
        boldness = 1 - 0.6 * state.blind[:, 0]  # a feature cut back past its threshold would be lost
        if self.norm <= 1 and rate > 0.5:  # an unchanged gradient means a linear margin: go for the vertex
            boldness += 1000 * (
                vector_norm(now.gradient - gradient, dim=1) <= 1e-5 * vector_norm(gradient, dim=1)
            )
        moved, length = (
            self._move(task, perturbation, gradient, needed, rate, boldness),
            vector_norm(perturbation, dim=1),
        )
        collapsed = (
            vector_norm(moved, dim=1) < length / 4
        )  # steps scale with the perturbation, so it must not vanish
        state.perturbation = (
            (0.7 * perturbation).where(collapsed[:, None], moved) if may_have_any(collapsed) else moved
        )
        settled = vector_norm(state.perturbation - perturbation, dim=1) <= 0.01 * rate * length
        last = index + 1 == len(self.rates)
        if last or may_have_any(settled):
            state.estimate = self._estimate(task, state.perturbation, gradient, needed)
        return last or (~gradient.any(1) if self.cautious else settled)

    def _estimate(self, task: Task, perturbation: Tensor, gradient: Tensor, needed: Tensor) -> Tensor:
        if self.norm:
            size = task.threat.distance(perturbation, self.norm)
        else:  # a smooth stand-in for the count
            size = _usage(task, perturbation, _room(task, perturbation)).sqrt().sum((1, 2))
        reached = vecdot(gradient, perturbation)
        return (size * (needed / reached).clamp_min(1)).where(reached > 0, math.inf)

    def _move(
        self,
        task: Task,
        perturbation: Tensor,
        gradient: Tensor,
        needed: Tensor,
        rate: float | None,
        boldness: Tensor | int = 1,
    ) -> Tensor:
        """The next perturbation, with gradient . perturbation >= needed if that is in reach. The first has no rate."""
        box, units = task.box, None
        if self.norm == 0:  # in these units the weighted norm is plain L1
            room = _room(task, perturbation.where(perturbation != 0, gradient))
            favour = 1 + 10 * (1 - (rate or 1)) * _usage(task, perturbation, room)
            units = (room.view(len(task), task.threat.channels, -1) * favour).flatten(1)
            perturbation, gradient, box = (
                perturbation / units,
                gradient * units,
                (box[0] / units, box[1] / units),
            )

        steepness = vector_norm(gradient, dim=1).clamp_min(torch.finfo(perturbation.dtype).tiny)
        normal = gradient / steepness[:, None]
        offset = (needed / steepness).nan_to_num(0, 0, 0).clamp(-1e15, 1e15)
        base, direction, threshold = perturbation, normal, torch.zeros_like(offset)
        size = task.threat.distance(perturbation, math.inf if self.norm == math.inf else 2)
        furthest = 1e3 * offset.abs() if rate is None else 2 * size
        if self.norm == 2:
            base = perturbation * (1 - (rate or 1))
        elif self.norm == math.inf:
            direction = normal.sign()
            if rate is not None:
                if task.goal.targeted and rate < 0.6:  # between rival classes, signs settle off the optimum
                    direction = (normal / normal.abs().mean(1, keepdim=True)).nan_to_num_(0)
                direction = (
                    (perturbation / size[:, None]).nan_to_num_(0).add_(direction, alpha=rate).clamp_(-1, 1)
                )
            base = direction * (
                size[:, None] / 2
            )  # a lucky margin must not shrink the perturbation to nothing
        else:
            peak = normal.abs().amax(1)
            if rate is None:
                threshold = offset.abs() * peak * (1 if self.norm else 10)
            else:  # in units of a typical entry
                threshold = (1.5 * rate * boldness * size**2 / perturbation.abs().sum(1)).nan_to_num(0)
            furthest = furthest + (3 * threshold / peak).nan_to_num(0, 0)
        moved = cross(base, direction, threshold, normal, offset, box, furthest)
        return moved if units is None else moved * units


def _room(task: Task, side: Tensor) -> Tensor:
    """How far each feature can move towards the sign of `side`."""
    low, high = task.finite_box
    return torch.where(side > 0, high, -low).maximum(1e-6 * task.scale)


def _usage(task: Task, perturbation: Tensor, room: Tensor) -> Tensor:
    """(rows, 1, pixels): the share of its room that each pixel uses."""
    return (perturbation.abs() / room).view(len(task), task.threat.channels, -1).amax(1, keepdim=True)
