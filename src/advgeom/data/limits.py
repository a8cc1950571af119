"""What an attacker may do to given rows of a table: the `Constraints` and bounds that its rules come to."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import Bounds
from advgeom.data.columns import Column
from advgeom.data.origins import Origins
from advgeom.data.rule_notes import rule_notes
from advgeom.data.rules import GROUPS, LISTS, ColumnRules, apply_rules, find_columns
from advgeom.data.schema import Schema
from advgeom.data.survey import is_flag
from advgeom.threat.constraints import Constraints

AutoBounds = Bounds | Literal["auto"]
Rules = ColumnRules | Constraints | None
Units = Literal["std", "raw"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The valid examples for some inputs.

    Attributes
    ----------
    constraints, bounds
        As `attack` takes them. For a table, the bounds have a row for each input.
    notes
        The rules, in sentences.
    schema
        A table's columns with the rules applied, or None for other data.
    units
        What a table's distances are measured in: "std", "raw", or "given" for the user's own scale.
    """

    constraints: Constraints | None = None
    bounds: Bounds = None
    notes: tuple[str, ...] = ()
    schema: Schema | None = None
    units: Units | Literal["given"] | None = None


def is_auto(bounds: AutoBounds) -> bool:
    """Tell whether the bounds are left to be chosen."""
    return isinstance(bounds, str) and bounds == "auto"


def require_no_column_rules(constraints: Rules) -> Constraints | None:
    """Return the constraints for data that is no table, which rules by column name cannot apply to."""
    if not isinstance(constraints, ColumnRules):
        return constraints
    if constraints in (ColumnRules(), ColumnRules(defaults=False)):
        return None
    raise AdvgeomError(
        "Rules by column name need a table file or a DataFrame, and this data is neither. "
        "For arrays, pass Constraints with the columns' indices."
    )


def as_column_rules(schema: Schema, constraints: Rules) -> ColumnRules:
    """Spell the columns that `Constraints` list, by name or by index, as `ColumnRules`."""
    if isinstance(constraints, ColumnRules):
        return constraints
    given = Constraints.of(constraints)
    like = torch.empty(0, len(schema.names))

    def named(columns: Any) -> list[str]:
        return [
            one if isinstance(one, str) else schema.names[given.indices([one], like)[0]] for one in columns
        ]

    lists: dict[str, Any] = {rule: named(getattr(given, rule, ())) for rule in LISTS}
    groups: dict[str, Any] = {rule: list(map(named, getattr(given, rule))) for rule in GROUPS}
    # In `Constraints`, `integer` only adds a rule, so it does not undo a one-hot group.
    places = find_columns(schema, lists["integer"])
    lists["integer"] = [schema.names[place] for place in places if not schema.entries[place].group]
    return ColumnRules(**lists, **groups)


def unnamed_units(subject: str) -> AdvgeomError:
    """Make the error for a budget or threshold on a table whose units the user has not named."""
    return AdvgeomError(
        f"{subject} needs its units named, because the data is a table. For valid examples, measured "
        'in standard deviations, pass --units std (units="std"). For the meaning that it had in '
        "advgeom 0.1, the columns' own units with no rules, pass --units raw --no-default-rules "
        '(units="raw", constraints=advgeom.ColumnRules(defaults=False)).'
    )


def table_limits(
    schema: Schema,
    x: Tensor,
    origins: Origins,
    bounds: AutoBounds = "auto",
    constraints: Rules = None,
    units: Units | None = None,
) -> Limits:
    """Put the user's rules on top of a table's defaults, for its encoded rows `x`.

    The bounds "auto" are each column's observed range, widened to hold the input. `origins` names a row that
    breaks the rules in the error.
    """
    if units not in (None, "std", "raw"):
        raise AdvgeomError(f"units is {units!r}, but must be 'std' or 'raw'.")
    rules = as_column_rules(schema, constraints)
    own = Constraints() if isinstance(constraints, ColumnRules) else Constraints.of(constraints)
    columns = apply_rules(schema, rules, raw=units == "raw")
    if own.scale is not None:
        columns = _with_scale(columns, own.scale)
    if all(column.change == "fixed" for column in columns):
        raise AdvgeomError(
            f"Every column is fixed, or constant in the {schema.observed:,} rows given, so nothing can be "
            "attacked. Free a column, or give the training rows too."
        )
    ruled = replace(schema, entries=tuple(columns))
    rows = x.detach().cpu()
    lower, upper = _bounds(schema, columns, rows, bounds, rules)
    _require_valid(ruled, rows, origins, lower, upper)
    measured: Any = (units or "std") if own.scale is None else "given"
    return Limits(
        constraints=_constraints(ruled, own.mask),
        bounds=(lower.to(x.device), upper.to(x.device)),
        notes=tuple(rule_notes(schema, ruled, rules, measured, observed_range=is_auto(bounds))),
        schema=ruled,
        units=measured,
    )


