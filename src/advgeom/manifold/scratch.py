"""Working arrays that are reused: touching fresh memory can cost more than the arithmetic done in it."""

import math

import numpy as np
import torch
from torch import Tensor

LINE = 64  # arrays start on a cache line: a load that straddles two costs double


class Scratch:
    """One buffer per role. Asking for a role again gives up what it held before."""

    def __init__(self, **lent: Tensor) -> None:
        """`lent` is memory that a role may use for as long as it is enough."""
        self.buffers = {role: buffer.view(torch.uint8) for role, buffer in lent.items()}

    def __call__(self, role: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if role not in self.buffers or len(self.buffers[role]) < size + LINE:
            self.buffers.pop(role, None)
            spare = LINE + min(size, 64 << 20)  # costs nothing until touched
            # NumPy asks for huge pages.
            self.buffers[role] = torch.from_numpy(np.empty(size + spare, np.uint8))
        first = -self.buffers[role].data_ptr() % LINE
        return self.buffers[role][first : first + size].view(dtype).view(shape)
