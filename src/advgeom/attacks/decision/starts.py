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
AMPLITUDES = (0.1, 3)  # of a random direction's typical feature, as a share of the inputs' scale
FIRST_SCALE, SCALE_RATIO, MOST_SCALES = 0.95, 0.65, 10  # of the best distance, for single features
TOURNAMENT_ROUNDS = 16
TRIALS_IN_TURN = 4  # of each family, before the record chooses among them
QUERIES_PER_ROUND = 50  # at least, or there are fewer rounds
CONTESTANTS = 4  # per round, of which one is a reference
WINNING_SHARE = 0.7  # of the best radius: where a contestant is tried


def find_starts(oracle: Oracle, directions: Directions, neighbours: Neighbours | None, wanted: int) -> Answer:
    """Look for `wanted` examples for each input, and return its best `STARTS`, best first.

    An input that has none goes on until its queries are spent, since nothing else can begin without one.
    """
    known = oracle.task.best[:, None].expand(-1, STARTS, -1)
    starts = Answer(known, torch.full_like(known[..., 0], math.inf))
    starts.cost[:, 0] = oracle.task.best_score
    for number in range(math.ceil(oracle.allowance / STARTS)):
        enough = wanted if number < FILLING_ROUNDS else 1
        short = (oracle.left > 0) & ((starts.met.sum(1) < enough) | (number == 0))
        if not short.any():
            break
        new = oracle.ask(_far_points(oracle, directions, neighbours, number), short)
        cost, order = torch.cat([starts.cost, new.cost], 1).sort(dim=1, stable=True)
        both = torch.cat([starts.perturbation, new.perturbation], 1)
        starts = Answer(take(both, order[:, :STARTS]), cost[:, :STARTS])
    return starts


def _far_points(oracle: Oracle, directions: Directions, neighbours: Neighbours | None, number: int) -> Tensor:
    """Return one round's tries. References, points of the box and large random directions take turns."""
    turn, source = divmod(number, 3)
    if neighbours is not None and source != 2 and (first := (number - turn) * STARTS) < neighbours.count:
        return neighbours.perturbations(oracle.task, first, STARTS)
    if neighbours is not None or source != 1:
        return random_points(oracle.repeated(STARTS).fork(number), turn + source).unflatten(0, (-1, STARTS))
    least, most = AMPLITUDES
    amplitude = least * (most / least) ** oracle.uniform(STARTS, 1, -3 * number)
    length = amplitude * oracle.task.scale[:, None] * oracle.ordered.sum(2, keepdim=True).sqrt()
    return length * directions.draw(directions.choose(STARTS, -3 * number - 1), -3 * number - 2)


def scan_axes(oracle: Oracle, allowance: int) -> None:
    """Change each ordered feature alone, in both directions and by ever less, as far as the allowance goes.

    A tree's nearest box often needs one feature only, and may be so thin that a larger change overshoots it.
    """
    columns = (~oracle.unordered).nonzero()[:, 0]
    scales = min(MOST_SCALES, allowance // max(1, 2 * len(columns)))
    radius = oracle.distance(oracle.task.best[:, None])[..., None]
    signs = radius.new_tensor([1, -1]).repeat(len(columns))
    for scale in range(scales):
        sizes = FIRST_SCALE * SCALE_RATIO**scale * signs
        for column, size in zip(columns.repeat_interleave(2).split(STARTS), sizes.split(STARTS), strict=True):
            axes = torch.nn.functional.one_hot(column, len(oracle.unordered)) * size[:, None]
            oracle.ask(radius * axes, oracle.task.found)


def hold_tournament(sphere: Sphere, directions: Directions, neighbours: Neighbours | None, salt: int) -> None:
    """Try other directions well inside the best radius, so that each costs one query unless it wins."""
    oracle = sphere.oracle
    found = oracle.task.found
    sphere.approach()
    for number in range(min(TOURNAMENT_ROUNDS, oracle.allowance // QUERIES_PER_ROUND)):
        first = int(neighbours is not None)
        drawn = CONTESTANTS - first
        family = torch.arange(number * drawn, (number + 1) * drawn, device=found.device) % len(directions)
        family = family.expand(len(found), -1)
        if number * drawn >= TRIALS_IN_TURN * len(directions):
            family = directions.choose(drawn, salt - number)
        tries = directions.draw(family, salt + number)
        if neighbours is not None:
            tries = torch.cat([neighbours.perturbations(oracle.task, number, 1) * oracle.ordered, tries], 1)
        met = oracle.ask(sphere.point(tries, WINNING_SHARE * sphere.best()[1]), found).met[:, first:]
        directions.record(family, met, met.any(1))
    sphere.approach()
