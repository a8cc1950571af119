"""Dividing layers, queries and references into passes that fit in a fixed amount of memory.

All activations live in one stretch of memory, the arena. A layer is resident if the activations of all
queries and references fit there together. A wider layer is streamed, a block of references at a time.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.manifold.activations import CHUNK_COST, width
from advgeom.manifold.buffers import Buffers
from advgeom.models.layers import Layer

BYTES_PER_QUERY = 500_000  # the default memory grows with the queries, which else need further passes
LEAST_DEFAULT_BYTES = 600_000_000  # holds a useful block of references at a wide layer
MOST_DEFAULT_BYTES = 2_000_000_000  # leaves room for the model and the data on a small computer
BLOCK = 2048  # references per block below which exact distances cost more than a further pass
STREAMED_SHARE = 5 / 6  # of the arena, for streamed activations; the search's codes take the rest
SEARCH_SPEEDUP = 30  # entries of the search's products that take as long as one multiplication of a model
CHEAP_BLOCK_VALUES = 1 << 27  # in a block of cheap layers; touching more memory is slower than more blocks
BLOCK_COST = 8 * CHUNK_COST  # the most multiplications in one block; a small block means a slower search


@dataclass(frozen=True, eq=False)
class Pass:
    """Some layers, the `rows` of the queries, and the blocks in which those meet the references."""

    layers: list[Layer]
    rows: Tensor
    blocks: list[range]

    @property
    def resident(self) -> bool:
        """Whether all references are in memory at once."""
        return len(self.blocks) == 1


def total_width(layers: Sequence[Layer]) -> int:
    """Return how many activations these layers have together for one input."""
    return sum(map(width, layers))


def allocate_arena(
    layers: Sequence[Layer], queries: int, references: int, k: int, dtype: torch.dtype, memory: int | None
) -> tuple[Tensor, int]:
    """Return the arena, and the number of values that `memory` allows, which is at least its length.

    If the system refuses that much, half is tried, down to what k neighbours at the widest layer need.
    """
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
        size = min(room, (queries + references) * total_width(layers))
        try:
            return Buffers().get("arena", size, dtype=dtype), room
        except MemoryError as error:
            if memory == needed:
                raise AdvgeomError(
                    f"Layer {widest.name!r} needs {needed / 1e9:.1f} GB. Lower k, or choose other layers."
                ) from error
            memory = max(needed, memory // 2)


@dataclass(frozen=True)
class Planner:
    """Plans the passes for this many queries and references, in an arena with `room` for that many values.

    `costs` gives the multiplications from one input to each layer.
    """

    queries: int
    references: int
    room: int
    costs: Mapping[Layer, int]

    def passes(self, layers: Sequence[Layer]) -> list[Pass]:
        """Return the passes, the widest first, so that workers finish together on short chunks."""
        passes = [one for group in self._group(layers) for one in self._divide(group)]
        return sorted(passes, key=lambda one: -width(one.layers[0]))

    def _group(self, layers: Sequence[Layer]) -> list[list[Layer]]:
        """Group the layers that share a pass. A layer that can be resident stays in a group that is."""
        resident: list[list[Layer]] = []
        streamed: list[list[Layer]] = []
        for layer in reversed(layers):  # full groups go to the deep layers, whose passes cost the most
            if self._fit([layer]):
                groups = resident
                joins = bool(groups) and not self._is_cheap(layer) and self._fit([layer, *groups[-1]])
            else:
                groups = streamed
                rows = self.queries + min(self.references, BLOCK)
                joins = (
                    bool(groups) and rows * total_width([layer, *groups[-1]]) <= STREAMED_SHARE * self.room
                )
            if joins:
                groups[-1].append(layer)
            else:
                groups.append([layer])
        return resident + streamed

    def _fit(self, layers: Sequence[Layer]) -> bool:
        """Say whether the layers can be resident together."""
        return (self.queries + self.references) * total_width(layers) <= self.room

    def _is_cheap(self, layer: Layer) -> bool:
        """Say whether a pass to this layer is so cheap beside its search that sharing gains nothing."""
        return SEARCH_SPEEDUP * self.costs[layer] < self.queries * width(layer)

    def _divide(self, group: list[Layer]) -> list[Pass]:
        """Split the queries into as few passes as possible, and each pass's references into even blocks."""
        n = self.references
        features = total_width(group)
        capacity = self.queries + n if self._fit(group) else int(STREAMED_SHARE * self.room) // features
        queries_per_pass = max(capacity - n, 2 * capacity // 3, capacity - BLOCK)
        largest_block = max(BLOCK, BLOCK_COST // max(self.costs[layer] for layer in group))
        if all(map(self._is_cheap, group)):
            largest_block = min(largest_block, max(BLOCK, CHEAP_BLOCK_VALUES // features))
        passes = []
        for rows in torch.arange(self.queries).chunk(math.ceil(self.queries / queries_per_pass)):
            free = capacity - len(rows)
            size = n if free >= n else math.ceil(n / math.ceil(n / min(free, largest_block)))
            blocks = [range(start, min(n, start + size)) for start in range(0, n, size)]
            passes.append(Pass(sorted(group, key=width, reverse=True), rows, blocks))
        return passes
