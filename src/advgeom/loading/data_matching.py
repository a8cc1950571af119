"""Bringing a data set to a model: its layout, its scale, its classes and the range of valid inputs."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from advgeom import networks
from advgeom.core.errors import AdvgeomError, InputShapeError
from advgeom.core.rows import Inputs, excerpt, subset
from advgeom.core.validation import Bounds, as_box
from advgeom.data import Data, Source
from advgeom.data.dataset import Split, guess_pixel_scale, split_origins
from advgeom.data.limits import (
    AutoBounds,
    Limits,
    Rules,
    Units,
    as_column_rules,
    is_auto,
    require_no_column_rules,
    table_limits,
)
from advgeom.data.roles import Reading
from advgeom.data.sources import read_source
from advgeom.data.table_models import match_table, reading_for
from advgeom.loading.class_matching import ClassOrderError, Names, match_classes, own_names, read_names
from advgeom.loading.input_matching import Opener, match_layout, match_pixel_scale, running_on
from advgeom.models.borrowing import Model
from advgeom.models.classifier import Classifier, as_classifier, open_classifier, unwrapped, with_class_names
from advgeom.models.converted import imported
from advgeom.models.labels import LabelReader
from advgeom.models.preprocessing import preparation, root
from advgeom.threat.constraints import select_inputs

__all__ = [
    "AutoBounds",
    "Limits",
    "Matched",
    "Names",
    "known_shape",
    "match_data",
    "match_twin",
    "read_for",
    "settle_limits",
]


@dataclass(frozen=True)
class Matched:
    """A data set and the models that run on it.

    Attributes
    ----------
    data
        The data as the models take it, with their class indices and a name for each of their outputs.
        Its `notes` name every guess that was made in reading and matching it.
    models
        The classifiers in the order given. If the images are gray, a model that takes colour is wrapped,
        and so is its surrogate. One that takes a table as a DataFrame has its decoder.
    """

    data: Data
    models: tuple[Classifier, ...]


def match_data(
    models: Iterable[Model],
    source: Source,
    *,
    shape: Sequence[int] | None = None,
    label: str | None = None,
    classes: Names = None,
    constraints: Rules = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Matched:
    """Read a data set, and bring it to the form that all of the models take.

    Parameters
    ----------
    models
        One or more models for the same task. Each may be a `Classifier`, which says how to read it.
    source, shape, label
        As for `advgeom.data.load`. The default shape is a model's own, if it knows one.
    classes
        The names of the models' outputs, in order: a list, a text with commas, or a file with one name
        per line. The default is a model's own names, if it has any.
    constraints
        The rules for a table. An estimator's categorical columns are encoded by the values that occur.
    batch_size, seed
        How the models are run, as for `attack`.

    Returns
    -------
    Matched
        The data, and the models to run on it.

    Raises
    ------
    AdvgeomError
        If a model does not run on the inputs, the order of the classes is ambiguous, a class is not
        among a model's, or the models disagree about the classes or the scale of the inputs.
    """
    classifiers = [as_classifier(model) for model in models]
    names = read_names(classes)
    opened = partial(open_classifier, batch_size=batch_size, seed=seed)
    shaped = next((model for model in classifiers if known_shape(model)), classifiers[0])
    data = _read(shaped, source, shape, reading_for(classifiers, label))
    data, classifiers = match_table(data, classifiers, constraints)
    with suppress(InputShapeError):  # The layout is matched next, and a failure is reported there.
        classifiers = [with_class_names(one, data.x_test[:2], names or data.classes) for one in classifiers]
    data, classifiers = match_layout(data, classifiers, opened)

    readings, undecided = [], []
    for model in classifiers:
        try:
            readings.append(_match_one(data, model, names, opened))
        except ClassOrderError as error:  # A broken model follows the order that another one shows.
            undecided.append(error)
    if not readings:
        raise undecided[0]
    if undecided:  # The undecided models must still have as many outputs.
        readings += [_match_one(data, model, readings[0].classes, opened) for model in classifiers]
    return Matched(_agreed(readings), tuple(classifiers))


def match_twin(twin: Model, data: Data) -> Model:
    """Make a model that only lends its gradients take the matched inputs too.

    Parameters
    ----------
    twin
        A module, function or `Classifier` that takes the same inputs as the model that was matched.
    data
        The data from `match_data`.

    Returns
    -------
    Model
        `twin`, or a wrapper around it if it takes colour and the images are gray. A `Classifier` keeps its
        options.
    """
    if len(data.shape) != 3 or data.shape[0] != 1:
        return twin
    with suppress(AdvgeomError):  # A twin that runs in neither way is refused by the stage that uses it.
        matched = running_on(data.x_test[:2], as_classifier(twin), open_classifier)
        return matched if isinstance(twin, Classifier) else matched.model
    return twin


def _match_one(data: Data, model: Classifier, names: Sequence[str] | None, opened: Opener) -> Data:
    """Settle the classes and the scale for one model."""
    with opened(model, data.x_test[:2]) as classifier:
        if isinstance(classifier.read, LabelReader):  # It has at least the data's classes.
            classifier.read.include(torch.arange(len(names or data.classes)))
        own = None if classifier.class_list is None else list(classifier.class_list.places)
        names = names or own or own_names(model.model, classifier.classes)
        matched = match_classes(data, classifier, names)
        classifier.as_labels(matched.y_test, len(matched.y_test), "y_test")
        return match_pixel_scale(matched, classifier) if data.doubts.pixel_scale else matched


def _agreed(readings: list[Data]) -> Data:
    """Return the first model's reading of the data, after checking that the others read it alike."""
    first = readings[0]
    counts = [len(reading.classes) for reading in readings]
    if len(set(counts)) > 1:
        raise AdvgeomError(
            f"The models have different numbers of classes ({counts}). Compare models of one task."
        )
    if not all(torch.equal(reading.y_test, first.y_test) for reading in readings):
        raise AdvgeomError("The models number the classes differently. Compare models with the same outputs.")
    if len({reading.doubts.pixel_scale for reading in readings}) > 1:
        raise AdvgeomError(
            "Only some of the models do better when the uint8 inputs are divided by 255. "
            "Convert the inputs to floating point, on the scale that all models take."
        )
    return first


