"""Rules for a table's columns, given by name, and what they make of the defaults in its schema."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_positive
from advgeom.data.columns import Column
from advgeom.data.one_hot import Group
from advgeom.data.roles import name_key, near_names
from advgeom.data.schema import Schema
from advgeom.data.survey import join_groups

Names = Sequence[str]
LISTS = ("fixed", "increasing", "decreasing", "integer", "continuous", "categorical")
GROUPS = ("one_hot", "at_most_one")
# Any two rules of one of these sets contradict each other on a column.
EXCLUSIVE = (
    ("integer", "continuous"),
    ("continuous", "categorical", *GROUPS),
    ("increasing", "decreasing", "categorical", *GROUPS),
)


@dataclass(frozen=True, kw_only=True)
class ColumnRules:
    """What an attacker may do to a table's columns, by name. It is accepted wherever `constraints` is.

    The rules go on top of the table's defaults. A name can also be that of a one-hot group, or a pattern such
    as "race_*".

    Parameters
    ----------
    fixed
        Columns that never change.
    increasing, decreasing
        Columns that may only rise, or only fall.
    integer, continuous
        Columns that hold any whole number, or any number. Either undoes a guessed one-hot group.
    categorical
        Columns of numbers that are codes without an order. Any change of code counts as 1.
    one_hot, at_most_one
        One list of names, or one pattern, per group of which each row has exactly one, or at most one.
    bounds
        (lower, upper) by column, in its own unit. None on either side keeps the default there.
    scale
        By column, the change in its own unit that counts as a distance of 1.
    defaults
        Whether to keep the rules that are guessed from the data: whole numbers, one-hot groups, the observed
        range and constant columns.

    Raises
    ------
    AdvgeomError
        If an option has the wrong form. Unknown names and contradictions are found when the rules meet the
        table.

    Examples
    --------
    >>> rules = ColumnRules(fixed=["sex", "race_*"], increasing="age", bounds={"age": (18, None)})
    >>> rules.increasing
    ('age',)
    """

    fixed: Names = ()
    increasing: Names = ()
    decreasing: Names = ()
    integer: Names = ()
    continuous: Names = ()
    categorical: Names = ()
    one_hot: Sequence[Names] = ()
    at_most_one: Sequence[Names] = ()
    bounds: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)
    scale: Mapping[str, float] = field(default_factory=dict)
    defaults: bool = True

    def __post_init__(self) -> None:
        plain: dict[str, Any] = {rule: _names(rule, getattr(self, rule)) for rule in LISTS}
        for rule in GROUPS:
            groups = getattr(self, rule)
            groups = groups if isinstance(groups, Iterable) and not isinstance(groups, str) else [groups]
            plain[rule] = tuple(_names(rule, group) for group in groups)
        for rule in ("bounds", "scale"):
            if not isinstance(getattr(self, rule), Mapping):
                raise AdvgeomError(f"{rule} is {getattr(self, rule)!r}, but must be a dict by column name.")
        plain["bounds"] = {str(name): _range(name, pair) for name, pair in self.bounds.items()}
        for name, unit in self.scale.items():
            require_positive(f"The scale of {name!r}", unit)
        plain["scale"] = {str(name): float(unit) for name, unit in self.scale.items()}
        for rule, value in plain.items():
            object.__setattr__(self, rule, value)


def _names(rule: str, value: Any) -> tuple[str, ...]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise AdvgeomError(f"{rule} is {value!r}, but must list columns by name, such as ['age', 'sex'].")
    return tuple(map(str, names))


def _range(name: str, pair: Any) -> tuple[float | None, float | None]:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not is_pair or not all(
        side is None or (isinstance(side, numbers.Real) and side == side) for side in pair
    ):
        raise AdvgeomError(
            f"The bounds of {name!r} are {pair!r}, but must be (lower, upper), or None for one."
        )
    low, high = (None if side is None else float(side) for side in pair)
    if low is not None and high is not None and low > high:
        raise AdvgeomError(f"The lower bound of {name!r}, {low:g}, is above its upper, {high:g}. Swap them.")
    return low, high


def find_columns(schema: Schema, names: Iterable[str]) -> list[int]:
    """Give the places of the columns that some names, names of one-hot groups or patterns stand for."""
    exact = {name: [place] for place, name in enumerate(schema.names)} | schema.features
    places: list[int] = []
    for name in names:
        found = exact.get(name) or [
            place
            for place, other in enumerate(schema.names)
            if name_key(other) == name_key(name) or fnmatchcase(other, name)
        ]
        if not found:
            raise AdvgeomError(f"The table has no feature {name!r}. {near_names(name, list(exact))}")
        places += found
    return list(dict.fromkeys(places))


def apply_rules(schema: Schema, rules: ColumnRules, *, raw: bool) -> list[Column]:
    """Give the schema's columns the kinds, groups, units and directions that the rules ask for.

    With `raw`, the default unit of every column is its own.
    """
    named = {rule: find_columns(schema, getattr(rules, rule)) for rule in LISTS}
    groups = [
        Group(find_columns(schema, names), rule == "at_most_one")
        for rule in GROUPS
        for names in getattr(rules, rule)
    ]
    for rule in GROUPS:
        own = [group for group in groups if group.may_be_empty == (rule == "at_most_one")]
        named[rule] = [place for group in own for place in group.places]
    _require_consistent(schema, named, groups)

    columns = [column if rules.defaults else _unguessed(column) for column in schema.entries]
    for place in find_columns(schema, rules.bounds):
        _require_numbers(columns[place], "bounds")
        if columns[place].kind == "constant":  # Bounds say that it can vary after all.
            whole = columns[place].low % 1 == 0 and not columns[place].dtype.lower().startswith("float")
            columns[place] = columns[place]._replace(
                kind="whole number" if whole else "continuous", change="free"
            )
    _apply_kinds(columns, named, groups)
    for change in ("increasing", "decreasing", "fixed"):
        for place in named[change]:
            columns[place] = _with_change(columns[place], change)
    columns = [column._replace(scale=1.0) if raw else column for column in columns]
    for name, unit in rules.scale.items():
        for place in find_columns(schema, [name]):
            columns[place] = columns[place]._replace(scale=unit)
    return columns


def _unguessed(column: Column) -> Column:
    """Drop what was guessed about a column. Codes stay codes, since nothing else can be decoded."""
    if column.values or math.isnan(column.low):
        return column
    return column._replace(kind="continuous", group="", may_be_empty=False, change="free")


def _require_consistent(schema: Schema, named: dict[str, list[int]], groups: list[Group]) -> None:
    for first, second in (pair for rules in EXCLUSIVE for pair in combinations(rules, 2)):
        if both := set(named[first]) & set(named[second]):
            raise AdvgeomError(
                f"The column {schema.names[min(both)]!r} is both {first} and {second}. Keep only one."
            )
    seen: set[int] = set()
    for group in groups:
        if len(group.places) < 2:
            raise AdvgeomError(
                f"The one-hot group of {schema.names[group.places[0]]!r} has only that column. "
                "Give one list of columns, or one pattern, per group."
            )
        if both := seen & set(group.places):
            raise AdvgeomError(f"The column {schema.names[min(both)]!r} is in two one-hot groups. Keep one.")
        seen.update(group.places)


def _apply_kinds(columns: list[Column], named: dict[str, list[int]], groups: list[Group]) -> None:
    """Set the kinds that the user gives. A guessed group goes if any of its columns gets another kind."""
    retyped = [place for rule in ("integer", "continuous", "categorical", *GROUPS) for place in named[rule]]
    undone = {columns[place].group for place in retyped} - {""}
    for place, column in enumerate(columns):
        if column.group in undone:
            columns[place] = column._replace(kind="whole number", group="", may_be_empty=False)
    for place in named["continuous"]:
        _require_numbers(columns[place], "continuous")
        columns[place] = columns[place]._replace(kind="continuous")
    for place in named["integer"]:
        if not columns[place].values:
            columns[place] = columns[place]._replace(kind="whole number")
    for place in named["categorical"]:
        columns[place] = columns[place]._replace(kind="category", scale=1.0)
    for group in groups:
        for place in group.places:
            _require_numbers(columns[place], "one_hot")
            columns[place] = columns[place]._replace(low=0.0, high=1.0, change="free")
    join_groups(columns, groups)


def _with_change(column: Column, change: Any) -> Column:
    if change == "fixed" or column.change == "fixed":
        return column._replace(change="fixed")
    if column.kind == "category" and column.ordered:  # Its codes are in the order of its categories.
        return column._replace(kind="whole number", change=change)
    if column.kind in ("category", "one-hot"):
        raise AdvgeomError(
            f"The column {column.name!r} is {change}, but holds a category without an order. "
            "Fix it, or make it an ordered pandas categorical or an integer column."
        )
    return column._replace(change=change)


def _require_numbers(column: Column, rule: str) -> None:
    if column.values:
        raise AdvgeomError(
            f"The column {column.name!r} holds categories, such as {column.write(0.0)!r}, so the rule {rule} "
            "does not apply to it. Remove it from that rule."
        )
