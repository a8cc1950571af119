"""Calling models that take no tensors: scikit-learn-style estimators, and functions of arrays or frames."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError, InputShapeError, cause
from advgeom.models.batches import out_of_memory
from advgeom.models.borrowing import Loan, Model, placement, weights_type
from advgeom.models.conditions import Conditions

Decode = Callable[[Tensor], Any]
SCORE_METHODS = ("predict_proba", "decision_function")
METHODS = ("predict", *SCORE_METHODS)


@dataclass(frozen=True)
class Prediction:
    """An estimator's answer for one batch. The labels decide, and the scores only guide a search."""

    labels: Any
    scores: Any = None
    probabilities: bool = False


@dataclass(frozen=True)
class Adapter:
    """A function of arrays or data frames, as a function of tensors.

    Attributes
    ----------
    function
        The user's function, or an estimator's `predict`.
    convert
        Turns a batch into what `function` takes.
    score
        An estimator's `predict_proba` or `decision_function`, or None.
    probabilities
        Whether `score` returns probabilities.
    """

    function: Callable[..., Any]
    convert: Decode
    score: Callable[..., Any] | None = None
    probabilities: bool = False

    def __call__(self, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Any:
        def call(function: Callable[..., Any]) -> Any:
            # Each call gets its own copy, since a transformer with copy=False writes to its input.
            table = self.convert(x.detach().to("cpu", copy=True))
            by_name = {name: values.cpu().numpy() for name, values in kwargs.items()}
            return function(table, *(values.cpu().numpy() for values in args), **by_name)

        if self.score is None:
            return call(self.function)
        return Prediction(call(self.function), call(self.score), self.probabilities)


@dataclass(frozen=True)
class Trial:
    """A few inputs with their further inputs, on which a model is tried."""

    sample: Tensor
    conditions: Conditions
    loan: Loan

    def run(self, model: Model, device: torch.device, dtype: torch.dtype) -> Any:
        """Return the model's output for a copy of them."""
        self.loan.tally.rows += len(self.sample)
        return self.conditions.to(device, dtype).bind(model)(self.sample.to(device, dtype, copy=True))


def is_estimator(model: Any) -> bool:
    """Say whether an object is used through `predict` or a method for scores, as in scikit-learn."""
    if isinstance(model, nn.Module | type) or (callable(model) and not hasattr(model, "classes_")):
        return False
    return any(hasattr(model, name) for name in METHODS)


def is_model(model: Any) -> bool:
    """Say whether an object can be run: a module, a function or an estimator."""
    return callable(model) or is_estimator(model)


def estimator_behind(model: Any) -> Any:
    """Return the model if it is an estimator, the estimator if it is one of its methods, and else None."""
    holder = getattr(model, "__self__", None) if getattr(model, "__name__", None) in METHODS else model
    return holder if is_estimator(holder) else None


def estimator_classes(model: Any) -> list[Any] | None:
    """Return an estimator's classes as plain values, or None if it does not have one list of them."""
    estimator = estimator_behind(model)
    with suppress(AttributeError):  # Only scikit-learn's own estimators are sure to have tags.
        if estimator.__sklearn_tags__().estimator_type == "outlier_detector":
            return [-1, 1]
    classes = getattr(estimator, "classes_", None)
    if classes is None or any(map(np.ndim, classes)):
        return None
    return list(np.asarray(classes).tolist())


def adapt(model: Any, trial: Trial, loan: Loan, decode: Decode | None, *, plain: bool) -> Model:
    """Return the model as a function of tensors. One that takes tensors is returned as it is.

    With `plain`, an estimator gives what its `predict` returns and no scores, for the user's code to read.
    """
    if (estimator := estimator_behind(model)) is not None:
        convert = partial(_for_estimator, _column_names(estimator), hasattr(estimator, "get_params"), decode)
        if model is not estimator:
            return _first_that_runs([Adapter(model, convert)], trial)
        first, *others = (name for name in METHODS if hasattr(estimator, name))
        adapter = Adapter(getattr(estimator, first), convert)
        if first == "predict" and others and not plain:
            score = getattr(estimator, others[0])
            adapter = replace(adapter, score=score, probabilities=others[0] == "predict_proba")
        return _first_that_runs([adapter], trial)
    if isinstance(getattr(model, "__self__", model), nn.Module | Adapter):
        return model
    return _adapt_function(model, trial, loan, decode)


def for_frame(model: Any, frame: Any) -> tuple[Any, Decode | None, Tensor]:
    """Return a model, a decoder and a tensor that together classify a DataFrame.

    A model that may need the frame's own types is run on row numbers, which the decoder looks up.
    """
    estimator = estimator_behind(model)
    if (names := _column_names(estimator)) and set(names) <= set(frame.columns):
        frame = frame[names]
    numeric = all(dtype.kind in "biuf" for dtype in frame.dtypes)

    def look_up(rows: Tensor) -> Any:
        return frame.iloc[np.asarray(rows)[:, 0].astype(int)]

    numbers = torch.arange(len(frame), dtype=torch.float64)[:, None]
    if estimator is not None:
        return model, look_up, numbers
    if numeric:
        values = torch.tensor(frame.to_numpy(float, na_value=np.nan))
        return model, partial(_as_frame, list(frame.columns)), values.to(weights_type(model) or values.dtype)
    if isinstance(model, nn.Module):
        raise AdvgeomError(
            "The DataFrame holds text, but a PyTorch model takes only numbers. Encode it first."
        )
    return (lambda rows, *extra, **named: model(look_up(rows), *extra, **named)), None, numbers


def without_scores(model: Model) -> Model:
    """Return a model that skips an estimator's scores, which cost as much again as its labels."""
    return replace(model, score=None) if isinstance(model, Adapter) else model


def _adapt_function(function: Model, trial: Trial, loan: Loan, decode: Decode | None) -> Model:
    """Find out what a function takes.

    Much NumPy code happens to run on a tensor, and may then compute something else, as `x.std()` does. So
    a function keeps its tensors only if it is written in torch, or runs on nothing else.
    """
    adapters = [Adapter(function, convert) for convert in (decode, Tensor.numpy) if convert is not None]
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            output = trial.run(function, *placement(function, trial.sample))
    except Exception as error:  # a user's function may raise anything
        if out_of_memory(error) or loan.has_weights:
            return function  # Whoever runs it next reports the error.
        return _first_that_runs([*adapters, function], trial)
    # NumPy's arithmetic on a tensor returns a tensor too, with a warning.
    if loan.has_weights or (_holds_tensor(output) and not warned):
        return function
    return _first_that_runs([*adapters, function], trial)


def _first_that_runs(candidates: Sequence[Model], trial: Trial) -> Model:
    sample = trial.sample
    failures = {}
    for candidate in candidates:
        try:
            trial.run(candidate, sample.device, sample.dtype)
        except AdvgeomError:
            raise
        except Exception as error:  # a user's function may raise anything
            failures[f"{type(error).__name__}: {cause(error)}"] = error
        else:
            return candidate
    raise InputShapeError(
        f"The model fails on inputs of shape {tuple(sample.shape)} and type {sample.dtype} "
        f"({'; '.join(failures)}). Pass a fitted model, and inputs shaped and typed as in training."
    ) from [*failures.values()][-1]


def _holds_tensor(output: Any) -> bool:
    if isinstance(output, Mapping | tuple | list):
        return any(map(_holds_tensor, output.values() if isinstance(output, Mapping) else output))
    return torch.is_tensor(output) or torch.is_tensor(getattr(output, "logits", None))


def _column_names(estimator: Any) -> list[str] | None:
    names = getattr(estimator, "feature_names_in_", None)
    return None if names is None else list(names)


def _for_estimator(names: list[str] | None, records_names: bool, decode: Decode | None, x: Tensor) -> Any:
    """Give an estimator the kind of table that it was fitted on: a frame with its columns, or an array."""
    if decode is not None:
        table = decode(x)
        return np.array(table) if records_names and names is None else table
    return x.numpy() if names is None else _as_frame(names, x)


def _as_frame(names: list[Any], x: Tensor) -> Any:
    import pandas as pd

    return pd.DataFrame(x.numpy(), columns=names)
