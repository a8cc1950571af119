"""A faster input gradient for a convolution over one channel.

oneDNN vectorises over channels, so the gradient with respect to a gray image uses one lane in
sixteen, and can take half of a small network's whole pass. Here the sixteen pixels of each 4x4 block
are the channels of one strided convolution.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BLOCK = 4  # the side of a block, whose pixels then fill the sixteen lanes of a vector


def suits(conv: nn.Conv2d) -> bool:
    """Say whether `forward_of` applies: on the CPU, to one channel, without stride or dilation."""
    plain = conv.stride == conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    if isinstance(conv.padding, str) or not plain or conv.in_channels != 1 or not conv.weight.is_cpu:
        return False
    return all(padding < side for padding, side in zip(conv.padding, conv.kernel_size, strict=True))


def forward_of(conv: nn.Conv2d) -> Callable[[Tensor], Tensor]:
    """Return `conv.forward` with the faster input gradient. The weights must stay fixed.

    The gradient is the convolution with the flipped filter. Each of the sixteen output channels gets that
    filter shifted to one pixel of the block, and `pixel_shuffle` puts the pixels back in place.
    """
    flipped = conv.weight.detach().flip(2, 3).transpose(0, 1)
    last = BLOCK - 1
    shifted = [F.pad(flipped, (j, last - j, i, last - i)) for i in range(BLOCK) for j in range(BLOCK)]
    blocks = torch.cat(shifted).contiguous(memory_format=torch.channels_last)
    padding = [conv.kernel_size[axis] - 1 - int(conv.padding[axis]) for axis in (0, 1)]
    plain = conv.forward

    class Convolution(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return plain(x)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Tensor:
            pixels = F.conv2d(gradient, blocks.to(gradient.dtype), stride=BLOCK, padding=padding)
            return F.pixel_shuffle(pixels, BLOCK)

    def forward(x: Tensor) -> Tensor:
        fits = not (x.shape[-1] % BLOCK or x.shape[-2] % BLOCK)
        return Convolution.apply(x) if fits and x.requires_grad else plain(x)

    return forward
