"""Loading an ONNX file as a model."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from advgeom.core.errors import AdvgeomError, cause
from advgeom.loading.onnx import graph
from advgeom.loading.onnx.conversion import Conversion, UnconvertibleError, convert
from advgeom.loading.onnx.graph import LabelOutput, ScoreOutput
from advgeom.loading.onnx.models import OnnxEstimator, OnnxModel
from advgeom.loading.onnx.runtime import Input, Runtime
from advgeom.models.classifier import Classifier

TRIAL_SIDES = (64, 224, 32, 28)  # for the sides of an input that the graph leaves open, until one runs
TRIAL_ROWS = (None, 1, 2, 3, 4, 5, 8, 10, 16, 32, 64)  # likewise for the batch size; None is any
CONVERTED_NOTE = (
    "ONNX Runtime decides every answer of this model. Its gradients, layers and proofs come from a "
    "conversion to PyTorch, of which each operation was checked against ONNX Runtime."
)


def load_onnx(path: Path) -> Any:
    """Load an ONNX file as a module, or as an estimator if a label that it returns has the last word.

    The result is inside a `Classifier` if it returns scores and the graph names their classes.

    Raises
    ------
    AdvgeomError
        If the file cannot be read, is too large, has no output to classify by, or ONNX Runtime refuses it.
    """
    model = graph.read_model(path)
    scores = graph.score_outputs(model)
    label = graph.label_output(model, scores)
    classes = graph.listed_classes(model)
    if label is not None and not label.is_highest_score:
        return _estimator(path, model, label, scores, classes)
    if not scores:
        raise AdvgeomError(f"{path} returns neither scores nor one label per input. Export a classifier.")
    module = _module(path, graph.with_outputs(model, [one.source for one in scores]), scores)
    return (
        module if classes in (None, list(range(len(classes or ())))) else Classifier(module, classes=classes)
    )


def _module(path: Path, model: onnx.ModelProto, scores: Sequence[ScoreOutput]) -> OnnxModel:
    runtime = _open(path, model)
    try:
        conversion = _conversion(model, runtime)
    except UnconvertibleError as error:
        module = OnnxModel(runtime, scores, None)
        module.obstacle = str(error)
        module.notes = (_without_gradients(module.obstacle),)
    else:
        module = OnnxModel(runtime, scores, conversion)
        module.obstacle = conversion.doubt
        module.notes = (CONVERTED_NOTE,)
    return module


def _conversion(model: onnx.ModelProto, runtime: Runtime) -> Conversion:
    trials = _trial_inputs(runtime)
    if (dtype := runtime.inputs[0].dtype).kind != "f":
        raise UnconvertibleError(f"it takes {dtype} values, to which the inputs are rounded")
    if trials is None:
        raise UnconvertibleError("it runs on no input that was tried, so export it with a fixed input size")
    with torch.inference_mode(False), torch.no_grad():
        return convert(model, trials, runtime.rows or 1)


def _estimator(
    path: Path,
    model: onnx.ModelProto,
    label: LabelOutput,
    scores: Sequence[ScoreOutput],
    classes: Sequence[Any] | None,
) -> OnnxEstimator:
    guides = [one.value for one in scores] if len(scores) == 1 else []
    runtime = _open(path, graph.with_outputs(model, [label.name, *guides]))
    method = "decision_function" if guides else None
    if (trials := _trial_inputs(runtime)) is not None and guides:
        seen = runtime(list(trials.values()))[1].reshape(2, -1)
        if seen.min() >= 0 and np.allclose(seen.sum(1), 1, atol=1e-3):
            method = "predict_proba"
    estimator = OnnxEstimator(runtime, classes, method)
    reason = f"its operation {label.operation} decides the label itself, in place of the highest score"
    estimator.notes = (_without_gradients(reason),)
    return estimator


def _without_gradients(reason: str) -> str:
    return (
        f"The ONNX model runs in ONNX Runtime alone, without gradients, layers or proofs, because {reason}."
    )


def _open(path: Path, model: onnx.ModelProto) -> Runtime:
    try:
        runtime = Runtime(model)
        assert runtime.session is not None
    except Exception as error:  # the runtime's errors share no narrower class
        raise AdvgeomError(
            f"ONNX Runtime cannot run {path} ({cause(error)}). Export it with standard operations, or "
            "upgrade onnxruntime."
        ) from error
    return runtime


def _trial_inputs(runtime: Runtime) -> dict[str, np.ndarray] | None:
    """Find two random inputs on which the graph runs, if there are any.

    A graph may declare any batch size, and still reshape to the one it was exported with. The runtime is then
    told so.
    """
    declared = runtime.rows
    for rows, side in product([declared] if declared else TRIAL_ROWS, TRIAL_SIDES):
        trials = {one.name: _random(one, side) for one in runtime.inputs}
        runtime.rows = rows
        with suppress(RuntimeError, ValueError):
            runtime(list(trials.values()))
            runtime([pair[:1] for pair in trials.values()])
            return trials
    runtime.rows = declared
    return None


def _random(wanted: Input, side: int) -> np.ndarray:
    """Draw two values for an input of the graph: in [0, 1], or 0 and 1 if it takes no fractions."""
    values = np.random.default_rng(0).random((2, *(one or side for one in (wanted.shape or ())[1:])))
    values[1] *= values[1]  # a darker one, since a deep network makes nearly the same of two like noises
    return (values if wanted.dtype.kind == "f" else values.round()).astype(wanted.dtype)
