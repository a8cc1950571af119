"""The windows of pooling layers and reductions, and the nodes that take their mean or their maximum."""

import math
from typing import Any

import torch
from torch import Tensor

from advgeom.verification.call import Call
from advgeom.verification.linear_maps import Gather, LinearMap, Scale
from advgeom.verification.symbols import Symbol


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """Give an option one number for each spatial axis."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * axes if len(values) == 1 else values


def _pooled_sides(call: Call, x: Symbol) -> list[tuple[int, int]]:
    """Return the length of each spatial axis before and after pooling."""
    call.require_batch(x, 2 if call.name.endswith("1d") else 3)
    return list(zip(x.shape[2:], call.result.shape[2:], strict=True))


def sliding_windows(call: Call, x: Symbol, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Tensor:
    """List the windows of a pooling layer with a fixed kernel."""
    sides = _pooled_sides(call, x)
    options = (per_axis(option, len(sides)) for option in (kernel, stride or kernel, padding, dilation))
    along_axes = []
    for (before, after), width, step, margin, gap in zip(sides, *options, strict=True):
        index = torch.arange(after)[:, None] * step - margin + torch.arange(width) * gap
        along_axes.append(index.where((index >= 0) & (index < before), -1))
    return _windows(call, x, along_axes)


def adaptive_windows(call: Call, x: Symbol) -> Tensor:
    """List the windows of a pooling layer with a fixed size of result."""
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


def reduced_axes(call: Call, x: Symbol, dim: Any) -> Tensor:
    """List the flat positions that a reduction combines into each output."""
    call.require_batch(x, x.ndim - 1)
    axes = [] if dim is None else [axis % x.ndim - 1 for axis in per_axis(dim, 1)]
    call.require(axes and -1 not in axes, "across the inputs of a batch")
    index = call.graph.positions(x)[0].long() - 1
    window = math.prod(index.shape[axis] for axis in axes)
    return index.movedim(axes, list(range(-len(axes), 0))).reshape(-1, window)


def average(call: Call, x: Symbol, windows: Tensor, totals: Tensor | int) -> int:
    """Add a weighted sum over each window, whose equal weights add up to `totals`."""
    inside = (windows >= 0).double()
    weights = inside * totals / inside.sum(1, keepdim=True)
    pooling = Gather(weights, windows.clamp_min(0), call.graph.nodes[x.node].size)
    return call.graph.affine([(x.node, pooling)], call.spread(0))


def maximum(call: Call, x: Symbol, windows: Tensor) -> int:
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
