"""The minimal perturbation of a model whose margin is a sum over columns: a multiple-choice knapsack."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.attacks._kernels.knapsack import solve_rows
from advgeom.core.kernels import over_rows

# Each variable can lose one step of distance, so few variables get the most steps. Many share this number.
FEWEST_BUCKETS, MOST_BUCKETS, SHARED_BUCKETS = 64, 2048, 1 << 15
ROWS_PER_THREAD = 64


class Solution(NamedTuple):
    """Each row's option for each variable, its continuous perturbation, and the cost of both together."""

    chosen: Tensor
    continuous: Tensor
    cost: Tensor


def cost_of(size: Tensor, norm: float) -> Tensor:
    """Return what a change of one feature adds to a norm, before the root is taken."""
    return (size != 0).to(size) if norm == 0 else size.square() if norm == 2 else size.abs()


def solve(
    norm: float,
    ends: Tensor,
    cost: Tensor,
    gain: Tensor,
    gradient: Tensor,
    box: tuple[Tensor, Tensor],
    needed: Tensor,
    limit: Tensor,
) -> Solution:
    """Choose one option per variable, and move the continuous columns, to gain enough at the least cost.

    Parameters
    ----------
    norm
        The norm, whose costs `cost_of` gives.
    ends
        Where each variable's options begin, and at last where they end.
    cost, gain
        Of each option, as (rows, options). Every variable needs one that costs nothing.
    gradient, box
        The slopes and finite limits of the continuous columns. The slope of any other column is zero.
    needed, limit
        The gain to reach, and the most that the options together may cost.
    """
    room = torch.where(gradient > 0, box[1], -box[0])
    slope = gradient.abs() * (room > 0)
    ranks = {0: -slope * room, 1: -slope, 2: room / slope, math.inf: room}
    order = ranks[norm].argsort(dim=1, stable=True)
    given = (cost, gain, slope.gather(1, order), room.gather(1, order), needed, limit)
    arrays = [tensor.cpu().double().contiguous().numpy() for tensor in given]
    chosen = torch.empty(len(cost), len(ends) - 1, dtype=torch.int64)
    moves = torch.empty(slope.shape, dtype=torch.float64)
    total = torch.empty(len(cost), dtype=torch.float64)
    buckets = min(max(FEWEST_BUCKETS, SHARED_BUCKETS // len(ends)), MOST_BUCKETS)
    results = chosen.numpy(), moves.numpy(), total.numpy()
    over_rows(
        solve_rows,
        len(cost),
        float(norm),
        buckets,
        ends.cpu().numpy(),
        *arrays,
        *results,
        grain=ROWS_PER_THREAD,
    )
    continuous = torch.zeros_like(slope).scatter_(1, order, moves.to(slope.dtype).to(slope)) * gradient.sign()
    return Solution(chosen.to(cost.device), continuous, total.to(slope.dtype).to(slope))
