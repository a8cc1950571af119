"""How much of the margin's change along a line its gradient accounts for."""

import torch
from torch import Tensor


def unexplained_share(values: list[Tensor], slopes: list[Tensor]) -> Tensor:
    """Return the share of each row's change that the trapezoid rule misses, near 0 for a true gradient.

    `values` and `slopes` are taken at evenly spaced points from 0 to 1. Jumps, as under
    winner-take-all or rounding, and wrong gradients both show.
    """
    actual = torch.stack(values).diff(dim=0)
    slope = torch.stack(slopes).nan_to_num(0, 0, 0)
    foretold = (slope[1:] + slope[:-1]) / (2 * len(actual))
    return ((actual - foretold).abs().sum(0) / actual.abs().maximum(foretold.abs()).sum(0)).nan_to_num(0)
