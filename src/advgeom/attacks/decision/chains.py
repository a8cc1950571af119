"""The search on tables: undo, shrink and exchange single variables.

The region in which a tree ensemble is fooled is a union of boxes, and the nearest point of a box changes few
variables, each just past a threshold. So a chain of examples undoes the changes that it can do without, and
bisects the rest. To reach another box it tries an exchange, in which some changes give way to others at a
smaller distance than its own. Several chains start from different examples and lend each other their
changes, and from time to time the better half replaces the worse.
"""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from advgeom.attacks.decision.oracle import Answer, Oracle, take
from advgeom.attacks.decision.variables import Variables
from advgeom.attacks.far_points import NEAREST, Neighbours

GENERATION = 24  # steps between two selections: enough for a chain to shrink after an exchange
SPARE_STEPS = 1.25  # times the steps that the allowance needs, since a proposal that is no nearer is free
# A chain shrinks in twice the share of its steps in which that has lately worked, but within these limits.
# On a smooth boundary it never works.
SHRINKING_SHARES = (0.2, 0.9)
SHRINKING_MEMORY = 0.85
EXCHANGE_GAINS = (0.005, 2)  # the range by which an exchange lowers the log distance, drawn log-uniformly
BLIND_SHARE = 0.3  # of the exchanges, which take random changes in place of a donor's
RESCALING_SHARE = 0.4  # of the exchanges, which scale all changes to fit and not only the new ones ...
DROPPING_SHARE = 0.15  # ... and those among them that add one variable fewer, so mostly none
# In Linf a change within the radius is free and mostly helps, so chains seldom shrink or drop one.
LINF_SHRINKING_SHARES, LINF_KEEPING_SHARE = (0.05, 0.1), 0.8
UNTRIED = -1


@dataclass
class Chains:
    """Some examples for each input, and what is known about shrinking them.

    Every tensor has the shape (inputs, chains, ...).

    Attributes
    ----------
    perturbation, cost
        As in `Answer`.
    floor
        For each variable, the share of its change that is known to be too small, or `UNTRIED`.
    stride
        How many variables to undo at once. It grows on a success and shrinks on a failure.
    luck
        How often shrinking has lately worked.
    """

    perturbation: Tensor
    cost: Tensor
    floor: Tensor
    stride: Tensor
    luck: Tensor

    def select(self, best: int, times: int) -> None:
        """Keep each input's best chains, each several times over."""
        order = self.cost.argsort(dim=1, stable=True)[:, :best].repeat(1, times)
        for field in fields(self):
            values = getattr(self, field.name)
            setattr(self, field.name, take(values, order) if values.ndim == 3 else values.gather(1, order))


