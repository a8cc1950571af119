"""Projections onto the part of a norm's ball that lies inside a box."""

import torch
from torch import Tensor

L1_BISECTIONS = 20  # of the soft threshold; what then remains of the excess is scaled away


def project_onto_ball(
    perturbation: Tensor, box: tuple[Tensor, Tensor], norm: float, radius: float, channels: int
) -> Tensor:
    """Bring each flat row into the box, and within `radius` in L0, L1 or L2.

    In L0 and L1 the result is the nearest such point. In L2 the row is clipped and then scaled, so that
    none of the radius is spent outside the box.
    """
    if norm == 0:
        return _keep_pixels(perturbation, box, int(radius), channels)
    clipped = _shrink_to_radius(perturbation, box, radius) if norm == 1 else perturbation.clamp(*box)
    length = torch.linalg.vector_norm(clipped, norm, dim=1, keepdim=True)
    return clipped * (radius / length).nan_to_num(1).clamp_max(1)


def _shrink_to_radius(perturbation: Tensor, box: tuple[Tensor, Tensor], radius: float) -> Tensor:
    """Find the least soft threshold after which the clipped row fits (Croce and Hein 2021)."""
    size = perturbation.abs()
    room = torch.where(perturbation > 0, box[1], -box[0])
    high = size.amax(1, keepdim=True)
    low = torch.zeros_like(high)
    for _ in range(L1_BISECTIONS):
        middle = (low + high) / 2
        fits = (size - middle).relu_().clamp_max_(room).sum(1, keepdim=True) <= radius
        low, high = low.where(fits, middle), middle.where(fits, high)
    return (size - low).relu_().clamp_max_(room) * perturbation.sign()


def _keep_pixels(perturbation: Tensor, box: tuple[Tensor, Tensor], count: int, channels: int) -> Tensor:
    """Keep the `count` pixels whose removal would move the row furthest (Croce and Hein 2019)."""
    clipped = perturbation.clamp(*box)
    worth = (clipped * (2 * perturbation - clipped)).unflatten(1, (channels, -1)).sum(1)
    kept = torch.zeros_like(worth).scatter_(1, worth.topk(min(count, worth.shape[1])).indices, 1)
    return (clipped.unflatten(1, (channels, -1)) * kept[:, None]).flatten(1)
