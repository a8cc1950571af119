"""The threat model: the one place where perturbations are projected, measured and held to a budget."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.synchronisation import free_to_read, may_have_any
from advgeom.core.validation import Bounds, as_box, require_count
from advgeom.threat.balls import project_onto_ball
from advgeom.threat.norms import NAMES, find_channel_axis, size

ChannelAxis = int | Literal["auto"] | None
ROUNDING_ROOM = 1e-5  # the share of an L1 or L2 budget that is left for rounding when a perturbation is added
LEVEL_ROUNDING = 2 * torch.finfo(torch.float32).eps  # of the largest bound: the error of two stored levels
HALVINGS = 10  # of the search for the largest multiple of a perturbation that fits after rounding


@dataclass(frozen=True, kw_only=True, eq=False)
class ThreatModel:
    """What an attacker may do to an input, and how the size of that is measured.

    Its methods work on flat rows in at least float32, with the channels first. `flatten` and `unflatten`
    convert between those and the user's inputs. Build one with `ThreatModel.of`.

    Attributes
    ----------
    norm
        0, 1, 2 or `math.inf`.
    budget
        The largest distance that counts, which papers call epsilon. It is infinite for a minimal attack.
    lower, upper
        The bounds of each feature, as flat rows.
    levels
        How many evenly spaced values a feature can take between its bounds, or None for any.
    shape
        The shape of one input.
    channel_axis
        The axis of one input along which features form a pixel, or None. L0 counts pixels.
    stored_type
        The number type of the user's inputs, in which an example must be representable.
    width
        The largest range that the bounds give a feature.
    tolerance
        By how much a distance may exceed a budget. On levels, k / 255 and (k + 8) / 255 are 8 / 255 apart
        only up to rounding.
    """

    norm: float
    budget: float
    lower: Tensor
    upper: Tensor
    levels: int | None
    shape: tuple[int, ...]
    channel_axis: int | None
    stored_type: torch.dtype
    width: float
    tolerance: float

    @staticmethod
    def of(
        x: Tensor,
        *,
        norm: float = 2,
        budget: float = math.inf,
        bounds: Bounds = (0, 1),
        levels: int | None = None,
        channel_axis: ChannelAxis = "auto",
    ) -> "ThreatModel":
        """Build the threat model for some inputs.

        Parameters
        ----------
        x
            The inputs, of shape (n, ...).
        norm, budget
            As in the attributes.
        bounds, levels, channel_axis
            As in `attack`.

        Raises
        ------
        AdvgeomError
            If the norm is unknown, `x` lies outside the bounds, there are levels without finite bounds, or
            the axis does not exist.
        """
        if norm not in NAMES:
            raise AdvgeomError(f"norm is {norm!r}, but must be 0, 1, 2 or math.inf.")
        shape = tuple(x.shape[1:])
        axis = _channel_axis(channel_axis, shape)
        lower, upper = (_flatten(side[None], axis)[0] for side in as_box(bounds, x))
        if levels is not None:
            require_count("levels", levels, 2)
            if not (upper - lower).isfinite().all():
                raise AdvgeomError(
                    "levels divide the range between the bounds. Pass finite bounds with them."
                )
        return ThreatModel(
            norm=norm,
            budget=budget,
            lower=lower,
            upper=upper,
            levels=levels,
            shape=shape,
            channel_axis=axis,
            stored_type=x.dtype,
            width=float((upper - lower).max()),
            tolerance=0.0
            if levels is None
            else LEVEL_ROUNDING * float(upper.abs().maximum(lower.abs()).max()),
        )

    def to(self, device: torch.device) -> "ThreatModel":
        """Return the same threat model for rows on another device."""
        return replace(self, lower=self.lower.to(device), upper=self.upper.to(device))

    def flatten(self, x: Tensor) -> Tensor:
        """Turn inputs into flat rows on this threat model's device."""
        return _flatten(x, self.channel_axis).to(self.lower)

    def unflatten(self, rows: Tensor) -> Tensor:
        """Give flat rows the shape of the user's inputs."""
        if not self.channel_axis:
            return rows.view(-1, *self.shape)
        return rows.view(-1, *self.layout).movedim(1, self.channel_axis + 1)

    @cached_property
    def layout(self) -> tuple[int, ...]:
        """The shape that a flat row has, with the channel axis first."""
        sides = list(self.shape)
        return (sides.pop(self.channel_axis or 0), *sides)

    @property
    def channels(self) -> int:
        """How many features form a pixel."""
        return 1 if self.channel_axis is None else self.layout[0]

    @property
    def bounded(self) -> bool:
        """Whether every feature has finite bounds."""
        return self.width < math.inf

    @property
    def discrete(self) -> bool:
        """Whether valid inputs lie on a grid that is coarser than the rows' own number type."""
        return self.levels is not None or self.stored_type != self.lower.dtype

    def distance(self, perturbation: Tensor, norm: float | None = None) -> Tensor:
        """Measure each row in this threat model's norm, or in another."""
        return size(perturbation, self.norm if norm is None else norm, self.channels)

    def within(self, distance: Tensor, budget: Tensor | float | None = None) -> Tensor:
        """Compare distances with this budget or another. Every such comparison goes through here."""
        return distance <= (self.budget if budget is None else budget) + self.tolerance

    def contains(self, clean: Tensor, points: Tensor) -> Tensor:
        """Mark the rows of `points` that are valid inputs within the budget of `clean`."""
        valid = ((self.nearest_valid(clean, points - clean) - points).abs() <= self.tolerance).all(1)
        in_bounds = ((points >= self.lower) & (points <= self.upper)).all(1)
        return in_bounds & (valid | (not self.discrete)) & self.within(self.distance(points - clean))

    def box(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and greatest perturbation of each feature, under the bounds and an Linf budget."""
        if self.norm == math.inf and self.budget < math.inf:
            return self._furthest(clean, -float(self.budget)), self._furthest(clean, self.budget)
        return self.lower - clean, self.upper - clean

    def project(self, perturbation: Tensor, box: tuple[Tensor, Tensor]) -> Tensor:
        """Bring perturbations into the `box` of their inputs, and into the budget."""
        if self.norm == math.inf or self.budget == math.inf:
            return perturbation.clamp(*box)
        radius = self.budget if self.norm == 0 else self.budget * (1 - ROUNDING_ROOM)
        return project_onto_ball(perturbation, box, self.norm, radius, self.channels)

    def nearest_valid(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        """Return the input nearest to clean + perturbation that is in bounds, on the levels, and storable."""
        point = (clean + perturbation).clamp_(self.lower, self.upper)
        if self.levels is not None:
            span = self.upper - self.lower
            level = ((point - self.lower) / span * (self.levels - 1)).round_().nan_to_num_(0)
            point = (level / (self.levels - 1) * span + self.lower).clamp_(self.lower, self.upper)
            point = point.where((point - clean).abs() > self.tolerance, clean)
        return point.to(self.stored_type).to(self.lower.dtype)

    def apply(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        """Return `nearest_valid`, scaled down where rounding would carry it past the budget."""
        point = self.nearest_valid(clean, perturbation)
        if self.budget == math.inf or not self.discrete:
            return point
        over = ~self.within(self.distance(point - clean))
        if may_have_any(over):
            rows = over.nonzero()[:, 0] if free_to_read(over.device) else slice(None)
            point[rows] = self._shrunk_to_fit(clean[rows], perturbation[rows]).where(
                over[rows, None], point[rows]
            )
        return point

    def _shrunk_to_fit(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        scale = perturbation.new_zeros(len(clean), 1)
        for halving in range(1, HALVINGS + 1):
            trial = scale + 0.5**halving
            fits = self.within(self.distance(self.nearest_valid(clean, trial * perturbation) - clean))
            scale = trial.where(fits[:, None], scale)
        return self.nearest_valid(clean, scale * perturbation)

    def _furthest(self, clean: Tensor, reach: float) -> Tensor:
        """Return each feature's largest perturbation, up to the signed `reach`, that is valid."""
        point = self.nearest_valid(clean, torch.full_like(clean, reach))
        if self.levels is None:
            back = point.to(self.stored_type).nextafter(clean.to(self.stored_type)).to(clean.dtype)
        else:
            level = math.copysign(1, reach) * (self.upper - self.lower) / (self.levels - 1)
            back = self.nearest_valid(clean, point - clean - level)
        return point.where(self.within((point - clean).abs()), back) - clean


def _flatten(x: Tensor, channel_axis: int | None) -> Tensor:
    x = x.movedim(channel_axis + 1, 1) if channel_axis else x
    return x.flatten(1).to(torch.promote_types(x.dtype, torch.float32))


def _channel_axis(axis: ChannelAxis, shape: tuple[int, ...]) -> int | None:
    if axis == "auto":
        return find_channel_axis(shape)
    if axis is not None and not (isinstance(axis, int) and -len(shape) <= axis < len(shape)):
        raise AdvgeomError(
            f"channel_axis is {axis!r}, but one input has shape {shape}. "
            'Pass one of its axes, None or "auto".'
        )
    return None if axis is None else axis % len(shape)
