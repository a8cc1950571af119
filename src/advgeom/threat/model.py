"""The threat model: the one place where perturbations are projected, measured and held to a budget."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.synchronisation import free_to_read, may_have_any
from advgeom.core.validation import Bounds, as_box, require_count
from advgeom.threat.balls import project_onto_ball
from advgeom.threat.constraints import Constraints
from advgeom.threat.discrete import DiscreteColumns
from advgeom.threat.features import find_freedom, find_units
from advgeom.threat.norms import NAMES, find_channel_axis, size

ChannelAxis = int | Literal["auto"] | None
ROUNDING_ROOM = 1e-5  # the share of an L1 or L2 budget that is left for rounding when a perturbation is added
LEVEL_ROUNDING = 2 * torch.finfo(torch.float32).eps  # of the largest bound: the error of two stored levels
SCALED_ROOM = 4  # units in the last place of an Linf budget that are left for rounding under a scale
HALVINGS = 10  # of the search for the largest multiple of a perturbation that fits after rounding
PER_FEATURE = ("lower", "upper", "may_fall", "may_rise", "unit")


@dataclass(frozen=True, kw_only=True, eq=False)
class ThreatModel:
    """What an attacker may do to an input, and how the size of that is measured.

    Its methods work on flat rows in at least float32, with the channels first. `flatten` and `unflatten`
    convert between those and the user's inputs. Build one with `ThreatModel.of`.

    A point is in the user's units, and a perturbation is in those of `unit`, so an attack needs to know
    nothing of scales. `perturbation` and `nearest_valid` convert between the two. If the rules differ by
    input, index the threat model together with its rows.

    Attributes
    ----------
    norm
        0, 1, 2 or `math.inf`.
    budget
        The largest distance that counts, which papers call epsilon. It is infinite for a minimal attack.
    lower, upper
        The bounds of each feature, as one flat row or as one for each input.
    may_fall, may_rise
        In the same form, the directions in which each feature may change. They are None if all are free.
    unit
        The change of each feature that counts as 1, or None if that is 1 for all.
    columns
        The discrete columns of a table, or None.
    missing
        Whether inputs may hold NaN.
    levels
        How many evenly spaced values a feature can take between its bounds, or None for any.
    shape
        The shape of one input.
    channel_axis
        The axis of one input along which features form a pixel, or None. L0 counts pixels.
    stored_type
        The number type of the user's inputs, in which an example must be representable.
    width
        The largest range that the bounds give a feature, in its unit.
    tolerance
        By how much a distance may exceed a budget. On levels, k / 255 and (k + 8) / 255 are 8 / 255 apart
        only up to rounding.
    """

    norm: float
    budget: float
    lower: Tensor
    upper: Tensor
    may_fall: Tensor | None
    may_rise: Tensor | None
    unit: Tensor | None
    columns: DiscreteColumns | None
    missing: bool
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
        constraints: Constraints | dict[str, Any] | None = None,
    ) -> "ThreatModel":
        """Build the threat model for some inputs.

        Parameters
        ----------
        x
            The inputs, of shape (n, ...).
        norm, budget
            As in the attributes.
        bounds, levels, channel_axis, constraints
            As in `attack`.

        Raises
        ------
        AdvgeomError
            If the norm is unknown, the rules contradict each other, `x` breaks them, or the axis does not
            exist.
        """
        if norm not in NAMES:
            raise AdvgeomError(f"norm is {norm!r}, but must be 0, 1, 2 or math.inf.")
        shape = tuple(x.shape[1:])
        axis = _channel_axis(channel_axis, shape)
        rules = Constraints.of(constraints)
        lower, upper = (_flat_rule(side, axis) for side in as_box(bounds, x, rules.describe))
        freedom = find_freedom(rules, x)
        units = find_units(rules, x)
        unit = None if units is None else _flat_rule(units, axis)
        columns = DiscreteColumns.of(rules, x)
        _require_countable(lower, upper, levels, columns, rules)
        ranges = (upper - lower) / _or_one(unit)
        return ThreatModel(
            norm=norm,
            budget=budget,
            lower=lower,
            upper=upper,
            may_fall=None if freedom is None else _flat_rule(freedom.may_fall, axis).bool(),
            may_rise=None if freedom is None else _flat_rule(freedom.may_rise, axis).bool(),
            unit=unit,
            columns=columns,
            missing=rules.missing,
            levels=levels,
            shape=shape,
            channel_axis=axis,
            stored_type=x.dtype,
            width=float(ranges.max()) if ranges.numel() else 0,
            tolerance=0.0 if levels is None else float((_level_rounding(lower, upper) / _or_one(unit)).max()),
        )

    def __getitem__(self, rows: Tensor | slice) -> "ThreatModel":
        """Return the threat model for some of its inputs."""
        own = {name: rule for name, rule in self._rules().items() if rule.ndim == 2}
        chosen: dict[str, Any] = {
            name: rule[rows.to(rule.device) if isinstance(rows, Tensor) else rows]
            for name, rule in own.items()
        }
        return replace(self, **chosen) if own else self

    def to(self, device: torch.device) -> "ThreatModel":
        """Return the same threat model for rows on another device."""
        moved: dict[str, Any] = {name: rule.to(device) for name, rule in self._rules().items()}
        return replace(self, **moved, columns=self.columns and self.columns.to(device))

    def holding(self, fixed: Tensor) -> "ThreatModel":
        """Return this threat model with the marked features fixed too."""
        may_fall, may_rise = (
            ~fixed if may is None else may & ~fixed for may in (self.may_fall, self.may_rise)
        )
        return replace(self, may_fall=may_fall, may_rise=may_rise)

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
    def per_input(self) -> bool:
        """Whether the rules differ by input."""
        return any(rule.ndim == 2 for rule in self._rules().values())

    @property
    def bounded(self) -> bool:
        """Whether every feature has finite bounds."""
        return self.width < math.inf

    @property
    def discrete(self) -> bool:
        """Whether valid inputs lie on a grid that is coarser than the rows' own number type."""
        return self.levels is not None or self.stored_type != self.lower.dtype or self.columns is not None

    def perturbation(self, clean: Tensor, points: Tensor) -> Tensor:
        """Return what leads from `clean` to `points`. It is zero where either lacks a value."""
        difference = points - clean
        if self.missing:
            difference.nan_to_num_(0, math.inf, -math.inf)
        return difference if self.unit is None else difference.div_(self.unit)

    def gradient(self, slope: Tensor) -> Tensor:
        """Turn a flat gradient for a point into one for a perturbation. It is zero on fixed features."""
        if self.may_fall is not None and self.may_rise is not None:
            slope = slope * (self.may_fall | self.may_rise)
        return slope if self.unit is None else slope * self.unit

    def counted(self, perturbation: Tensor) -> Tensor:
        """Return the perturbation as distances count it, where any change of a category code is one step."""
        if self.columns is None:
            return perturbation
        step = (1 / _or_one(self.unit)) * torch.ones_like(perturbation[:1])
        return perturbation.clamp(-step, step).where(self.columns.codes, perturbation)

    def distance(self, perturbation: Tensor, norm: float | None = None) -> Tensor:
        """Measure each row in this threat model's norm, or in another."""
        return size(self.counted(perturbation), self.norm if norm is None else norm, self.channels)

    def within(self, distance: Tensor, budget: Tensor | float | None = None) -> Tensor:
        """Compare distances with this budget or another. Every such comparison goes through here."""
        return distance <= (self.budget if budget is None else budget) + self.tolerance

    def contains(self, clean: Tensor, points: Tensor) -> Tensor:
        """Mark the rows of `points` that are valid inputs within the budget of `clean`."""
        valid = self.perturbation(points, self._snapped(clean, points.clone())).abs() <= self.tolerance
        low, high = self.limits(clean)
        valid &= ((points >= low) & (points <= high) & ~clean.isnan()) | (points.isnan() & clean.isnan())
        return valid.all(1) & self.within(self.distance(self.perturbation(clean, points)))

    def limits(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and greatest value of each feature, under the bounds, the mask and directions."""
        if self.may_fall is None or self.may_rise is None:
            return self.lower, self.upper
        return self.lower.where(self.may_fall, clean), self.upper.where(self.may_rise, clean)

    def box(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and greatest perturbation of each feature, under its limits and an Linf budget."""
        if self.norm == math.inf and self.budget < math.inf:
            return self._furthest(clean, -float(self.budget)), self._furthest(clean, self.budget)
        low, high = self.limits(clean)
        return self.perturbation(clean, low), self.perturbation(clean, high)

    def project(self, perturbation: Tensor, box: tuple[Tensor, Tensor]) -> Tensor:
        """Bring perturbations into the `box` of their inputs, and into the budget."""
        if self.norm == math.inf or self.budget == math.inf:
            return perturbation.clamp(*box)
        radius = self.budget if self.norm == 0 else self.budget * (1 - ROUNDING_ROOM)
        return project_onto_ball(perturbation, box, self.norm, radius, self.channels)

    def nearest_valid(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        """Return the input nearest to the perturbed one that obeys every rule, and can be stored."""
        return self._snapped(clean, self._moved(clean, perturbation))

    def apply(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        """Return `nearest_valid`, scaled down where rounding would carry it past the budget."""
        point = self.nearest_valid(clean, perturbation)
        if self.budget == math.inf or not (self.discrete or self.unit is not None):
            return point
        over = ~self._fits(clean, point)
        if may_have_any(over):
            rows = over.nonzero()[:, 0] if free_to_read(over.device) else slice(None)
            shrunk = self[rows]._shrunk_to_fit(clean[rows], perturbation[rows])
            point[rows] = shrunk.where(over[rows, None], point[rows])
        return point

    def _rules(self) -> dict[str, Tensor]:
        return {name: rule for name in PER_FEATURE if (rule := getattr(self, name)) is not None}

    def _moved(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        return clean + perturbation if self.unit is None else clean.addcmul(perturbation, self.unit)

    def _snapped(self, clean: Tensor, point: Tensor, *, by_feature: bool = False) -> Tensor:
        """Clip and round a point in place. With `by_feature`, one-hot groups are not kept whole."""
        low, high = self.limits(clean)
        point.clamp_(low, high)
        if self.levels is not None:
            span = self.upper - self.lower
            level = ((point - self.lower) / span * (self.levels - 1)).round_().nan_to_num_(0)
            point = (level / (self.levels - 1) * span + self.lower).clamp_(low, high)
            point = point.where(self.perturbation(clean, point).abs() > self.tolerance, clean)
        if self.columns is not None and by_feature:
            point = self.columns.round(point, low, high)
        elif self.columns is not None:
            point = self.columns.choose(clean, point, low, high)
        return point.to(self.stored_type).to(self.lower.dtype)

    def _fits(self, clean: Tensor, point: Tensor) -> Tensor:
        return self.within(self.distance(self.perturbation(clean, point)))

    def _shrunk_to_fit(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        scale = perturbation.new_zeros(len(clean), 1)
        for halving in range(1, HALVINGS + 1):
            trial = scale + 0.5**halving
            fits = self._fits(clean, self.nearest_valid(clean, trial * perturbation))
            scale = trial.where(fits[:, None], scale)
        return self.nearest_valid(clean, scale * perturbation)

    def _furthest(self, clean: Tensor, reach: float) -> Tensor:
        """Return each feature's largest perturbation, up to the signed `reach`, that is valid."""
        direction = math.copysign(1, reach)
        # With a scale, the way from a perturbation to a point and back rounds three times.
        room = 0 if self.unit is None else SCALED_ROOM * torch.finfo(clean.dtype).eps
        point = self._moved(clean, torch.full_like(clean, reach * (1 - room)))
        if self.columns is not None:
            point = point.masked_fill(self.columns.codes, direction * math.inf)
        point = self._snapped(clean, point, by_feature=True)
        if self.levels is None:
            back = point.to(self.stored_type).nextafter(clean.to(self.stored_type)).to(clean.dtype)
        else:
            back = self._snapped(clean, point - direction * (self.upper - self.lower) / (self.levels - 1))
        if self.columns is not None:
            back = (point - direction).where(self.columns.whole, back).where(~self.columns.codes, clean)
        fits = self.within(self.counted(self.perturbation(clean, point)).abs())
        return self.perturbation(clean, point.where(fits, back))


def _or_one(unit: Tensor | None) -> Tensor | int:
    return 1 if unit is None else unit


def _level_rounding(lower: Tensor, upper: Tensor) -> Tensor:
    return LEVEL_ROUNDING * upper.abs().maximum(lower.abs())


def _require_countable(
    lower: Tensor, upper: Tensor, levels: int | None, columns: DiscreteColumns | None, rules: Constraints
) -> None:
    """Refuse levels and category codes that the bounds leave undefined."""
    endless = ~(upper - lower).isfinite()
    if levels is not None:
        require_count("levels", levels, 2)
        if endless.any():
            raise AdvgeomError("levels divide the range between the bounds. Pass finite bounds with them.")
        if lower.ndim == 2 or columns is not None:
            raise AdvgeomError(
                "levels put all features of all inputs on one grid, which contradicts discrete columns and "
                "bounds that differ by input. Pass levels=None, or use a mask in place of those bounds."
            )
    for column in [] if columns is None else (endless & columns.codes).nonzero()[:1, -1].tolist():
        raise AdvgeomError(
            f"The bounds must say which codes the categorical {rules.describe(column)} can take. Give it "
            "finite bounds, such as 0 and the number of categories less one."
        )


def _flat_rule(rule: Tensor, channel_axis: int | None) -> Tensor:
    """Flatten a value for each feature: to one row if all inputs share it, or else to one for each."""
    return _flatten(rule, channel_axis).squeeze(0)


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
