"""Undoing what a pass does to a model's buffers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from advgeom.core.private_api import write_count

# In evaluation mode these only read their buffers. They hold nearly all the buffers of a usual model.
READ_ONLY = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass
class _SavedBuffer:
    """One buffer, its values, and how often it had been written to when they were saved."""

    tensor: Tensor
    values: Tensor
    writes: int | None


class SavedBuffers:
    """The buffers of one module as they were when it was borrowed.

    Some modules, such as the observers of quantisation, update their buffers in evaluation mode too.
    An attack would then change the model that it measures, and leave it changed.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.attributes: dict[str, Any] = dict(vars(module))
        self.saved = {
            name: _SavedBuffer(tensor, tensor.detach().clone(), write_count(tensor))
            for name, tensor in module.named_buffers(recurse=False)
            if tensor.layout == torch.strided and not (is_lazy(tensor) or tensor.is_inference())
        }

    @staticmethod
    def needed_for(module: nn.Module) -> bool:
        """Say whether a module has buffers that a pass might change."""
        if type(module) in READ_ONLY and not module.training:
            return False
        return any(True for _ in module.buffers(recurse=False))

    def restore(self, *, compare_values: bool) -> None:
        """Put back each buffer that has changed.

        Counting writes is quick, and needs no host synchronisation. Only `compare_values` also finds
        a write through `.data` or NumPy.
        """
        for name, saved in self.saved.items():
            replaced = getattr(self.module, name) is not saved.tensor
            written = write_count(saved.tensor) != saved.writes
            if replaced or written or (compare_values and not torch.equal(saved.tensor, saved.values)):
                self._put_back(name, saved)

    def _put_back(self, name: str, saved: _SavedBuffer) -> None:
        """Restore one buffer, along with the attributes that may describe it, such as a cache's length."""
        vars(self.module).update(self.attributes)
        setattr(self.module, name, saved.tensor)
        if saved.tensor.shape == saved.values.shape and saved.tensor.is_contiguous():
            saved.tensor.data.copy_(saved.values)
        else:
            saved.tensor.data = saved.values.clone()
        saved.writes = write_count(saved.tensor)
