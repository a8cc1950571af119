"""The search from a point of another class, so that an attack without a budget ends with an example.

A failed attack is no evidence of robustness. If any valid input meets the goal, the line from it to the
clean input crosses the boundary, and the crossing is an example. The point comes from the references, or
from noise and the corners of the box, and never from another row of the batch.
"""

import torch
from torch import Tensor

from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import iterate
from advgeom.attacks.pgd import SignDescent
from advgeom.attacks.references import References
from advgeom.attacks.task import Task

TRIES = 16  # points per input and round
NOISE_ROUNDS = 16
ROUGH_CROSSING = 0.03  # the precision that is enough to choose among an input's lines
CLIMBS = 4  # gradient ascents from noise, for goals that noise rarely meets, such as one class of 1,000
CLIMB_STEPS = 100
UNBOUNDED_DECADES = 6  # without bounds, the noise ranges over this many powers of ten around an input's size


def fall_back(task: Task, references: References | None) -> None:
    """Give each of the task's inputs a candidate if one can be had, and move it toward the clean input."""
    if references is not None and len(references.labels):
        _try_references(task, references)
    for number in range(NOISE_ROUNDS):
        if not len(lost := task[~task.found]):
            break
        tries = lost.repeat(TRIES)
        tries = tries.fork(torch.arange(len(tries), device=tries.key.device) % TRIES + number * TRIES)
        tried = tries.evaluate(_random_points(tries, number))
        # The nearest of these points need not lie on the line with the nearest crossing.
        search_line(tries[tried.met], tried.perturbation[tried.met], tolerance=ROUGH_CROSSING)
    for number in range(CLIMBS):
        _climb(task[~task.found].fork(number))
    task = task[task.found]
    search_line(task, task.best)


def _try_references(task: Task, references: References) -> None:
    """Try the nearest references whose labels would meet the goal, and then others drawn at random."""
    x, labels = references.excerpt()
    points, labels = task.threat.flatten(x), labels.to(task.label.device)
    useful = labels == task.target[:, None] if task.target is not None else labels != task.label[:, None]
    for cost in (torch.cdist(task.clean, points), task.uniform(len(points))):
        chosen = cost.masked_fill(~useful, torch.inf).topk(min(TRIES, len(points)), largest=False).indices
        for column in chosen.T:
            if not (lost := ~task.found).any():
                return
            task[lost].evaluate(points[column[lost]] - task.clean[lost])


def _random_points(task: Task, number: int) -> Tensor:
    """Draw perturbations that lead to corners of the box in even rounds, and inside it in odd ones.

    Each row has its own share of high features, so the draws range from all low to all high.
    """
    features = task.clean.shape[1]
    high_share, decade = task.uniform(2, draw=1).split(1, 1)
    noise = task.uniform(features)
    low, high = task.finite_box
    if number % 2:
        perturbation = low.lerp(high, noise ** (1 / high_share - 1) if number % 4 == 3 else noise)
    else:
        perturbation = high.where(noise < 1.2 * high_share - 0.1, low)
    if task.threat.bounded:
        return perturbation
    return perturbation * 10 ** (UNBOUNDED_DECADES * (decade - 0.5))


def _climb(task: Task) -> None:
    """Follow the gradient's sign from a random point of the box."""
    if len(task):
        low, high = task.finite_box
        ascent = SignDescent(step_size=2 / CLIMB_STEPS, steps=CLIMB_STEPS)
        state = ascent.start(task)
        state.perturbation = low.lerp(high, task.uniform(task.clean.shape[1]))
        state.unit = high - low
        iterate(ascent, task, state)
