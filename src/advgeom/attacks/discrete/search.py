"""The search over whole numbers, category codes and one-hot groups.

A gradient says little about such a column, and rounding a continuous solution can be far from the best. So
this search treats the margin as a sum over variables. At an anchor, it runs the model with one variable at a
time set to each of its other values, and takes the gradient for the continuous columns. The cheapest
combination that reaches the boundary is a knapsack problem, whose solution is exact for a linear model. For
any other, the discrete columns are then held while the continuous ones are fitted, and the result is the
next anchor.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from advgeom.attacks.discrete.knapsack import cost_of, solve
from advgeom.attacks.discrete.options import Menu, Options
from advgeom.attacks.minimal.classes import shortlist
from advgeom.attacks.minimal.linearised import AIM
from advgeom.attacks.minimal.method import Minimal
from advgeom.attacks.minimal.rounds import Race
from advgeom.attacks.task import Task

ROUNDS = 5  # anchors in a row, from one start toward one class
RESTARTS = 3  # from the best candidate, for as long as that improves
GAIN = 0.995  # a distance has improved if it falls below this share of what it was
SLACK = 1.5  # times the best distance: a proposal further away is not worth fitting, even if the sum is wrong
MEASURED = 64  # options per anchor that are run although their gradient is known: the most promising
MOST_MEASURED = 4096  # per anchor, with those that have no gradient
VALUES_AT_ONCE = 1 << 22  # bounds the memory of the options and their trials
QUICK_FIT = Race(classes=1, stages=((1, 8),), swaps=8)
FINAL_EFFORT = 0.3  # of `Minimal` on the continuous columns: two starts and a polish


def search_discrete_columns(task: Task) -> None:
    """Look for nearer candidates with other values in the discrete columns. It works without the budget."""
    free = task.within(math.inf).afresh()
    free.best_so_far.strongest = False
    free.evaluate(task.toward(task.best_so_far.final_points[task.rows]))
    menu, classes = Menu.of(task.threat), shortlist(free)
    _from_anchors(menu, free, classes, torch.zeros_like(task.clean))
    improving = torch.ones_like(free.found)
    for _ in range(RESTARTS):
        before = free.best_score
        _from_anchors(menu, free[improving], classes[improving], free.best[improving])
        improving = free.best_score < GAIN * before
    found = free[free.found]
    _fit_continuous_columns(found, found.best, thorough=True)

    fits = free.found & task.threat.within(task.threat.distance(free.best))
    before = task.best_score
    if fits.any():
        task[fits].evaluate(free.best[fits])
    task.best_so_far.stage[task.rows[task.best_score < before]] = -1
    task.best_so_far.queries.index_add_(0, task.rows, free.best_so_far.queries)


def _from_anchors(menu: Menu, task: Task, classes: Tensor, anchors: Tensor) -> None:
    """Follow proposals from each row's anchor toward each class, until they repeat or lead too far."""
    values_per_input = classes.shape[1] * len(menu.variable)
    inputs = torch.arange(len(task), device=anchors.device)
    for part in inputs.split(max(1, VALUES_AT_ONCE // values_per_input)) if len(task) else ():
        lanes = task[part].repeat(classes.shape[1]).aim(classes[part].flatten())
        anchor = anchors[part].repeat_interleave(classes.shape[1], 0)
        for _ in range(ROUNDS):
            proposal, promising = _propose(menu, lanes, anchor)
            if not promising.any():
                break
            lanes, anchor = lanes[promising], anchor[promising]
            fitted = _fit_continuous_columns(lanes, lanes.evaluate(proposal[promising]).perturbation)
            moved = ((fitted != anchor) & _whole(lanes)).any(1)
            if not moved.any():
                break
            lanes, anchor = lanes[moved], fitted[moved]


def _propose(menu: Menu, task: Task, anchor: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the knapsack at each anchor, and mark the proposals that could beat the best candidate."""
    norm = task.threat.norm
    now = task.evaluate(anchor, gradient=True)
    reach = task.best_score.floor() + 1 if norm == 0 else SLACK * task.best_score
    limit = reach if norm == 0 else cost_of(reach, norm)
    options = Options.of(menu, task, now.perturbation, reach)
    options = replace(options, cost=options.cost.where(options.cost <= limit[:, None], math.inf))
    gain = _gains(options, task, now.perturbation, now.gradient, now.value)
    dearest = options.cost.nan_to_num(posinf=0).amax(1) * (1 if norm == math.inf else len(menu.ends) - 1)
    gradient = now.gradient * ~_whole(task)
    needed = AIM * task.tolerance - now.value + torch.linalg.vecdot(gradient, now.perturbation)
    found = solve(
        norm, menu.ends, options.cost, gain, gradient, task.finite_box, needed, limit.minimum(dearest)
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


def _fit_continuous_columns(task: Task, perturbation: Tensor, *, thorough: bool = False) -> Tensor:
    """Hold the discrete part of each perturbation, and attack from there with the continuous columns alone.

    A norm never falls when one of its parts grows, so the least continuous part gives the least whole. The
    result is the fitted perturbation, or the given one where the fit failed.
    """
    if not len(task) or _whole(task).all():
        return perturbation
    discrete = perturbation * _whole(task)
    done = task.evaluate(discrete).met
    fitted = discrete.where(done[:, None], perturbation)
    if done.all():
        return fitted
    task, discrete = task[~done], discrete[~done]
    held = replace(
        task,
        threat=replace(task.threat.holding(_whole(task)), columns=None),
        clean=task.threat.nearest_valid(task.clean, discrete),
        logits=task.logits_at(discrete),
        fallback=None,
    ).afresh()
    if thorough:
        Minimal(task.threat.norm, effort=FINAL_EFFORT).run(held)
    else:
        assert task.target is not None
        QUICK_FIT.run(held, task.target[:, None])
    task.best_so_far.queries.index_add_(0, task.rows, held.best_so_far.queries)
    fitted[~done] = task.evaluate(
        (discrete + held.best).where(held.found[:, None], fitted[~done])
    ).perturbation
    return fitted


def _whole(task: Task) -> Tensor:
    assert task.threat.columns is not None
    return task.threat.columns.whole
