"""Dropout that is cheap on a CPU, where torch's takes a third of a wide dense layer's training."""

import torch
from torch import Tensor, nn

LEVELS = 256  # the values of the one random byte that each activation gets
BYTES_PER_DRAW = torch.int64.itemsize


class ByteDropout(nn.Dropout):
    """Dropout that cuts each random number into eight bytes, where torch draws one for every activation.

    The probability is therefore rounded to a multiple of 1/256. In evaluation mode it is `nn.Dropout`.
    """

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * LEVELS)
        if not (self.training and x.is_cpu and 0 < dropped < LEVELS):
            return super().forward(x)
        draws = torch.empty(x.numel() // BYTES_PER_DRAW + 1, dtype=torch.int64)
        draws.random_(torch.iinfo(torch.int64).min, None)  # Without these limits the sign bit is always 0.
        levels = draws.view(torch.uint8)[: x.numel()].view(x.shape).to(x.dtype)
        return x * levels.ge_(dropped) * (LEVELS / (LEVELS - dropped))
