"""The step behind `Minimal`: linearise the margin, shrink the perturbation, and return to the plane.

Derivation
----------
Let m(d) be the margin at the input plus d, so that the goal is met where m(d) > 0. The problem is

    minimise |d|   subject to   m(d) >= 0  and  low <= d <= high.

At the current perturbation d_k, with a gradient g, the margin is nearly m(d_k) + g.(d - d_k). The constraint
then becomes the half-space g.d >= b, where b = g.d_k - m(d_k). One step is a proximal step on the norm that
stays in this half-space and the box. In L2, with a step length that gives up the share r (the *rate*) of d_k,

    d_{k+1} = argmin |d - (1 - r) d_k|^2   subject to   g.d >= b  and  low <= d <= high.

The Lagrangian separates over features, so with a multiplier t >= 0 the solution is

    d(t) = clip((1 - r) d_k + t g, low, high).

Since g.d(t) rises with t, the right t is the first at which g.d(t) = b, which `crossing.cross` finds. At a
fixed point, r d = t g on the free features and m(d) = 0. Those are the problem's own optimality conditions.
From d = 0 with r = 1, one step solves a linear model exactly. The other norms change only the path d(t):

- L1: d(t) = clip(soft(d_k + t g, s)), since the proximal operator of L1 is the soft threshold, with s ~ r.
- Linf: d(t) = clip(t u), where u is d_k / |d_k| moved by r toward sign(g) and clipped to [-1, 1].
- L0: L1 in units that favour the pixels in use, which is reweighted L1 (Candès, Wakin and Boyd 2008).

The rate falls from 1 to 0 over a run. Early steps then jump between linear pieces, and late ones settle on
the kinks between them, where the optimum of a ReLU network lies.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from advgeom.attacks.crossing import cross
from advgeom.attacks.method import Method, State
from advgeom.attacks.smoothing import TRUE_GRADIENT, Smoothing
from advgeom.attacks.task import Evaluation, Task
from advgeom.core.synchronisation import may_have_any

AIM = 2  # times the margin tolerance: where the plane is put, so that a converged point is a candidate
GRADIENT_MEMORY = 0.5  # the weight of earlier gradients; averaging finds the direction along a kink
REACH = 2  # the furthest move along the gradient, in lengths of the perturbation, where the plane is far
FIRST_REACH = 1e3  # the same for the first step, in distances to the plane, which the box may lengthen
# Steps scale with the perturbation, so it must not vanish.
COLLAPSE = 0.25  # a step that would leave less than this share of its length ...
COLLAPSE_STEP = 0.7  # ... leaves this share instead
SETTLED = 0.01  # times the rate: a relative move below this ends the row's run
LINEAR = 1e-5  # a relative change of the gradient below which the margin counts as linear
VERTEX_RATE = 0.5  # above this rate, a linear margin in L1 or L0 goes straight for its vertex ...
VERTEX_BOLDNESS = 1000  # ... with a threshold this much larger
THRESHOLD = 1.5  # the soft threshold at a rate of 1, in sizes of a typical entry
L0_FIRST_THRESHOLD = 10  # times that of L1, since the first step in L0 should saturate few pixels
L0_FAVOUR = 10  # how much cheaper a pixel in full use has become by the end of the run
# No line search can stretch a saturated pixel, so L0 aims past the plane by this share of the clean margin.
L0_OVERSHOOT = 0.02
LINF_LEAST = 0.5  # the share of its size below which one lucky margin cannot shrink an Linf perturbation
LINF_SIGN_RATE = 0.6  # below this rate, a targeted attack weighs features, as signs settle off the optimum
CAUTIOUS_STEP = 0.1  # times the rate: how far a cautious step moves the plane, as a share of its distance ...
CAUTIOUS_GROWTH = 0.3  # ... and how far before there is any success
# A feature may have no gradient until it passes a threshold that smoothing cannot see. The larger the share
# of such flat features, the more noise a smoothed run takes its early gradients under.
FLAT_SLOPE = 0.01  # of the mean slope: a feature below this is flat
USUAL_FLAT_SHARE = 0.05  # which any network has by chance, and which calls for no noise
FLAT_NOISE = 0.4  # the noise if all features are flat, in sizes of the perturbation's largest entry
FLAT_CAUTION = 0.6  # how much the soft threshold then falls, as a feature cut back past its own would be lost
NOISY_RATE = 0.1  # all noise stops below this rate, so that the last steps can settle
LARGEST_OFFSET = 1e15  # keeps squares finite in single precision


class Phase(NamedTuple):
    """The settings of one step.

    Attributes
    ----------
    rate
        The share of the perturbation that the step gives up.
    smoothing
        How much the backward pass is smoothed.
    noise
        The noise under which the gradient is taken at a rate of 1, in sizes of the perturbation's largest
        entry. It falls with the root of the rate.
    memory
        The weight of earlier gradients in the step's direction.
    """

    rate: float
    smoothing: Smoothing = TRUE_GRADIENT
    noise: float = 0
    memory: float = GRADIENT_MEMORY


@dataclass(frozen=True)
class Linearised(Method):
    """Proximal steps on the norm, subject to the linearised margin and the box, one for each phase.

    The state's `estimate` is the size that the perturbation would have on the boundary. With `cautious`,
    the margin's value is not trusted: the plane moves a set share outwards after a failure and inwards after
    a success, as in DDN (Rony et al. 2019).
    """

    norm: float
    phases: tuple[Phase, ...]
    cautious: bool = False

    def start(self, task: Task) -> State:
        """Take the first step, from the clean input."""
        zero = torch.zeros_like(task.clean)
        now = task.evaluate(zero, gradient=True, smoothing=self.phases[0].smoothing)
        needed = AIM * task.tolerance - now.value
        perturbation = self._move(task, zero, now.gradient, needed, None)
        estimate = self._estimate(task, perturbation, now.gradient, needed)
        slopes = now.gradient.abs()
        flat = (slopes <= FLAT_SLOPE * slopes.mean(1, keepdim=True)).mean(1, dtype=zero.dtype)
        flat = (flat - USUAL_FLAT_SHARE).relu() * (self.phases[0].smoothing.temperature > 0)
        return State(
            perturbation=perturbation, gradient=now.gradient, estimate=estimate, gap=needed, flat=flat
        )

    def start_at(self, task: Task, perturbation: Tensor) -> State:
        """Return the state for going on from given perturbations."""
        gap = AIM * task.tolerance - task.clean_margin
        return State(
            perturbation=perturbation,
            gradient=torch.zeros_like(perturbation),
            estimate=torch.full_like(gap, math.inf),
            gap=gap,
            flat=torch.zeros_like(gap),
        )

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        phase = self.phases[index]
        old = state.perturbation
        now = task.evaluate(_with_noise(task, state, phase), gradient=True, smoothing=phase.smoothing)
        remembered = state.gradient.any(1, keepdim=True).to(old.dtype) if index == 0 else 1
        gradient = now.gradient.lerp(state.gradient, phase.memory * remembered)
        needed = self._plane(task, state, now, gradient, phase.rate)
        boldness = 1 - FLAT_CAUTION * state.flat
        if self.norm <= 1 and phase.rate > VERTEX_RATE:
            linear = vector_norm(now.gradient - gradient, dim=1) <= LINEAR * vector_norm(gradient, dim=1)
            boldness += VERTEX_BOLDNESS * (linear & state.gradient.any(1))
        new = self._move(task, old, gradient, needed, phase.rate, boldness)
        length = vector_norm(old, dim=1)
        collapsed = vector_norm(new, dim=1) < COLLAPSE * length
        if may_have_any(collapsed):
            new = (COLLAPSE_STEP * old).where(collapsed[:, None], new)
        state.perturbation = new
        state.gradient = gradient

        last = index + 1 == len(self.phases)
        settled = vector_norm(new - old, dim=1) <= SETTLED * phase.rate * length
        still_changing = phase.smoothing.temperature or (phase.noise and phase.rate > NOISY_RATE)
        if still_changing:
            settled &= length == 0
        if last or may_have_any(settled):
            state.estimate = self._estimate(task, new, gradient, needed)
        return last or (~gradient.any(1) if self.cautious else settled)

    def _plane(self, task: Task, state: State, now: Evaluation, gradient: Tensor, rate: float) -> Tensor:
        """Return b, such that the next perturbation d should have gradient . d >= b."""
        if self.cautious:
            radial = vecdot(gradient, state.perturbation)
            share = torch.where(task.found, CAUTIOUS_STEP * rate, CAUTIOUS_GROWTH)
            needed = radial + radial.abs() * share.where(~now.met, -share)
        else:
            needed = vecdot(gradient, now.perturbation) + AIM * task.tolerance - now.value
        return needed + L0_OVERSHOOT * state.gap if self.norm == 0 else needed

    def _estimate(self, task: Task, perturbation: Tensor, gradient: Tensor, needed: Tensor) -> Tensor:
        if self.norm:
            size = task.threat.distance(perturbation)
        else:  # a smooth version of the count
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
        """Return the next perturbation, on the plane if that is in reach. The first step has no rate."""
        box, units = task.box, None
        if self.norm == 0:  # in these units the weighted norm is plain L1
            room = _room(task, perturbation.where(perturbation != 0, gradient))
            favour = 1 + L0_FAVOUR * (1 - (rate or 1)) * _usage(task, perturbation, room)
            units = (room.view(len(task), task.threat.channels, -1) * favour).flatten(1)
            perturbation, gradient = perturbation / units, gradient * units
            box = (box[0] / units, box[1] / units)
        steepness = vector_norm(gradient, dim=1).clamp_min(torch.finfo(gradient.dtype).tiny)
        normal = gradient / steepness[:, None]
        offset = (needed / steepness).nan_to_num(0, 0, 0).clamp(-LARGEST_OFFSET, LARGEST_OFFSET)
        size = task.threat.distance(perturbation, math.inf if self.norm == math.inf else 2)
        furthest = FIRST_REACH * offset.abs() if rate is None else REACH * size
        base, direction, threshold = perturbation, normal, torch.zeros_like(offset)
        if self.norm == 2:
            base = perturbation * (1 - (rate or 1))
        elif self.norm == math.inf:
            direction = _linf_direction(task, perturbation / size[:, None], normal, rate)
            base = direction * (LINF_LEAST * size[:, None])
        else:
            peak = normal.abs().amax(1)
            if rate is None:
                threshold = offset.abs() * peak * (1 if self.norm else L0_FIRST_THRESHOLD)
            else:
                typical_entry = size**2 / perturbation.abs().sum(1)
                threshold = (THRESHOLD * rate * boldness * typical_entry).nan_to_num(0)
            furthest = furthest + ((1 + REACH) * threshold / peak).nan_to_num(0, 0)
        moved = cross(base, direction, threshold, normal, offset, box, furthest)
        return moved if units is None else moved * units


def _with_noise(task: Task, state: State, phase: Phase) -> Tensor:
    """Return the point at which the gradient is taken."""
    perturbation = state.perturbation
    if phase.rate <= NOISY_RATE or not (phase.noise or may_have_any(state.flat)):
        return perturbation
    noise = math.sqrt(phase.rate) * (FLAT_NOISE * state.flat).clamp_min(phase.noise)
    spread = noise[:, None] * perturbation.abs().amax(1, keepdim=True)
    return perturbation.addcmul(spread, task.normal(perturbation.shape[1], draw=round(phase.rate * 1e6)))


def _linf_direction(task: Task, old: Tensor, normal: Tensor, rate: float | None) -> Tensor:
    if rate is None:
        return normal.sign()
    pull = normal.sign()
    if task.goal.targeted and rate < LINF_SIGN_RATE:
        pull = (normal / normal.abs().mean(1, keepdim=True)).nan_to_num_(0)
    return old.nan_to_num_(0).add_(pull, alpha=rate).clamp_(-1, 1)


def _room(task: Task, side: Tensor) -> Tensor:
    """Return how far each feature can move toward the sign of `side`, but never quite zero."""
    low, high = task.finite_box
    return torch.where(side > 0, high, -low).maximum(1e-6 * (high - low)).clamp_min(1e-20)


def _usage(task: Task, perturbation: Tensor, room: Tensor) -> Tensor:
    """Return the share of its room that each pixel uses, as (rows, 1, pixels)."""
    return (perturbation.abs() / room).view(len(task), task.threat.channels, -1).amax(1, keepdim=True)
