"""The search on tables: undo, shrink and exchange single variables.

A variable is a column or a one-hot group. The region in which a tree ensemble is fooled is a union of boxes,
and the nearest point of a box changes few variables, each just past a threshold. So a chain of examples
undoes the changes that it can do without, and bisects the rest. To reach another box it tries an exchange:
some changes give way to others, at a smaller distance than its own. Several chains start from different
examples and lend each other their changes, and the worse half is dropped from time to time.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.decision.oracle import Answer, Oracle, take

SHRINKING_SHARE = 0.8  # of a chain's queries, while it has a variable worth shrinking
IDLE_STEPS = 2  # times the steps that the allowance needs: the most, since a useless proposal is not asked
SHRINKING_RATE = (0.005, 0.3)  # the range by which an exchange comes nearer, on a logarithmic scale


@dataclass
class Chains:
    """Some examples for each input, and what is known about shrinking them.

    Attributes
    ----------
    perturbation, cost
        As in `Answer`, of shape (inputs, chains, features) and (inputs, chains).
    floor
        For each variable, the share of its change that is known to be too small, or -1 if it has not yet
        been undone.
    stride
        How many variables to undo at once. It doubles on a success and halves on a failure.
    """

    perturbation: Tensor
    cost: Tensor
    floor: Tensor
    stride: Tensor

    def best(self, count: int) -> "Chains":
        """Return each input's best chains."""
        order = self.cost.argsort(dim=1, stable=True)[:, :count]
        cost, stride = self.cost.gather(1, order), self.stride.gather(1, order)
        return Chains(take(self.perturbation, order), cost, take(self.floor, order), stride)


