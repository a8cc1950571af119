"""The search on smooth boundaries: turn a direction toward the boundary's normal, while its radius falls.

Each query is a probe at the radius r, in the direction z + rho |z| t, where t is a random unit vector at
right angles to z. With y = 1 for a success and 0 for a failure, p the rate of success that is aimed at, and
w the weight of t's family,

    z <- z + 2 phi w |z| (y - p) t        log r <- log r - 2 beta rho phi (y - p) - drift.

The first is HopSkipJump's estimate of the normal (Chen, Jordan and Wainwright 2020), applied after every few
queries in place of every few hundred. The second is a staircase that keeps the probes on the boundary, so
that no query goes to a line search until the end.
"""

import torch
from torch import Tensor

from advgeom.attacks.decision.directions import Directions
from advgeom.attacks.decision.sphere import Sphere
from advgeom.threat.norms import unit_length

PAIRS = 2  # of probes per input and call; more would save calls, but each probe would know less
PROBES = 2 * PAIRS
SUCCESS_RATE = 0.4  # p. An answer says most at a half, and a little less keeps the radius small
FIRST_SPREAD, LAST_SPREAD = 0.8, 0.4  # rho. Wide probes see past the boundary's small bumps
# An average of n votes moves by about 1 / sqrt(n) for each, and the start counts as some votes. A larger phi
# forgets sooner, which suits a curved boundary. Toward the end it falls further, to average out the noise.
TURN, START_VOTES, LAST_TURN_SHARE = 1.3, 40, 0.6
# On a plane, the best phi squared is twice the fall of log r per query. That lets a poor start turn faster.
TURN_PER_FALL, LARGEST_TURN = 2.5, 0.25
FALL_WINDOW = 0.15  # the share of the votes so far over which that fall is averaged
STAIRCASE = 0.3  # beta: a larger one follows the boundary sooner, and adds noise
DRIFT = 0.7  # the share of the recent fall of log r that is expected to go on
LEAK = 0.02  # per call, of the direction's part that is clipped away, so that it can come back
# Where probes still fail at this multiple of the radius at which they would touch a plane, the adversarial
# region is narrow. The walk then returns to the best example, with rho and phi smaller by a factor.
WIDEST, NARROWING, WIDENING = 1.25, 0.6, 1.02
LAST_BISECTIONS = 8
LAST_BRACKET = (0.5, 1.2)  # times r: where the direction itself meets the boundary


def walk(sphere: Sphere, directions: Directions, allowance: Tensor, salt: int) -> None:
    """Improve each input's best example with up to its `allowance` of queries."""
    direction, radius = sphere.best()
    steps = ((allowance - LAST_BISECTIONS) // PROBES).view_as(radius).where(radius > 0, 0)
    fall = torch.full_like(radius, TURN**2 / START_VOTES / 2)
    first_radius, width = radius, torch.ones_like(radius)
    for step in range(int(steps.max())):
        active, progress = step < steps, (step / steps.clamp_min(1)).clamp_max(1).to(radius)
        spread = width * (FIRST_SPREAD + (LAST_SPREAD - FIRST_SPREAD) * progress)
        least_turn = TURN / (START_VOTES + step * PROBES) ** 0.5 * (1 + (LAST_TURN_SHARE - 1) * progress)
        turn = (TURN_PER_FALL * fall.clamp_min(0)).sqrt().clamp_max(LARGEST_TURN).maximum(least_turn)

        centre = sphere.fitted(direction, radius)
        family = directions.choose(PAIRS, salt + 2 * step).repeat(1, 2)
        sideways = _at_right_angles(directions.draw(family, salt + 2 * step + 1), centre)
        sideways *= sphere.length(radius)
        met = sphere.oracle.ask(sphere.point(centre + spread * sideways, radius), active.flatten()).met
        # Two probes of a family to which the model is blind get the same answer.
        directions.record(family[:, :PAIRS], met[:, :PAIRS] != met[:, PAIRS:], active.flatten())

        surplus = 2 * (met.to(radius) - SUCCESS_RATE)[..., None]
        votes = surplus * directions.weight(family)[..., None] * sideways
        centre += width * turn * votes.sum(1, keepdim=True)
        direction = centre.lerp(sphere.unblocked(centre), LEAK).where(active, direction)
        change = STAIRCASE * spread / width * turn * surplus.mean(1, keepdim=True) + DRIFT * fall
        fall = fall.lerp(change, PROBES / (START_VOTES + FALL_WINDOW * step * PROBES))
        radius = (radius * torch.exp(-PROBES * change)).where(active, radius)

        lost = active & (radius > WIDEST * first_radius * (1 + spread**2).sqrt())
        width = (width * WIDENING).clamp_max(1).where(~lost, width * NARROWING)
        if lost.any():
            best, best_radius = sphere.best()
            direction, radius, fall = (
                best.where(lost, direction),
                best_radius.where(lost, radius),
                fall * ~lost,
            )
    far = (LAST_BRACKET[1] * radius).minimum(sphere.best()[1])
    near = LAST_BRACKET[0] * radius.minimum(far)
    sphere.bisect(direction, near, far, LAST_BISECTIONS, steps.flatten() > 0)


def _at_right_angles(vectors: Tensor, direction: Tensor) -> Tensor:
    along = unit_length(direction)
    return unit_length(vectors - (vectors * along).sum(2, keepdim=True) * along)
