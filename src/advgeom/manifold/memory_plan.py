"""Dividing layers, queries and references into passes that fit in a fixed amount of memory.

All activations live in one stretch of memory, the arena. In a resident pass it holds all queries and
references together. In a streamed pass it holds the queries, and one block of references at a time. Many
layers can then share the pass, but the vertices of their hulls must be computed a second time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.manifold.activations import Activations, total_width, width
from advgeom.manifold.buffers import allocate
from advgeom.models.batches import out_of_memory
from advgeom.models.layers import Layer

LEAST_DEFAULT_BYTES = 300_000_000  # holds a useful block of references at a wide layer ...
BYTES_PER_QUERY = 250_000  # ... and grows with the queries, which else need further passes
MOST_DEFAULT_BYTES = 2_000_000_000  # leaves room for the model and the data on a small computer
WORTH_DOUBLING = 0.75  # the default memory is doubled if that leaves at most this share of the work
STREAMED_SHARE = 4 / 5  # of the memory, for streamed activations; the queries' codes take the rest
QUERIES_PER_REFERENCE = 4  # each block reads all queries again, so a useful one grows with them ...
USEFUL_BLOCK = 512  # ... up to this many references
BLOCK_VALUES = 1 << 27  # the most in a larger block, since touching more memory is slower than more blocks
VERTEX_SHARE = 1 / 4  # of a hull's vertices are its own; it shares the others with other hulls
PRODUCT_COST = 1 / 4  # of one multiplication in the search's products, beside one of the model's
STREAMING_COST = 60  # multiplications that streaming adds for each feature of each neighbour


@dataclass(frozen=True, eq=False)
class Pass:
    """Some layers, the `rows` of the queries, and how many references meet them at a time, if not all."""

    layers: list[Layer]
    rows: Tensor
    block: int | None


def plan(
    activations: Activations, layers: Sequence[Layer], queries: int, hulls: int, k: int, memory: int | None
) -> tuple[Tensor, list[Pass]]:
    """Allocate the arena within `memory` bytes, and plan the passes in it.

    If the device refuses that much, half is tried, down to what k neighbours at the widest layer need.
    """
    itemsize = activations.dtype.itemsize
    widest = max(layers, key=width)
    needed = 3 * (k + 1) * width(widest) * itemsize
    if memory is not None and memory < needed:
        raise AdvgeomError(
            f"{k} neighbours at layer {widest.name!r}, of {width(widest)} features, need "
            f"memory={needed} bytes, not {memory}. Pass that, a lower k, or other layers."
        )
    usual = max(needed, min(LEAST_DEFAULT_BYTES + BYTES_PER_QUERY * queries, MOST_DEFAULT_BYTES))
    planner = Planner(
        room=(memory or usual) // itemsize,
        queries=queries,
        hulls=hulls,
        references=len(activations.reference),
        k=k,
        batch_size=activations.classifier.batch_size,
        costs=activations.costs,
    )
    planner = planner if memory else planner.grown(layers, MOST_DEFAULT_BYTES // itemsize)
    while True:
        size = min(planner.room, (queries + planner.references) * total_width(layers))
        try:
            return allocate(size, activations.dtype, activations.device), planner.passes(layers)
        except (MemoryError, RuntimeError) as error:
            if not out_of_memory(error):
                raise
            if planner.room * itemsize <= needed:
                raise AdvgeomError(
                    f"Layer {widest.name!r} needs {needed / 1e9:.1f} GB. Lower k, or choose other layers."
                ) from error
            planner = replace(planner, room=max(needed // itemsize, planner.room // 2))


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

    def grown(self, layers: Sequence[Layer], most: int) -> "Planner":
        """Double the room, up to `most` values, for as long as that saves much work."""
        larger = replace(self, room=max(self.room, min(2 * self.room, most)))
        work, less = (planner._cost(planner.passes(layers)) for planner in (self, larger))
        return larger.grown(layers, most) if less <= WORTH_DOUBLING * work else self

    def _can_reside(self, layers: Sequence[Layer]) -> bool:
        return (self.queries + self.references) * total_width(layers) <= self.room

    def _capacity(self, layers: Sequence[Layer]) -> int:
        """Return how many queries and references together a streamed pass holds."""
        return int(STREAMED_SHARE * self.room) // total_width(layers)

    def _streamed(self, layers: Sequence[Layer]) -> list[Pass]:
        """Return as few streamed passes as possible. Only a single layer ever has its queries divided."""
        wanted = min(USEFUL_BLOCK, self.queries // QUERIES_PER_REFERENCE)
        useful = min(self.references, max(self.batch_size, wanted))
        passes = []
        for group in pack(layers, lambda group: self._capacity(group) >= self.queries + useful):
            capacity = self._capacity(group)
            most_queries = max(capacity - useful, 2 * capacity // 3)
            largest = min(self.references, max(useful, BLOCK_VALUES // total_width(group)))
            for rows in torch.arange(self.queries).chunk(math.ceil(self.queries / most_queries)):
                block = min(capacity - len(rows), largest)
                passes.append(Pass(group, rows, block // self.batch_size * self.batch_size or block))
        return passes

    def _cost(self, passes: Sequence[Pass]) -> float:
        """Estimate a plan's work, in multiplications of the model."""
        cost = 0.0
        for one in passes:
            features = total_width(one.layers)
            cost += (len(one.rows) + self.references) * self.costs[one.layers[0]]
            cost += PRODUCT_COST * len(one.rows) * self.references * features
            if one.block is not None:
                cost += STREAMING_COST * len(one.rows) * self.k * features + self._projection_cost(one)
        return cost

    def _projection_cost(self, one: Pass) -> float:
        """Estimate the work of computing a streamed pass's hull vertices, and their queries, once more."""
        hulls = self.hulls * len(one.rows) / self.queries
        rows = hulls + min(self.references / 2, VERTEX_SHARE * hulls * self.k)
        groups = pack(one.layers[::-1], lambda group: rows * total_width(group) <= self.room)
        return rows * sum(self.costs[group[0]] for group in groups)


def pack(layers: Sequence[Layer], fit: Callable[[list[Layer]], bool]) -> list[list[Layer]]:
    """Group the layers from last to first, so that the deep ones, whose passes cost most, share them best."""
    groups: list[list[Layer]] = []
    for layer in reversed(layers):
        if groups and fit([*groups[-1], layer]):
            groups[-1].append(layer)
        else:
            groups.append([layer])
    return groups
