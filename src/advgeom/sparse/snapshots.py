"""Reusing a dictionary's derived values, such as its Gram matrix, while its weights stay the same."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.sparse.dictionaries import Dictionary
from advgeom.sparse.dynamics import all_true


class Snapshots:
    """Makes dictionaries from weights, and caches the last one on a snapshot (a copy) of its weight.

    Pickled layers name this class, its module and their attribute `snapshots`, so none may be renamed.

    Parameters
    ----------
    build
        Makes a new dictionary from a weight, with no check and no cache.
    """

    def __init__(self, build: Callable[[Tensor], Dictionary]) -> None:
        self.build = build
        self.last: Dictionary | None = None

    def __reduce__(self) -> tuple[type, tuple[Callable[[Tensor], Dictionary]]]:
        """Make copies and pickles start empty."""
        return Snapshots, (self.build,)

    def differentiable(self, weight: Tensor) -> Dictionary:
        """Check the weight, and return a new dictionary on that very tensor, so that autograd sees it."""
        if not all_true(weight.isfinite()):
            raise AdvgeomError("The LCA's weights have NaN or infinite values. Load or train them again.")
        return self.build(weight)

    def get(self, weight: Tensor) -> Dictionary:
        """Return a dictionary on a detached copy of the weight: the last one, if the values are the same.

        Every value is compared at every call, because an edit through `.data` or NumPy leaves no other
        trace. That takes about a hundredth of the time of building the Gram matrix.
        """
        weight = weight.detach().contiguous()
        dictionary = self.last  # read once, because another thread may replace it
        if dictionary is None or not _equal(dictionary.weight, weight):
            with torch.inference_mode(False):  # a later call may need it for a gradient
                dictionary = self.differentiable(weight.clone())
            self.last = dictionary
        return dictionary


def _equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if not first.is_cpu:
        return torch.equal(first, second)
    return np.array_equal(first.numpy(), second.numpy())  # NumPy compares several times as fast as torch.
