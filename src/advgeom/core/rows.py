"""Batches of inputs that need not fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

BLOCK_BYTES = 32 << 20  # A pass over inputs on disk holds this much at a time.


@dataclass(frozen=True, eq=False)
class Rows:
    """A batch that stays on disk, and is read when it is indexed. `rows[index]` is a new CPU tensor.

    Attributes
    ----------
    read
        Reads the rows with the given numbers from the source, and stacks them.
    indices
        The numbers of this batch's rows in the source, of shape (n,).
    like
        An empty batch, of shape (0, ...), with the shape and the type of the inputs.
    """

    read: Callable[[list[int]], Tensor]
    indices: Tensor
    like: Tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self.like.shape[1:]))

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice | Tensor) -> Tensor:
        chosen = self.indices[index.cpu() if isinstance(index, Tensor) else index]
        values = self.read(chosen.flatten().tolist()) if chosen.numel() else self.like
        return values.reshape(*chosen.shape, *self.like.shape[1:])


Inputs = Tensor | Rows


def subset(x: Inputs, rows: Tensor) -> Inputs:
    """Select rows by index or by mask, without reading any from disk."""
    return replace(x, indices=x.indices[rows]) if isinstance(x, Rows) else x[rows]


def mapped(x: Inputs, convert: Callable[[Tensor], Tensor]) -> Inputs:
    """Apply `convert` to a tensor at once, or to inputs on disk whenever a batch of them is read."""
    if isinstance(x, Tensor):
        return convert(x)
    return Rows(lambda rows: convert(x.read(rows)), x.indices, convert(x.like))


def blocks(x: Inputs) -> Iterator[Tensor]:
    """Yield all rows in order, in batches of about `BLOCK_BYTES`."""
    step = max(1, BLOCK_BYTES // (x.shape[1:].numel() * x.dtype.itemsize))
    return (x[start : start + step] for start in range(0, len(x), step))


def excerpt(x: Inputs) -> Tensor:
    """Give a whole tensor, or one block of evenly spread rows of inputs on disk, for a quick check."""
    if isinstance(x, Tensor):
        return x
    return x[:: max(1, x.shape.numel() * x.dtype.itemsize // BLOCK_BYTES)]
