"""Projection onto convex hulls."""

from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.kernels import over_rows
from advgeom.core.validation import as_inputs
from advgeom.manifold.active_set import project_rows
from advgeom.manifold.search import as_points, as_rows, working_type


def project(points: Any, vertices: Any) -> tuple[Tensor, Tensor]:
    """The distances (n,) and weights (n, k) of points (n, d) projected onto the hulls of vertices (n, k, d).

    Minimises |x - sum_i w_i v_i| over w >= 0 with sum w = 1 (Pócoš, Bečková and Farkaš 2022, equation 2).
    Where vertices are affinely dependent, the weights are one of the several that reach the distance.
    """
    points, vertices = as_inputs(points, "points"), as_points(vertices, "vertices")
    if vertices.shape[:1] + vertices.shape[2:] != points.shape or not vertices.shape[1]:
        raise AdvgeomError(
            f"points has shape {tuple(points.shape)} and vertices {tuple(vertices.shape)}. "
            "Pass (n, d) and (n, k, d): one or more vertices for each point."
        )
    (n, k), dtype = vertices.shape[:2], working_type(points, vertices)
    table = as_rows(vertices.flatten(0, 1), dtype)
    distances, weights = project_indexed(as_rows(points, dtype), table, torch.arange(n * k).view(n, k))
    if bool(distances.isnan().any()):
        as_inputs(vertices, "vertices")
        raise AdvgeomError(
            "The squared distances to the vertices overflow. Scale the points and vertices down."
        )
    return distances.to(points.device, dtype), weights.to(points.device, dtype)


def project_indexed(points: Tensor, table: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`project` with the vertices table[indices], never gathered. Quickest with the nearest first."""
    distances = torch.empty(len(points), dtype=torch.float64)
    weights = torch.empty(indices.shape, dtype=torch.float64)
    arrays = points.numpy(), table.numpy(), indices.contiguous().numpy(), distances.numpy(), weights.numpy()
    over_rows(project_rows, len(points), *arrays, grain=4)
    return distances, weights
