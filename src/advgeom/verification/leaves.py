"""Exact multipliers for a subdomain in which every ReLU's sign is fixed, from a linear programme.

Gradient ascent is slow to show that a thin subdomain is empty, which is common with few features. HiGHS
solves such a case outright. Its multipliers are checked like any others, so no proof trusts the solver.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advgeom.verification.reduced import Reduced
from advgeom.verification.region import Region

L2_CUTS = 6  # tangents that approximate the L2 ball, each added where the last solution left it


class Solution(NamedTuple):
    """The arguments of `Reduced.dual_bound` as columns, and the most adversarial perturbation."""

    objective: Tensor
    multipliers: Tensor
    perturbation: Tensor


def solve_leaf(network: Reduced, margin: int, active: Tensor) -> Solution | None:
    """Minimise the greatest of a margin and the violations of the ReLUs' signs, which are all linear.

    If that is positive, no point with these signs is adversarial. Return None if the solver fails.
    """
    system = torch.eye(len(network), dtype=torch.float64, device=active.device) - network.hidden * active
    rows = torch.cat([network.inputs, network.bias], 1)
    rows = torch.linalg.solve_triangular(system, rows, upper=False)
    signs = 1 - 2 * active.double()
    signs[network.margins] = 0
    signs[margin] = 1
    scales = signs / (network.upper - network.lower)[:, 0].clamp_min(1e-30)
    used = scales.nonzero()[:, 0]
    functions = (rows * scales[:, None])[used]
    functions[:, :-1] = network.region.scaled(functions[:, :-1])
    found = _least_maximum(functions.cpu().numpy(), network.region)
    if found is None:
        return None
    weights, perturbation = (torch.from_numpy(part).to(rows) for part in found)
    weights = torch.zeros_like(scales).index_copy_(0, used, weights).mul_(scales)[:, None]
    objective = torch.zeros_like(weights)
    objective[margin] = weights[margin].clamp_min(0)
    multipliers = torch.linalg.solve_triangular(system.T, weights, upper=True)
    return Solution(objective, multipliers, network.region.scaled(perturbation))


def _least_maximum(functions: np.ndarray, region: Region) -> tuple[np.ndarray, np.ndarray] | None:
    """Minimise the greatest of some affine functions. Return their multipliers and the minimiser.

    The variables are the perturbation's positive part, its negative part, and that greatest value.
    """
    from scipy.optimize import linprog  # which takes a while to load

    slopes, offsets = functions[:, :-1], functions[:, -1]
    count, features = slopes.shape
    matrix = np.hstack([slopes, -slopes, -np.ones((count, 1))])
    limits = -offsets
    if region.norm == 1:
        matrix = np.vstack([matrix, np.r_[np.ones(2 * features), 0]])
        limits = np.r_[limits, region.radius]
    most = np.r_[torch.cat([region.upper, -region.lower]).cpu().numpy(), math.inf]
    bounds = np.stack([np.r_[np.zeros(2 * features), -math.inf], most], 1)
    for _ in range(L2_CUTS + 1):
        result = linprog(np.r_[np.zeros(2 * features), 1], matrix, limits, bounds=bounds)
        if not result.success:
            return None
        point = result.x[:features] - result.x[features:-1]
        length = np.linalg.norm(point)
        if region.norm != 2 or result.fun > 0 or length <= region.radius:
            break
        matrix = np.vstack([matrix, np.r_[point, -point, 0] / length])
        limits = np.r_[limits, region.radius]
    return -result.ineqlin.marginals[:count], point