class FeatureSearch:
    """Runs chains for the inputs of an oracle. `donors` are perturbations whose changes are worth trying."""

    def __init__(self, oracle: Oracle, donors: Tensor) -> None:
        self.oracle = oracle
        self.donors = donors
        threat = oracle.task.threat
        self.owner = torch.arange(donors.shape[2], device=donors.device)
        if threat.columns is not None:
            group = threat.columns.group
            self.owner = self.owner.where(group < 0, -1 - group).unique(return_inverse=True)[1]
        self.variables = int(self.owner.max()) + 1
        self.unordered = self._sums(oracle.unordered[None, None].to(donors)) > 0
        ones = torch.ones_like(oracle.task.clean)
        self.step = threat.perturbation(0 * ones, ones)[:, None]
        self.whole = oracle.unordered if threat.columns is None else threat.columns.whole

    def begin(self, starts: Answer) -> Chains:
        """Make a chain of each start. One that failed is replaced by its input's first."""
        perturbation = starts.perturbation.where(starts.met[..., None], starts.perturbation[:, :1])
        sizes = self._sizes(perturbation)
        stride = ((sizes > 0).sum(2) / 4).clamp_min(1).to(sizes)
        return Chains(perturbation, starts.cost.where(starts.met, starts.cost[:, :1]), 0 * sizes - 1, stride)

    def run(self, chains: Chains, allowance: Tensor, precision: float, salt: int) -> None:
        """Advance the chains, and shrink no variable that could gain less than `precision` of the distance."""
        oracle = self.oracle
        until = oracle.left - allowance
        most_steps = IDLE_STEPS * allowance // chains.cost.shape[1]
        for step in range(int(most_steps.max())):
            active = (oracle.left > until) & (step < most_steps) & oracle.task.found
            if not active.any():
                break
            self._step(chains, active, precision, salt + 2 * step)
        self.donors = torch.cat([self.donors, chains.perturbation], 1)

    def _step(self, chains: Chains, active: Tensor, precision: float, draw: int) -> None:
        count = chains.cost.shape[1]
        coin, chance = self.oracle.uniform(count, 1 + self.variables, draw).split([1, self.variables], 2)
        sizes = self._sizes(chains.perturbation)
        gain = self._possible_gain(chains, sizes, precision)
        shrinks = gain.any(2, keepdim=True) & (coin < SHRINKING_SHARE)
        chosen, share = self._shrinking(chains, gain * (0.5 + chance))
        shrunk = chains.perturbation * self._columns(share.where(chosen, 1))
        proposal = self.oracle.valid(shrunk.where(shrinks, self._exchange(chains, sizes, draw + 1)))

        useful = (self.oracle.cost(proposal) < chains.cost) & proposal.any(2)
        answer = self.oracle.ask(proposal, active[:, None] & useful)
        met = answer.met[..., None]
        chosen &= shrinks & active[:, None, None]
        alone = chosen & (chosen.sum(2, keepdim=True) == 1)
        floor = chains.floor.where(
            ~alone, torch.where(met, chains.floor / share, share).nan_to_num(-1, -1, -1)
        )
        chains.floor = floor.masked_fill(met & ~shrinks, -1)
        undid = (chosen & (share == 0)).any(2)
        chains.stride = (
            (chains.stride * torch.where(answer.met, 1.5, 0.5)).clamp_min(1).where(undid, chains.stride)
        )
        chains.perturbation = answer.perturbation.where(met, chains.perturbation)
        chains.cost = answer.cost.minimum(chains.cost)

    def _possible_gain(self, chains: Chains, sizes: Tensor, precision: float) -> Tensor:
        """Return by how much each variable's squared size might still fall, or 0 if that is too little."""
        gain = sizes * (1 - chains.floor.clamp_min(0).square())
        untried = chains.floor < 0
        worthwhile = ~self.unordered & (gain > 2 * precision * chains.cost[..., None].square())
        if self.oracle.task.threat.norm == math.inf:
            worthwhile &= sizes >= sizes.amax(2, keepdim=True) * (1 - precision)
        return gain * (untried | worthwhile)

    def _shrinking(self, chains: Chains, priority: Tensor) -> tuple[Tensor, Tensor]:
        """Choose the variables to shrink, and the share of each change that is to stay."""
        untried = (chains.floor < 0) & (priority > 0)
        undoes = untried.any(2, keepdim=True)
        rank = _ranks(priority.where(untried | ~undoes, 0))
        chosen = (rank < chains.stride[..., None].floor().where(undoes, 1)) & (untried | ~undoes)
        return chosen, ((1 + chains.floor) / 2).where(~undoes, 0)

    def _exchange(self, chains: Chains, sizes: Tensor, draw: int) -> Tensor:
        """Undo some changes, take others from a donor, and give these the room that is left."""
        oracle, variables = self.oracle, self.variables
        numbers = oracle.uniform(chains.cost.shape[1], 6 + 3 * variables, draw)
        source, nearer, dropping, adding, mode, blind = numbers[..., :6].split(1, 2)
        drop_chance, add_chance, sign = numbers[..., 6:].split(variables, 2)
        pool = torch.cat([self.donors, chains.perturbation], 1)
        donor = take(pool, (source[..., 0] * pool.shape[1]).long().clamp_max(pool.shape[1] - 1))
        radius = oracle.distance(chains.perturbation)[..., None]
        noise = self._columns(2 * sign - 1) * radius
        donor = donor.where(oracle.unordered | (blind > 0.3), noise).clamp(*oracle.box)

        changed = sizes > 0
        count = changed.sum(2, keepdim=True)
        dropped = _ranks(drop_chance * changed) < ((count + 2) ** dropping - 1).floor()
        offered = self._sizes(donor)
        offered = (offered > 0) & ~(self.unordered & (offered > radius.square() * self._room))
        most = 3 if oracle.task.threat.norm == 2 else variables + 1
        added = offered & (_ranks(add_chance * offered) < (most**adding).floor() - (mode > 0.85).to(mode))
        proposal = donor.where(self._columns(added), chains.perturbation * ~self._columns(dropped))

        least, most_rate = SHRINKING_RATE
        radius = radius * (1 - least * (most_rate / least) ** nearer)
        flexible = ~oracle.unordered & (self._columns(added) | (mode > 0.6))
        return self._filled(proposal, flexible, radius)

    @property
    def _room(self) -> float:
        return 1 if self.oracle.task.threat.norm == 2 else 2

    def _filled(self, proposal: Tensor, flexible: Tensor, radius: Tensor) -> Tensor:
        """Scale the flexible features so that the whole has the radius. Whole numbers round toward zero."""
        oracle = self.oracle
        if oracle.task.threat.norm == math.inf:
            stretched = (proposal.sign() * radius).where(flexible, proposal.clamp(-radius, radius))
            return self._truncated(stretched).where(~oracle.unordered, proposal)
        for scaled in (flexible, flexible & ~self.whole):
            room = radius.square() - oracle.distance(proposal * ~scaled)[..., None].square()
            factor = (room.clamp_min(0).sqrt() / (proposal * scaled).norm(dim=2, keepdim=True)).nan_to_num(
                0, 0
            )
            proposal = self._truncated((proposal * factor).clamp(*oracle.box)).where(scaled, proposal)
        return proposal

    def _truncated(self, perturbation: Tensor) -> Tensor:
        steps = (perturbation / self.step * (1 + 1e-5)).trunc()
        return (steps * self.step).where(self.whole, perturbation)

    def _sizes(self, perturbation: Tensor) -> Tensor:
        """Return each variable's squared size."""
        threat = self.oracle.repeated(perturbation.shape[1]).threat
        return self._sums(threat.counted(perturbation.flatten(0, 1)).view_as(perturbation).square())

    def _sums(self, columns: Tensor) -> Tensor:
        return columns.new_zeros(*columns.shape[:2], self.variables).index_add_(2, self.owner, columns)

    def _columns(self, variables: Tensor) -> Tensor:
        return variables.index_select(2, self.owner)


def _ranks(priority: Tensor) -> Tensor:
    """Number the variables from 0, in order of falling priority."""
    order = priority.argsort(dim=2, descending=True, stable=True)
    places = torch.arange(priority.shape[2], device=priority.device).expand_as(order)
    return torch.empty_like(order).scatter_(2, order, places)
