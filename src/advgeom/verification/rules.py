"""How each supported torch function becomes nodes of the graph.

A rule takes the `Call` and then the function's own arguments under torch's names, and returns the node of
the result. An argument that a rule does not declare, such as `rounding_mode=`, is thereby refused.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from advgeom.verification.linear_maps import Convolution, Dense, Gather, LinearMap, Scale
from advgeom.verification.symbols import Recording, Symbol, samples

LEAST_VARIANCE = 1e-30  # below this, batch norm's own arithmetic may underflow or overflow
MOST_MAGNIFICATION = 8  # of a constant that underflows: the allowance for underflow covers no more


@dataclass(frozen=True)
class Call:
    """One call of a torch function, with its result for the sample."""

    graph: Recording
    name: str
    function: Callable[..., Any]
    result: Tensor

    def require(self, condition: Any, what: str) -> None:
        """Refuse a form of the function that its rule does not cover."""
        if not condition:
            self.graph.refuse(f"it calls {self.name} {what}")

    def require_batch(self, x: Any, axes: int) -> None:
        """Refuse anything but a symbol with a batch axis and `axes` more."""
        self.require(isinstance(x, Symbol), "with weights that depend on the input")
        self.require(x.ndim == axes + 1 and len(x) == self.graph.rows, "across the inputs of a batch")

    def spread(self, value: Any) -> Tensor:
        """Broadcast a constant to one flat row of the result."""
        return self.graph.per_row(self.graph.constant(value), self.result.shape)

    def per_channel(self, value: Tensor | None, default: float = 0.0) -> Tensor:
        """Broadcast one number for each channel to one flat row of the result."""
        channels = self.graph.constant(default if value is None else value)
        return self.spread(channels.view(-1, *[1] * (self.result.ndim - 2)))

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        """Multiply two constants, unless one underflows in the model and the other magnifies that error."""
        smaller, larger = torch.stack([first, second]).abs().aminmax(dim=0)
        underflows = (smaller > 0) & (smaller < torch.finfo(self.result.dtype).tiny)
        self.require(
            not (underflows & (larger > MOST_MAGNIFICATION)).any(), "with a constant that underflows"
        )
        return first * second

    def broadcast(self, x: Symbol) -> int:
        """Return the node of a symbol after broadcasting to the result's shape."""
        if x.shape == self.result.shape:
            return x.node
        term = self.graph.picking(x, self.graph.positions(x).expand(self.result.shape))
        return self.graph.affine([term], self.spread(0))

    def weighted_sum(self, *operands: tuple[Any, Any]) -> int:
        """Add up symbols and constants, each with a factor."""
        weights: list[tuple[int, Tensor | float]] = [
            (self.broadcast(x), self.spread(factor)) for x, factor in operands if isinstance(x, Symbol)
        ]
        constants = [
            self.product(self.spread(x), self.spread(factor))
            for x, factor in operands
            if not isinstance(x, Symbol)
        ]
        return self.graph.combine(weights, sum(constants))


def add(call: Call, input: Any, other: Any, *, alpha: float = 1) -> int:
    return call.weighted_sum((input, 1), (other, alpha))


def subtract(call: Call, input: Any, other: Any, *, alpha: float = 1) -> int:
    return call.weighted_sum((input, 1), (other, -alpha))


def subtract_from(call: Call, input: Any, other: Any) -> int:
    return subtract(call, other, input)


def negate(call: Call, input: Symbol) -> int:
    return call.weighted_sum((input, -1))


def multiply(call: Call, input: Any, other: Any) -> int:
    return call.weighted_sum((input, other) if isinstance(input, Symbol) else (other, input))


def divide(call: Call, input: Any, other: Any) -> int:
    return call.weighted_sum((input, 1 / call.graph.constant(other)))


def linear(call: Call, input: Any, weight: Any, bias: Any = None) -> int:
    matrix = call.graph.constant(weight)
    call.require(isinstance(input, Symbol) and not isinstance(bias, Symbol), "on a constant")
    whole_runs = call.graph.nodes[input.node].size % matrix.shape[-1] == 0
    call.require(whole_runs, "across the inputs of a batch")
    term = input.node, Dense(torch.atleast_2d(matrix).contiguous())
    return call.graph.affine([term], call.spread(0 if bias is None else bias))


def matrix_product(call: Call, input: Any, other: Any) -> int:
    call.require(other.ndim <= 2, "with a batch of matrices")
    return linear(call, input, call.graph.constant(other).t())


