"""Starts and steps inside an Linf or L2 budget, shared by the fixed-budget methods."""

import math

from torch import Tensor

from advgeom.attacks.task import Task
from advgeom.threat.norms import unit_length


def steepest_ascent(gradient: Tensor, norm: float) -> Tensor:
    """Return the direction of norm 1 in which the loss rises fastest."""
    return gradient.sign() if norm == math.inf else unit_length(gradient)


def random_start(task: Task) -> Tensor:
    """Draw a perturbation uniformly from the Linf ball, or from the L2 sphere."""
    features = task.clean.shape[1]
    if task.threat.norm == math.inf:
        return task.project(task.threat.budget * (2 * task.uniform(features) - 1))
    return task.project(task.threat.budget * unit_length(task.normal(features)))
