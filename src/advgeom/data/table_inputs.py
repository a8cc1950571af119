"""Reading the arguments of `attack` and `certify` when the inputs are a DataFrame."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from advgeom.core.errors import AdvgeomError, AdvgeomWarning
from advgeom.core.validation import Bounds
from advgeom.data.frames import FrameSheet, aligned_labels, is_frame, names_column
from advgeom.data.limits import (
    AutoBounds,
    Rules,
    Units,
    as_column_rules,
    is_auto,
    require_no_column_rules,
    table_limits,
    unnamed_units,
)
from advgeom.data.origins import Origins
from advgeom.data.roles import feature_roles, near_names
from advgeom.data.schema import Schema
from advgeom.data.table_models import fit_table, reading_for
from advgeom.data.tables import same_columns
from advgeom.models.classifier import as_classifier
from advgeom.models.outputs import Selector
from advgeom.threat.constraints import Constraints

if TYPE_CHECKING:
    import pandas as pd

FEW_ROWS = 30  # On fewer, ranges are too narrow and too many columns look constant or whole.


@dataclass(frozen=True, kw_only=True)
class GivenInputs:
    """The arguments of `attack` or `certify`, with a table turned into tensors and its rules worked out.

    Labels keep the values that the user gave. `schema`, `origins` and `notes` are set only for a table.
    """

    model: Any
    x: Any
    y: Any
    reference: Any
    bounds: Bounds
    constraints: Constraints | None
    schema: Schema | None = None
    origins: Origins | None = None
    notes: tuple[str, ...] = ()


def read_inputs(
    model: Any,
    x: Any,
    y: Any,
    *,
    reference: Any = None,
    bounds: AutoBounds = "auto",
    constraints: Rules = None,
    units: Units | None = None,
    has_budget: bool = False,
    output: Selector = None,
) -> GivenInputs:
    """Apply a table's default rules to a DataFrame `x`. Other inputs pass through, with "auto" as (0, 1).

    `y` may name a column of `x`. The statistics come from `reference`, as they come from the training rows in
    an audit, or without one from `x` itself. A budget on a table needs `units` or a scale.
    """
    if not is_frame(x):
        if units not in (None, "raw"):
            raise AdvgeomError(f"Only a DataFrame has the units {units!r}. Give Constraints a scale.")
        plain: Any = (0, 1) if is_auto(bounds) else bounds
        rules = require_no_column_rules(constraints)
        return GivenInputs(model=model, x=x, y=y, reference=reference, bounds=plain, constraints=rules)

    classifier = as_classifier(model, output)
    sets = [(x, y)] if reference is None else [_reference_set(reference, y), (x, y)]
    frames, labels, notes = [], [], []
    for frame, given in sets:
        features, values = _apart(frame, given)
        roles = feature_roles(FrameSheet(features), reading_for([classifier], None))
        frames.append(features.iloc[:, roles.features])
        labels.append(values)
        notes += roles.notes
    frames[0] = same_columns(frames[-1], frames[0])
    origins = [FrameSheet(frame).origins for frame in frames]
    table = fit_table(frames, origins, [classifier], constraints)
    guessing = as_column_rules(table.schema, constraints).defaults
    bounds = None if is_auto(bounds) and not guessing else bounds
    limits = table_limits(table.schema, table.splits[-1], origins[-1], bounds, constraints, units)
    if has_budget and units is None and limits.units != "given":
        raise unnamed_units("The budget")
    if guessing:
        _warn_of_narrow_rows(len(frames[0]), labels[0])
    return GivenInputs(
        model=table.models[0],
        x=table.splits[-1],
        y=labels[-1],
        reference=None if reference is None else (table.splits[0], labels[0]),
        bounds=limits.bounds,
        constraints=limits.constraints,
        schema=limits.schema,
        origins=origins[-1],
        notes=(*dict.fromkeys(notes), *table.notes, *limits.notes),
    )


def encoded_reference(reference: Any, schema: Schema | None, dtype: torch.dtype) -> Any:
    """Encode references given as (frame, labels) like an earlier result's inputs. Leave any others alone."""
    if schema is None or not _is_frame_pair(reference):
        return reference
    features, labels = _apart(*reference)
    return schema.encode(features).to(dtype), labels


def _warn_of_narrow_rows(count: int, labels: Any) -> None:
    """Warn where the rows that give the rules are few, or were chosen by their class."""
    one_class = labels is not None and (labels == labels[0]).all()
    if count < FEW_ROWS or one_class:
        which = " of one class" if one_class else ""
        warnings.warn(
            f"The columns' units, ranges and kinds come from only {count} rows{which}, "
            "so they may confine the attacker too much. Pass the training data as reference=(frame, labels).",
            AdvgeomWarning,
            stacklevel=4,
        )


def _is_frame_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and is_frame(value[0])


def _reference_set(reference: Any, y: Any) -> tuple["pd.DataFrame", Any]:
    if is_frame(reference):
        return reference, y if names_column(reference, y) else None
    if not _is_frame_pair(reference):
        raise AdvgeomError("x is a DataFrame, and reference is not. Pass reference=(frame, labels).")
    return reference[0], reference[1]


def _apart(frame: "pd.DataFrame", labels: Any) -> tuple["pd.DataFrame", Any]:
    """Give a frame's features and its labels, which are taken out of it if they are named as a column."""
    if labels is None:
        return frame, None
    if not names_column(frame, labels):
        return frame, aligned_labels(frame, labels)
    if labels not in frame.columns:
        near = near_names(labels, list(map(str, frame.columns)))
        raise AdvgeomError(f"The DataFrame has no column {labels!r} of labels. {near}")
    return frame.drop(columns=labels), aligned_labels(frame, frame[labels])
