"""Choosing the wrong classes that a minimal attack aims at."""

import math

import torch
from torch import Tensor

from advgeom.attacks.task import Task

SHORTLIST = 16  # classes that are linearised, however many the model has; each costs a backward pass
BY_LOGIT = 4  # of those, the ones that are taken for their high logits
PROBES = 32  # random directions, which measure the length of every class's gradient to about 12%
PROBE_SIZE = 0.01  # of each feature's range: above rounding, and within one linear piece or a few


def shortlist(task: Task) -> Tensor:
    """Return the wrong classes worth aiming at, as (rows, classes).

    A class's linearised distance is its gap to the label's logit over the length of that gap's gradient.
    A class with a low logit is therefore near if its gradient is steep. For a normal random direction u,
    E[(g . u)^2] = |g|^2, so a few forward passes measure that length for all classes at once.
    """
    if task.target is not None:
        return task.target[:, None]
    by_logit = task.goal.strongest_wrong_classes(task.logits, task.label, SHORTLIST)
    if task.logits.shape[1] <= SHORTLIST + 1:
        return by_logit
    gaps = _gaps(task, task.logits)
    squares = torch.zeros_like(gaps)
    for draw in range(PROBES):
        noise = PROBE_SIZE * task.scale * task.normal(task.clean.shape[1], draw)
        squares += (_gaps(task, task.logits_at(noise)) - gaps).square().nan_to_num(0)
    nearness = (squares.sqrt() / gaps).nan_to_num(0).scatter(1, by_logit[:, :BY_LOGIT], math.inf)
    return task.goal.strongest_wrong_classes(nearness, task.label, SHORTLIST)


def _gaps(task: Task, logits: Tensor) -> Tensor:
    """Return how far each class is behind the label, or for rubbish behind the first class."""
    return logits.gather(1, task.label.clamp_min(0)[:, None]) - logits
