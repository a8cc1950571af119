"""Splitting queries into groups whose neighbours fit in memory together."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from advgeom.core.kernels import kernel


def overlapping_groups(indices: Tensor, capacity: int) -> list[Tensor]:
    """Groups of the rows of `indices`, each with at most `capacity` rows and distinct values together.

    A group grows by the row that adds the fewest new values, so that few values are in several groups.
    """
    m, k = indices.shape
    values = indices.flatten()
    ends = values.bincount().cumsum(0)
    order, groups = torch.empty(2, m, dtype=torch.int64)
    users = values.argsort(stable=True) // k
    _grow(indices.contiguous().numpy(), users.numpy(), ends.numpy(), capacity, order.numpy(), groups.numpy())
    return list(order.split(groups.bincount().tolist()))


@kernel
def _grow(
    indices: ndarray, users: ndarray, ends: ndarray, capacity: int, order: ndarray, groups: ndarray
) -> None:
    m, k = indices.shape
    placed = 1 << 30
    missing, held_by = np.full(m, k, np.int32), np.full(len(ends), -1, np.int32)
    group, size = 0, 0
    for step in range(m):
        least, row = np.int32(placed), 0
        for i in range(m):
            least = min(least, missing[i])
        while missing[row] != least:
            row += 1
        if size + least + 1 > capacity:
            group, size = group + 1, 0
            for i in range(m):
                missing[i] = k if missing[i] <= k else placed
        for value in indices[row]:
            if held_by[value] != group:
                held_by[value] = group
                size += 1
                for at in range(ends[value - 1] if value else 0, ends[value]):
                    missing[users[at]] -= 1
        order[step], groups[step], missing[row] = row, group, placed
        size += 1
