"""Running a graph in ONNX Runtime, for any number of inputs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch

from advgeom.core.errors import cause

# The graph that is converted has its constants and batch norms folded as the runtime folds them, so a proof
# covers the very weights with which the runtime computes. It still holds only standard operations.
CONVERTED_LEVEL = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
# The judge also gets the fused kernels, which change a quantised model's answers. The one level above would
# merge the sums of a convolution and its residual, for whose rounding a proof does not allow.
JUDGED_LEVEL = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
ONLY_FATAL = 4  # the runtime's log level: its errors arrive as exceptions anyway


class Input(NamedTuple):
    """One input of a graph. A side that may have any length is None, and so is a shape that is not given."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None


def inputs_of(model: onnx.ModelProto) -> list[Input]:
    """Describe the inputs that a graph must be given. Old files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for value in (value for value in model.graph.input if value.name not in weights):
        kind = value.type.tensor_type
        sides = tuple(side.dim_value if side.dim_value > 0 else None for side in kind.shape.dim)
        inputs.append(Input(value.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), sides or None))
    return inputs


def open_session(content: bytes, threads: int = 1) -> onnxruntime.InferenceSession:
    """Open a serialised graph on the CPU."""
    options = _options()
    options.graph_optimization_level = JUDGED_LEVEL
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores next
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def optimised(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the graph that the runtime makes of a model, with its nodes in an order that can be run."""
    compiler = onnxruntime.ModelCompiler(
        _options(), model.SerializeToString(), graph_optimization_level=CONVERTED_LEVEL
    )
    return onnx.load_from_string(compiler.compile_to_bytes())


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONLY_FATAL
    return options


class Runtime:
    """A graph in ONNX Runtime. Copies of a model share it.

    Attributes
    ----------
    content
        The serialised graph, as a tensor so that a model's fingerprint covers it.
    inputs
        What the graph takes.
    rows
        The only batch size on which it runs, or None if it runs on any.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.content = torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)
        self.inputs = inputs_of(model)
        self.rows = (self.inputs[0].shape or (None,))[0]

    def __deepcopy__(self, memo: Any) -> "Runtime":
        return self

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        """The open graph."""
        return open_session(self.content.numpy().tobytes(), torch.get_num_threads())

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each output for n inputs, with n rows. A short last batch is filled up with its last row."""
        n = len(arrays[0])
        typed = [_typed(array, wanted.dtype) for array, wanted in zip(arrays, self.inputs, strict=True)]
        if self.rows is None:
            return self._run(typed)
        order = np.arange(-(-n // self.rows) * self.rows).clip(max=n - 1).reshape(-1, self.rows)
        batches = [self._run([array[rows] for array in typed]) for rows in order]
        return [np.concatenate(parts)[:n] for parts in zip(*batches, strict=True)]

    def _run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed = {wanted.name: array for wanted, array in zip(self.inputs, arrays, strict=True)}
        try:
            outputs = self.session.run(None, feed)
        except Exception as error:  # the runtime's errors share no narrower class
            raise RuntimeError(f"ONNX Runtime says: {cause(error)}") from error
        return [with_rows(output, len(arrays[0])) for output in outputs]


def with_rows(output: Any, n: int) -> Any:
    """Give an output the batch axis that a graph for a single input may have dropped."""
    if output.shape[:1] == (n,):
        return output
    if n > 1 and output.ndim > 1:
        raise RuntimeError(f"its graph returns the shape {tuple(output.shape)} for {n} inputs")
    return output.reshape(n, -1)


def _typed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to the type of a graph's input. For whole numbers that rounds, and never wraps around."""
    if dtype.kind in "iu" and array.dtype.kind == "f":
        array = array.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return array.astype(str).astype(object) if dtype.kind == "O" else np.ascontiguousarray(array, dtype)
