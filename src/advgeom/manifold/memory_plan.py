"""Dividing layers, queries and references into passes that fit in a fixed amount of memory.

All activations live in one stretch of memory, the arena. In a resident pass it holds all queries and
references together. In a streamed pass it holds the queries, and one block of references at a time. Many
layers can then share the pass, but the vertices of their hulls must be computed a second time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.manifold.activations import Activations, total_width, width
from advgeom.manifold.buffers import allocate
from advgeom.models.batches import out_of_memory
from advgeom.models.layers import Layer

BYTES_PER_QUERY = 350_000  # the default memory grows with the queries, which else need further passes
LEAST_DEFAULT_BYTES = 600_000_000  # holds the vertices of many hulls at a wide layer
MOST_DEFAULT_BYTES = 2_000_000_000  # leaves room for the model and the data on a small computer
STREAMED_SHARE = 4 / 5  # of the memory, for streamed activations; the queries' codes take the rest
QUERIES_PER_REFERENCE = 8  # each block reads all queries again, so a useful one grows with them ...
USEFUL_BLOCK = 256  # ... up to this many references
BLOCK_VALUES = 1 << 25, 1 << 27  # the range of a block's size; touching more is slower than more blocks
VERTEX_SHARE = 1 / 8  # of its k vertices, about this share makes a hull cost a pass of its own
STREAMING_COST = 10  # multiplications that streaming adds for each feature of each neighbour


@dataclass(frozen=True, eq=False)
class Pass:
    """Some layers, the `rows` of the queries, and how many references meet them at a time, if not all."""

    layers: list[Layer]
    rows: Tensor
    block: int | None


def allocate_arena(
    activations: Activations, layers: Sequence[Layer], queries: int, k: int, memory: int | None
) -> tuple[Tensor, int]:
    """Return the arena, and the number of values that `memory` allows, which is at least its length.

    If the device refuses that much, half is tried, down to what k neighbours at the widest layer need.
    """
    dtype = activations.dtype
    widest = max(layers, key=width)
    needed = 3 * (k + 1) * width(widest) * dtype.itemsize
    if memory is None:
        memory = max(needed, min(max(LEAST_DEFAULT_BYTES, BYTES_PER_QUERY * queries), MOST_DEFAULT_BYTES))
    if memory < needed:
        raise AdvgeomError(
            f"{k} neighbours at layer {widest.name!r}, of {width(widest)} features, need "
            f"memory={needed} bytes, not {memory}. Pass that, a lower k, or other layers."
        )
    while True:
        room = memory // dtype.itemsize
        size = min(room, (queries + len(activations.reference)) * total_width(layers))
        try:
            return allocate(size, dtype, activations.device), room
        except (MemoryError, RuntimeError) as error:
            if not out_of_memory(error):
                raise
            if memory == needed:
                raise AdvgeomError(
                    f"Layer {widest.name!r} needs {needed / 1e9:.1f} GB. Lower k, or choose other layers."
                ) from error
            memory = max(needed, memory // 2)


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Plans the passes in an arena with `room` for that many values.

    Attributes
    ----------
    queries, hulls
        The number of queries, and of those that are projected onto hulls.
    references, k, batch_size
        The number of references, of neighbours, and of inputs that the model takes at a time.
    costs
        The multiplications from one input to each layer.
    """

    room: int
    queries: int
    hulls: int
    references: int
    k: int
    batch_size: int
    costs: Mapping[Layer, int]

    def passes(self, layers: Sequence[Layer]) -> list[Pass]:
        """Stream either all layers or only those that cannot be resident, whichever is less work."""
        wide = [layer for layer in layers if not self._can_reside([layer])]
        narrow = [layer for layer in layers if layer not in wide]
        resident = [Pass(group, torch.arange(self.queries), None) for group in pack(narrow, self._can_reside)]
        return min(self._streamed(wide) + resident, self._streamed(layers), key=self._cost)

    def _can_reside(self, layers: Sequence[Layer]) -> bool:
        return (self.queries + self.references) * total_width(layers) <= self.room

    def _capacity(self, layers: Sequence[Layer]) -> int:
        """Return how many queries and references together a streamed pass holds."""
        return int(STREAMED_SHARE * self.room) // total_width(layers)

    def _streamed(self, layers: Sequence[Layer]) -> list[Pass]:
        """Return as few streamed passes as possible. Only a single layer ever has its queries divided."""
        useful = min(
            self.references, max(self.batch_size, min(USEFUL_BLOCK, self.queries // QUERIES_PER_REFERENCE))
        )
        passes = []
        for group in pack(layers, lambda group: self._capacity(group) >= self.queries + useful):
            capacity = self._capacity(group)
            most_queries = max(capacity - useful, 2 * capacity // 3)
            for rows in torch.arange(self.queries).chunk(math.ceil(self.queries / most_queries)):
                least, most = (values // total_width(group) for values in BLOCK_VALUES)
                block = min(
                    capacity - len(rows), self.references, max(useful, least, min(most, 2 * len(rows)))
                )
                passes.append(Pass(group, rows, block // self.batch_size * self.batch_size or block))
        return passes

    def _cost(self, passes: Sequence[Pass]) -> float:
        """Estimate the multiplications in which plans differ."""
        cost = 0.0
        for one in passes:
            cost += (len(one.rows) + self.references) * self.costs[one.layers[0]]
            if one.block is not None:
                vertices = min(self.references / 2, VERTEX_SHARE * self.hulls * self.k)
                cost += (vertices + self.hulls) * sum(self.costs[layer] for layer in one.layers)
                cost += STREAMING_COST * len(one.rows) * self.k * total_width(one.layers)
        return cost


def pack(layers: Sequence[Layer], fit: Callable[[list[Layer]], bool]) -> list[list[Layer]]:
    """Group the layers from last to first, so that the deep ones, whose passes cost most, share them best."""
    groups: list[list[Layer]] = []
    for layer in reversed(layers):
        if groups and fit([*groups[-1], layer]):
            groups[-1].append(layer)
        else:
            groups.append([layer])
    return groups
