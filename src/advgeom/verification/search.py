"""The search for one input's largest provable radius, or for a verdict at a budget."""

import math
from collections.abc import Callable
from typing import Literal

from torch import Tensor

from advgeom.verification.branching import Proof, Work
from advgeom.verification.crown import Crown, OutOfRangeError
from advgeom.verification.domain import Domain
from advgeom.verification.graph import Graph
from advgeom.verification.reduced import reduce

Method = Literal["crown", "alpha-crown", "branch-and-bound"]
# Shows a perturbation to the judge, and returns the distance of the nearest example that is now known.
Judge = Callable[[Tensor], float]

FIRST_SHARE = 0.75  # of an example's distance, for CROWN's first trial
FIRST_SIZE = 0.05  # of the largest feature, for that trial if there is no example
CROWN_TRIALS = 12  # radii at most; four usually do
LEAST_CROWN_WORK = 4e9  # for one trial at any effort, which is all that a small network needs
CROWN_TOLERANCE = 0.01  # the search ends once the radius is proven to within this share of its estimate
LONGEST_STEP = 4  # the factor by which one trial's radius may differ from the last
USUAL_STEEPNESS = 2.0  # of a bound against the radius, as a multiple of its rate
MOST_STEEPNESS = 10
NEARBY = 0.5  # trials whose radii differ by less than this share show the steepness
# CROWN may try this far past an example. A proof there would be unsound, so this lets that be noticed.
PAST_EXAMPLE = 1.02
GROWTH = {"alpha-crown": 1.12, "branch-and-bound": 1.35}  # from the proven radius to the next attempt
ATTEMPTS = {"alpha-crown": 5, "branch-and-bound": 12}
ATTEMPT_SHARE = 0.6  # of the remaining work, for one radius
NEAR_EXAMPLE = 0.997  # of an example's distance: the most that is tried, since rounding blurs the rest
WORTHWHILE = 1.003  # no attempt is made for less than this gain in the radius
STALE = 0.9  # an attempt starts afresh if an example turns up within this share of its radius
REDUCTION_WORK = 2  # CROWN and the reduction together cost this many times the work of CROWN


