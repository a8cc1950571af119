"""Settling which examples are valid for the sampled inputs, and saying so in words."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.run import AttackOptions
from advgeom.core.storage import fingerprint
from advgeom.core.validation import Bounds
from advgeom.data import Data, Schema
from advgeom.data.labels import listing
from advgeom.loading.data_matching import settle_limits
from advgeom.threat import Constraints, ThreatModel
from advgeom.threat.constraints import COLUMN_LISTS, GROUP_LISTS, select_inputs
from advgeom.workflows.evaluation.masks import read_mask
from advgeom.workflows.evaluation.options import DataOptions
from advgeom.workflows.evaluation.rules import Rules, Units

LISTED_COLUMNS = 12  # in one sentence
RULE_WORDS = {
    "integer": "Kept as whole numbers",
    "categorical": "Codes without an order, whose change counts as one unit",
    "fixed": "Fixed",
    "increasing": "May only rise",
    "decreasing": "May only fall",
    "one_hot": "One-hot groups that keep exactly one 1",
    "at_most_one": "One-hot groups that keep at most one 1",
}


class Settled(NamedTuple):
    """The valid examples as attacks take them and in words, a table's ruled columns, and any guesses."""

    options: AttackOptions
    rules: Rules
    schema: Schema | None
    notes: tuple[str, ...]


def settle_threat(data: Data, rows: Tensor, x: Tensor, given: DataOptions) -> Settled:
    """Combine a table's defaults, the user's constraints and a mask file for the test `rows`, which are `x`.

    Raises
    ------
    AdvgeomError
        If the rules contradict each other or an input breaks them, or if there are levels on a table whose
        units are not named.
    """
    limits = settle_limits(data, rows, given.bounds, given.constraints, given.units)
    constraints = limits.constraints
    if given.mask is not None:
        constraints = _masked(Constraints.of(constraints), given, data, rows)
    stated = Constraints.of(constraints)
    units: Units = "raw" if stated.scale is None else "custom"
    if limits.units in ("std", "raw"):
        units = limits.units
    columns = _columns(stated, x)
    is_table = limits.schema is not None
    sentences = [*limits.notes] if is_table else [*_column_sentences(stated, columns)]
    rules = Rules(
        units=units,
        implied=units == "std" and given.units is None,
        sentences=[*sentences, *_mask_sentences(stated, x)],
        listed=columns,
    )
    if given.levels is not None:
        rules.require_named_units("--levels")
    options = AttackOptions(
        bounds=_shared_where_equal(limits.bounds) if is_table else limits.bounds,
        levels=given.levels,
        channel_axis=given.channel_axis,
        constraints=constraints,
    )
    threat_of(options, x)  # An input that breaks its rules is refused before any work.
    return Settled(options, rules, limits.schema, () if is_table else limits.notes)


def threat_of(options: AttackOptions, x: Tensor) -> ThreatModel:
    """Build the threat model that some options give the inputs `x`."""
    return ThreatModel.of(
        x,
        bounds=options.bounds,
        levels=options.levels,
        channel_axis=options.channel_axis,
        constraints=options.constraints,
    )


def rules_hash(options: AttackOptions, x: Tensor) -> str:
    """Hash what the options allow for each of the inputs `x`, however the user wrote that down."""
    threat = threat_of(options, x)
    clean = threat.flatten(x)
    low, high = _shared_where_equal([torch.atleast_2d(side) for side in threat.limits(clean)])
    unit = torch.ones(clean.shape[1]) if threat.unit is None else threat.unit
    sizes = {"low": low, "high": high, "unit": unit}
    discrete = {} if threat.columns is None else vars(threat.columns)
    # Single precision, since one model may take the same table in double precision and another not.
    tensors = {
        name: values.float().nan_to_num(0, torch.inf, -torch.inf) + 0 for name, values in sizes.items()
    } | discrete
    return fingerprint(tensors, f"{threat.levels} {threat.channel_axis}")


def input_span(x: Tensor, scale: Tensor | None) -> float:
    """Return the range of some inputs. If their features have units, it is that of the widest in its unit."""
    low, high = x.amin(0), x.amax(0)
    if low.isnan().any():  # Missing values are left out, which takes a copy of the inputs.
        low, high = x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)
    if scale is None or (scale == 1).all():
        return float(high.max() - low.min())
    return float(((high - low).cpu() / scale).nan_to_num(0, 0, 0).max())


def shared_by_all(options: AttackOptions, x: Tensor) -> AttackOptions:
    """Loosen the options until they are the same for all inputs `x`, for what belongs to none of them.

    Bounds that differ by input become the widest, and a mask that differs frees what any input may change.
    """
    bounds: Bounds = options.bounds
    if bounds is not None:
        bounds = _merged(bounds[0], x, torch.amin), _merged(bounds[1], x, torch.amax)
    constraints = options.constraints
    if constraints is not None:
        constraints = replace(constraints, mask=_merged(constraints.mask, x, torch.any))
    return replace(options, bounds=bounds, constraints=constraints)


def _shared_where_equal(bounds: Any) -> tuple[Tensor, Tensor]:
    """Keep one row of bounds if all inputs have the same, since levels need that."""
    lower, upper = bounds
    return (lower[0], upper[0]) if all((side == side[0]).all() for side in bounds) else (lower, upper)


def _merged(value: Any, x: Tensor, reduce: Any) -> Any:
    return reduce(torch.as_tensor(value), 0) if getattr(value, "ndim", 0) == x.ndim else value


def _masked(constraints: Constraints, given: DataOptions, data: Data, rows: Tensor) -> Constraints:
    assert given.mask is not None
    test_set = torch.empty(()).expand(data.x_test.shape)
    mask = select_inputs(read_mask(given.mask, data.shape, len(test_set)), rows, test_set)
    return replace(constraints, mask=mask if constraints.mask is None else mask & constraints.mask)


def _columns(constraints: Constraints, x: Tensor) -> dict[str, list[Any]]:
    """List the columns under each rule, by name if they have names."""

    def named(columns: Any) -> list[str]:
        places = constraints.indices(columns, x)
        return [constraints.names[place] if constraints.names else f"column {place}" for place in places]

    listed: dict[str, list[Any]] = {rule: named(getattr(constraints, rule)) for rule in COLUMN_LISTS}
    listed |= {rule: list(map(named, getattr(constraints, rule))) for rule in GROUP_LISTS}
    return {rule: columns for rule, columns in listed.items() if columns}


def _column_sentences(constraints: Constraints, columns: dict[str, list[Any]]) -> Iterator[str]:
    """State the constraints on plain arrays. A table's own sentences also say what was guessed."""
    if constraints.scale is not None:
        yield "Distances are in the given scale of each feature."
    for rule, entries in columns.items():
        names = (f"({listing(one, LISTED_COLUMNS)})" if rule in GROUP_LISTS else one for one in entries)
        yield f"{RULE_WORDS[rule]}: {listing(names, LISTED_COLUMNS)}."


def _mask_sentences(constraints: Constraints, x: Tensor) -> Iterator[str]:
    mask = constraints.mask
    if mask is not None:
        differs = mask.ndim == x.ndim and len(mask) > 1
        whose = "its own mask, which covers on average" if differs else "the mask, which covers"
        yield f"An input may change only within {whose} {float(mask.double().mean()):.1%} of it."
