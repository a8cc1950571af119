"""Inputs that need not fit in memory, and labelled inputs in every form that PyTorch has for them."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advgeom.core.storage import fingerprint

BLOCK_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class Rows:
    """A batch that is read when it is indexed. `rows[index]` is a new tensor on the CPU."""

    read: Callable[[list[int]], Tensor]  # some of the source's rows, stacked
    indices: Tensor  # (n,) this batch's rows in the source
    like: Tensor  # (0, ...) with the inputs' shape and type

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
    """Some rows, without reading any."""
    return replace(x, indices=x.indices[rows]) if isinstance(x, Rows) else x[rows]


def mapped(x: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    """`change` applied to each batch, when it is read."""
    if isinstance(x, Tensor):
        return change(x)
    return Rows(lambda rows: change(x.read(rows)), x.indices, change(x.like))


def blocks(x: Inputs) -> Iterator[Tensor]:
    """All rows in order, a few megabytes at a time."""
    step = max(1, BLOCK_BYTES // (x.shape[1:].numel() * x.dtype.itemsize))
    return (x[start : start + step] for start in range(0, len(x), step))


def excerpt(x: Inputs) -> Tensor:
    """What can be had cheaply: a whole tensor, or else a block of evenly spread rows."""
    if isinstance(x, Tensor):
        return x
    return x[:: max(1, x.shape.numel() * x.dtype.itemsize // BLOCK_BYTES)]


def digest(x: Inputs) -> str:
    """SHA-256 of the values, in one pass. It is the same wherever they are kept."""
    return hashlib.sha256("".join(fingerprint({"x": block}) for block in blocks(x)).encode()).hexdigest()
