"""The search from a point of another class, so that an attack without a budget ends with an example.

A failed attack is no evidence of robustness. If any valid input meets the goal, the line from it to the
clean input crosses the boundary, and the crossing is an example.
"""

import torch

from advgeom.attacks.far_points import Neighbours, random_points
from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import iterate
from advgeom.attacks.pgd import SignDescent
from advgeom.attacks.task import Task

REFERENCE_TRIES = 32
TRIES = 16  # points per input and round
NOISE_ROUNDS = 16
ROUGH_CROSSING = 0.03  # the precision that is enough to choose among an input's lines
CLIMBS = 4  # gradient ascents from noise, for goals that noise rarely meets, such as one class of 1,000
CLIMB_STEPS = 100


def fall_back(task: Task) -> None:
    """Give each of the task's inputs a candidate if one can be had, and move it toward the clean input."""
    if neighbours := Neighbours.of(task):
        _try_references(task, neighbours)
    for number in range(NOISE_ROUNDS):
        if not len(lost := task[~task.found]):
            break
        tries = lost.repeat(TRIES)
        tries = tries.fork(torch.arange(len(tries), device=tries.key.device) % TRIES + number * TRIES)
        tried = tries.evaluate(random_points(tries, number))
        # The nearest of these points need not lie on the line with the nearest crossing.
        search_line(tries[tried.met], tried.perturbation[tried.met], tolerance=ROUGH_CROSSING)
    for number in range(CLIMBS):
        _climb(task[~task.found].fork(number))
    task = task[task.found]
    search_line(task, task.best)


def _try_references(task: Task, neighbours: Neighbours) -> None:
    """Try the references for each input in turn, until one meets the goal."""
    for place in range(min(REFERENCE_TRIES, neighbours.count)):
        if not (lost := ~task.found).any():
            return
        task[lost].evaluate(neighbours.perturbations(task, place, 1)[lost, 0])


def _climb(task: Task) -> None:
    """Follow the gradient's sign from a random point of the box."""
    if len(task):
        low, high = task.finite_box
        ascent = SignDescent(step_size=2 / CLIMB_STEPS, steps=CLIMB_STEPS)
        state = ascent.start(task)
        state.perturbation = low.lerp(high, task.uniform(task.clean.shape[1]))
        state.unit = high - low
        iterate(ascent, task, state)
