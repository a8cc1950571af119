"""The cheapest way to gain a margin with discrete options and continuous columns, by dynamic programming.

Costs are those of the norm before its root is taken, so they add up, except in Linf, where the largest
counts. The kernel is tested against brute force.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel, subroutine


@kernel
def solve_rows(
    start: int,
    stop: int,
    norm: float,
    buckets: int,
    ends: ndarray,
    cost: ndarray,
    gain: ndarray,
    slope: ndarray,
    room: ndarray,
    needed: ndarray,
    limit: ndarray,
    chosen: ndarray,
    moves: ndarray,
    total: ndarray,
) -> None:
    """Write each row's option for each variable, its continuous moves, and their total cost.

    Variable v has the options from `ends[v]` to `ends[v + 1]`. After each variable, only the combinations
    that no cheaper one beats are kept, and at most one in each of `buckets` steps of distance up to `limit`.
    If none gains enough, the one that gains most is written, with an infinite total.
    """
    variables = len(ends) - 1
    parents = np.empty((variables, buckets + 1), np.int32)
    options = np.empty((variables, buckets + 1), np.int32)
    front, grown = np.empty((2, buckets + 1)), np.empty((2, buckets + 1))
    for i in range(start, stop):
        front[0, 0], front[1, 0], size = 0.0, 0.0, 1
        for v in range(variables):
            _extend(
                front,
                size,
                cost[i],
                gain[i],
                ends[v],
                ends[v + 1],
                norm,
                limit[i],
                grown,
                parents[v],
                options[v],
            )
            size = _keep_front(grown, front, parents[v], options[v])
        best, total[i] = size - 1, np.inf
        for state in range(size):
            rest = _complete(needed[i] - front[1, state], slope[i], room[i], norm, moves[i])
            if _combined(front[0, state], rest, norm) < total[i]:
                best, total[i] = state, _combined(front[0, state], rest, norm)
        _complete(needed[i] - front[1, best], slope[i], room[i], norm, moves[i])
        for v in range(variables - 1, -1, -1):
            chosen[i, v] = options[v, best]
            best = parents[v, best]


@subroutine
def _combined(first: float, second: float, norm: float) -> float:
    return max(first, second) if norm == np.inf else first + second


@subroutine
def _extend(
    front: ndarray,
    size: int,
    cost: ndarray,
    gain: ndarray,
    first: int,
    last: int,
    norm: float,
    limit: float,
    grown: ndarray,
    parents: ndarray,
    options: ndarray,
) -> None:
    """Add each option of one variable to each combination so far, and keep the best gain in each bucket."""
    buckets = grown.shape[1] - 1
    for bucket in range(buckets + 1):
        grown[0, bucket], grown[1, bucket] = np.inf, -np.inf
    for option in range(first, last):
        for state in range(size):
            spent = _combined(front[0, state], cost[option], norm)
            if not spent <= limit:
                break
            share = spent / limit if spent > 0 else 0.0
            bucket = min(buckets, int(np.ceil(buckets * (np.sqrt(share) if norm == 2 else share))))
            gained = front[1, state] + gain[option]
            if gained > grown[1, bucket] or (gained == grown[1, bucket] and spent < grown[0, bucket]):
                grown[0, bucket], grown[1, bucket] = spent, gained
                parents[bucket], options[bucket] = state, option


@subroutine
def _keep_front(grown: ndarray, front: ndarray, parents: ndarray, options: ndarray) -> int:
    """Move the combinations that gain more than all cheaper ones to the front, and return their number."""
    size, highest = 0, -np.inf
    for bucket in range(grown.shape[1]):
        if grown[1, bucket] > highest:
            highest = grown[1, bucket]
            front[0, size], front[1, size] = grown[0, bucket], highest
            parents[size], options[size] = parents[bucket], options[bucket]
            size += 1
    return size


@subroutine
def _complete(needed: float, slope: ndarray, room: ndarray, norm: float, moves: ndarray) -> float:
    """Gain the rest with continuous columns, and return the cost, which is infinite if they cannot.

    In L0 and L1 the columns come best first, and each is used up in turn. In L2 and Linf all move together,
    and they come in the order in which they reach their bounds.
    """
    rate, spent = 0.0, 0.0
    for j in range(len(slope)):
        moves[j] = 0
        rate += slope[j] ** 2 if norm == 2 else slope[j]
    enough = 1e-9 * needed  # what rounding may leave over
    for j in range(len(slope)):
        if needed <= max(enough, 0) or slope[j] == 0:
            continue
        speed = slope[j] if norm == 2 else 1.0
        share = slope[j] * speed / rate if norm > 1 and rate > slope[j] * speed else 1.0
        moves[j] = min(room[j], share * needed / slope[j])
        needed -= slope[j] * moves[j]
        rate -= slope[j] * speed
        spent = _combined(spent, 1.0 if norm == 0 else moves[j] ** 2 if norm == 2 else moves[j], norm)
    return spent if needed <= max(enough, 0) else np.inf
