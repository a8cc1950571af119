"""The search on smooth boundaries: turn a direction toward the boundary's normal, while its radius falls.

Each query is a probe at the radius r, in the direction z + rho |z| t, where t is a random unit vector at right
angles to z. With y = 1 for a success and 0 for a failure, and p the usual success rate of t's family,

    z <- z + 2 phi |z| (y - p) t        log r <- log r - 2 beta rho phi (y - SUCCESS_RATE) - drift.

The first is HopSkipJump's estimate of the normal (Chen, Jordan and Wainwright 2020), applied after every few
queries in place of every few hundred. The second is a staircase that keeps the probes on the boundary, so
that no query goes to a line search until the end.
"""

import torch
from torch import Tensor

from advgeom.attacks.decision.directions import SUCCESS_RATE, Directions
from advgeom.attacks.decision.sphere import Sphere
from advgeom.threat.norms import unit_length

PROBES = 4  # per input and call; more would save calls, but each would know less
FIRST_SPREAD, LAST_SPREAD = 0.9, 0.5  # rho. Wide probes see past the boundary's small bumps
# An average of n votes should move by 1 / sqrt(n) for each, and the start counts as some votes.
TURN, START_VOTES, LAST_TURN_SHARE = 1.1, 40, 0.7
# On a plane, the best phi squared is twice the fall of log r per query. That lets a poor start turn faster.
TURN_PER_FALL, LARGEST_TURN = 2.5, 0.25
STAIRCASE = 0.3  # beta: a larger one follows the boundary sooner, and adds noise
DRIFT = 0.7  # the share of the recent fall of log r that is expected to go on
LEAK = 0.02  # per call, of the direction's part that is clipped away, so that it can come back
WIDEST = 3  # times the first radius: r stops there if nothing succeeds
LAST_BISECTIONS = 8
LAST_BRACKET = (0.5, 1.2)  # times r: where the direction itself meets the boundary


def walk(sphere: Sphere, directions: Directions, allowance: Tensor, salt: int) -> None:
    """Improve each input's best example with up to its `allowance` of queries."""
    oracle = sphere.oracle
    direction, radius = sphere.best()
    steps = ((allowance - LAST_BISECTIONS) // PROBES).where(radius.flatten() > 0, 0)
    fall = torch.full_like(radius, TURN**2 / START_VOTES / 2)
    widest = WIDEST * radius
    for step in range(int(steps.max())):
        active = step < steps
        votes = START_VOTES + step * PROBES
        progress = (step / steps.clamp_min(1)).clamp_max(1).view_as(radius).to(radius)
        spread = FIRST_SPREAD + (LAST_SPREAD - FIRST_SPREAD) * progress
        least_turn = TURN / votes**0.5 * (1 + (LAST_TURN_SHARE - 1) * progress)
        turn = (TURN_PER_FALL * fall.clamp_min(0)).sqrt().clamp_max(LARGEST_TURN).maximum(least_turn)
        turn = turn * active.view_as(turn)

        direction = sphere.fitted(direction, radius).where(active.view_as(turn), direction)
        family = directions.choose(PROBES, salt + 2 * step)
        sideways = _at_right_angles(directions.draw(family, salt + 2 * step + 1), direction)
        sideways *= sphere.length(radius)
        met = oracle.ask(sphere.point(direction + spread * sideways, radius), active).met
        directions.record(family, met, active)

        vote = 2 * (met.to(radius) - directions.success_rate(family))
        direction = direction + turn * (vote[..., None] * sideways).sum(1, keepdim=True)
        direction = direction.lerp(sphere.unblocked(direction), LEAK * active.view_as(turn).to(turn))
        surplus = 2 * (met.to(radius).mean(1) - SUCCESS_RATE).view_as(radius)
        change = STAIRCASE * spread * turn * surplus + DRIFT * fall * active.view_as(turn)
        fall = fall.lerp(change, PROBES / (START_VOTES + 0.15 * step * PROBES))
        radius = (radius * torch.exp(-PROBES * change)).minimum(widest)
    near, far = (share * radius for share in LAST_BRACKET)
    far = far.minimum(sphere.best()[1])
    sphere.bisect(direction, near.minimum(far * LAST_BRACKET[0]), far, LAST_BISECTIONS, steps > 0)


def _at_right_angles(vectors: Tensor, direction: Tensor) -> Tensor:
    along = unit_length(direction)
    return unit_length(vectors - (vectors * along).sum(2, keepdim=True) * along)