class InputSearch:
    """Proofs around one input.

    Parameters
    ----------
    graph, x, label
        The model, the flat input in float64, and its class.
    domain
        The valid inputs around it.
    nearest
        The distance of the nearest known adversarial example.
    judge
        Gets the verifier's candidates for examples, and returns the distance of the nearest one so far.
    work
        The multiplications that optimising and branching may spend. CROWN's trials get as many again.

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
        domain: Domain,
        nearest: float,
        judge: Judge,
        work: float,
    ) -> None:
        self.work = Work(work)
        self.crown_work = max(LEAST_CROWN_WORK, work / CROWN_TRIALS)
        self.graph = graph
        self.x = x
        self.label = label
        self.domain = domain
        self.nearest = nearest
        self.judge = judge
        self.radius = 0.0
        self.outer: Crown | None = None  # the latest bounds that proved too little
        self.reach = domain.reach

    def decide(self, budget: float, method: Method) -> None:
        """Try to prove the budget, or to find an example within it."""
        budget = min(budget, self.reach)
        if self.nearest <= budget:
            self._crown(self.nearest * PAST_EXAMPLE)
        elif (crown := self._crown(budget)) is not None and method != "crown":
            self._attempt(crown, method, self.work, least_goal=budget)

    def maximise(self, method: Method, crown_trials: int, first_share: float) -> None:
        """Prove as large a radius as the method and the work allow."""
        self._maximise_by_crown(crown_trials, first_share)
        if method == "crown":
            return
        work = self.work
        failed = math.inf
        for _ in range(ATTEMPTS[method]):
            top = min(self.nearest * NEAR_EXAMPLE, self.reach)
            radius = min(GROWTH[method] * self.radius, top, (self.radius + failed) / 2)
            if work.left <= 0 or not radius > WORTHWHILE * self.radius:
                return
            if (crown := self._crown(radius)) is None:
                return
            allowed = ATTEMPT_SHARE * work.left
            share = Work(allowed - REDUCTION_WORK * crown.work)
            self._attempt(crown, method, share, least_goal=STALE * radius)
            work.left -= allowed - share.left
            if self.radius < radius and (share.left <= 0 or self.nearest > radius):
                failed = radius

    def _crown(self, radius: float) -> Crown | None:
        """Bound the margins within a radius, and note what that proves."""
        outer = self.outer if self.outer is not None and self.outer.region.radius >= radius else None
        try:
            crown = Crown(self.graph, self.x, self.label, self.domain.region(radius), outer, self.crown_work)
        except OutOfRangeError:
            return None
        if not (crown.margins > 0).all():
            self.outer = crown
        self._note(float(crown.radii.min()))
        return crown

    def _note(self, radius: float) -> None:
        if radius > self.radius:
            self.radius = math.inf if radius >= self.reach else radius

    def _maximise_by_crown(self, trials: int, first_share: float) -> None:
        """Find where CROWN's bound on the margin reaches zero, by Newton's method within a bracket.

        A bound falls faster than its `rate`, because the relaxation loosens too as the radius grows. The
        last two trials show by what factor.
        """
        top = min(self.nearest * PAST_EXAMPLE, self.reach)
        guess = FIRST_SIZE * (float(self.x.abs().max()) or 1) * len(self.x) ** (0.5 / self.domain.norm)
        radius = min(top, guess if self.nearest == math.inf else first_share * self.nearest)
        failed = math.inf
        last = None
        for _ in range(trials):
            crown = self._crown(radius)
            estimate = 0.0 if crown is None else _root(crown, last)
            last = crown
            if self.radius < radius:
                failed = radius
            if self.radius >= (1 - CROWN_TOLERANCE) * min(failed, top):
                return
            if abs(estimate - self.radius) < CROWN_TOLERANCE * self.radius:
                return
            # Aim a little low, since a trial that succeeds is worth more than one that fails.
            aim = (1 - CROWN_TOLERANCE / 3) * estimate
            radius = min(max(aim, radius / LONGEST_STEP), radius * LONGEST_STEP, top)
            if not self.radius < radius < failed:
                radius = (self.radius + min(failed, top, LONGEST_STEP * self.radius)) / 2

    def _attempt(self, crown: Crown, method: Method, work: Work, least_goal: float) -> None:
        """Prove the margins that CROWN has left open. Give up if an example lies within `least_goal`."""
        radius = crown.region.radius
        margins = (crown.radii < radius).nonzero()[:, 0]
        network = reduce(crown, margins) if len(margins) else None
        if network is None:
            return

        def offer(perturbation: Tensor) -> float:
            self.nearest = min(self.nearest, self.judge(perturbation))
            if self.nearest > radius:
                return radius
            return NEAR_EXAMPLE * self.nearest if self.nearest > least_goal else 0

        proof = Proof(network, crown.radii[margins], work, offer)
        proof.tighten()
        if method == "branch-and-bound":
            proof.branch()
        self._note(proof.radius)


def _root(crown: Crown, last: Crown | None) -> float:
    """Estimate the radius at which the first of the bounds on the margins is zero."""
    radius = crown.region.radius
    step, margin = (crown.margins / crown.rates).nan_to_num(-math.inf).min(0)
    steepness = USUAL_STEEPNESS
    if last is not None and 0 < abs(last.region.radius - radius) < NEARBY * radius:
        slope = (last.margins[margin] - crown.margins[margin]) / (radius - last.region.radius)
        measured = 2 * slope / (last.rates[margin] + crown.rates[margin])
        steepness = float(measured.nan_to_num(steepness).clamp(1, MOST_STEEPNESS))
    return radius + float(step) / steepness
