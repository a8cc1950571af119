"""The first examples: references of other classes and random points, and then nearer ones in a tournament."""

import math

import torch
from torch import Tensor

from advgeom.attacks.decision.directions import Directions
from advgeom.attacks.decision.oracle import Answer, Oracle, take
from advgeom.attacks.decision.sphere import Sphere
from advgeom.attacks.far_points import Neighbours, random_points

STARTS = 8  # per input and call
FILLING_ROUNDS = 3  # in which an input that has a start may still look for more
FIRST_BISECTIONS = 5
NEAREST_CROSSING = 1 / 64  # of the way to a start: where its bisection begins
TOURNAMENT_ROUNDS = 6
CONTESTANTS = 4  # per round, of which one is a reference
WINNING_SHARE = 0.7  # of the best radius: where a contestant is tried


def find_starts(oracle: Oracle, neighbours: Neighbours | None, wanted: int) -> Answer:
    """Look for `wanted` examples for each input, and return its best `STARTS`, best first.

    An input that has none goes on until its queries are spent, since nothing else can begin without one.
    """
    task = oracle.task
    known = oracle.task.best[:, None].expand(-1, STARTS, -1)
    cost = torch.full_like(known[..., 0], math.inf)
    cost[:, 0] = task.best_score
    starts = Answer(known, cost)
    number = 0
    while True:
        enough = wanted if number < FILLING_ROUNDS else 1
        short = (oracle.left > 0) & ((starts.met.sum(1) < enough) | (number == 0))
        if not short.any():
            return starts
        if neighbours is not None and number % 2 == 0 and number // 2 * STARTS < neighbours.count:
            tries = neighbours.perturbations(task, number // 2 * STARTS, STARTS)
        else:
            drawn = random_points(oracle.repeated(STARTS).fork(number), number)
            tries = drawn.unflatten(0, (-1, STARTS))
        new = oracle.ask(tries, short)
        cost, order = torch.cat([starts.cost, new.cost], 1).sort(dim=1, stable=True)
        both = torch.cat([starts.perturbation, new.perturbation], 1)
        starts = Answer(take(both, order[:, :STARTS]), cost[:, :STARTS])
        number += 1


def hold_tournament(sphere: Sphere, directions: Directions, neighbours: Neighbours | None, salt: int) -> None:
    """Try other directions well inside the best radius, so that each costs one query unless it wins."""
    oracle = sphere.oracle
    found = oracle.task.found
    _approach(sphere, NEAREST_CROSSING, FIRST_BISECTIONS)
    for number in range(TOURNAMENT_ROUNDS):
        family = torch.arange(number * CONTESTANTS, (number + 1) * CONTESTANTS, device=found.device)
        family = (family % len(directions)).expand(len(found), -1)
        tries = directions.draw(family, salt + number)
        if neighbours is not None:
            tries[:, :1] = neighbours.perturbations(oracle.task, number, 1) * oracle.ordered
        radius = WINNING_SHARE * sphere.best()[1]
        met = oracle.ask(sphere.point(tries, radius), found).met
        first = int(neighbours is not None)
        directions.record(family[:, first:], met[:, first:], met[:, first:].any(1))
    _approach(sphere, 1 / 4, 4)


def _approach(sphere: Sphere, nearest: float, steps: int) -> None:
    direction, radius = sphere.best()
    sphere.bisect(direction, nearest * radius, radius, steps, radius.flatten() > 0)
