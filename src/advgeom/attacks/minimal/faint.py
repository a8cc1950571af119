"""One short start for the large inputs that a barely visible perturbation fools.

That is nearly every input of a deep network without robust training, where passes cost most. So faint a
perturbation moves few units past their thresholds. Strong smoothing then only misleads, and further starts
gain little. The races were tuned on a CIFAR-10 ResNet-20 and an ImageNet ResNet-18.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vector_norm

from advgeom.attacks.minimal.classes import SHORTLIST, shortlist
from advgeom.attacks.minimal.pruning import Pruning
from advgeom.attacks.minimal.rounds import Race, Refinement
from advgeom.attacks.minimal.starts import AS_ESTIMATED
from advgeom.attacks.task import Task

LARGE = 1024  # features that may change; a smaller input is cheap to search in full
FAINT = 0.008  # of the features' range: the root mean square of a faint perturbation
LEEWAY = 2  # times that: the most for the example that is found, which in Linf is longer than in L2
# No polish follows, so these end on more steps with the true gradient than other races, and a finer search.
_RACE = Race(classes=SHORTLIST, stages=(), smoothing=0.2, smoothed_share=0.55, memory=0.4, tolerance=1e-4)
RACES = {
    0: replace(_RACE, stages=((3, 3), (1, 5)), behind=(2,), smoothing=0.35, swaps=64),
    1: replace(
        _RACE,
        stages=((3, 3), (3, 6), (2, 12), (1, 17)),
        behind=(3, 1.4, 1.2),
        smoothing=0.15,
        smoothed_share=0.7,
        memory=0.5,
    ),
    2: replace(_RACE, stages=((4, 2), (3, 4), (2, 8), (1, 10)), behind=(1.8, 1.2, 1.06)),
    math.inf: replace(
        _RACE,
        stages=((3, 2), (3, 4), (2, 8), (1, 19)),
        behind=(1.8, 1.2, 1.06),
        rate=1.4,
        smoothing=0.15,
        smoothed_share=0.45,
        memory=0.5,
    ),
}
# `Swap` ends in one of many local optima, so without `Pruning` a row with this many pixels starts again.
SEVERAL_PIXELS = 3
SECOND_START_EFFORT = 0.5  # the least effort that pays for that second start
PIXEL_POLISH = Refinement(steps=0, swaps=100, swap_smoothing=0.25)


def search_faint_examples(task: Task, effort: float) -> Tensor:
    """Run the short start where it promises to be enough, and mark the rows for which it was."""
    settled = torch.zeros_like(task.found)
    if not _is_plain(task):
        return settled
    free = (task.box[0] < task.box[1]).sum(1)
    limit = FAINT * task.scale[:, 0] * free.sqrt()
    guided = task.guide.any(1)
    for chosen, with_guide in ((guided, True), (~guided, False)):
        if len(rows := (chosen & (free > LARGE)).nonzero()[:, 0]):
            length = vector_norm(task[rows].guide, dim=1) if with_guide else _linearised_length(task[rows])
            rows = rows[length < limit[rows]]
        if len(faint := task[rows]):
            settled[rows] = _search(faint, shortlist(faint), effort)
    # A misleading gradient may have promised a faint example. One in L0 or L1 is long in L2 in any case.
    return settled & ((vector_norm(task.best, dim=1) < LEEWAY * limit) | (task.threat.norm < 2))


def _is_plain(task: Task) -> bool:
    """Say whether nothing calls for the other rounds: no table, grid, target, randomness or cut gradient."""
    threat, search = task.threat, task.search
    special = threat.discrete or task.goal.targeted or search.draws > 1 or search.bpda
    return len(threat.shape) > 1 and task.clean.shape[1] > LARGE and not special


def _linearised_length(task: Task) -> Tensor:
    """Return the L2 distance to the plane of the strongest wrong class."""
    now = task.evaluate(torch.zeros_like(task.clean), gradient=True)
    return now.value.abs() / vector_norm(now.gradient, dim=1)


def _search(task: Task, classes: Tensor, effort: float) -> Tensor:
    """Race toward the classes, and mark the rows that ended where the linearised margin said they would."""
    alone, estimates = _race(task, classes)
    if task.threat.norm:
        return alone.found & (alone.best_score <= AS_ESTIMATED * estimates.amin(1))
    several = task.best_score >= SEVERAL_PIXELS
    if effort >= SECOND_START_EFFORT and not Pruning.suits(task) and several.any():
        ranked = classes.gather(1, estimates.argsort(dim=1, stable=True))
        runner_up = ranked[:, :2][:, -1:]
        _race(task[several].fork(1), runner_up[several])
        PIXEL_POLISH.run(task[task.best_score >= SEVERAL_PIXELS].fork(2))
    return alone.found


def _race(task: Task, classes: Tensor) -> tuple[Task, Tensor]:
    """Run an independent start, and return its own task and its estimate for each class."""
    alone = task.afresh()
    estimates = RACES[task.threat.norm].run(alone, classes)
    task.best_so_far.absorb(task.rows, alone.best_so_far)
    return alone, estimates
