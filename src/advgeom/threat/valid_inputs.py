"""Which inputs an attacker may produce at any distance, and the flat rows in which attacks handle them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import Bounds, as_box, require_count
from advgeom.threat.constraints import Constraints
from advgeom.threat.discrete import DiscreteColumns
from advgeom.threat.features import find_freedom, find_units
from advgeom.threat.norms import find_channel_axis

ChannelAxis = int | Literal["auto"] | None
LEVEL_ROUNDING = 2 * torch.finfo(torch.float32).eps  # of the largest bound: the error of two stored levels
PER_FEATURE = ("lower", "upper", "may_fall", "may_rise", "unit")


@dataclass(frozen=True, kw_only=True, eq=False)
class ValidInputs:
    """The bounds, levels and constraints of some inputs, as a value for each feature.

    Its methods work on flat rows in at least float32, with the channels first. `flatten` and `unflatten`
    convert between those and the user's inputs.

    A point is in the user's units, and a perturbation is in those of `unit`, so an attack needs to know
    nothing of scales. `perturbation` and `nearest_valid` convert between the two. If the rules differ by
    input, index them together with the rows.

    Attributes
    ----------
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

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """Return the rules for some of the inputs."""
        own = {name: rule for name, rule in self._rules().items() if rule.ndim == 2}
        chosen: dict[str, Any] = {
            name: rule[rows.to(rule.device) if isinstance(rows, Tensor) else rows]
            for name, rule in own.items()
        }
        return replace(self, **chosen) if own else self

    def to(self, device: torch.device) -> Self:
        """Return the same rules for rows on another device."""
        moved: dict[str, Any] = {name: rule.to(device) for name, rule in self._rules().items()}
        return replace(self, **moved, columns=self.columns and self.columns.to(device))

    def holding(self, fixed: Tensor) -> Self:
        """Return the same rules with the marked features fixed too."""
        may_fall, may_rise = (
            ~fixed if may is None else may & ~fixed for may in (self.may_fall, self.may_rise)
        )
        return replace(self, may_fall=may_fall, may_rise=may_rise)

    def flatten(self, x: Tensor) -> Tensor:
        """Turn inputs into flat rows on the rules' device."""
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

    def limits(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and greatest value of each feature, under the bounds, the mask and directions."""
        if self.may_fall is None or self.may_rise is None:
            return self.lower, self.upper
        return self.lower.where(self.may_fall, clean), self.upper.where(self.may_rise, clean)

    def nearest_valid(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        """Return the input nearest to the perturbed one that obeys every rule, and can be stored."""
        return self._snapped(clean, self._moved(clean, perturbation))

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


def find_valid_inputs(
    x: Tensor, bounds: Bounds, levels: int | None, channel_axis: ChannelAxis, rules: Constraints
) -> ValidInputs:
    """Lay the options of `attack` over the inputs `x`, and check that those obey them."""
    shape = tuple(x.shape[1:])
    axis = _channel_axis(channel_axis, shape)
    lower, upper = (_flat_rule(side, axis) for side in as_box(bounds, x, rules.describe))
    freedom = find_freedom(rules, x)
    units = find_units(rules, x)
    unit = None if units is None else _flat_rule(units, axis)
    columns = DiscreteColumns.of(rules, x)
    _require_countable(lower, upper, levels, columns, rules)
    ranges = (upper - lower) / _or_one(unit)
    return ValidInputs(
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
    return _flatten(rule, channel_axis).squeeze(0).contiguous()  # torch clamps slowly to an expanded number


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
