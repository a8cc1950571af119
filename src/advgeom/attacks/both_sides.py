"""The search on both sides of a clean input, for a margin that the user wrote.

A margin such as |output - y| - c grows in two opposite directions, and a gradient shows only one of them. If
y is the model's own output, the clean input lies at the margin's minimum, and its gradient shows neither.
"""

from advgeom.attacks.method import iterate
from advgeom.attacks.minimal.linearised import Linearised
from advgeom.attacks.minimal.rounds import Annealing, finish
from advgeom.attacks.task import Task

NUDGE = 0.004  # of the features' range: it passes one of 256 levels, and the rounding of half precision
STEPS = 30  # each can triple the perturbation, so the first few go to reaching the boundary
SWAPS = 8


def search_both_sides(task: Task) -> None:
    """Follow the margin from just beside each clean input, and from the opposite side."""
    method = Linearised(task.threat.norm, Annealing().phases(STEPS))
    nudge = NUDGE * task.scale
    beside = task.project(nudge * task.normal(task.clean.shape[1]).sign())
    uphill = nudge * task.evaluate(beside, gradient=True).gradient.sign()
    if not (sloped := uphill.any(1)).any():
        return
    with task[sloped].ignoring_budget() as free:
        for side in (uphill[sloped], -uphill[sloped]):
            finish(free, iterate(method, free, method.start_at(free, side)).perturbation, SWAPS)
