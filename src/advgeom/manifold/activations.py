"""Running a model so that its layers' activations land in rows of matrices."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from advgeom.core.classifier import Classifier
from advgeom.core.layers import Layer, capture, visit

Take = Callable[[Tensor], Tensor]  # indices -> inputs


def width(layer: Layer) -> int:
    return math.prod(layer.shape)


class Activations:
    """Fills matrices with activations. Every row of one layer has its features in the same order.

    Images go in channels-last if the model then computes the same values: convolutions and
    pooling keep that layout and run several times faster in it. The model is not changed.
    """

    def __init__(self, net: Classifier, layers: Sequence[Layer], dtype: torch.dtype) -> None:
        self.net, self.dtype = net, dtype
        self.channels_last = net.sample.ndim == 4 and self._takes_channels_last(layers)

    def fill(self, take: Take, rows: Tensor, outs: dict[Layer, Tensor], slots: Tensor | None = None) -> None:
        """Write the activations of take(rows) to each matrix: from its top, or to its rows `slots`."""
        for start in range(0, len(rows), self.net.batch_size):
            span = slice(start, min(start + self.net.batch_size, len(rows)))

            def store(layer: Layer, value: Tensor, span: slice = span) -> None:
                value = value.permute(0, 2, 3, 1) if self.channels_last and value.ndim == 4 else value
                out = outs[layer].view(-1, *value.shape[1:])
                if slots is None:
                    out[span] = value
                else:
                    out.index_copy_(0, slots[span], value.to(out))

            visit(self.net.model, self._place(take(rows[span]), self.channels_last), list(outs), store)

    def _place(self, x: Tensor, channels_last: bool) -> Tensor:
        if not channels_last:
            return self.net.place(x)
        return x.to(self.net.device, self.net.dtype, copy=True, memory_format=torch.channels_last)

    def _takes_channels_last(self, layers: Sequence[Layer]) -> bool:
        usual = capture(self.net.model, self.net.sample, layers)
        try:
            turned = capture(self.net.model, self._place(self.net.sample, True), layers)
        except RuntimeError:  # such as a flattening by `view`
            return False
        tolerance = 1000 * torch.finfo(self.dtype).eps
        return all((a - b).norm() <= tolerance * a.norm() for a, b in zip(usual, turned, strict=True))
