"""A beam search over the coarse discrete columns, for models in which columns interact.

Where one column's effect depends on another's value, a sum over columns misleads. This search instead
changes one variable at a time, and rates each combination by the distance that a fit from there promises.
"""

import math

import torch
from torch import Tensor

from advgeom.attacks.discrete.fitting import Fitter
from advgeom.attacks.discrete.options import Menu, Options
from advgeom.attacks.task import Task

DEPTH = 3  # changes away from the clean input and from the best candidate
WIDTH = 4  # combinations per input that are fitted at each depth, and changed further
MOST_RATED = 128  # per input and depth: the cheapest


def search_combinations(menu: Menu, fitter: Fitter, task: Task) -> None:
    """Improve each row's candidate with combinations near the clean input and near that candidate."""
    rows = torch.arange(len(task), device=task.rows.device).repeat(2)
    parts = torch.cat([torch.zeros_like(task.clean), fitter.held_part(task, task.best)])
    seen = _labelled(rows, parts)
    for _ in range(DEPTH):
        rows, parts = _neighbours(menu, fitter, task, rows, parts)
        rows, parts = _unseen(rows, parts, seen)
        sizes = task.threat.distance(parts)
        cheap = _lowest(rows, sizes, MOST_RATED) & (sizes < task[rows].best_score)
        if not cheap.any():
            return
        rows, parts = rows[cheap], parts[cheap]
        seen = torch.cat([seen, _labelled(rows, parts)])
        promising = _lowest(rows, _rating(fitter, task[rows], parts), WIDTH)
        rows, parts = rows[promising], parts[promising]
        fitter.fit(task[rows], parts)


def _neighbours(menu: Menu, fitter: Fitter, task: Task, rows: Tensor, parts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the combinations that differ from one of `parts` in one variable, and the row of each."""
    lanes = task[rows]
    options = Options.of(menu, lanes, parts, lanes.best_score)
    cost = options.cost.where(fitter.coarse[lanes.rows][:, menu.column], math.inf)
    cheapest = cost.sort(dim=1, stable=True)
    lane, rank = cheapest.values[:, : MOST_RATED + len(menu.ends)].isfinite().nonzero().T
    return rows[lane], options.substituted(parts, lane, cheapest.indices[lane, rank])


def _rating(fitter: Fitter, task: Task, parts: Tensor) -> Tensor:
    """Rate combinations by their estimated distance, and after those the others by their margin."""
    estimate = fitter.estimate(task, parts)
    return estimate.atan().where(estimate.isfinite(), math.pi - task.evaluate(parts).value.atan())


def _labelled(rows: Tensor, parts: Tensor) -> Tensor:
    return torch.cat([rows[:, None].to(parts), parts], 1)


def _unseen(rows: Tensor, parts: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the combinations that repeat each other, or one that was seen before."""
    distinct, which = torch.cat([seen, _labelled(rows, parts)]).cpu().unique(dim=0, return_inverse=True)
    new = distinct[torch.ones(len(distinct), dtype=torch.bool).index_fill_(0, which[: len(seen)], False)]
    return new[:, 0].long().to(rows), new[:, 1:].to(parts)


def _lowest(rows: Tensor, values: Tensor, count: int) -> Tensor:
    """Mark the `count` lowest values of each row."""
    order = values.argsort(stable=True)
    order = order[rows[order].argsort(stable=True)]
    rank = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows[order], rows[order])
    return torch.zeros_like(rows, dtype=torch.bool).index_put_((order,), rank < count)
