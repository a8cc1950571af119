"""Finding the neurons that do not care about the sign or the phase of their preferred stimulus."""

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.response.open_response import OpenResponse
from advgeom.threat.norms import unit_length

KEPT_SHARE = 0.5  # of the response to the preferred stimulus, which an invariant neuron keeps throughout
POWER_STEPS = 8  # of the search for a second phase; an energy neuron needs one
PHASES = 8  # at which the circle through the two phases is tried


class Invariance(NamedTuple):
    """What each neuron ignores.

    Attributes
    ----------
    sign
        Whether it also responds to the opposite of its preferred stimulus.
    quadrature
        A flat stimulus of length one, at right angles to the preferred one, such that the neuron responds to
        every mixture of the two. It is zero for a neuron that has none.
    """

    sign: Tensor
    quadrature: Tensor


def find_invariance(
    response: OpenResponse, units: Tensor, weights: Tensor, centre: Tensor, radius: Tensor
) -> Invariance:
    """Try each neuron on stimuli that lie its `radius` away from the blank `centre`."""
    radius = radius.to(weights)[:, None]
    resting = response.values(centre.expand(len(units), -1), units)

    def rise(directions: Tensor, rows: Tensor) -> Tensor:
        return response.values(centre + radius[rows] * directions, units[rows]) - resting[rows]

    everyone = torch.arange(len(units))
    least = KEPT_SHARE * rise(weights, everyone)
    sign = (least > 0) & (rise(-weights, everyone) > least)
    rows = sign.cpu().nonzero()[:, 0]
    first, quadrature = weights[rows], torch.zeros_like(weights)
    second = _at_right_angles(torch.randn(first.shape).to(first), first)
    with suppress(AdvgeomError):  # large stimuli without a gradient leave only the sign to go by
        for _ in range(POWER_STEPS):
            second = _at_right_angles(response.gradients(centre + radius[rows] * second, units[rows]), first)
    angles = [2 * math.pi * step / PHASES for step in range(PHASES)]
    circle = torch.stack([rise(math.cos(angle) * first + math.sin(angle) * second, rows) for angle in angles])
    quadrature[rows] = second * (circle.amin(0) > least[rows])[:, None]
    return Invariance(sign, quadrature)


def _at_right_angles(vectors: Tensor, axes: Tensor) -> Tensor:
    """Remove each vector's part along its axis, twice because what is left may be only rounding."""
    for _ in range(2):
        vectors = unit_length(vectors - axes * (axes * vectors).sum(1, keepdim=True))
    return vectors
