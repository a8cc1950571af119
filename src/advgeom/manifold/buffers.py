"""Working arrays that are reused, because touching fresh memory can cost more than the arithmetic in it."""

import math

import numpy as np
import torch
from torch import Tensor

CACHE_LINE = 64  # arrays start on a cache line, because a load that straddles two costs double
SPARE_BYTES = 64 << 20  # the most room for a buffer to grow in, which costs nothing until it is touched


class Buffers:
    """One buffer for each named role. Asking for a role again overwrites what it held before.

    Parameters
    ----------
    **lent
        Existing memory that a role uses for as long as it is large enough.
    """

    def __init__(self, **lent: Tensor) -> None:
        self.memory = {role: buffer.view(torch.uint8) for role, buffer in lent.items()}

    def get(self, role: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialised tensor in the memory of `role`."""
        size = math.prod(shape) * dtype.itemsize
        if role not in self.memory or len(self.memory[role]) < size + CACHE_LINE:
            self.memory.pop(role, None)
            spare = CACHE_LINE + min(size, SPARE_BYTES)
            self.memory[role] = torch.from_numpy(
                np.empty(size + spare, np.uint8)
            )  # NumPy asks for huge pages
        first = -self.memory[role].data_ptr() % CACHE_LINE
        return self.memory[role][first : first + size].view(dtype).view(shape)
