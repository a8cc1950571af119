"""The labelled inputs whose activations stand for the class manifolds."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from advgeom.data.objects import labelled
from advgeom.manifold.input_space import InputSpace
from advgeom.runtime.hashing import digest

HELD_BYTES = 128 << 20  # the most inputs that are copied at one time; more would only save a few reads


class Reference:
    """The references of a trace, in any form that `labelled` takes. Only the labels must be in memory.

    Attributes
    ----------
    inputs, labels
        The inputs, which may be on disk or on a GPU, and their classes on the CPU.
    shape
        The shape of one input.
    capacity
        How many inputs may be copied at one time.
    space
        The coordinates in which inputs are measured, or None if they are measured as they are.
    """

    def __init__(self, value: Any, missing: bool = False) -> None:
        self.inputs, self.labels = labelled(value, "reference", missing=missing)
        self.space: InputSpace | None = None
        self.shape = tuple(self.inputs.shape[1:])
        self.capacity = max(1, HELD_BYTES // (torch.float32.itemsize * self.inputs.shape[1:].numel()))

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def key(self) -> str:
        """A hash of the values, for the key of a job. It takes a pass over all inputs."""
        return digest(self.inputs, self.labels, self.space and vars(self.space))

    def take(self, rows: Tensor) -> Tensor:
        """Return the inputs with these indices, on the device where they are stored."""
        if isinstance(self.inputs, Tensor):
            return self.inputs.index_select(0, rows.to(self.inputs.device))
        return self.inputs[rows]

    @property
    def width(self) -> int:
        """The number of values by which one input is measured."""
        return math.prod(self.shape) if self.space is None else self.space.width

    def measured(self, rows: Tensor) -> Tensor:
        """Return the inputs with these indices, in the coordinates of `space` if there is one."""
        return self.take(rows) if self.space is None else self.space.coordinates(self.take(rows))

    def combine(self, rows: Tensor, weights: Tensor, *, measured: bool = False) -> Tensor:
        """Return sum_j weights[i, j] inputs[rows[i, j]] for each i: flat, on the CPU, typed as `weights`.

        With `measured`, the sums are of the inputs' coordinates.
        """
        measured = measured and self.space is not None
        table = self.inputs
        rows = rows.long()
        used = weights > 0
        in_memory = isinstance(table, Tensor) and table.is_cpu and table.is_contiguous()
        if in_memory and table.dtype == weights.dtype and not measured:
            return _weighted_sums(table[:], rows[used], weights, used)
        total = weights.new_zeros(len(rows), self.width if measured else math.prod(self.shape))
        if not len(rows):
            return total
        for needed in rows[used].unique().split(self.capacity):
            block = (self.measured if measured else self.take)(needed).cpu().to(weights.dtype)
            in_block = used & (rows >= needed[0]) & (rows <= needed[-1])
            total += _weighted_sums(block, torch.searchsorted(needed, rows[in_block]), weights, in_block)
        return total


def _weighted_sums(table: Tensor, places: Tensor, weights: Tensor, used: Tensor) -> Tensor:
    """Add up `table[places]` times `weights[used]`, with one sum for each row of `weights`."""
    counts = used.sum(1)
    starts = counts.cumsum(0) - counts
    return embedding_bag(places, table.flatten(1), starts, mode="sum", per_sample_weights=weights[used])