def add_matrix_product(call: Call, input: Any, mat1: Any, mat2: Any) -> int:
    return linear(call, mat1, call.graph.constant(mat2).t(), input)


def convolution(
    call: Call,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> int:
    graph = call.graph
    kernel = graph.constant(weight)
    axes = kernel.ndim - 2
    call.require_batch(input, axes + 1)
    node, shape = input.node, input.shape[1:]
    if padding == "same":  # it can be wider on one side, so it becomes a node of its own
        totals = [gap * (side - 1) for gap, side in zip(_each(dilation, axes), kernel.shape[2:], strict=True)]
        sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        padded = functional.pad(graph.positions(input), sides)
        node = graph.affine([graph.picking(input, padded)], torch.zeros_like(padded[0]).flatten())
        shape = padded.shape[1:]
    height = (1,) * (2 - axes)  # a signal is an image of height one
    layer = Convolution(
        kernel.reshape(*kernel.shape[:2], *height, *kernel.shape[2:]),
        input_shape=(shape[0], *height, *shape[1:]),
        output_shape=(len(kernel), *height, *call.result.shape[2:]),
        stride=height + _each(stride, axes),
        padding=(0,) * len(height) + _each(0 if isinstance(padding, str) else padding, axes),
        dilation=height + _each(dilation, axes),
        groups=groups,
    )
    return graph.affine([(node, layer)], call.per_channel(bias))


def batch_norm(
    call: Call,
    input: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> int:
    call.require(not training, "with the statistics of the batch")
    call.require_batch(input, input.ndim - 1)
    variance = call.per_channel(running_var)
    call.require(
        eps >= 0 and variance.min() >= 0 and variance.min() + eps > LEAST_VARIANCE, "with no variance"
    )
    scale = call.per_channel(weight, 1) / (variance + eps).sqrt()
    # Two nodes, so that the allowance for rounding covers the mean and the bias even where they cancel.
    centred = call.graph.combine([(input.node, scale)], -call.product(scale, call.per_channel(running_mean)))
    return call.graph.combine([(centred, 1)], call.per_channel(bias))


def exported_batch_norm(
    call: Call, input: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any
) -> int:
    training, momentum, eps, _ = options
    return batch_norm(call, input, mean, variance, weight, bias, training, momentum, eps)


def relu(call: Call, input: Symbol, inplace: bool = False) -> int:
    return call.graph.relu(input.node)


def leaky_relu(call: Call, input: Symbol, negative_slope: Any = 0.01, inplace: bool = False) -> int:
    """Write it as s x + (1 - s) relu(x)."""
    slope = call.graph.constant(negative_slope)
    return call.graph.combine([(input.node, slope), (relu(call, input), 1 - slope)])


def parametric_relu(call: Call, input: Any, weight: Tensor) -> int:
    call.require_batch(input, input.ndim - 1)
    return leaky_relu(call, input, call.per_channel(weight))


def absolute(call: Call, input: Symbol) -> int:
    return leaky_relu(call, input, -1)


def clamp(call: Call, input: Any, min: Any = None, max: Any = None) -> int:
    """Write max(x, a) as a + relu(x - a), and min(x, b) as b - relu(b - x)."""
    call.require(isinstance(input, Symbol), "on a constant")
    node = call.broadcast(input)
    for limit, sign in ((min, 1), (max, -1)):
        if limit is not None:
            call.require(not isinstance(limit, Symbol), "with limits that depend on the input")
            excess = call.graph.combine([(node, sign)], -sign * call.spread(limit))
            node = call.graph.combine([(call.graph.relu(excess), sign)], call.spread(limit))
    return node


def clamp_above(call: Call, input: Any, max: Any) -> int:
    return clamp(call, input, None, max)


def hardtanh(
    call: Call, input: Symbol, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> int:
    return clamp(call, input, min_val, max_val)


def relu6(call: Call, input: Symbol, inplace: bool = False) -> int:
    return clamp(call, input, 0, 6)


def max_pool(
    call: Call,
    input: Symbol,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> int:
    return _maximum(call, input, _sliding_windows(call, input, kernel_size, stride, padding, dilation))


def adaptive_max_pool(call: Call, input: Symbol, output_size: Any, return_indices: bool = False) -> int:
    return _maximum(call, input, _adaptive_windows(call, input))


def average_pool(
    call: Call,
    input: Symbol,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *rest: Any,
    **named: Any,
) -> int:
    """Pool a tensor of ones, which shows the divisor that the remaining options give each window."""
    windows = _sliding_windows(call, input, kernel_size, stride, padding, 1)
    ones = torch.ones_like(call.graph.positions(input))
    totals = call.function(ones, kernel_size, stride or kernel_size, padding, *rest, **named)
    return _average(call, input, windows, totals[0].reshape(-1, 1))


def adaptive_average_pool(call: Call, input: Symbol, output_size: Any) -> int:
    return _average(call, input, _adaptive_windows(call, input), 1)


def mean(call: Call, input: Symbol, dim: Any, keepdim: bool = False) -> int:
    return _average(call, input, _reduced_axes(call, input, dim), 1)


def total(call: Call, input: Symbol, dim: Any, keepdim: bool = False) -> int:
    windows = _reduced_axes(call, input, dim)
    return _average(call, input, windows, windows.shape[1])


def largest(call: Call, input: Symbol, dim: Any, keepdim: bool = False) -> int:
    return _maximum(call, input, _reduced_axes(call, input, dim))


def unchanged(call: Call, input: Symbol, *options: Any, **named: Any) -> int:
    """Pass the values on. A cast gets a node, which allows for its rounding."""
    return input.node if call.result.dtype == input.dtype else call.graph.combine([(input.node, 1)])


def dropout(
    call: Call, input: Symbol, p: float, training: bool = True, inplace: bool = False, train: bool = True
) -> int:
    call.require(p == 0 or not (training and train), "in training mode, which is random")
    return input.node


def rearrange(call: Call, input: Any, *options: Any, **named: Any) -> int:
    """Apply a function that only moves or repeats values to their positions, to see where each one goes."""
    call.require(isinstance(input, Symbol), "on a constant")
    call.require(call.result.dtype == input.dtype, "to change the number type")
    moved = call.function(call.graph.positions(input), *samples(options), **samples(named))
    call.require(moved.shape == call.result.shape, "to change the number type")
    return _placed(call, [(input, moved)])


def pad(call: Call, input: Symbol, pad: Any, mode: str = "constant", value: float | None = None) -> int:
    call.require(not isinstance(value, Symbol), "with a value that depends on the input")
    return _placed(call, [(input, functional.pad(call.graph.positions(input), pad, mode))])


def join(call: Call, tensors: Any, dim: int = 0) -> int:
    """Concatenate or stack the positions of one symbol at a time, with zeros for the other parts."""
    blanks = [torch.zeros(part.shape, dtype=torch.float64, device=call.graph.device) for part in tensors]
    moves = [
        (part, call.function([*blanks[:i], call.graph.positions(part), *blanks[i + 1 :]], dim))
        for i, part in enumerate(tensors)
        if isinstance(part, Symbol)
    ]
    return _placed(call, moves)


def _placed(call: Call, moves: list[tuple[Symbol, Tensor]]) -> int:
    """Add the node that holds moved symbols. Where none of them lands, the result is a constant."""
    call.require(call.result.numel() and call.result.numel() % call.graph.rows == 0, "across a batch")
    terms = [call.graph.picking(symbol, moved) for symbol, moved in moves]
    filled = torch.stack([moved for _, moved in moves]).any(0)
    source, first = terms[0]
    if len(terms) == 1 and isinstance(first, Scale) and filled.all():
        return source
    return call.graph.affine(terms, call.spread(call.result.to(filled.device).masked_fill(filled, 0)))


def _each(value: Any, axes: int) -> tuple[int, ...]:
    """Give an option one number for each spatial axis."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * axes if len(values) == 1 else values


def _pooled_sides(call: Call, x: Symbol) -> list[tuple[int, int]]:
    """Return the length of each spatial axis before and after pooling."""
    call.require_batch(x, 2 if call.name.endswith("1d") else 3)
    return list(zip(x.shape[2:], call.result.shape[2:], strict=True))


def _sliding_windows(call: Call, x: Symbol, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Tensor:
    sides = _pooled_sides(call, x)
    options = (_each(option, len(sides)) for option in (kernel, stride or kernel, padding, dilation))
    along_axes = []
    for (before, after), width, step, margin, gap in zip(sides, *options, strict=True):
        index = torch.arange(after)[:, None] * step - margin + torch.arange(width) * gap
        along_axes.append(index.where((index >= 0) & (index < before), -1))
    return _windows(call, x, along_axes)


def _adaptive_windows(call: Call, x: Symbol) -> Tensor:
    along_axes = []
    for before, after in _pooled_sides(call, x):
        starts = torch.arange(after)[:, None] * before // after
        ends = (torch.arange(1, after + 1)[:, None] * before + after - 1) // after
        index = starts + torch.arange(int((ends - starts).max()))
        along_axes.append(index.where(index < ends, -1))
    return _windows(call, x, along_axes)


def _windows(call: Call, x: Symbol, along_axes: list[Tensor]) -> Tensor:
    """List the flat positions in each window, as (outputs, window), with -1 for those outside the input."""
    index = torch.arange(x.shape[1])[:, None]
    for side, along in zip(x.shape[2:], along_axes, strict=True):
        outer, inner = index[:, None, :, None], along[None, :, None, :]
        index = (outer * side + inner).where((outer >= 0) & (inner >= 0), -1).flatten(2).flatten(0, 1)
    call.require((index >= 0).any(1).all(), "with a window that holds only padding")
    return index.to(call.graph.device)


def _reduced_axes(call: Call, x: Symbol, dim: Any) -> Tensor:
    """List the flat positions that a reduction combines into each output."""
    call.require_batch(x, x.ndim - 1)
    axes = [] if dim is None else [axis % x.ndim - 1 for axis in _each(dim, 1)]
    call.require(axes and -1 not in axes, "across the inputs of a batch")
    index = call.graph.positions(x)[0].long() - 1
    window = math.prod(index.shape[axis] for axis in axes)
    return index.movedim(axes, list(range(-len(axes), 0))).reshape(-1, window)


def _average(call: Call, x: Symbol, windows: Tensor, totals: Tensor | int) -> int:
    """Add a weighted sum over each window, whose equal weights add up to `totals`."""
    inside = (windows >= 0).double()
    weights = inside * totals / inside.sum(1, keepdim=True)
    pooling = Gather(weights, windows.clamp_min(0), call.graph.nodes[x.node].size)
    return call.graph.affine([(x.node, pooling)], call.spread(0))


def _maximum(call: Call, x: Symbol, windows: Tensor) -> int:
    """Halve each window until one value is left, with max(a, b) = a + relu(b - a)."""
    graph, node = call.graph, x.node
    windows = windows.where(windows >= 0, windows.amax(1, keepdim=True))
    while True:
        if windows.shape[1] % 2:
            windows = torch.cat([windows, windows[:, -1:]], 1)
        pairs = windows.reshape(-1, 2)
        size = graph.nodes[node].size
        signs = graph.constant([-1, 1]) * (pairs[:, :1] != pairs[:, 1:])
        zeros = signs.new_zeros(len(pairs))
        excess = graph.relu(graph.affine([(node, Gather(signs, pairs, size))], zeros))
        first: LinearMap = Gather(zeros[:, None] + 1, pairs[:, :1], size)
        node = graph.affine([(node, first), (excess, Scale(zeros + 1))], zeros)
        if windows.shape[1] == 2:
            return node
        windows = torch.arange(len(pairs), device=graph.device).view(len(windows), -1)


# The names are looked up in `torch`, `Tensor`, `torch.nn.functional` and `torch.ops.aten`.
RULES: dict[Callable[..., int], str] = {
    add: "add __add__ __radd__",
    subtract: "sub subtract __sub__",
    subtract_from: "rsub __rsub__",
    negate: "neg negative __neg__",
    multiply: "mul multiply __mul__ __rmul__",
    divide: "div divide true_divide __truediv__",
    linear: "linear",
    matrix_product: "matmul mm mv __matmul__",
    add_matrix_product: "addmm",
    convolution: "conv1d conv2d",
    exported_batch_norm: "batch_norm",
    relu: "relu",
    leaky_relu: "leaky_relu",
    parametric_relu: "prelu",
    absolute: "abs __abs__",
    clamp: "clamp clip clamp_min",
    clamp_above: "clamp_max",
    hardtanh: "hardtanh",
    relu6: "relu6",
    max_pool: "max_pool1d max_pool2d",
    adaptive_max_pool: "adaptive_max_pool1d adaptive_max_pool2d",
    average_pool: "avg_pool1d avg_pool2d",
    adaptive_average_pool: "adaptive_avg_pool1d adaptive_avg_pool2d",
    mean: "mean",
    total: "sum",
    largest: "amax",
    unchanged: "clone contiguous detach data to type_as float double cpu cuda alias",
    dropout: "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout",
    rearrange: "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t T mT "
    "movedim swapaxes expand expand_as repeat flip roll narrow select slice index_select __getitem__",
    pad: "pad",
    join: "cat concat concatenate stack",
}
MAY_RETURN_A_VIEW = (unchanged, dropout, rearrange, pad)
