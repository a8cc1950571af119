"""Proving margins: optimised slopes, tighter bounds on the ReLUs, and then branch and bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advgeom.verification.multipliers import Ascent, Relaxation
from advgeom.verification.reduced import Reduced
from advgeom.verification.region import proven_radius

ROOT_STEPS = 20  # of Adam, before any branching
TIGHTENING_STEPS = 12  # for the bounds of a ReLU
DOMAIN_STEPS = 10  # for a subdomain, which starts from its parent's parameters
BATCH_VALUES = 1 << 16  # in the tensors of one batch of problems, which then stay in the cache
FEWEST_PARENTS = 16  # subdomains that are split at once, or ReLUs that are tightened
MOST_TIGHTENED = 256  # ReLUs in one round
FIRST_MARGIN_MULTIPLIER = 1.0  # when tightening, relative to the one that balances margin and objective
MARGIN_UNIT = 2.0  # its steps, likewise
GREATEST_HEIGHT = 0.3  # its weight in the choice of a ReLU; see `_relaxation_costs`
TIGHTENING_GAIN = 0.15  # another round follows one that closed this share of the margin's deficit
POOL_BYTES = 1 << 28  # for the open subdomains
MOST_DOMAINS = 1 << 16
# The work of a step is counted in multiplications. The other operations cost as much as this many ...
WORK_PER_ROW = 1500  # ... for each row and problem,
WORK_PER_FEATURE = 60  # ... for each feature and problem,
WORK_PER_STEP = 5_000_000  # ... for calling torch at all,
WORK_PER_LAYER = 1_000_000  # ... and for each layer's calls.
BALL_WORK = 10  # times the work per feature of Linf, for L1 and L2


@dataclass
class Work:
    """The multiplications that are left. A count, unlike a clock, is the same in every run."""

    left: float


class Proof:
    """The attempt to prove that the margins of a reduced network are positive throughout its region.

    Parameters
    ----------
    network
        The system.
    work
        What may be spent.
    falsifies
        Shows a perturbation to the judge, and says whether it is an adversarial example.
    radii
        The radius within which each margin is proven so far. It can fall short of the region's, and still be
        of use.

    Attributes
    ----------
    falsified
        Whether the judge has confirmed an example.
    """

    def __init__(
        self, network: Reduced, work: Work, falsifies: Callable[[Tensor], bool], radii: Tensor
    ) -> None:
        self.network = network
        self.work = work
        self.falsifies = falsifies
        self.radii = radii
        self.falsified = False
        self.unit = torch.zeros_like(network.lower, dtype=torch.float32)
        self._bound_root()

    @property
    def radius(self) -> float:
        """The radius within which all the margins are proven."""
        return float(self.radii.min())

    @property
    def settled(self) -> bool:
        """Whether the margins are proven, or one is falsified."""
        return self.falsified or self.radius >= self.network.region.radius

    def tighten(self, rounds: int) -> None:
        """Bound the unstable ReLUs anew with optimised slopes, in rounds that go on while they help.

        With a single margin, the bounds cover only the points at which it is not positive (Kotha et al.
        2023). Those lie in a small part of the region, so this fixes the sign of many ReLUs at once.
        """
        for _ in range(rounds):
            if self.settled or self.work.left <= 0 or not self._tighten_once():
                return
            deficit = self.deficit
            self._bound_root()
            if not self.deficit < (1 - TIGHTENING_GAIN) * deficit:
                return

    def branch(self) -> None:
        """For a single margin, split the worst subdomains until all are proven or the work runs out."""
        if self.settled:
            return
        network = self.network
        capacity = min(MOST_DOMAINS, POOL_BYTES // (5 * len(network)))
        pool = _Pool(capacity, len(network), network.bias.device)
        unsplit = torch.zeros_like(network.bias, dtype=torch.int8)
        choice = self._choose(self.root, network.lower, network.upper)
        pool.add(unsplit, self.root.parameters, choice, self.radii)
        parents = max(FEWEST_PARENTS, BATCH_VALUES // (2 * len(network) + network.inputs.shape[1]))
        while len(pool) and pool.has_room(parents) and self.work.left > 0 and not self.falsified:
            signs, parameters, inherited = pool.split_worst(parents)
            if not len(inherited):
                break
            lower = network.lower * (signs <= 0)
            upper = network.upper * (signs >= 0)
            ascent, _, radii = self._bound(lower, upper, parameters, DOMAIN_STEPS)
            radii = radii.maximum(inherited)
            left = (radii < network.region.radius).nonzero()[:, 0]
            choice = self._choose(ascent, lower, upper)
            pool.add(signs[:, left], ascent.parameters[:, left], choice[left], radii[left])
        self.radii = self.radii.new_tensor([min(network.region.radius, pool.least_radius())])

    def _bound_root(self) -> None:
        """Bound all the margins at once with optimised slopes."""
        lower, upper = self.network.lower, self.network.upper
        slopes = ((upper > -lower) & (lower < 0)).float().repeat(1, len(self.radii))  # CROWN's
        self.unit = torch.zeros_like(slopes[:, :1])
        root, bounds, radii = self._bound(lower, upper, slopes, ROOT_STEPS)
        self.deficit = -float(bounds.min())
        self.radii = self.radii.maximum(radii)
        worst = int(bounds.argmin())
        self.root = root.problem(worst)
        width = (upper - lower).float().clamp_min(1e-20)
        self.unit = (self.root.coefficients * width).abs().mean() / width
        self.unit[self.network.margins] = 0  # they are objectives, and not constraints

    def _bound(
        self, lower: Tensor, upper: Tensor, parameters: Tensor, steps: int
    ) -> tuple[Ascent, Tensor, Tensor]:
        """Bound each margin, or the only one on several subdomains, and try the minimisers on the judge."""
        network = self.network
        objective = network.bias.new_zeros(len(network), len(self.radii))
        objective[network.margins].fill_diagonal_(1)
        ascent = self._ascend(objective, lower, upper, parameters, steps, self.unit)
        bounds, rates = network.dual_bound(objective, ascent.multipliers, lower, upper)
        least, best = network.in_float32.least_margin(ascent.perturbations).min(0)
        if least <= 0:
            self.falsified |= self.falsifies(ascent.perturbations[best])
        return ascent, bounds, proven_radius(network.region.radius, bounds, rates)

    def _ascend(
        self, objective: Tensor, lower: Tensor, upper: Tensor, parameters: Tensor, steps: int, unit: Tensor
    ) -> Ascent:
        network = self.network.in_float32
        products = network.from_inputs.cost + sum(matrix.cost for _, matrix in network.from_earlier)
        per_feature = WORK_PER_FEATURE * (1 if network.region.norm == math.inf else BALL_WORK)
        per_problem = 2 * products + WORK_PER_ROW * len(network) + per_feature * network.inputs.shape[1]
        calls = WORK_PER_STEP + WORK_PER_LAYER * len(network.layers)
        self.work.left -= (steps + 3) * (parameters.shape[1] * per_problem + calls)
        return Relaxation(self.network, objective, lower, upper).ascend(parameters, steps, unit)

    def _tighten_once(self) -> bool:
        """Tighten the ReLUs that matter most, from the first layer on. Say whether that is worth using."""
        network = self.network
        lower, upper = network.lower.clone(), network.upper.clone()
        single = len(self.radii) == 1
        cost = _relaxation_costs(self.root, lower, upper, self.unit)[: network.margins.start, 0]
        if single:
            upper[-1].clamp_(max=0)
        else:
            cost[network.layers[0]] = -1  # without a constraint, the first layer's bounds are exact
        chosen = cost.topk(min(MOST_TIGHTENED, int((cost >= 0).sum()))).indices.sort().values
        if not len(chosen):
            return False
        batch = max(FEWEST_PARENTS, BATCH_VALUES // (2 * len(network) + network.inputs.shape[1]))
        for rows in chosen.split(batch):
            if self.work.left <= 0:
                break
            least, most = self._extremes(rows, lower, upper, single)
            lower[rows, 0] = torch.fmax(lower[rows, 0], least)
            upper[rows, 0] = torch.fmin(upper[rows, 0], most)
            if single and (lower[rows] > upper[rows]).any():  # the margin is positive everywhere
                self.radii = torch.full_like(self.radii, network.region.radius)
                return False
        upper[network.margins] = network.upper[network.margins]
        keep = upper[:, 0] > 0
        keep[network.margins] = True
        self.network = replace(network, lower=lower, upper=upper).subset(keep)
        return True

    def _extremes(
        self, rows: Tensor, lower: Tensor, upper: Tensor, constrained: bool
    ) -> tuple[Tensor, Tensor]:
        """Bound some rows from below and from above."""
        network = self.network
        picks = lower.new_zeros(len(network), len(rows)).scatter_(0, rows[None], 1)
        objective = torch.cat([picks, -picks], 1)
        # With about this multiplier on the margin, its slopes are as large as those of the objective.
        slopes = network.in_float32.slopes(self.root.multipliers)
        spread = -network.in_float32.region.lower_bound(torch.cat([slopes, -slopes])).sum()
        scale = (upper - lower)[rows, 0].repeat(2).float() / spread.clamp_min(1e-10)
        unit = self.unit * scale
        start = (self.root.parameters * ((lower < 0) & (upper > 0))).repeat(1, 2 * len(rows))
        if constrained:
            unit[-1] = MARGIN_UNIT * scale
            start[-1] = FIRST_MARGIN_MULTIPLIER * scale
        ascent = self._ascend(objective, lower, upper, start, TIGHTENING_STEPS, unit)
        least, negated_most = network.dual_bound(objective, ascent.multipliers, lower, upper)[0].chunk(2)
        return least, -negated_most

    def _choose(self, ascent: Ascent, lower: Tensor, upper: Tensor) -> Tensor:
        """Pick in each subdomain the unstable ReLU whose chord costs the bound most, or else -1."""
        costs = _relaxation_costs(ascent, lower, upper, self.unit)
        costs[self.network.margins] = -1
        highest, rows = costs.max(0)
        return rows.masked_fill(highest < 0, -1)


def _relaxation_costs(ascent: Ascent, lower: Tensor, upper: Tensor, unit: Tensor) -> Tensor:
    """Estimate what the bound loses to each ReLU's chord, or give -1 for a stable ReLU.

    The estimate mixes the chord's height above the ReLU at the minimiser with its greatest height, which is
    the score of Bunel et al. (2020). A small last term ranks the ReLUs that seem to cost nothing.
    """
    top, bottom = upper.float().clamp_min(0), lower.float().clamp_max(0)
    chord = (top / (top - bottom)).nan_to_num_(0)
    values = ascent.values.clamp(bottom, top)
    greatest = -chord * bottom
    height = chord * values + greatest - values.relu()
    costs = (-ascent.coefficients).relu() * (height + GREATEST_HEIGHT * greatest) + 1e-4 * unit * greatest
    return costs.nan_to_num_(0).clamp_min_(0).masked_fill_(greatest == 0, -1)


class _Pool:
    """The open subdomains, in a fixed amount of memory. A free slot has an infinite radius."""

    def __init__(self, capacity: int, rows: int, device: torch.device) -> None:
        self.signs = torch.empty(capacity, rows, dtype=torch.int8, device=device)
        self.parameters = torch.empty(capacity, rows, dtype=torch.float32, device=device)
        self.choices = torch.empty(capacity, dtype=torch.long, device=device)
        self.radii = torch.full((capacity,), math.inf, dtype=torch.float64, device=device)
        self.count = 0
        self.used = 0  # no slot from here on has ever been filled
        self.stuck = math.inf  # the least radius of a subdomain that has no ReLU left to split

    def __len__(self) -> int:
        return self.count

    def has_room(self, count: int) -> bool:
        return self.count + count <= len(self.radii)

    def least_radius(self) -> float:
        return min(self.stuck, float(self.radii.min()))

    def add(self, signs: Tensor, parameters: Tensor, choices: Tensor, radii: Tensor) -> None:
        self.count += len(radii)
        self.used = max(self.used, self.count)
        slots = self.radii[: self.used].isinf().nonzero()[: len(radii), 0]
        self.signs[slots] = signs.T
        self.parameters[slots] = parameters.T
        self.choices[slots] = choices
        self.radii[slots] = radii

    def split_worst(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Remove the subdomains of least radius. Return their halves' signs, parameters and radii."""
        radii, slots = self.radii[: self.used].topk(min(count, self.count), largest=False)
        self.radii[slots] = math.inf
        self.count -= len(slots)
        splittable = self.choices[slots] >= 0
        self.stuck = min(self.stuck, float(radii.masked_fill(splittable, math.inf).min()))
        slots = slots[splittable]
        rows = self.choices[slots, None]
        halves = [self.signs[slots].scatter_(1, rows, sign) for sign in (1, -1)]
        parameters = self.parameters[slots].scatter_(1, rows, 0).repeat(2, 1)
        return torch.cat(halves).T.contiguous(), parameters.T.contiguous(), radii[splittable].repeat(2)
