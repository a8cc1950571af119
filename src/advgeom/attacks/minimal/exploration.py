"""A search without gradients for what gradients cannot see from where the other rounds have been.

A category code, a clipped feature or a rule on the raw input can put an example close by in a direction along
which the gradient is zero. Such features are probed one at a time. In a few dimensions the whole ball can be
sampled too, which also finds islands of another class.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advgeom.attacks.line_search import search_line
from advgeom.attacks.task import Task

FEW_FEATURES = 8  # up to this many, random points cover a ball well enough to be worth their passes
PROBED_FEATURES = 32  # the most features of a wider table that are probed
PROBE_SHARES = (0.98, 0.6, 0.3)  # of the best distance; a category's effect need not grow with the move
SAMPLES = 32  # per input and pass, which bounds the memory
SAMPLE_PASSES = 6
# Local samples lie from one best distance away from the candidate down to a hundredth of it.
LOCAL_DECADES = 2
JUST_INSIDE = 0.997  # of the best distance: where samples are put, so that each success is a gain
GAIN = 0.99  # an input whose distance falls below this share of what it was is explored again ...
REPEATS = 6  # ... up to this often


@dataclass(frozen=True)
class Exploration:
    """Probes and samples points nearer than the best candidate, for inputs that are plain vectors or tiny."""

    def run(self, task: Task) -> None:
        """Improve each row's candidate."""
        task = task[task.found]
        task = task[_has_few_features(task) | (len(task.threat.shape) == 1)]
        for repeat in range(REPEATS):
            if not len(task):
                return
            before = task.best_score
            _probe_features(task)
            if task.threat.norm and len(few := task[_has_few_features(task)]):
                for number in range(SAMPLE_PASSES):
                    _sample(few.fork(repeat * SAMPLE_PASSES + number), local=number % 2 == 1)
            improved = task[task.best_score < before]
            search_line(improved, improved.best)
            task = task[task.best_score < GAIN * before]


def _free(task: Task) -> Tensor:
    return task.box[0] < task.box[1]


def _has_few_features(task: Task) -> Tensor:
    return _free(task).sum(1) <= FEW_FEATURES


def _probe_features(task: Task) -> None:
    """Move single features, both ways and by several amounts.

    All of a few are moved. So are those of a table with units, where one column can span many of them and
    the margin need not be monotone along it. Of any other input, the flat features are moved.
    """
    chosen = _free(task)
    every = _has_few_features(task) | (task.threat.unit is not None)
    if not every.all():
        plain = replace(task, search=replace(task.search, bpda=False))
        chosen &= every[:, None] | (plain.evaluate(task.best / 2, gradient=True).gradient == 0)
    if task.threat.columns is not None:  # groups and codes have a search of their own
        chosen &= (task.threat.columns.group < 0) & ~task.threat.columns.codes
    low, high = task.finite_box
    rows, features = (chosen & (chosen.cumsum(1) <= PROBED_FEATURES)).nonzero().T
    reach = math.inf if task.threat.norm == 0 else task.best_score[rows]
    for end in (low, high):
        room = end[rows, features]
        for part in (
            torch.arange(len(rows), device=rows.device).split(SAMPLES * len(task)) if len(rows) else ()
        ):
            probes = task[rows[part]]
            for share in PROBE_SHARES:
                move = (share * room.sign() * room.abs().clamp_max(reach))[part, None]
                probes.evaluate(torch.zeros_like(probes.clean).scatter_(1, features[part, None], move))


def _sample(task: Task, *, local: bool) -> None:
    """Try random points just inside the best distance: in any direction, or near the best candidate."""
    lanes = task.repeat(SAMPLES)
    lanes = lanes.fork(torch.arange(len(lanes), device=lanes.key.device) % SAMPLES)
    radius = lanes.best_score[:, None]
    direction = lanes.normal(lanes.clean.shape[1]) * _free(lanes)
    chance = lanes.uniform(1, draw=1)
    if local:
        direction = lanes.best + direction * radius * 10 ** (-LOCAL_DECADES * chance)
    else:  # half lie on the sphere, and the others fill the ball
        radius = radius * (2 * chance).sqrt().clamp_max(1)
    if task.threat.norm == math.inf and not local:  # a cube's corners reach furthest
        direction = direction.clamp(-1, 1)
    lanes.evaluate(_at_distance(lanes, direction, JUST_INSIDE * radius))


def _at_distance(task: Task, direction: Tensor, distance: Tensor) -> Tensor:
    return (direction * distance / task.threat.distance(direction)[:, None]).nan_to_num(0)
