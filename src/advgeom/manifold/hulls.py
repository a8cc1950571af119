"""Projection onto convex hulls."""

from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.kernels import over_rows
from advgeom.core.validation import as_inputs
from advgeom.manifold._kernels.hull_projection import project_rows
from advgeom.manifold.neighbour_search import as_points, as_rows, to_device, working_type


def project(points: Any, vertices: Any) -> tuple[Tensor, Tensor]:
    """Project each point onto the convex hull of its own vertices.

    This minimises |x - sum_i w_i v_i| over w >= 0 with sum_i w_i = 1 (Pócoš, Bečková and Farkaš 2022,
    equation 2), by an active-set method in double precision.

    Parameters
    ----------
    points
        The points x, of shape (n, d).
    vertices
        The vertices v of each point's hull, of shape (n, k, d).

    Returns
    -------
    distances, weights
        Of shapes (n,) and (n, k), on the points' device. Where vertices are affinely dependent, the
        weights are one of the several that reach the distance.

    Raises
    ------
    AdvgeomError
        If the shapes do not match, a value is not finite, or the squared distances overflow.

    Examples
    --------
    >>> project(torch.tensor([[0.0, 2.0]]), torch.tensor([[[-1.0, 0.0], [1.0, 0.0]]]))
    (tensor([2.]), tensor([[0.5000, 0.5000]]))
    """
    points = as_inputs(points, "points")
    vertices = as_points(vertices, "vertices")
    if vertices.shape[:1] + vertices.shape[2:] != points.shape or not vertices.shape[1]:
        raise AdvgeomError(
            f"points has shape {tuple(points.shape)} and vertices {tuple(vertices.shape)}. "
            "Pass (n, d) and (n, k, d): one or more vertices for each point."
        )
    n, k = vertices.shape[:2]
    dtype = working_type(points, vertices)
    table = as_rows(vertices.flatten(0, 1), dtype)
    distances, weights = project_indexed(as_rows(points, dtype), table, torch.arange(n * k).view(n, k))
    if bool(distances.isnan().any()):
        as_inputs(vertices, "vertices")
        raise AdvgeomError(
            "The squared distances to the vertices overflow. Scale the points and vertices down."
        )
    return to_device(distances, points.device, dtype), to_device(weights, points.device, dtype)


def project_indexed(points: Tensor, table: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Project onto the hulls of `table[indices]` without copying them. Nearest vertex first is quickest."""
    distances = torch.empty(len(points), dtype=torch.float64)
    weights = torch.empty(indices.shape, dtype=torch.float64)
    arrays = points.numpy(), table.numpy(), indices.contiguous().numpy(), distances.numpy(), weights.numpy()
    over_rows(project_rows, len(points), *arrays, grain=4)
    return distances, weights
