"""Bringing a table to the models that run on it: its columns, its encoding and its precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError, cause
from advgeom.data.columns import Column
from advgeom.data.dataset import Data, split_origins
from advgeom.data.known_categories import known_categories
from advgeom.data.limits import Rules, as_column_rules
from advgeom.data.numerals import is_number
from advgeom.data.origins import Origins
from advgeom.data.roles import Reading, name_key, near_names, quoted, unused_note
from advgeom.data.rules import find_columns
from advgeom.data.schema import Schema
from advgeom.data.survey import survey
from advgeom.models.adapters import Adapter, estimator_behind
from advgeom.models.borrowing import placement
from advgeom.models.classifier import Classifier, OpenClassifier, open_classifier
from advgeom.models.labels import UnknownLabelError

if TYPE_CHECKING:
    import pandas as pd

MOST_CODES = 1000  # A column with more values than this is not suspected of holding codes.
NUMBERS_ONLY = "a PyTorch model takes only numbers. Encode the table as in the model's training."


@dataclass(frozen=True, eq=False)
class Decoder:
    """Turns encoded rows into the DataFrame that one model takes, from the columns `places`."""

    schema: Schema
    places: list[int]

    def __call__(self, x: Tensor) -> "pd.DataFrame":
        return self.schema.decode(x[:, self.places])


@dataclass(frozen=True, eq=False)
class FittedTable:
    """A table's splits as tensors, and the models that take those."""

    schema: Schema
    splits: list[Tensor]
    models: list[Classifier]
    notes: list[str]


def reading_for(models: Sequence[Classifier], label: str | None) -> Reading:
    """Say what the models tell about the table that is to be read for them."""
    names = list(map(_fitted_names, models))
    wanted = tuple(name for own in names for name in own) if all(names) else ()
    mixed = not any(map(_is_module, models))
    return Reading(label, wanted, mixed, multi_label=any(model.multi_label for model in models))


def match_table(
    data: Data, models: Sequence[Classifier] = (), constraints: Rules = None
) -> tuple[Data, list[Classifier]]:
    """Encode a table as the models take it, or without any as plain numbers. Other data is left as it is."""
    if data.schema is None or data.shape != (len(data.schema.names),):
        return replace(data, schema=None), list(models)
    origins = split_origins(data, "train"), split_origins(data, "test")
    fitted = fit_table(_exact_frames(data, data.schema), origins, models, constraints)
    matched = replace(
        data,
        x_train=fitted.splits[0],
        x_test=fitted.splits[1],
        features=fitted.schema.names if data.features else (),
        schema=fitted.schema,
        notes=(*data.notes, *fitted.notes),
        doubts=replace(data.doubts, frames=None),
    )
    return matched, fitted.models


def fit_table(
    frames: Sequence["pd.DataFrame"], origins: Sequence[Origins], models: Sequence[Classifier], rules: Rules
) -> FittedTable:
    """Encode a table's splits for some models, and give each model the decoder that it needs.

    The columns keep the table's order, less any that no model was fitted on. Estimators get float64, so
    that every value reaches them unchanged.
    """
    frames, taken, notes = _fitted_columns(frames, models)
    estimators = [estimator_behind(model.model) for model in models]
    all_estimators = bool(models) and all(estimator is not None for estimator in estimators)
    known = known_categories(estimators) if all_estimators else None

    def encode(as_codes: Sequence[str] = ()) -> FittedTable:
        schema, splits = survey(frames, plain=not all_estimators, as_codes=as_codes, known=known)
        fitted = [
            _with_decoder(one, schema, places, splits[-1][:2])
            for one, places in zip(models, taken, strict=True)
        ]
        return FittedTable(schema, splits, fitted, notes)

    table = encode()
    if all_estimators:
        names, refused = table.schema.names, _refusing_other_values(table)
        declared = find_columns(table.schema, as_column_rules(table.schema, rules).categorical)
        if refused:
            notes.append(
                f"The model fails on values that the data lacks, so these are categories: {quoted(refused)}."
            )
        if refused or declared:
            table = encode([*refused, *(names[place] for place in declared)])

    cells = _Cells(table.schema, table.splits, origins)
    if not models or any(map(_is_module, models)):
        cells.refuse_text(NUMBERS_ONLY)
        cells.refuse_missing(NUMBERS_ONLY)
    exact = all_estimators or _take_float64(table.models, table.splits[-1][:2])
    dtype = torch.float64 if exact else torch.float32
    cells.refuse_overflow(dtype)
    for model in table.models:
        cells.require_taken_by(model, dtype)
    return replace(table, splits=[x.to(dtype) for x in table.splits])


