"""Turning one node of an ONNX graph into a module.

The converter is onnx2fx. The few operations that take most of a network's time become torch's own layers
instead, because the optimised copy and the tools for neurons recognise those by their class. A few
more are written here because they need the number of inputs, or because the converter lacks a common form.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx2fx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from advgeom.loading.onnx.graph import attributes

IR_VERSION = 8  # of the models that hold one node: any that both the converter and the runtime read


@dataclass(frozen=True)
class Node:
    """A node of a graph, with what it needs to stand alone.

    Attributes
    ----------
    proto
        The node as the file has it.
    constants
        The inputs that are constant, by their position.
    opsets
        The versions of the operations.
    """

    proto: onnx.NodeProto
    constants: Mapping[int, Tensor]
    opsets: Sequence[onnx.OperatorSetIdProto]

    @property
    def variables(self) -> list[int]:
        """The positions of the inputs that are computed. An input without a name is left out."""
        return [at for at, name in enumerate(self.proto.input) if name and at not in self.constants]

    @property
    def weights(self) -> dict[int, Tensor]:
        """The constants that move with the model to a device. The others are shapes, axes and indices."""
        return {at: value for at, value in self.constants.items() if value.dtype != torch.int64}

    def alone(self, values: Sequence[Tensor]) -> onnx.ModelProto:
        """Build a model of this node, whose inputs are its `variables`, like `values`, and its `weights`.

        No name from the file is kept, since the converter writes names into Python code.
        """
        node = onnx.NodeProto(op_type=self.proto.op_type, domain=self.proto.domain)
        node.attribute.extend(self.proto.attribute)
        node.input.extend(name and f"x{at}" for at, name in enumerate(self.proto.input))
        node.output.extend(name and f"y{at}" for at, name in enumerate(self.proto.output))
        given = dict(zip(self.variables, values, strict=True)) | self.weights
        inputs = [helper.make_tensor_value_info(f"x{at}", _type(one), None) for at, one in given.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        fixed = {at: value for at, value in self.constants.items() if at not in given}
        stored = [numpy_helper.from_array(value.numpy(), f"x{at}") for at, value in fixed.items()]
        graph = helper.make_graph([node], "node", inputs, outputs, stored)
        return helper.make_model(graph, opset_imports=self.opsets, ir_version=IR_VERSION)


def _type(value: Tensor) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(value.numpy().dtype))


class Function:
    """A function that the converter wrote. Copies of a model share it, and no hook sees inside it."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run

    def __deepcopy__(self, memo: Any) -> "Function":
        return self


class Operation(nn.Module):
    """A node that was written for one input, applied to the values of `n` inputs.

    Such values lie one after another along their first axis, which in most graphs is the batch axis.

    Attributes
    ----------
    mapped
        None if the function can be given those values as they are. Otherwise it is mapped over the inputs,
        and this gives for each argument the number of its axes for one input, or None if all share it.
    stacked
        The mapped function, if it is known. `torch.vmap` derives it, but costs more than a small layer.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Sequence[Tensor] = (),
        stacked: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.stacked = stacked
        self.function = Function(function)
        self.mapped: list[int | None] | None = None
        for index, weight in enumerate(weights):
            self.register_parameter(f"weight{index}", _frozen(weight))
        self.weight_names = [name for name, _ in self.named_parameters()]

    def forward(self, *values: Tensor, n: int = 1) -> Any:
        weights = [getattr(self, name) for name in self.weight_names]
        if self.mapped is None:
            return self.function.run(*values, *weights)
        apart = [
            one.unflatten(0, (n, -1)) if axes else one for one, axes in zip(values, self.mapped, strict=True)
        ]
        if self.stacked is not None:
            return _together(self.stacked(*apart))
        in_dims = tuple(None if axes is None else 0 for axes in self.mapped)
        result = torch.vmap(lambda *own: self.function.run(*own, *weights), in_dims)(*apart)
        return _together(result) if isinstance(result, Tensor) else tuple(map(_together, result))


def _together(values: Tensor) -> Tensor:
    return values.flatten(0, 1) if values.ndim > 1 else values


class Reshape(nn.Module):
    """Gives the values of each of `n` inputs a shape. That works whatever batch size the shape spells out."""

    def __init__(self, shape: list[int] | None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor, shape: Tensor | None = None, *, n: int = 1) -> Tensor:
        sides = list(self.shape or [1]) if shape is None else shape.tolist()
        sides[0] *= n if sides[0] > 0 else 1
        return x.reshape([side or x.shape[axis] for axis, side in enumerate(sides)])


class Shape(nn.Module):
    """Returns part of the shape that the values of one of `n` inputs have."""

    def __init__(self, part: slice) -> None:
        super().__init__()
        self.part = part

    def forward(self, x: Tensor, *, n: int = 1) -> Tensor:
        return torch.tensor([len(x) // n, *x.shape[1:]][self.part], dtype=torch.int64)


COUNTING = (Operation, Reshape, Shape)  # the modules that are told the number of inputs


def own_layer(node: Node, values: Sequence[Tensor]) -> nn.Module:
    """Build the module for one of `OWN_LAYERS`, or leave a form that they do not cover to the converter."""
    layer = OWN_LAYERS[node.proto.op_type](node, attributes(node.proto))
    return from_converter(node, values) if layer is None else layer


def from_converter(node: Node, values: Sequence[Tensor]) -> nn.Module:
    """Have the converter build a module that takes a node's variables, which are like `values`."""
    function = onnx2fx.convert(node.alone(values)).forward
    return _named(node.proto.op_type)(function, list(node.weights.values()))


