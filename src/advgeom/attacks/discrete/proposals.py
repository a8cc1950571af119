"""Proposals from the assumption that the margin is a sum over a table's variables.

At an anchor, the model runs with one variable at a time set to each of its other values, and the gradient
stands for the continuous columns. The cheapest combination that reaches the boundary is a knapsack problem,
whose solution is exact for a linear model. For any other, the solution is fitted and becomes the next anchor.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from advgeom.attacks.discrete.fitting import Fitter
from advgeom.attacks.discrete.knapsack import cost_of, solve
from advgeom.attacks.discrete.options import Menu, Options
from advgeom.attacks.minimal.linearised import AIM
from advgeom.attacks.task import Task

ROUNDS = 4  # anchors in a row, from one start toward one class
SLACK = 1.5  # times the best distance: a proposal further away is not worth fitting, even if the sum is wrong
MEASURED = 64  # options per anchor that are run although their gradient is known: the most promising
MOST_MEASURED = 4096  # per anchor, with those that have no gradient
VALUES_AT_ONCE = 1 << 22  # bounds the memory of the trials


def follow_proposals(menu: Menu, fitter: Fitter, task: Task, classes: Tensor, anchors: Tensor) -> None:
    """Follow proposals from each row's anchor toward each class, until they repeat or lead too far."""
    lanes = task.repeat(classes.shape[1]).aim(classes.flatten())
    anchors = anchors.repeat_interleave(classes.shape[1], 0)
    for _ in range(ROUNDS):
        proposals, promising = _propose(menu, lanes, anchors)
        if not promising.any():
            return
        lanes, anchors = lanes[promising], anchors[promising]
        fitted = fitter.fit(lanes, lanes.evaluate(proposals[promising]).perturbation)
        moved = ((fitted != anchors) & _whole(lanes)).any(1)
        if not moved.any():
            return
        lanes, anchors = lanes[moved], fitted[moved]


def _propose(menu: Menu, task: Task, anchor: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the knapsack at each anchor, and mark the proposals that could beat the best candidate."""
    norm = task.threat.norm
    now = task.evaluate(anchor, gradient=True)
    reach = task.best_score.floor() + 1 if norm == 0 else SLACK * task.best_score
    limit = reach if norm == 0 else cost_of(reach, norm)
    options = Options.of(menu, task, now.perturbation, reach)
    options = replace(options, cost=options.cost.where(options.cost <= limit[:, None], math.inf))
    gain = _gains(options, task, now.perturbation, now.gradient, now.value)
    costliest = options.cost.nan_to_num(posinf=0).amax(1) * (1 if norm == math.inf else len(menu.ends) - 1)
    gradient = now.gradient * ~_whole(task)
    needed = AIM * task.tolerance - now.value + torch.linalg.vecdot(gradient, now.perturbation)
    found = solve(
        norm, menu.ends, options.cost, gain, gradient, task.finite_box, needed, limit.minimum(costliest)
    )
    return options.assembled(found.chosen) + found.continuous, found.cost <= limit


def _gains(options: Options, task: Task, anchor: Tensor, gradient: Tensor, margin: Tensor) -> Tensor:
    """Measure what each option adds to the anchor's margin, or for the less promising estimate it."""
    menu, kinds = options.menu, task.threat.columns
    assert kinds is not None
    gain = options.linear_gain(gradient, anchor)
    unchanged = (menu.place == 0) & (menu.summed(anchor.abs()) == 0)
    open_options = options.cost.isfinite() & ~unchanged
    blind = (menu.summed(gradient.abs()) == 0) | kinds.codes[menu.column] | task.search.bpda
    promise = (gain / options.cost).nan_to_num(0).atan().where(~blind, math.pi + 1 / (1 + options.cost))
    order = promise.masked_fill(~open_options, -math.inf).argsort(dim=1, descending=True, stable=True)
    counts = ((open_options & blind).sum(1) + MEASURED).minimum(open_options.sum(1)).clamp_max(MOST_MEASURED)
    rows, ranks = (torch.arange(order.shape[1], device=order.device) < counts[:, None]).nonzero().T
    pairs = torch.stack([rows, order[rows, ranks]])
    for rows, chosen in pairs.split(max(1, VALUES_AT_ONCE // anchor.shape[1]), 1) if len(ranks) else ():
        gain[rows, chosen] = (
            task[rows].evaluate(options.substituted(anchor, rows, chosen)).value - margin[rows]
        )
    largest = torch.finfo(gain.dtype).max / len(menu.ends)  # so that a sum over the variables stays finite
    return gain.nan_to_num(0).clamp(-largest, largest)


def _whole(task: Task) -> Tensor:
    assert task.threat.columns is not None
    return task.threat.columns.whole