def for_schema(model: Classifier, schema: Schema | None, sample: Tensor) -> Classifier:
    """Make a model take rows like `sample`, which an earlier result encoded by `schema`, if it has one."""
    if schema is None or isinstance(model, OpenClassifier):
        return model
    return _with_decoder(model, schema, _places(list(schema.names), _fitted_names(model)), sample[:2])


def _fitted_columns(
    frames: Sequence["pd.DataFrame"], models: Sequence[Classifier]
) -> tuple[list["pd.DataFrame"], list[list[int]], list[str]]:
    """Keep the columns that any model takes, and give the places of each model's own among those."""
    names, notes = list(map(str, frames[0].columns)), []
    own = next(filter(None, map(_fitted_names, models)), [])
    is_unnamed = all(name.removeprefix("column ").isdecimal() for name in names)
    if is_unnamed and len(own) == len(names) and set(own) != set(names):
        names, frames = own, [frame.set_axis(own, axis=1) for frame in frames]
        notes.append("The table's columns have no names, and are taken for the model's own, in order.")
    taken = [_places(names, _fitted_names(model)) for model in models]
    kept = sorted({place for places in taken for place in places} or range(len(names)))
    if unused := sorted(set(range(len(names))).difference(kept)):
        notes.append(unused_note(names[place] for place in unused))
    new_place = {old: new for new, old in enumerate(kept)}
    taken = [[new_place[place] for place in places] for places in taken]
    return [frame.iloc[:, kept] for frame in frames], taken, notes


def _refusing_other_values(table: FittedTable) -> list[str]:
    """Name the columns of numbers in which a model takes only known values, as a one-hot encoder does.

    Each column with few values is tried with one that lies between two of them.
    """
    rows = torch.cat(table.splits)
    clean = rows[rows.isnan().sum(1).argmin()]
    trials = {}
    for place, column in enumerate(table.schema.entries):
        values = np.unique(rows[:, place].numpy())
        if column.kind in ("continuous", "whole number") and len(values) <= MOST_CODES:
            between = (values[:-1] + values[1:]) / 2
            unseen = np.setdiff1d(between if column.kind == "continuous" else np.floor(between), values)
            if len(unseen) and not np.isnan(unseen[0]):
                trials[column.name] = clean.index_fill(0, torch.tensor(place), unseen[0])

    def fails(x: list[Tensor]) -> bool:
        return any(_failure(model, torch.stack([clean, *x])) for model in table.models)

    if not trials or not fails(list(trials.values())) or fails([]):
        return []
    return [name for name, row in trials.items() if fails([row])]


def _exact_frames(data: Data, schema: Schema) -> Sequence["pd.DataFrame"]:
    """Give the table as it was read, or else, if its tensors have been changed since, what those now hold."""
    splits = data.x_train[:].cpu(), data.x_test[:].cpu()

    def holds(frame: "pd.DataFrame", x: Tensor) -> bool:
        return len(frame) == len(x) and torch.allclose(schema.encode(frame).to(x), x, 0, 0, equal_nan=True)

    frames = data.doubts.frames or (None, None)
    return [
        frame if frame is not None and holds(frame, x) else schema.decode(x)
        for frame, x in zip(frames, splits, strict=True)
    ]


def _is_module(model: Classifier) -> bool:
    return isinstance(getattr(model.model, "__self__", model.model), nn.Module)


def _fitted_names(model: Classifier) -> list[str]:
    return list(map(str, getattr(estimator_behind(model.model), "feature_names_in_", ())))


def _places(names: list[str], wanted: list[str]) -> list[int]:
    """Find the columns that a model was fitted on. One that does not know its columns takes them all."""
    if not wanted:
        return list(range(len(names)))
    exact = {name: place for place, name in enumerate(names)}
    loose = {name_key(name): place for place, name in enumerate(names)}
    if missing := [name for name in wanted if name_key(name) not in loose]:
        others = [name for name in names if name not in set(wanted)]
        raise AdvgeomError(
            f"The model was fitted on {quoted(missing)}, which the table lacks. "
            f"{near_names(missing[0], others or names)} Give it every column that the model takes."
        )
    return [exact.get(name, loose[name_key(name)]) for name in wanted]


def _with_decoder(model: Classifier, schema: Schema, places: list[int], sample: Tensor) -> Classifier:
    """Have a model that is no module receive DataFrames, under the column names that it was fitted on."""
    if _is_module(model) or (model.decode is not None and not isinstance(model.decode, Decoder)):
        return model
    keys = _fitted_names(model) or [schema.entries[place].key for place in places]
    entries = tuple(schema.entries[place]._replace(key=key) for place, key in zip(places, keys, strict=True))
    decoded = model.with_options(decode=Decoder(Schema(entries=entries), places))
    # An estimator that does not record its columns may be written for arrays.
    is_open = estimator_behind(model.model) is not None and not _fitted_names(model)
    if is_open and not any(column.values for column in entries) and _failure(decoded, sample):
        return model.with_options(decode=None)
    return decoded


