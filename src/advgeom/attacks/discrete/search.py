"""The search over whole numbers, category codes and one-hot groups.

A gradient says little about such a column, and rounding a continuous solution can be far from the best.
`proposals.py` solves the problem for a margin that is a sum over columns, and `beam.py` looks for what that
assumption misses. This file lets them take turns.
"""

import torch
from torch import Tensor

from advgeom.attacks.discrete.beam import MOST_RATED, search_combinations
from advgeom.attacks.discrete.fitting import Fitter
from advgeom.attacks.discrete.options import Menu
from advgeom.attacks.discrete.proposals import follow_proposals
from advgeom.attacks.minimal.classes import shortlist
from advgeom.attacks.task import Task

TURNS = 3  # the most for one input, which goes on for as long as its distance improves
GAIN = 0.995  # a distance has improved if it falls below this share of what it was
VALUES_AT_ONCE = 1 << 22  # of the options or combinations of the inputs that are searched together


def search_discrete_columns(task: Task) -> None:
    """Look for nearer candidates with other values in the discrete columns. It works without the budget."""
    with task.ignoring_budget() as free:
        free.evaluate(task.toward(task.best_so_far.final_points[task.rows]))
        menu, fitter, classes = Menu.of(task.threat), Fitter.of(free), shortlist(free)
        values_per_input = max(classes.shape[1] * len(menu.variable), MOST_RATED * task.clean.shape[1])
        for rows in free.rows.split(max(1, VALUES_AT_ONCE // values_per_input)):
            _search(menu, fitter, free[rows], classes[rows])


def _search(menu: Menu, fitter: Fitter, task: Task, classes: Tensor) -> None:
    unchanged = torch.zeros_like(task.clean)
    follow_proposals(menu, fitter, task, classes, unchanged)
    # An example with another category must not end the search for one without.
    elsewhere = fitter.held_part(task, task.best).any(1)
    if elsewhere.any():
        fitter.fit(task[elsewhere], unchanged[elsewhere], thorough=True)
    for _ in range(TURNS):
        before = task.best_score
        search_combinations(menu, fitter, task)
        # Where the fallback has found nothing, running it again would not either.
        worthwhile = task[task.found | (task.fallback is None)]
        fitter.fit(worthwhile, worthwhile.best, thorough=True)
        follow_proposals(menu, fitter, task, classes, task.best)
        if not (improved := task.best_score < GAIN * before).any():
            return
        task, classes = task[improved], classes[improved]
