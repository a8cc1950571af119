"""Splitting queries into groups whose neighbours fit in memory together."""

import torch
from torch import Tensor

from advgeom.manifold._kernels.grouping import grow_groups


def overlapping_groups(indices: Tensor, capacity: int) -> list[Tensor]:
    """Group the rows of `indices`, so that a group's rows and distinct values number at most `capacity`.

    A group grows by the row that adds the fewest new values, so that few values are in several groups.
    """
    m, k = indices.shape
    values = indices.flatten()
    ends = values.bincount().cumsum(0)
    order, groups = torch.empty(2, m, dtype=torch.int64)
    users = values.argsort(stable=True) // k
    grow_groups(
        indices.contiguous().numpy(), users.numpy(), ends.numpy(), capacity, order.numpy(), groups.numpy()
    )
    return list(order.split(groups.bincount().tolist()))
