"""Working arrays that are reused, because touching fresh memory can cost more than the arithmetic in it."""

import math

import numpy as np
import torch
from torch import Tensor

CACHE_LINE = 64  # arrays start on a cache line, because a load that straddles two costs double
SPARE_BYTES = 64 << 20  # the most room for a buffer to grow in, which costs nothing until it is touched


class Buffers:
    """One buffer on the CPU for each named role. Asking for a role again overwrites what it held before."""

    def __init__(self) -> None:
        self.memory: dict[str, Tensor] = {}

    def get(self, role: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialised tensor in the memory of `role`. NumPy allocates it, for its huge pages."""
        size = math.prod(shape) * dtype.itemsize
        if role not in self.memory or len(self.memory[role]) < size + CACHE_LINE:
            self.memory.pop(role, None)
            spare = CACHE_LINE + min(size, SPARE_BYTES)
            self.memory[role] = torch.from_numpy(np.empty(size + spare, np.uint8))
        first = -self.memory[role].data_ptr() % CACHE_LINE
        return self.memory[role][first : first + size].view(dtype).view(shape)


def allocate(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a large uninitialised vector."""
    if device.type == "cpu":
        return Buffers().get("all", size, dtype=dtype)
    return torch.empty(size, dtype=dtype, device=device)
