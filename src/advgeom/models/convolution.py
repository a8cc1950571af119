"""A convolution with fixed weights, whose values are exact and whose gradient is quick.

The gradient only steers a search. So on a processor that multiplies bfloat16, at twice the rate of float32,
it is computed in that type, which is accurate to a few parts in a thousand.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advgeom.models.borrowing import has_bfloat16

LANES = 16  # of the widest vectors; oneDNN gives each lane one channel of the result
NARROW = 4  # the most channels of an input whose gradient is computed in blocks of pixels
LONG_SUM = 128  # products per entry of the gradient from which bfloat16 repays the conversions


class FixedConvolution:
    """Computes `conv(x)`, or `norm(conv(x))` by one convolution. Filters are converted on first use."""

    def __init__(self, conv: Any, norm: Any = None, *, coarse: bool = False) -> None:
        self.weight, self.bias, self.scale = conv.weight, conv.bias, None
        if norm is not None:
            self.scale, self.bias = _folded(conv.bias, norm)
        self.stride, self.padding = conv.stride, conv.padding
        self.dilation, self.groups = conv.dilation, conv.groups
        simple = conv.weight.is_cpu and not isinstance(conv.padding, str)
        long = conv.weight[:, 0].numel() // conv.groups >= LONG_SUM
        self.coarse = coarse and simple and long and has_bfloat16(conv.weight.device)
        self.block = _block_side(conv) if simple else None

    @staticmethod
    def suits(part: Any) -> bool:
        """Say whether a module is a convolution that this class can stand for."""
        return type(part) is nn.Conv2d and part.padding_mode == "zeros"

    def __call__(self, x: Tensor) -> Tensor:
        if (self.coarse or self.block) and x.requires_grad and x.ndim == 4:
            return _WithQuickGradient.apply(x, self)
        return self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        """Convolve, with torch's own gradient."""
        return F.conv2d(x, self.filters, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """Return the gradient for an input of this shape."""
        gradient = gradient.bfloat16() if self.coarse else gradient
        if self.block:
            return self._backward_in_blocks(gradient, shape, self.block)
        like = torch.empty(shape, dtype=gradient.dtype, device="cpu", memory_format=torch.channels_last)
        options = self.stride, self.padding, self.dilation, False, (0, 0), self.groups, (True, False, False)
        return torch.ops.aten.convolution_backward(gradient, like, self.backward_filters, None, *options)[0]

    @cached_property
    def filters(self) -> Tensor:
        """The weights, with the batch norm's scale and with their channels last."""
        weight = self.weight if self.scale is None else self.weight * self.scale.view(-1, 1, 1, 1)
        return nn.Parameter(channels_last(weight), requires_grad=False)

    @cached_property
    def backward_filters(self) -> Tensor:
        """The filters as `backward` uses them."""
        filters = self.filters.bfloat16() if self.coarse else self.filters
        if not self.block:
            return filters
        rows, columns = (self._taps(axis, self.block) for axis in (0, 1))
        taps = F.pad(filters, (0, 1, 0, 1))[:, :, rows[:, None, :, None], columns[None, :, None, :]]
        return channels_last(taps.permute(2, 3, 1, 0, 4, 5).flatten(0, 2))

    def _backward_in_blocks(self, gradient: Tensor, shape: torch.Size, block: int) -> Tensor:
        """Compute the gradient for an image by a forward convolution whose channels are a block's pixels.

        With only the image's few channels, most lanes would be idle, and the first layer would take a
        quarter of a network's whole backward pass.
        """
        n, channels, height, width = shape
        down, across = -(-height // block), -(-width // block)
        stride = [block // step for step in self.stride]
        padding = [-self._reach(axis, block).start for axis in (0, 1)]
        below, right = (
            stride[axis] * (count - 1)
            + len(self._reach(axis, block))
            - gradient.shape[2 + axis]
            - 2 * padding[axis]
            for axis, count in enumerate((down, across))
        )
        if below > 0 or right > 0:
            gradient = F.pad(gradient, (0, max(0, right), 0, max(0, below)))
        filters = self.backward_filters.to(gradient.dtype)  # which is lower under autocast
        blocks = F.conv2d(gradient, filters, None, stride, padding)[:, :, :down, :across]
        pixels = blocks.permute(0, 2, 3, 1).unflatten(3, (block, -1)).transpose(2, 3)
        return pixels.reshape(n, down * block, -1, channels)[:, :height, :width].permute(0, 3, 1, 2)

    def _reach(self, axis: int, block: int) -> range:
        """Return the outputs along one axis that read some pixel of the first block."""
        side, stride, padding = self.weight.shape[2 + axis], self.stride[axis], self.padding[axis]
        return range(-((side - 1 - padding) // stride), (block - 1 + padding) // stride + 1)

    def _taps(self, axis: int, block: int) -> Tensor:
        """Return the filter's entry that joins each pixel of a block to each output, or one past the last."""
        side, outputs = self.weight.shape[2 + axis], torch.tensor(self._reach(axis, block), device="cpu")
        taps = torch.arange(block, device="cpu")[:, None] + self.padding[axis] - self.stride[axis] * outputs
        return taps.where((taps >= 0) & (taps < side), side)


def channels_last(x: Tensor) -> Tensor:
    """Copy to that layout. Unlike `contiguous`, this also sets the strides of a single channel."""
    return x.to(memory_format=torch.channels_last, copy=True)


class _WithQuickGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convolution: FixedConvolution) -> Tensor:
        ctx.convolution, ctx.shape = convolution, x.shape
        return convolution.forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.convolution.backward(gradient, ctx.shape), None  # autograd converts it to the input's type


def _block_side(conv: Any) -> int | None:
    """Choose the largest block whose pixels fit in the lanes, or None if blocks gain nothing."""
    if conv.in_channels > NARROW or conv.groups > 1 or conv.dilation != (1, 1):
        return None
    block = int((LANES / conv.in_channels) ** 0.5)
    sides = zip(conv.kernel_size, conv.stride, conv.padding, strict=True)
    return block if all(padding < side and block % stride == 0 for side, stride, padding in sides) else None


def _folded(bias: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    """Return the factor on each filter and the bias with which a convolution also applies a batch norm."""
    scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    shift = scale * ((0 if bias is None else bias) - norm.running_mean)
    return scale, nn.Parameter(shift if norm.bias is None else shift + norm.bias, requires_grad=False)