@cache
def _named(operation: str) -> type[Operation]:
    """Return a class with an operation's name, which lists of layers show as their kind."""
    return type(operation, (Operation,), {})


def _frozen(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.contiguous(), requires_grad=False)


def _with_weights(layer: Any, weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer.weight = _frozen(weight)
    layer.bias = None if bias is None else _frozen(bias)
    return layer


def _window(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Translate how a window moves over an image, unless its padding differs between opposite sides."""
    pads = options.get("pads", [0] * 4)
    if options.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID") or pads[:2] != pads[2:]:
        return None
    pairs = {"stride": options.get("strides"), "dilation": options.get("dilations")}
    return {name: _short(pair or [1, 1]) for name, pair in (pairs | {"padding": pads[:2]}).items()}


def _short(pair: Sequence[int]) -> Any:
    return pair[0] if pair[0] == pair[1] else tuple(pair)


def _convolution(node: Node, options: Mapping[str, Any]) -> nn.Module | None:
    if node.variables != [0] or node.constants[1].ndim != 4 or (window := _window(options)) is None:
        return None
    weight, groups = node.constants[1], options.get("group", 1)
    sizes = weight.shape[1] * groups, len(weight), _short(weight.shape[2:])
    layer = nn.Conv2d(*sizes, groups=groups, device="meta", **window)
    return _with_weights(layer, weight, node.constants.get(2))


def _max_pool(node: Node, options: Mapping[str, Any]) -> nn.Module | None:
    kernel = options["kernel_shape"]
    if len(kernel) != 2 or len(node.proto.output) > 1 or (window := _window(options)) is None:
        return None
    return nn.MaxPool2d(_short(kernel), ceil_mode=bool(options.get("ceil_mode")), **window)


def _linear(node: Node, options: Mapping[str, Any]) -> nn.Module | None:
    plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
    if node.variables != [0] or node.constants[1].ndim != 2 or not plain:
        return None
    weight, bias = node.constants[1] if options.get("transB") else node.constants[1].T, node.constants.get(2)
    if bias is not None and bias.shape not in ((len(weight),), (1, len(weight))):
        return None
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    return _with_weights(layer, weight, None if bias is None else bias.flatten())


def _reshape(node: Node, options: Mapping[str, Any]) -> nn.Module:
    return Reshape(node.constants[1].tolist() if 1 in node.constants else None)


def _shape(node: Node, options: Mapping[str, Any]) -> nn.Module:
    return Shape(slice(options.get("start"), options.get("end")))


def _gather(node: Node, options: Mapping[str, Any]) -> nn.Module | None:
    """Take a single index as a view, where the converter would copy."""
    if node.variables != [0] or node.constants[1].ndim:
        return None
    axis, index = options.get("axis", 0), int(node.constants[1])
    return _named("Gather")(lambda x: x.select(axis, index), stacked=lambda x: x.select(_behind(axis), index))


def _transpose(node: Node, options: Mapping[str, Any]) -> nn.Module | None:
    if (order := options.get("perm")) is None:
        return None
    stacked_order = [0, *map(_behind, order)]
    return _named("Transpose")(lambda x: x.permute(order), stacked=lambda x: x.permute(stacked_order))


def _unsqueeze(node: Node, options: Mapping[str, Any]) -> nn.Module | None:
    if node.variables != [0] or 1 not in node.constants or node.constants[1].numel() != 1:
        return None
    axis = int(node.constants[1])
    return _named("Unsqueeze")(lambda x: x.unsqueeze(axis), stacked=lambda x: x.unsqueeze(_behind(axis)))


def _behind(axis: int) -> int:
    """Number an axis for values that have a further axis in front."""
    return axis + (axis >= 0)


def _scaler(node: Node, options: Mapping[str, Any]) -> nn.Module:
    """Write out scikit-learn's standardisation, which the converter lacks."""
    weights = [torch.tensor(options[name]) for name in ("offset", "scale")]
    return _named("Scaler")(lambda x, offset, scale: (x - offset) * scale, weights)


def _quantisation(node: Node, options: Mapping[str, Any]) -> nn.Module | None:
    """Write out QuantizeLinear or DequantizeLinear, which the converter has only for unsigned tensors."""
    if not {1, 2} <= node.constants.keys() or options.get("block_size"):
        return None
    quantises, axis = node.proto.op_type == "QuantizeLinear", options.get("axis", 1)

    def run(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        if scale.numel() > 1:
            scale, zero = (one.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) for one in (scale, zero))
        if not quantises:
            return (x.to(scale.dtype) - zero.to(scale.dtype)) * scale
        limits = torch.iinfo(zero.dtype)
        return ((x / scale).round() + zero).clamp(limits.min, limits.max).to(zero.dtype)

    return _named(node.proto.op_type)(run, list(node.weights.values()))


OWN_LAYERS: dict[str, Callable[[Node, Mapping[str, Any]], nn.Module | None]] = {
    "Conv": _convolution,
    "MaxPool": _max_pool,
    "Gemm": _linear,
    "MatMul": _linear,
    "Relu": lambda node, options: nn.ReLU(),
    "Reshape": _reshape,
    "Shape": _shape,
    "Gather": _gather,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Scaler": _scaler,
    "QuantizeLinear": _quantisation,
    "DequantizeLinear": _quantisation,
}
