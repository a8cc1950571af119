"""The perturbations that a proof covers, and the least value of a linear function on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

L2_ITERATIONS = 3  # that look for the features which reach their bounds. Fewer only loosen the result.
L1_FEATURES = 64  # the steepest ones, among which an L1 radius is spent. Fewer only loosen the result.
LEAST_L2_NORM = 1e-140  # a smaller norm may have lost its squares to underflow, and is rounded up to this
RADIUS_ROUNDING = 2.0**-48  # of a region's radius: the error of a smaller radius that is subtracted from it


@dataclass(frozen=True, eq=False)
class Region:
    """The perturbations of one input that have a norm of at most `radius` and stay within the bounds.

    Attributes
    ----------
    norm, radius
        The ball.
    lower, upper
        The least and greatest perturbation of each feature. They are finite, since the ball limits them too.
        If each function reads features of its own, they have a row for each function.
    unit
        In the same form, the change of each feature that counts as 1, or None. `lower` and `upper` are in
        these units. Slopes and points that go in and out are in the model's.
    """

    norm: float
    radius: float
    lower: Tensor
    upper: Tensor
    unit: Tensor | None = None

    @staticmethod
    def of(norm: float, radius: float, lower: Tensor, upper: Tensor, unit: Tensor | None = None) -> "Region":
        """Intersect a ball with the perturbations that the bounds allow."""
        return Region(norm, radius, lower.clamp_min(-radius), upper.clamp_max(radius), unit)

    def in_float32(self) -> "Region":
        """Return this region in float32, for searches on which no proof rests."""
        return self.mapped(Tensor.float)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Region":
        """Apply a function to each tensor that has a value per feature."""
        unit = None if self.unit is None else function(self.unit)
        return replace(self, lower=function(self.lower), upper=function(self.upper), unit=unit)

    def scaled(self, values: Tensor) -> Tensor:
        """Multiply by the units. That takes a slope into them, and a perturbation out of them."""
        return values if self.unit is None else values * self.unit

    @cached_property
    def centre(self) -> Tensor:
        """The middle of the box around the region."""
        return self.scaled(self.upper + self.lower) / 2

    @cached_property
    def half_width(self) -> Tensor:
        """Half the sides of the box around the region."""
        return self.scaled(self.upper - self.lower) / 2

    def lower_bound(self, slopes: Tensor) -> Tensor:
        """Bound each row's linear function from below."""
        if self.norm == math.inf:
            return self._box_minimum(slopes)
        return self.bound_and_rate(slopes)[0]

    def bound_and_rate(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Return b and g such that each function is at least b + g (radius - r) within any r ≤ radius.

        The slopes a are split into a part p for the ball and the rest for the box. By Hölder's inequality,
        a·δ ≥ -r ‖p‖* + min over the box of (a - p)·δ. That holds for every p, so p need not be the best.
        """
        if self.unit is not None:
            return self._in_units.bound_and_rate(self.scaled(slopes))
        if self.norm == math.inf:
            for_ball = slopes * (self._corner(slopes).abs() >= self.radius)
            return self._box_minimum(slopes), for_ball.abs().sum(1)
        if self.norm == 2:
            step, point = self._l2_step(slopes)
            for_ball = (-point / step).nan_to_num(0, 0, 0)
            rate = for_ball.norm(dim=1).clamp_min_(LEAST_L2_NORM)
        else:
            rate = self._l1_threshold(slopes)[0]
            for_ball = slopes.clamp(-rate[:, None], rate[:, None])
        return self._box_minimum(slopes - for_ball) - self.radius * rate, rate

    def minimiser(self, slopes: Tensor) -> Tensor:
        """Return a perturbation in the region at which each row's function is about its least."""
        if self.norm == math.inf:
            return slopes.sign().mul_(-self.half_width).add_(self.centre)
        if self.unit is not None:
            return self.scaled(self._in_units.minimiser(self.scaled(slopes)))
        return self._l2_step(slopes)[1] if self.norm == 2 else self._l1_threshold(slopes)[1]

    @cached_property
    def _in_units(self) -> "Region":
        return replace(self, unit=None)

    def _box_minimum(self, slopes: Tensor) -> Tensor:
        if self.lower.ndim == 2:
            return (slopes * self.centre - slopes.abs() * self.half_width).sum(1)
        return slopes @ self.centre - slopes.abs() @ self.half_width

    def _corner(self, slopes: Tensor) -> Tensor:
        return torch.where(slopes > 0, self.lower, self.upper)

    def _l2_step(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Find the step t at which clamp(-t a) reaches the radius, from below, and that point."""
        tiny = torch.finfo(slopes.dtype).tiny ** 0.5
        step = self.radius / slopes.norm(dim=1, keepdim=True).clamp_min(tiny)
        for _ in range(L2_ITERATIONS):
            free = -step * slopes
            point = free.clamp(self.lower, self.upper)
            missing = self.radius**2 - point.square().sum(1, keepdim=True)
            growing = (point * (point == free)).square_().sum(1, keepdim=True)
            step = step * (1 + missing / growing).nan_to_num(1, 1e6, 1).clamp(1, 1e6).sqrt()
        return step, (-step * slopes).clamp_(self.lower, self.upper)

    def _l1_threshold(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Spend the radius on the steepest features. Return the slope at which it runs out, and the point."""
        corner = self._corner(slopes)
        steepest, features = (slopes.abs() * (corner != 0)).topk(min(L1_FEATURES, slopes.shape[1]))
        moves = corner.gather(1, features)
        spent = moves.abs().cumsum(1)
        left = (self.radius - spent + moves.abs()).clamp_min(0)
        point = torch.zeros_like(slopes).scatter_(1, features, moves.clamp(-left, left))
        beyond = steepest[:, -1] * (features.shape[1] < slopes.shape[1])
        return (steepest * (spent >= self.radius)).amax(1).maximum(beyond), point


def proven_radius(radius: float, bound: Tensor, rate: Tensor) -> Tensor:
    """Turn margins' bounds from `bound_and_rate` into the radii below which they are positive."""
    shortfall = (-bound / rate).nan_to_num(math.inf, math.inf, math.inf)
    reduced = (radius * (1 - RADIUS_ROUNDING) - shortfall).clamp_min(0)
    return reduced.masked_fill(bound > 0, radius)
