"""The search for one input's largest provable radius, or for a verdict at a budget."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from advgeom.verification.branching import Proof, Work
from advgeom.verification.crown import Crown, OutOfRangeError
from advgeom.verification.graph import Graph
from advgeom.verification.reduced import reduce
from advgeom.verification.region import Region

Method = Literal["crown", "alpha-crown", "branch-and-bound"]
# Shows a perturbation to the judge, and returns the distance of the nearest example that is now known.
Judge = Callable[[Tensor], float]

PROBE = 1e-7  # the radius, relative to the input's size, at which the model is taken to be linear
CROWN_TRIALS = 8  # radii at most; four usually do
CROWN_TOLERANCE = 0.005  # the search ends once the radius is proven to within this share of its estimate
LONGEST_STEP = 16  # the factor by which one trial's radius may differ from the last
# CROWN may try this far past an example. A proof there would be unsound, so this lets that be noticed.
PAST_EXAMPLE = 1.02
GROWTH = {"alpha-crown": 1.2, "branch-and-bound": 1.35}  # of the first radius over CROWN's
NEAR_EXAMPLE = 0.985  # of an example's distance: the most that is tried, since the last bit costs the most
WORTHWHILE = 1.01  # no attempt is made for less than this gain in the radius
ATTEMPTS = {"alpha-crown": 2, "branch-and-bound": 12}
ATTEMPT_SHARE = 0.6  # of the remaining work, for one radius
TIGHTENING_ROUNDS = 6


class InputSearch:
    """Proofs around one input.

    Parameters
    ----------
    graph, x, label, norm
        The model, the flat input in float64, its class and the norm.
    bounds
        The least and greatest value of each feature.
    nearest
        The distance of the nearest known adversarial example.
    judge
        Gets the verifier's candidates for examples.

    Attributes
    ----------
    radius
        No adversarial example is nearer than this.
    """

    def __init__(
        self,
        graph: Graph,
        x: Tensor,
        label: int,
        norm: float,
        bounds: tuple[Tensor, Tensor],
        nearest: float,
        judge: Judge,
    ) -> None:
        self.graph = graph
        self.x = x
        self.label = label
        self.norm = norm
        self.box = bounds[0] - x, bounds[1] - x
        self.nearest = nearest
        self.judge = judge
        self.radius = 0.0
        furthest = torch.linalg.vector_norm(torch.maximum(-self.box[0], self.box[1]), norm)
        self.reach = 1.001 * float(furthest)  # a ball of this radius holds every valid input

    def decide(self, budget: float, method: Method, work: Work) -> None:
        """Try to prove the budget, or to find an example within it."""
        if self.nearest <= budget:
            self._crown(self.nearest * PAST_EXAMPLE)
        elif (crown := self._crown(budget)) is not None and method != "crown":
            self._attempt(crown, method, work)

    def maximise(self, method: Method, work: Work) -> None:
        """Prove as large a radius as the method and the work allow."""
        self._maximise_by_crown()
        if method == "crown":
            return
        growth = GROWTH[method]
        failed = math.inf
        for _ in range(ATTEMPTS[method]):
            top = min(self.nearest * NEAR_EXAMPLE, self.reach)
            radius = min(growth * self.radius, top, (self.radius + failed) / 2)
            if (
                work.left <= 0
                or not radius > WORTHWHILE * self.radius
                or (crown := self._crown(radius)) is None
            ):
                return
            allowed = ATTEMPT_SHARE * work.left
            share = Work(allowed - crown.work)
            self._attempt(crown, method, share)
            work.left -= allowed - share.left
            if self.radius < radius:
                failed = radius
            else:  # the cost grows steeply with the radius, so a costly proof is followed by a short step
                growth = 1 + (GROWTH[method] - 1) * max(0.1, share.left / allowed) ** 4

    def _crown(self, radius: float) -> Crown | None:
        """Bound the margins within a radius, and note what that proves."""
        try:
            crown = Crown(self.graph, self.x, self.label, Region.of(self.norm, radius, *self.box))
        except OutOfRangeError:
            return None
        self._note(float(crown.radii.min()))
        return crown

    def _note(self, radius: float) -> None:
        if radius > self.radius:
            self.radius = math.inf if radius >= self.reach else radius

    def _maximise_by_crown(self) -> None:
        """Find where CROWN's bound on the margin reaches zero.

        The share of the clean margin that the bound loses is nearly a power of the radius, so secants between
        logarithms need far fewer trials than bisection.
        """
        probe = self._crown(PROBE * (float(self.x.abs().max()) or 1))
        if probe is None or not (probe.margins > 0).all():
            return
        failed = math.inf
        top = min(self.nearest * PAST_EXAMPLE, self.reach)
        radius = min(0.7 * float((probe.margins / probe.rates).min()), top, probe.region.radius / PROBE**2)
        last = None
        for _ in range(CROWN_TRIALS):
            crown = self._crown(radius)
            lost = math.inf if crown is None else float((1 - crown.margins / probe.margins).max())
            lost = min(max(lost, 1e-6), 1e6)
            failed = failed if lost < 1 else radius
            power = 1.5 if last is None else math.log(lost / last[1]) / math.log(radius / last[0])
            last = radius, lost
            estimate = radius * min(max(lost ** (-1 / max(power, 0.5)), 1 / LONGEST_STEP), LONGEST_STEP)
            if self.radius >= (1 - CROWN_TOLERANCE) * min(failed, top):
                return
            if abs(self.radius / estimate - 1) < CROWN_TOLERANCE:
                return
            radius = min(estimate, top) if self.radius < estimate < failed else (self.radius + failed) / 2
            if radius in (last[0], math.inf):
                return

    def _attempt(self, crown: Crown, method: Method, work: Work) -> None:
        """Prove the margins that CROWN has left open: together by optimised slopes, and then one by one."""
        radius = crown.region.radius
        margins = (crown.radii < radius).nonzero()[:, 0]
        network = reduce(crown, margins) if len(margins) else None
        if network is None:
            return

        def falsifies(perturbation: Tensor) -> bool:
            self.nearest = min(self.nearest, self.judge(perturbation))
            return self.nearest <= radius

        together = Proof(network, work, falsifies, crown.radii[margins])
        if method == "alpha-crown" or int((together.radii < radius).sum()) > 1:
            together.tighten(1)
        radii = together.radii.clone()
        margins = radii.argsort(descending=True, stable=True)
        margins = margins[radii[margins] < radius]  # the easiest comes first, and leaves its work to the rest
        for count, margin in enumerate(margins, 1):
            if method == "alpha-crown" or self.nearest <= radius or work.left <= 0:
                break
            allowed = work.left if count == len(margins) else work.left / 2
            share = Work(allowed)
            alone = Proof(together.network.with_margins(margin[None]), share, falsifies, radii[margin, None])
            alone.tighten(TIGHTENING_ROUNDS)
            alone.branch()
            radii[margin] = alone.radius
            work.left -= allowed - share.left
        self._note(float(radii.min()))
