"""The greedy loop of `grouping.overlapping_groups`."""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel


@kernel
def grow_groups(
    indices: ndarray, users: ndarray, ends: ndarray, capacity: int, order: ndarray, groups: ndarray
) -> None:
    """Write the rows into `order` as they are placed, and the number of each one's group into `groups`.

    `users[ends[v - 1] : ends[v]]` are the rows that hold the value v. `missing` counts each row's values
    that the present group lacks, and `held_by` is the last group that took each value.
    """
    m, k = indices.shape
    placed = 1 << 30
    missing = np.full(m, k, np.int32)
    held_by = np.full(len(ends), -1, np.int32)
    group = 0
    size = 0
    for step in range(m):
        least = np.int32(placed)
        row = 0
        for i in range(m):
            least = min(least, missing[i])
        while missing[row] != least:
            row += 1
        if size + least + 1 > capacity:
            group = group + 1
            size = 0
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
