"""Steps inside an Linf or L2 budget, shared by the fixed-budget methods."""

import math

import torch
from torch import Tensor

from advgeom.attacks.task import Task
from advgeom.threat.norms import unit_length


def ascent(gradient: Tensor, norm: float) -> Tensor:
    """The direction of norm 1 in which the loss rises fastest."""
    return gradient.sign() if norm == math.inf else unit_length(gradient)


def project(task: Task, change: Tensor, norm: float) -> Tensor:
    """Into the bounds and the budget. Clipping comes first, so that no budget is spent outside them."""
    change = change.clamp(*task.box)
    if norm == math.inf:
        return change
    length = torch.linalg.vector_norm(change, dim=1, keepdim=True)
    room = task.budget * (1 - 1e-5)  # adding the change to the input rounds it
    return change * (room / length).nan_to_num(1).clamp_max(1)


def random_start(task: Task, norm: float) -> Tensor:
    """Uniform in the Linf ball, or on the L2 sphere."""
    features = task.clean.shape[1]
    draw = 2 * task.uniform(features) - 1 if norm == math.inf else unit_length(task.normal(features))
    return project(task, task.budget * draw, norm)
