"""Converting a graph node by node, each checked against ONNX Runtime and made to take any batch size.

A graph is converted at one batch size, at which its shapes are constants. Each node then passes three stages:

1. Its module must compute what the runtime computes for that node alone.
2. If the graph is fixed to several inputs, its constants are cut down to those for one.
3. It is tried on two inputs at once. Where that differs from taking them in turn, it is mapped over them.

A wrong conversion is thereby named where it happens, also where the graph's output would hide it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from advgeom.core.errors import cause
from advgeom.loading.onnx.network import Step, Wired, call
from advgeom.loading.onnx.operations import OWN_LAYERS, Node, Operation, Shape, from_converter, own_layer
from advgeom.loading.onnx.runtime import open_session, optimised

AGREEMENT = 1e-3  # of a node's largest value: a greater difference is no rounding, and misleads a search
ROUNDING_UNITS = 16  # in half precision, this many units in the last place are allowed on top
# A proof covers values that no sample reaches. So a node must also agree, and more closely, on random values
# of these sizes, which pass the kinks and limits of any activation and show every weight of a linear map.
PROOF_SCALES = (1.0, 1e4)
PROOF_AGREEMENT = 2e-5


class UnconvertibleError(Exception):
    """A graph has no faithful conversion. The message says why, as a clause about "its operation"."""


class Value(NamedTuple):
    """What one edge of the graph carries for the two trial inputs.

    Attributes
    ----------
    fixed
        In a batch of the graph's own size that holds only copies of the first.
    first, second
        For each alone.
    follows_input
        False if it comes from constants and shapes alone, and so is shared by all inputs.
    """

    fixed: Tensor
    first: Tensor
    second: Tensor
    follows_input: bool

    @property
    def both(self) -> Tensor:
        """The two inputs' values, as `Operation` takes them."""
        return torch.cat(torch.atleast_1d(self.first, self.second)) if self.follows_input else self.first


class Conversion(NamedTuple):
    """The modules that compute a graph.

    Attributes
    ----------
    steps
        The modules in order, with the values that each reads and writes.
    doubt
        A clause on why no proof may rest on this conversion, or None.
    """

    steps: list[Wired]
    doubt: str | None


def convert(model: onnx.ModelProto, trials: dict[str, np.ndarray], rows: int) -> Conversion:
    """Convert a model that runs on batches of `rows`, given two trial values for each of its inputs.

    Raises
    ------
    UnconvertibleError
        If the converter lacks an operation, or computes it wrongly.
    """
    with _refusing("its graph"):
        model = optimised(_fixed_to(model, rows))
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    outputs = [output.name for output in model.graph.output]
    last_reader = {name: at for at, node in enumerate(model.graph.node) for name in node.input}
    values = {name: _input_value(torch.from_numpy(pair), rows) for name, pair in trials.items()}
    steps, doubts = [], []
    for index, proto in enumerate(model.graph.node):
        title = f"its operation {proto.op_type}" + (f" (node {proto.name!r})" if proto.name else "")
        with _refusing(title):
            constants = {at: _tensor(weights[name]) for at, name in enumerate(proto.input) if name in weights}
            node = Node(proto, constants, model.opset_import)
            reads = [proto.input[at] for at in node.variables]
            module, written, exact = _convert_node(node, [values[name] for name in reads], rows)
        doubts += [] if exact else [f"{title} is not converted exactly"]
        writes = list(filter(None, proto.output))
        frees = sorted(name for name in set(reads) - set(outputs) if last_reader[name] == index)
        values = {name: value for name, value in values.items() if name not in frees}
        values |= zip(writes, written, strict=True)
        alone = sum(value.follows_input for value in values.values()) == 1 and written[0].follows_input
        steps.append((module, Step(proto.op_type, reads, writes, frees, ends_block=alone)))
    if not all(name in values and values[name].follows_input for name in outputs):
        raise UnconvertibleError("one of its outputs does not depend on the input")
    return Conversion(steps, next(iter(doubts), None))


@contextmanager
def _refusing(part: str) -> Iterator[None]:
    """Report any error of the converter or the runtime as the reason why a part has no conversion."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise UnconvertibleError(
            f"{part} cannot be converted to PyTorch: {cause(error).rstrip('.')}"
        ) from error


def _fixed_to(model: onnx.ModelProto, rows: int) -> onnx.ModelProto:
    """Copy a model with its batch size spelt out and its weights constant, so that the runtime folds both."""
    other = onnx.ModelProto()
    other.CopyFrom(model)
    other.ir_version = max(other.ir_version, 4)  # before that, every weight had to be an input
    weights = {tensor.name for tensor in other.graph.initializer}
    del other.graph.value_info[:], other.graph.input[:]
    other.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    for value in other.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = rows
    return other


def _tensor(stored: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(numpy_helper.to_array(stored).copy())


def _input_value(pair: Tensor, rows: int) -> Value:
    return Value(pair[:1].repeat_interleave(rows, 0), pair[:1], pair[1:], follows_input=True)


def _convert_node(node: Node, given: Sequence[Value], rows: int) -> tuple[nn.Module, list[Value], bool]:
    """Return a node's module, the values that it writes, and whether it is exact enough for a proof.

    One of torch's own layers is preferred. The converter's function is slower, but can always be mapped.
    """
    on_input = node.variables[:1] == [0] and given[0].follows_input
    if node.proto.op_type in OWN_LAYERS and (on_input or node.proto.op_type == "DequantizeLinear"):
        with suppress(RuntimeError, ValueError):
            return _convert_with(own_layer, node, given, rows)
    return _convert_with(from_converter, node, given, rows)


def _convert_with(
    build: Callable[[Node, Sequence[Tensor]], nn.Module], node: Node, given: Sequence[Value], rows: int
) -> tuple[nn.Module, list[Value], bool]:
    """Take one way of building a node's module through the three stages."""
    module = build(node, [value.fixed for value in given])
    in_batch, exact = _checked(node, module, given)
    follows = any(value.follows_input for value in given) and not isinstance(module, Shape)
    alone = [value.first for value in given]
    if rows > 1 and follows:
        modules = (build(variant, alone) for variant in _variants(node, rows))
        module = _for_one_input(modules, alone, in_batch, rows)
    first = in_batch if rows == 1 else call(module, alone)
    second = call(module, [value.second for value in given]) if follows else first
    written = [Value(*results, follows) for results in zip(in_batch, first, second, strict=True)]
    if follows:
        _take_any_batch(module, given, written)
    return module, written, exact


