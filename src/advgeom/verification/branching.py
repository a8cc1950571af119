"""Proving margins on a reduced network: optimised slopes, tighter ReLU bounds, then branch and bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.verification.leaves import solve_leaf
from advgeom.verification.multipliers import Ascent, Relaxation
from advgeom.verification.reduced import Reduced
from advgeom.verification.region import proven_radius

ROOT_STEPS = 10  # of Adam, before any branching
TIGHTENING_STEPS = 8  # for the bounds of a ReLU
DOMAIN_STEPS = 5  # for a subdomain, which starts from its parent's parameters
LEAF_STEPS = 20  # for one that cannot be split again
SOLVER_ENTRIES = 50_000  # of the largest W for which HiGHS then takes over
MOST_TIGHTENED = 256  # ReLUs; those that cost the bounds most
BATCH_VALUES = 1 << 17  # in a tensor of one batch of problems, which then stays in the cache
LEAST_BATCH = 32
GREATEST_HEIGHT = 1.0  # its weight in the choice of a ReLU; see `_relaxation_costs`
POOL_BYTES = 1 << 29  # for the open subdomains
MOST_DOMAINS = 1 << 17
# The work of a step is counted in multiplications. The other operations cost as much as this many ...
WORK_PER_ROW = 1500  # ... for each row and problem,
WORK_PER_FEATURE = 60  # ... for each feature and problem,
WORK_PER_STEP = 5_000_000  # ... for calling torch at all,
WORK_PER_LAYER = 1_000_000  # ... and for each layer's calls.
SOLVER_WORK = 1e8  # for one linear programme,
SOLVER_WORK_PER_ENTRY = 5e4  # and for each entry of W
BALL_WORK = 10  # times the work per feature of Linf, for L1 and L2


@dataclass
class Work:
    """The multiplications that are left. A count, unlike a clock, is the same in every run."""

    left: float


class Domains(NamedTuple):
    """Subdomains, one in each row. Each is a part of the region in which one margin is to be proven.

    Attributes
    ----------
    margins
        The row of that margin in the network.
    signs
        1 for each ReLU that is taken to be active, -1 for inactive, and 0 for the others.
    parameters
        The slopes and multipliers that gave the best bound.
    choices
        The ReLU to split next, or -1 if none is left.
    radii
        The radius within which the margin is proven.
    """

    margins: Tensor
    signs: Tensor
    parameters: Tensor
    choices: Tensor
    radii: Tensor

    def select(self, rows: Tensor) -> "Domains":
        """Return some of the subdomains."""
        return Domains(*(part[rows] for part in self))

    def halves(self) -> "Domains":
        """Split each subdomain at its chosen ReLU."""
        rows = self.choices[:, None]
        parameters = self.parameters.scatter(1, rows, 0)
        both = [self._replace(signs=self.signs.scatter(1, rows, s), parameters=parameters) for s in (1, -1)]
        return Domains.join(*both)

    @staticmethod
    def join(*batches: "Domains") -> "Domains":
        """Put several batches together."""
        return Domains(*(torch.cat(parts) for parts in zip(*batches, strict=True)))


class Proof:
    """The attempt to prove that the margins of a reduced network are positive throughout its region.

    Parameters
    ----------
    network
        The system.
    radii
        The radius within which each margin is proven already.
    work
        What may be spent.
    offer
        Shows the judge a perturbation that may be adversarial. It returns the radius that is still worth
        proving, or 0 to give up.

    Attributes
    ----------
    radius
        All margins are proven within this radius. It can fall short of the region's, and still be of use.
    goal
        The radius that is worth proving, which falls when an example is found.
    roots
        One subdomain without splits for each margin.
    root_costs
        What the roots' bounds lose to each ReLU's relaxation.
    unit
        The usual size of the multiplier on each ReLU's sign, which scales the optimiser's steps.
    """

    def __init__(self, network: Reduced, radii: Tensor, work: Work, offer: Callable[[Tensor], float]) -> None:
        self.network = network
        self.work = work
        self.offer = offer
        self.goal = network.region.radius
        self._bound_roots(radii)

    @property
    def goes_on(self) -> bool:
        """Whether there is something to prove, and work left for it."""
        return self.radius < self.goal and self.work.left > 0

    def tighten(self) -> None:
        """Bound unstable ReLUs anew with optimised slopes. The first layer's bounds are exact already."""
        network = self.network
        costs = self.root_costs.clone()
        costs[network.layers[0]] = -1
        chosen = costs.topk(min(MOST_TIGHTENED, int((costs >= 0).sum()))).indices.sort().values
        if not self.goes_on or not len(chosen):
            return
        lower, upper = network.lower.clone(), network.upper.clone()
        for rows in chosen.split(self._batch // 2):
            if self.work.left <= 0:
                break
            picks = lower.new_zeros(len(network), len(rows)).scatter_(0, rows[None], 1)
            objective = torch.cat([picks, -picks], 1)
            start = _crown_slopes(lower, upper).repeat(1, 2 * len(rows))
            ascent = self._ascend(
                objective, lower, upper, start, TIGHTENING_STEPS, torch.zeros_like(self.unit)
            )
            least, negated_most = network.dual_bound(objective, ascent.multipliers, lower, upper)[0].chunk(2)
            lower[rows, 0] = torch.fmax(lower[rows, 0], least)
            upper[rows, 0] = torch.fmin(upper[rows, 0], -negated_most)
        self.network = replace(network, lower=lower, upper=upper).without_inactive()
        self._bound_roots(self.roots.radii)

    def branch(self) -> None:
        """Split the subdomains of least radius, until all are proven or the work runs out."""
        if not self.goes_on:
            return
        pool = _Pool(
            self.roots, min(MOST_DOMAINS, POOL_BYTES // (5 * len(self.network))) + len(self.roots.radii)
        )
        domains = self._finish_leaves(self.roots)
        closed = math.inf  # the least radius of the subdomains that are not split further
        while True:
            is_open = (domains.radii < self.goal) & (domains.choices >= 0)
            closed = min(closed, float(domains.radii.masked_fill(is_open, math.inf).min()))
            pool.add(domains.select(is_open.nonzero()[:, 0]))
            least = pool.least_radius()
            self.radius = min(closed, least)
            count = min(self._batch // 2, pool.room)
            if least >= self.goal or self.work.left <= 0 or not count:
                return
            domains, _ = self._bound(pool.take_worst(count, self.goal).halves(), DOMAIN_STEPS)
            domains = self._finish_leaves(domains)

    def _finish_leaves(self, domains: Domains) -> Domains:
        """Spend more steps on the open subdomains that cannot be split, where the relaxation is exact."""
        is_leaf = (domains.choices < 0) & (domains.radii < self.goal)
        if not is_leaf.any():
            return domains
        leaves, _ = self._bound(domains.select(is_leaf), LEAF_STEPS)
        if self.network.inputs.numel() <= SOLVER_ENTRIES:
            for row in leaves.radii.argsort(stable=True).tolist():
                if leaves.radii[row] < self.goal and self.work.left > 0:
                    solved = self._solve(int(leaves.margins[row]), leaves.signs[row, :, None])
                    leaves.radii[row].clamp_(min=solved)
        return Domains.join(domains.select(~is_leaf), leaves)

    def _solve(self, margin: int, signs: Tensor) -> float:
        """Return the radius that the solver's multipliers prove for a subdomain with no unstable ReLU."""
        network = self.network
        self.work.left -= SOLVER_WORK + SOLVER_WORK_PER_ENTRY * network.inputs.numel()
        lower, upper = self._split_bounds(signs)
        solution = solve_leaf(network, margin, upper[:, 0] > 0)
        if solution is None:
            return 0
        self._offer_best(solution.perturbation[None].float())
        bound, rate = network.dual_bound(solution.objective, solution.multipliers, lower, upper)
        return float(proven_radius(network.region.radius, bound, rate))

    def _split_bounds(self, signs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bounds on z under some splits. Only ReLUs that can have either sign are ever split."""
        return self.network.lower * (signs <= 0), self.network.upper * (signs >= 0)

    def _offer_best(self, perturbations: Tensor) -> None:
        least, best = self.network.in_float32.least_margin(perturbations).min(0)
        if least <= 0:
            self.goal = min(self.goal, self.offer(perturbations[best]))

    @property
    def _batch(self) -> int:
        return max(LEAST_BATCH, BATCH_VALUES // max(self.network.inputs.shape))

    def _bound_roots(self, radii: Tensor) -> None:
        """Bound each margin on the whole region."""
        network = self.network
        margins = torch.arange(network.margins.start, len(network), device=radii.device)
        slopes = _crown_slopes(network.lower, network.upper).T.repeat(len(radii), 1)
        self.unit = torch.zeros_like(network.lower, dtype=torch.float32)
        unsplit = Domains(margins, torch.zeros_like(slopes, dtype=torch.int8), slopes, margins, radii)
        self.roots, ascent = self._bound(unsplit, ROOT_STEPS)
        self.radius = float(self.roots.radii.min())
        # A multiplier on a ReLU's sign is of use once it moves the bound about as much as a usual ReLU does.
        width = (network.upper - network.lower).float().clamp_min(1e-20)
        self.unit = (ascent.coefficients * width).abs().mean() / width
        self.unit[network.margins] = 0
        self.root_costs = self._relaxation_costs(ascent, network.lower, network.upper).amax(1)

    def _bound(self, domains: Domains, steps: int) -> tuple[Domains, Ascent]:
        """Bound the margins of subdomains, choose where to split each, and offer the best minimiser."""
        network = self.network
        lower, upper = self._split_bounds(domains.signs.T.contiguous())
        objective = torch.zeros_like(lower).scatter_(0, domains.margins[None], 1)
        ascent = self._ascend(objective, lower, upper, domains.parameters.T.contiguous(), steps, self.unit)
        bounds, rates = network.dual_bound(objective, ascent.multipliers, lower, upper)
        radii = domains.radii.maximum(proven_radius(network.region.radius, bounds, rates))
        highest, rows = self._relaxation_costs(ascent, lower, upper).max(0)
        self._offer_best(ascent.perturbations)
        choices = rows.masked_fill(highest < 0, -1)
        return domains._replace(parameters=ascent.parameters.T, choices=choices, radii=radii), ascent

    def _ascend(
        self, objective: Tensor, lower: Tensor, upper: Tensor, parameters: Tensor, steps: int, unit: Tensor
    ) -> Ascent:
        """Search for multipliers, and count the work. Checking and choosing cost about four more steps."""
        network = self.network.in_float32
        products = network.from_inputs.cost + sum(matrix.cost for _, matrix in network.from_earlier)
        per_feature = WORK_PER_FEATURE * (1 if network.region.norm == math.inf else BALL_WORK)
        per_problem = 2 * products + WORK_PER_ROW * len(network) + per_feature * network.inputs.shape[1]
        calls = WORK_PER_STEP + WORK_PER_LAYER * len(network.layers)
        self.work.left -= (steps + 4) * (parameters.shape[1] * per_problem + calls)
        return Relaxation(self.network, objective, lower, upper).ascend(parameters, steps, unit)

    def _relaxation_costs(self, ascent: Ascent, lower: Tensor, upper: Tensor) -> Tensor:
        """Estimate what each bound loses to each ReLU's chord. Stable ReLUs and margins get -1.

        The estimate mixes the chord's height above the ReLU at the minimiser with its greatest height, which
        is the score of Bunel et al. (2020). A small last term ranks the ReLUs that seem to cost nothing.
        """
        top, bottom = upper.float().clamp_min(0), lower.float().clamp_max(0)
        chord = (top / (top - bottom)).nan_to_num_(0)
        values = ascent.values.clamp(bottom, top)
        greatest = -chord * bottom
        height = chord * values + greatest - values.relu()
        costs = (-ascent.coefficients).relu_() * (height + GREATEST_HEIGHT * greatest)
        costs.addcmul_(self.unit, greatest, value=1e-4).nan_to_num_(0).clamp_min_(0)
        costs[self.network.margins] = -1
        return costs.masked_fill_(greatest == 0, -1)


def _crown_slopes(lower: Tensor, upper: Tensor) -> Tensor:
    """Return CROWN's slopes as a start, with no multiplier on any fixed sign."""
    return ((upper > -lower) & (lower < 0)).float()


class _Pool:
    """The open subdomains, in a fixed amount of memory. A free slot has an infinite radius."""

    def __init__(self, like: Domains, capacity: int) -> None:
        self.slots = Domains(*(part.new_empty(capacity, *part.shape[1:]) for part in like))
        self.slots.radii.fill_(math.inf)
        self.count = 0
        self.used = 1  # no slot from here on has ever been filled

    @property
    def room(self) -> int:
        return len(self.slots.radii) - self.count

    def least_radius(self) -> float:
        return float(self.slots.radii[: self.used].min())

    def add(self, domains: Domains) -> None:
        self.count += len(domains.radii)
        self.used = max(self.used, self.count)
        free = self.slots.radii[: self.used].isinf().nonzero()[: len(domains.radii), 0]
        for stored, part in zip(self.slots, domains, strict=True):
            stored[free] = part

    def take_worst(self, count: int, below: float) -> Domains:
        """Remove and return up to `count` subdomains of least radius, of those below a radius."""
        radii, slots = self.slots.radii[: self.used].topk(min(count, self.count), largest=False)
        slots = slots[radii < below]
        taken = self.slots.select(slots)
        self.slots.radii[slots] = math.inf
        self.count -= len(slots)
        return taken