def _take_float64(models: Sequence[Classifier], sample: Tensor) -> bool:
    """Tell whether all models run on float64, which a module does if its weights have that type."""
    return bool(models) and all(
        placement(model.model, sample.float())[1] == torch.float64
        if _is_module(model)
        else not _failure(model, sample)
        for model in models
    )


def _failure(model: Classifier, x: Tensor, *, needs_frames: bool = False) -> str | None:
    """Say why a model gives no class for some rows, or return None if it does."""
    try:
        with open_classifier(model, x) as opened:
            if needs_frames and (
                not isinstance(opened.model, Adapter) or opened.model.convert is Tensor.numpy
            ):
                return "it takes only numbers"
            return "its scores are NaN" if (opened.predict(x) < 0).any() else None
    except UnknownLabelError:  # It runs, and is told its classes later.
        return None
    except Exception as error:  # A user's function may raise anything.
        return cause(error.__cause__ if isinstance(error.__cause__, Exception) else error)


@dataclass(frozen=True, eq=False)
class _Cells:
    """An encoded table, with errors that name a cell by its column and its row's origin."""

    schema: Schema
    splits: Sequence[Tensor]
    origins: Sequence[Origins]

    def require_taken_by(self, model: Classifier, dtype: torch.dtype) -> None:
        """Run a model that is no module on the table's text and gaps, and name what it does not take."""
        gaps = [place for place, column in enumerate(self.schema.entries) if column.missing]
        if _is_module(model) or not (self.text or gaps):
            return
        rows = torch.cat(list(self.splits)).to(dtype)
        rows = rows[rows.isnan().sum(1).argsort(stable=True)]  # Rows without gaps come first.
        words = [int((rows[:, place] == code).byte().argmax()) for place, code in self.text.items()]
        failure = _failure(model, rows[[0, *words]], needs_frames=bool(self.text))
        if failure:
            self.refuse_text(f"the model fails on the table ({failure}). Encode it as in its training.")
        if failure and not rows[0].isnan().any():
            return  # It fails for another reason, which the caller reports.
        with_gaps = rows[
            rows[:, gaps].isnan().byte().argmax(0)
        ]  # For each column, a row in which it has one.
        if gaps and _failure(model, with_gaps):
            for place, row in zip(gaps, with_gaps, strict=True):
                if failure := _failure(model, row.expand(2, -1)):
                    cure = f"the model fails on missing values ({failure}). Fill them in, or drop those rows."
                    self.refuse_missing(cure, [place])

    @cached_property
    def text(self) -> dict[int, int]:
        """The code of one word in each column of text. Words among numbers come first, as likely slips."""
        columns = self.schema.entries
        places = [place for place, column in enumerate(columns) if column.text_codes]
        places.sort(key=lambda place: not any(is_number(str(value)) for value in columns[place].values))
        return {place: columns[place].text_codes[0] for place in places}

    def refuse_text(self, reason: str) -> None:
        for place, code in self.text.items():
            others = [self.schema.names[other] for other in self.text if other != place]
            also = f" Text is also under {quoted(others)}." if others else ""
            self._refuse(
                self.schema.entries[place], [x[:, place] == code for x in self.splits], reason + also
            )

    def refuse_missing(self, reason: str, places: Sequence[int] | None = None) -> None:
        for place in places or range(len(self.schema.entries)):
            if self.schema.entries[place].missing:
                self._refuse(self.schema.entries[place], [x[:, place].isnan() for x in self.splits], reason)

    def refuse_overflow(self, dtype: torch.dtype) -> None:
        for x in self.splits:
            for place in x.to(dtype).isinf().any(0).nonzero()[:, 0].tolist():
                too_large = [x[:, place].to(dtype).isinf() for x in self.splits]
                self._refuse(
                    self.schema.entries[place], too_large, f"that is too large for {dtype}. Scale it."
                )

    def _refuse(self, column: Column, found: list[Tensor], reason: str) -> None:
        place = self.schema.names.index(column.name)
        for x, origins, marks in zip(self.splits, self.origins, found, strict=True):
            for row in marks.nonzero()[:1, 0].tolist():
                value = "no value" if x[row, place].isnan() else repr(column.write(float(x[row, place]))[:40])
                raise AdvgeomError(
                    f"The input at {origins.name(row)} has {value} under {column.name!r}, and {reason}"
                )