class ChainSearch:
    """Runs chains from some `starts`. These and the nearest references are the donors of new changes."""

    def __init__(self, oracle: Oracle, starts: Answer, neighbours: Neighbours | None) -> None:
        self.oracle = oracle
        self.variables = Variables(oracle)
        perturbation = starts.perturbation.where(starts.met[..., None], starts.perturbation[:, :1])
        self.donors = perturbation
        if neighbours is not None:
            self.donors = oracle.valid(neighbours.perturbations(oracle.task, 0, NEAREST))
        sizes = self.variables.sizes(perturbation)
        stride = ((sizes > 0).sum(2, keepdim=True) / 4).clamp_min(1).to(sizes)
        cost = starts.cost.where(starts.met, starts.cost[:, :1])
        self.chains = Chains(perturbation, cost, torch.full_like(sizes, UNTRIED), stride, 0 * stride + 0.5)

    def adopt_best(self) -> None:
        """Replace each input's worst chain by its best example, if another search has found a better one."""
        chains, task = self.chains, self.oracle.task
        chains.select(chains.cost.shape[1], 1)
        better = task.best_score < chains.cost[:, 0]
        chains.perturbation[better, -1] = task.best[better]
        chains.cost[better, -1] = task.best_score[better]
        chains.floor[better, -1] = UNTRIED

    def run(self, allowance: Tensor, precision: float, salt: int) -> None:
        """Advance the chains. They shrink no variable that promises under `precision` of the distance."""
        oracle, count = self.oracle, self.chains.cost.shape[1]
        until = oracle.left - allowance
        steps = (SPARE_STEPS * allowance / count).long().where(oracle.task.found, 0)
        for step in range(int(steps.max())):
            if not (active := (oracle.left > until) & (step < steps)).any():
                break
            before = Chains(**vars(self.chains))
            if step and step % GENERATION == 0:
                self.chains.select(count // 2, 2)
            self._step(active, precision, salt + 2 * step)
            _keep_where_idle(self.chains, before, active)

    def polish(self, precision: float, salt: int) -> None:
        """Spend the remaining queries on shrinking each input's best chain."""
        self.chains.select(1, 1)
        for step in range(int(self.oracle.left.max())):
            sizes = self.variables.sizes(self.chains.perturbation)
            active = self._possible_gain(sizes, precision).flatten(1).any(1) & (self.oracle.left > 0)
            if not active.any():
                break
            self._step(active, precision, salt + 2 * step, exchanges=False)

    def _step(self, active: Tensor, precision: float, draw: int, *, exchanges: bool = True) -> None:
        """Let each chain try one proposal, and move it there if that succeeds."""
        chains, variables = self.chains, self.variables
        numbers = self.oracle.uniform(chains.cost.shape[1], 1 + variables.count, draw)
        sizes = variables.sizes(chains.perturbation)
        gain = self._possible_gain(sizes, precision)
        chosen, share = self._shrinking(gain * (0.5 + numbers[..., 1:]))
        proposal = chains.perturbation * variables.to_columns(share.where(chosen, 1))
        shrinks = gain.any(2, keepdim=True)
        if exchanges:
            limits = SHRINKING_SHARES if self.oracle.task.threat.norm == 2 else LINF_SHRINKING_SHARES
            shrinks &= numbers[..., :1] < (2 * chains.luck).clamp(*limits)
            proposal = proposal.where(shrinks, self._exchange(sizes, draw + 1))
        answer = self.oracle.ask(proposal, active, below=chains.cost)

        met = answer.met[..., None]
        chosen &= shrinks
        alone = chosen & (chosen.sum(2, keepdim=True) == 1)
        learnt = (chains.floor / share).where(share > 0, UNTRIED).where(met, share)
        chains.floor = learnt.where(alone, chains.floor).masked_fill(met & ~shrinks, UNTRIED)
        undid = (chosen & (share == 0)).any(2, keepdim=True)
        chains.stride = (chains.stride * (0.5 + met)).clamp_min(1).where(undid, chains.stride)
        chains.luck = met.to(sizes).lerp(chains.luck, SHRINKING_MEMORY).where(shrinks, chains.luck)
        chains.perturbation = answer.perturbation.where(met, chains.perturbation)
        chains.cost = answer.cost.minimum(chains.cost)

    def _possible_gain(self, sizes: Tensor, precision: float) -> Tensor:
        """Return by how much each variable's squared size might still fall, or 0 if that is too little."""
        floor, cost = self.chains.floor, self.chains.cost[..., None]
        gain = sizes * (1 - floor.clamp_min(0).square())
        worthwhile = ~self.variables.unordered & (gain > 2 * precision * cost.square())
        if self.oracle.task.threat.norm == math.inf:
            worthwhile &= sizes >= sizes.amax(2, keepdim=True) * (1 - precision)
        return gain * ((floor < 0) | worthwhile)

    def _shrinking(self, priority: Tensor) -> tuple[Tensor, Tensor]:
        """Choose variables, and the share of each change that is to stay. Undoing comes before bisecting."""
        floor = self.chains.floor
        untried = (floor < 0) & (priority > 0)
        undoes = untried.any(2, keepdim=True)
        chosen = _highest(priority * (untried | ~undoes), self.chains.stride.where(undoes, 1))
        return chosen, ((1 + floor) / 2).where(~undoes, 0)

    def _exchange(self, sizes: Tensor, draw: int) -> Tensor:
        """Undo some changes, take others from a donor, and give these the room that is left."""
        oracle, variables, present = self.oracle, self.variables, self.chains.perturbation
        numbers = oracle.uniform(present.shape[1], 7 + 2 * variables.count + present.shape[2], draw)
        source, blind, nearer, drops, adds, mode, keeps = numbers[..., :7].split(1, 2)
        drop_order, add_order, noise = numbers[..., 7:].tensor_split(
            [variables.count, 2 * variables.count], 2
        )
        least, most = EXCHANGE_GAINS
        radius = self.chains.cost[..., None].nan_to_num(0, 0) * (-least * (most / least) ** nearer).exp()

        pool = torch.cat([self.donors, present], 1)
        donor = take(pool, (source[..., 0] * pool.shape[1]).long())
        donor = donor.where(blind > BLIND_SHARE, self._random_changes(noise, radius))
        offered = variables.sizes(donor)
        offered = (offered > 0) & ~(variables.unordered & (offered > radius.square()))
        added = _highest(
            add_order * offered, (variables.count + 1) ** adds - (mode < DROPPING_SHARE).to(mode)
        )
        changed = sizes > 0
        dropped = _highest(drop_order * changed, (changed.sum(2, keepdim=True) + 2) ** drops - 1)
        if oracle.task.threat.norm == math.inf:
            dropped &= variables.unordered | (keeps > LINF_KEEPING_SHARE)
        dropped |= variables.unordered & (sizes > radius.square())

        added = variables.to_columns(added)
        proposal = donor.where(added, present * ~variables.to_columns(dropped))
        return variables.filled(proposal, ~oracle.unordered & (added | (mode < RESCALING_SHARE)), radius)

    def _random_changes(self, noise: Tensor, radius: Tensor) -> Tensor:
        """Turn uniform numbers into changes within the radius, and into any categories."""
        oracle = self.oracle
        low, high = oracle.box
        changes = ((2 * noise - 1) * radius).clamp(low, high)
        if not oracle.unordered.any():
            return changes
        categories = oracle.valid(low.lerp(high, noise).nan_to_num(0, 0, 0))
        return categories.where(oracle.unordered, changes)


def _highest(priority: Tensor, count: Tensor) -> Tensor:
    """Mark each chain's variables of highest positive priority, as many as `count` rounded down."""
    ranked = torch.nn.functional.pad(priority.sort(dim=2, descending=True).values, (0, 1))
    return priority > ranked.gather(2, count.long().clamp(0, priority.shape[2]))


def _keep_where_idle(chains: Chains, before: Chains, active: Tensor) -> None:
    """Put back the chains of inputs that have stopped, so that none depends on how long the others run."""
    if not active.all():
        for name, values in vars(before).items():
            getattr(chains, name)[~active] = values[~active]
