"""Planes across a decision boundary that stay within the bounds of the input.

Clipping a plane to the bounds would fold it, and then even a linear model's boundary would look bent.
Instead each feature's part in the plane's two directions is reduced until the plane fits, so that it
remains a true plane. A feature on a bound has no part in it at all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.response.planes import axes
from advgeom.threat.norms import unit_length

# Reducing some features makes the others move more, so it is repeated. Later rounds gain little reach.
ROUNDS = 6
# A feature that moves too far is reduced to this share of its room, which leaves space for later rounds.
SHARE_OF_ROOM = 0.8


class BoundedPlanes(NamedTuple):
    """Planes through points of a boundary. All tensors are on the CPU.

    Attributes
    ----------
    axes
        Orthonormal axes, as (planes, 2, features). The first crosses the boundary and the second runs
        along it. They are zero where the directions span no plane.
    reach
        How far a point may go along both axes at once without leaving the bounds.
    cosine
        Of the angle between the plane and the boundary's normal among the features that are not on a bound.
        By Meusnier's theorem, the curvature in the plane times this cosine is the curvature in the plane
        that holds the normal and the second axis.
    """

    axes: Tensor
    reach: Tensor
    cosine: Tensor


def planes_within_bounds(normal: Tensor, direction: Tensor, room: Tensor, reach: Tensor) -> BoundedPlanes:
    """Span a plane by each `normal` and `direction`, changed as needed to fit within the bounds.

    `room` holds each feature's distance to its nearer bound, and `reach` how far each plane should extend.
    Where the bounds are far enough away, the plane is exactly that of the two vectors.
    """
    weights = (room > 0).to(normal)
    normal = unit_length(normal * weights)
    best = None
    for _ in range(ROUNDS):
        frames, cosine = _turned_to_normal(axes(normal * weights, direction * weights), normal)
        movement = frames.abs().sum(1)  # of each feature, at the corners of a plane of reach one
        allowed = (room / movement).where(movement > 0, torch.inf)
        found = BoundedPlanes(frames, allowed.amin(1).minimum(reach), cosine)
        best = found if best is None else _wider(best, found)
        too_far = allowed < reach[:, None]
        if not too_far.any():
            break
        weights = weights * (SHARE_OF_ROOM * allowed / reach[:, None]).where(too_far, 1).to(weights)
    assert best is not None
    return best


def _turned_to_normal(frames: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
    """Turn axes within their plane so that the first is nearest to the normal, and return its cosine too."""
    projection = (frames * normal[:, None]).sum(2)
    along, across = unit_length(projection).T
    rotation = torch.stack([along, across, -across, along], 1).reshape(-1, 2, 2)
    return rotation @ frames, projection.norm(dim=1)


def _wider(old: BoundedPlanes, new: BoundedPlanes) -> BoundedPlanes:
    """Take each plane from `new` if it is still a plane there and reaches further."""
    better = (new.reach > old.reach) & (new.cosine > 0)
    return BoundedPlanes(
        axes=new.axes.where(better[:, None, None], old.axes),
        reach=new.reach.where(better, old.reach),
        cosine=new.cosine.where(better, old.cosine),
    )
