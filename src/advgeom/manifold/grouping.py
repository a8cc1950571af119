"""Splitting queries into groups whose neighbours fit in memory together."""

import numpy as np
import torch
from torch import Tensor


def fitting_groups(indices: Tensor, capacity: int) -> list[Tensor]:
    """Split the rows of `indices` into runs, whose rows and distinct values number at most `capacity`.

    Few values fall in several runs if the rows are in order of their class, as a trace's queries are.
    """
    groups = []
    start = 0
    while start < len(indices):
        rest = indices[start : start + capacity].numpy()
        first_users = np.unique(rest, return_index=True)[1] // rest.shape[1]
        sizes = (1 + np.bincount(first_users, minlength=len(rest))).cumsum()
        stop = start + max(1, int((sizes <= capacity).sum()))
        groups.append(torch.arange(start, stop))
        start = stop
    return groups
