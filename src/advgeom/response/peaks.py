"""The top and the width of a tuning curve, found by asking the neuron and not read from a sampled curve.

All neurons advance together, so that the model sees large batches.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Curve = Callable[[Tensor, Tensor], Tensor]  # neurons' rows and (rows, k) positions -> (rows, k) responses
CLIMBS = 4  # halvings of the step toward a peak
BISECTIONS = 3  # of the interval that holds the half height, before a straight line is drawn across it


def climb(curve: Curve, starts: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Return each neuron's peak and its height, within two `step`s of the best of its (n, k) `starts`."""
    rows = torch.arange(len(starts))
    height, best = curve(rows, starts).max(1)
    peak = starts[rows, best]
    for halving in range(CLIMBS):
        tried = peak[:, None] + torch.tensor([-step, step]) / 2**halving
        higher, best = curve(rows, tried).max(1)
        peak, height = tried[rows, best].where(higher > height, peak), higher.maximum(height)
    return peak, height


def full_width(curve: Curve, peak: Tensor, height: Tensor, offsets: Sequence[float]) -> Tensor:
    """Return each peak's full width at half height, or NaN if a side is still above that at all `offsets`."""
    rows, side = torch.arange(len(peak)).repeat(2), torch.tensor([-1, 1]).repeat_interleave(len(peak))
    # For each side of each peak, an offset and the excess over half height there: inside it, and outside.
    inner = torch.stack([torch.zeros_like(peak), height / 2], 1)[rows]
    outer = torch.full_like(inner, math.nan)

    def narrow(chosen: Tensor, offset: Tensor) -> None:
        owners = rows[chosen]
        excess = curve(owners, (peak[owners] + side[chosen] * offset)[:, None])[:, 0] - height[owners] / 2
        points = torch.stack([offset, excess], 1)
        inner[chosen[excess >= 0]] = points[excess >= 0]
        outer[chosen[excess < 0]] = points[excess < 0]

    for offset in offsets:
        unbounded = (outer[:, 0].isnan() & (height[rows] > 0)).nonzero()[:, 0]
        narrow(unbounded, peak.new_full((len(unbounded),), offset))
    bounded = outer[:, 0].isfinite().nonzero()[:, 0]
    for _ in range(BISECTIONS):
        narrow(bounded, (inner[bounded, 0] + outer[bounded, 0]) / 2)
    crossings = inner[:, 0].lerp(outer[:, 0], inner[:, 1] / (inner[:, 1] - outer[:, 1]))
    return crossings.reshape(2, -1).sum(0)