def known_shape(model: Model) -> Sequence[int] | None:
    """Give the shape of one input, if the model comes from a hub, an ONNX file or `train`."""
    model = unwrapped(model)
    prepared = preparation(model)
    trained = networks.describe(root(model)).get("options", {}).get("shape")
    return (prepared and prepared.shape) or trained or imported(model).image_shape


def read_for(model: Model, source: Source, shape: Sequence[int] | None, label: str | None = None) -> Data:
    """Read data for a model that need not be a classifier, leaving the labels as they are.

    Parameters
    ----------
    model
        Its own shape and framing, if it knows any, are applied to a folder's images.
    source, shape, label
        As for `advgeom.data.load`.

    Returns
    -------
    Data
        The data, with its notes. Flat uint8 inputs are divided by 255 if the model classifies them
        clearly better that way, or, if it does not classify them at all, if they reach 255.
    """
    data, _ = match_table(_read(model, source, shape, Reading(label)))
    if data.doubts.pixel_scale:
        with suppress(AdvgeomError), open_classifier(model, data.x_test[:2]) as classifier:
            if classifier.classes == len(data.classes):
                return match_pixel_scale(data, classifier)
    return guess_pixel_scale(data)


def _read(model: Model, source: Source, shape: Sequence[int] | None, reading: Reading) -> Data:
    prepared = preparation(unwrapped(model))
    own = known_shape(model)
    if shape is None and own is not None and len(own) == 3:
        shape = own
    return read_source(source, shape, reading, prepared.framing if prepared else None)


def settle_limits(
    data: Data,
    rows: Tensor | None = None,
    bounds: AutoBounds = "auto",
    constraints: Rules = None,
    units: Units | None = None,
    split: Split = "test",
) -> Limits:
    """Work out which examples are valid for some inputs, and check those inputs against that.

    Parameters
    ----------
    data
        The data from `match_data`.
    rows, split
        The indices of the inputs in that split. None stands for all of them.
    bounds
        A pair (lower, upper), None for no bounds, or "auto". For a table, that is each column's observed
        range. For arrays it is (0, 1), or None for features and signals that leave this range.
    constraints
        `Constraints`, or for a table also `ColumnRules`, which go on top of its defaults. Like the bounds,
        a mask may have a row for each input of the split.
    units
        For a table, "std" or None measures distances in standard deviations, and "raw" in its own units.

    Returns
    -------
    Limits
        The constraints and bounds for those rows, and the sentences that state them.

    Raises
    ------
    AdvgeomError
        If a rule names an unknown column or contradicts another, or an input breaks the rules.
    """
    x = data.x_test if split == "test" else data.x_train
    origins = split_origins(data, split)
    if rows is not None:
        like = torch.empty(()).expand(x.shape)
        bounds, constraints = select_inputs(bounds, rows, like), select_inputs(constraints, rows, like)
        x, origins = subset(x, rows), origins[rows]
    notes: tuple[str, ...] = ()
    if is_auto(bounds) and (data.schema is None or not as_column_rules(data.schema, constraints).defaults):
        bounds, notes = _bounds_of_arrays(data)
    if data.schema is not None:
        return table_limits(data.schema, x[:], origins, bounds, constraints, units)
    if units == "std":
        raise AdvgeomError("Only a table file or a DataFrame has the units 'std'. Give Constraints a scale.")
    given = cast(Bounds, bounds)
    if not _differs_by_input(given, x):
        for inputs in (data.x_test, data.x_train):  # Of inputs that stay on disk, a sample is checked.
            as_box(given, excerpt(inputs))
    return Limits(constraints=require_no_column_rules(constraints), bounds=given, notes=notes)


def _differs_by_input(bounds: Bounds, x: Inputs) -> bool:
    """Tell whether bounds have a row for each input. The attack itself then checks them."""
    return isinstance(bounds, tuple | list) and any(np.ndim(side) == len(x.shape) for side in bounds)


def _bounds_of_arrays(data: Data) -> tuple[Bounds, tuple[str, ...]]:
    """Choose (0, 1), or no bounds and a note for features and signals that leave this range.

    Images outside it are far more often scaled by mistake than unbounded, so they remain an error.
    """
    splits = [excerpt(data.x_test), excerpt(data.x_train)]
    if data.schema is not None:  # A table's missing values lie within any bounds.
        splits = [x.nan_to_num(0) for x in splits]
    low = min(float(x.min()) for x in splits)
    high = max(float(x.max()) for x in splits)
    flat_images = (low, high) == (0, 255) and not data.features and not splits[0].frac().any()
    is_image = len(data.shape) >= 3 or (flat_images and not data.doubts.pixel_scale)
    if is_image or (low >= 0 and high <= 1):
        return (0, 1), ()
    note = (
        f"The features range from {low:.4g} to {high:.4g} and are taken to be unbounded; --bounds "
        "limits them. Distances are in the features' own units."
    )
    return None, (note,)