def _with_scale(columns: list[Column], scale: Tensor) -> list[Column]:
    if scale.numel() not in (1, len(columns)):
        raise AdvgeomError(
            f"scale has shape {tuple(scale.shape)}, but the table has {len(columns)} features. Give one each."
        )
    units = scale.flatten().expand(len(columns)).tolist()
    return [
        column._replace(scale=unit) if unit else column._replace(change="fixed")
        for column, unit in zip(columns, units, strict=True)
    ]


def _constraints(schema: Schema, mask: Tensor | None) -> Constraints:
    def having(field: str, value: str) -> list[int]:
        return [place for place, column in enumerate(schema.entries) if getattr(column, field) == value]

    groups = [places for places in schema.features.values() if schema.entries[places[0]].group]
    return Constraints(
        mask=mask,
        scale=schema.scale,
        integer=having("kind", "whole number"),
        one_hot=[places for places in groups if not schema.entries[places[0]].may_be_empty],
        at_most_one=[places for places in groups if schema.entries[places[0]].may_be_empty],
        categorical=having("kind", "category"),
        fixed=having("change", "fixed"),
        increasing=having("change", "increasing"),
        decreasing=having("change", "decreasing"),
        missing=any(column.missing for column in schema.entries),
        names=schema.names,
    )


def _bounds(
    schema: Schema, columns: list[Column], x: Tensor, bounds: AutoBounds, rules: ColumnRules
) -> tuple[Tensor, Tensor]:
    """Give the lower and the upper bound of every cell of `x`."""
    seen = torch.tensor([(column.low, column.high) for column in columns], dtype=x.dtype).nan_to_num(0)
    lower, upper = torch.fmin(seen[:, 0], x), torch.fmax(seen[:, 1], x)
    if not is_auto(bounds):
        # Bounds for all columns at once say nothing about which codes exist.
        is_code = torch.tensor([bool(column.values) or column.kind == "category" for column in columns])
        is_code |= torch.tensor([is_flag(column) for column in columns])
        low, high = _given_bounds(bounds, x)
        lower, upper = torch.where(is_code, lower, low), torch.where(is_code, upper, high)
    for name, pair in rules.bounds.items():
        for side, value in zip((lower, upper), pair, strict=True):
            if value is not None:
                side[:, find_columns(schema, [name])] = value
    return lower, upper


def _given_bounds(bounds: Any, x: Tensor) -> list[Tensor]:
    try:
        low, high = (None, None) if bounds is None else bounds
        sides = (-math.inf if low is None else low, math.inf if high is None else high)
        return [torch.as_tensor(side, dtype=x.dtype, device="cpu").broadcast_to(x.shape) for side in sides]
    except (TypeError, ValueError, RuntimeError) as error:
        raise AdvgeomError(
            f"bounds must be 'auto', None or (lower, upper), each a number or one for each of the "
            f"{x.shape[1]} features. ColumnRules takes bounds by name."
        ) from error


def _require_valid(schema: Schema, x: Tensor, origins: Origins, lower: Tensor, upper: Tensor) -> None:
    """Refuse the first input that breaks its own rules, by its column and its origin."""

    def refuse(broken: Tensor, rule: str) -> None:
        for row, place in broken.nonzero()[:1].tolist():
            column, limits = schema.entries[place], (float(lower[row, place]), float(upper[row, place]))
            raise AdvgeomError(
                f"The input at {origins.name(row)} has {column.write(float(x[row, place]), 7)} under "
                f"{column.name!r}, {rule.format(*limits)}. Change the rule, or correct or drop the row."
            )

    kinds = [column.kind for column in schema.entries]
    is_discrete = torch.tensor([kind in ("whole number", "one-hot", "category") for kind in kinds])
    refuse((x < lower) | (x > upper), "outside its bounds of {:g} to {:g}")
    refuse(is_discrete & (x.frac().abs() > 0), "which must hold whole numbers")
    is_one_hot = torch.tensor([kind == "one-hot" for kind in kinds])
    refuse(is_one_hot & (x != 0) & (x != 1), "which is one-hot and must hold 0 or 1")
    for name, places in schema.features.items():
        first = schema.entries[places[0]]
        if first.group:
            ones = x[:, places].sum(1)
            for row in ((ones > 1) | ((ones == 0) & (not first.may_be_empty))).nonzero()[:1, 0].tolist():
                cure = (
                    "Name other columns"
                    if ones[row]
                    else "For dummies without their first level use at_most_one"
                )
                raise AdvgeomError(
                    f"The input at {origins.name(row)} has {ones[row]:.0f} ones in the one-hot group "
                    f"{name!r}, which starts at {first.name!r}. {cure}, or correct the row."
                )
