"""Keeping a dictionary's derived values for as long as its weights stay the same."""

from collections.abc import Callable

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.sparse.dictionaries import Dictionary
from advgeom.sparse.dynamics import holds
from advgeom.sparse.lanes import identical


class Snapshots:
    """Makes dictionaries from weights. The last one is kept, on a copy, and used again while it is equal.

    Every value is compared at every call, because an edit through `.data` or NumPy leaves no other
    trace. That takes about a hundredth of the time of building the Gram matrix.
    """

    def __init__(self, plain: Callable[[Tensor], Dictionary]) -> None:
        self.plain = plain
        self.last: Dictionary | None = None

    def __reduce__(self) -> tuple[type, tuple[Callable[[Tensor], Dictionary]]]:
        """Copies and pickles start empty."""
        return Snapshots, (self.plain,)

    def checked(self, weight: Tensor) -> Dictionary:
        """A dictionary on the weight itself, so that autograd sees it."""
        if not holds(weight.isfinite()):
            raise AdvgeomError("The LCA's weights have NaN or infinite values. Load or train them again.")
        return self.plain(weight)

    def __call__(self, weight: Tensor) -> Dictionary:
        last, weight = self.last, weight.detach().contiguous()
        if last is None or not _equal(last.weight, weight):
            with torch.inference_mode(False):  # a later call may need it for a gradient
                self.last = last = self.checked(weight.clone())
        return last


def _equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if not first.is_cpu:
        return torch.equal(first, second)
    return identical(first.numpy().reshape(-1).view("int32"), second.numpy().reshape(-1).view("int32"))