def _checked(node: Node, module: nn.Module, given: Sequence[Value]) -> tuple[Sequence[Tensor], bool]:
    """Compare a module with the runtime. Return its results, and whether it passed the tests for a proof."""
    values = [value.fixed for value in given]
    session = open_session(node.alone(values).SerializeToString())

    def expected(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = zip(session.get_inputs(), [*inputs, *node.weights.values()], strict=True)
        outputs = session.run(None, {wanted.name: one.contiguous().numpy() for wanted, one in feed})
        return list(map(torch.from_numpy, outputs))

    results = call(module, values)
    if not _agree(results, expected(values), AGREEMENT):
        raise ValueError("the result differs from ONNX Runtime's")
    generator = torch.Generator().manual_seed(0)
    varied = [value.follows_input and value.fixed.is_floating_point() for value in given]
    for scale in PROOF_SCALES if any(varied) else ():
        noise = [
            (scale * torch.randn(one.shape, generator=generator)).to(one.dtype) if varies else one
            for one, varies in zip(values, varied, strict=True)
        ]
        if not _agree(call(module, noise), expected(noise), PROOF_AGREEMENT):
            return results, False
    return results, True


def _agree(results: Sequence[Tensor], expected: Sequence[Tensor], share: float) -> bool:
    """Say whether tensors differ by at most a share of their largest value, or whole numbers by rounding."""
    for result, wanted in zip(results, expected, strict=True):
        if result.shape != wanted.shape or result.dtype != wanted.dtype:
            return False
        if wanted.is_floating_point():
            largest = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
            allowed = (share + ROUNDING_UNITS * torch.finfo(wanted.dtype).eps) * largest
        else:  # A quantised value may round either way.
            allowed = wanted.dtype in (torch.int8, torch.uint8)
            result, wanted = result.double(), wanted.double()
        if not torch.allclose(result, wanted, rtol=0, atol=allowed, equal_nan=True):
            return False
    return True


def _variants(node: Node, rows: int) -> Iterator[Node]:
    """Yield a node as it is, and then with each reading of its constants as made for `rows` inputs."""
    yield node
    if node.proto.op_type in ("Reshape", "Expand") and 1 in node.constants:
        for axis, side in enumerate(node.constants[1].tolist()):
            if side > 0 and side % rows == 0:
                shape = node.constants[1].clone()
                shape[axis] //= rows
                yield replace(node, constants={**node.constants, 1: shape})
    for axis in (0, 1):  # Sequence models put the batch second.
        spelt_out = {at: one for at, one in node.weights.items() if one.shape[axis : axis + 1] == (rows,)}
        cut = {at: one.narrow(axis, 0, 1) for at, one in spelt_out.items()}
        repeated = {at: one for at, one in cut.items() if (spelt_out[at] == one).all()}
        yield replace(node, constants={**node.constants, **repeated})


def _for_one_input(
    modules: Iterator[nn.Module], alone: Sequence[Tensor], in_batch: Sequence[Tensor], rows: int
) -> nn.Module:
    """Return a module that gives for one input its part of the results for a batch of its copies.

    Where values are all alike, as in a dead layer, any axis seems to hold the batch. The earliest is taken.
    """
    fitting: dict[int, nn.Module] = {}
    for module in modules:
        with suppress(RuntimeError, ValueError, IndexError):
            pairs = zip(call(module, alone), in_batch, strict=True)
            fitting.setdefault(max(_batch_axis(one, whole, rows) for one, whole in pairs), module)
        if 0 in fitting:
            break
    if not fitting:
        raise ValueError(f"it is tied to batches of {rows}, so export the model with a dynamic batch size")
    return fitting[min(fitting)]


def _batch_axis(one: Tensor, whole: Tensor, rows: int) -> int:
    """Find the axis along which `whole` holds `rows` copies of `one`, however they are interleaved."""
    for axis, side in enumerate(one.shape):
        if whole.shape == (*one.shape[:axis], rows * side, *one.shape[axis + 1 :]):
            copies = one.repeat_interleave(rows, axis)
            if _agree([copies.sort(axis).values], [whole.sort(axis).values], AGREEMENT):
                return axis
    raise ValueError("there is none")


def _take_any_batch(module: nn.Module, given: Sequence[Value], written: Sequence[Value]) -> None:
    """Make a module give for several inputs at once what it gives for each alone."""
    both, expected = [value.both for value in given], [value.both for value in written]
    with suppress(RuntimeError, ValueError, IndexError):
        if _agree(call(module, both, 2), expected, AGREEMENT):
            return
    if isinstance(module, Operation):
        module.mapped = [value.first.ndim if value.follows_input else None for value in given]
    if not _agree(call(module, both, 2), expected, AGREEMENT):
        raise ValueError("it cannot take several inputs at once")
