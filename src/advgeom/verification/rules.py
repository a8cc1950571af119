"""How each supported torch function becomes nodes of the graph.

A rule takes the `Call` and then the function's own arguments under torch's names, and returns the node of
the result. An argument that a rule does not declare, such as `rounding_mode=`, is thereby refused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from advgeom.verification import pooling
from advgeom.verification.call import Call
from advgeom.verification.linear_maps import Convolution, Dense, Scale
from advgeom.verification.symbols import Symbol, samples

LEAST_VARIANCE = 1e-30  # below this, batch norm's own arithmetic may underflow or overflow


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
    gaps = pooling.per_axis(dilation, axes)
    if padding == "same":  # it can be wider on one side, so it becomes a node of its own
        totals = [gap * (side - 1) for gap, side in zip(gaps, kernel.shape[2:], strict=True)]
        sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        padded = functional.pad(graph.positions(input), sides)
        node = graph.affine([graph.picking(input, padded)], torch.zeros_like(padded[0]).flatten())
        shape = padded.shape[1:]
    height = (1,) * (2 - axes)  # a signal is an image of height one
    layer = Convolution(
        kernel.reshape(*kernel.shape[:2], *height, *kernel.shape[2:]),
        input_shape=(shape[0], *height, *shape[1:]),
        output_shape=(len(kernel), *height, *call.result.shape[2:]),
        stride=height + pooling.per_axis(stride, axes),
        padding=(0,) * len(height) + pooling.per_axis(0 if isinstance(padding, str) else padding, axes),
        dilation=height + gaps,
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
    windows = pooling.sliding_windows(call, input, kernel_size, stride, padding, dilation)
    return pooling.maximum(call, input, windows)


def adaptive_max_pool(call: Call, input: Symbol, output_size: Any, return_indices: bool = False) -> int:
    return pooling.maximum(call, input, pooling.adaptive_windows(call, input))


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
    windows = pooling.sliding_windows(call, input, kernel_size, stride, padding, 1)
    ones = torch.ones_like(call.graph.positions(input))
    totals = call.function(ones, kernel_size, stride or kernel_size, padding, *rest, **named)
    return pooling.average(call, input, windows, totals[0].reshape(-1, 1))


def adaptive_average_pool(call: Call, input: Symbol, output_size: Any) -> int:
    return pooling.average(call, input, pooling.adaptive_windows(call, input), 1)


def mean(call: Call, input: Symbol, dim: Any, keepdim: bool = False) -> int:
    return pooling.average(call, input, pooling.reduced_axes(call, input, dim), 1)


def total(call: Call, input: Symbol, dim: Any, keepdim: bool = False) -> int:
    windows = pooling.reduced_axes(call, input, dim)
    return pooling.average(call, input, windows, windows.shape[1])


def largest(call: Call, input: Symbol, dim: Any, keepdim: bool = False) -> int:
    return pooling.maximum(call, input, pooling.reduced_axes(call, input, dim))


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
