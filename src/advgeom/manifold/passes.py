"""Neighbours and hulls at every layer, in few passes over the references and a fixed amount of memory.

Layers whose activations fit in memory are searched and projected on at once, a layer to a chunk of work.
Wider ones are searched a block of references to a chunk, several layers to a pass. The blocks' neighbours
are merged, and the hulls' vertices are computed again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.manifold.activations import CHUNK_COST, Activations, width
from advgeom.manifold.grouping import overlapping_groups
from advgeom.manifold.hulls import project_indexed
from advgeom.manifold.scratch import Scratch
from advgeom.manifold.search import Search
from advgeom.models.layers import Layer

BLOCK = 2048  # references per block below which exact distances cost more than a further pass
STREAMED = 5 / 6  # the share of the arena for streamed activations; the search's codes take the rest
CHEAP = 30  # entries of the search's products that take as long as one multiplication of a small model
CHEAP_BLOCK = 1 << 27  # values
PROJECTED = 1 << 23  # the features of the queries that one chunk projects


@dataclass(frozen=True, eq=False)
class Pass:
    """Some queries and layers, and the blocks in which they meet the references."""

    layers: list[Layer]
    rows: Tensor
    blocks: list[range]


class Passes:
    """Every query's neighbourhood at each layer, from the one stretch of memory that holds activations."""

    def __init__(
        self, activations: Activations, layers: list[Layer], queries: Tensor, pairs: Tensor, k: int
    ) -> None:
        self.activations, self.labels, self.layers = activations, activations.reference.labels, layers
        self.queries, self.pairs, self.k, self.n = queries, pairs, k, len(self.labels)
        shape, dtype = (len(queries), len(layers)), activations.dtype
        self.nearest = torch.empty(*shape, k, dtype=torch.int32)  # references of any class
        self.nearest_in_pair = torch.empty_like(self.nearest)  # of the query's two classes, if it has two
        self.weights = torch.empty(*shape, k, dtype=dtype)  # of the projection onto the hull of `nearest`
        self.distances = torch.empty(shape, dtype=dtype)  # to that hull
        self.present: Pass | Layer | None = None  # what the arena holds

    def run(self, memory: int | None) -> None:
        self._allocate(memory)
        self.activations.keep(self.room)
        self.passes = [one for group in self._groups() for one in self._plan(group)]
        self.passes.sort(key=lambda one: -width(one.layers[0]))  # workers end together on short chunks
        self._find_neighbours()
        self._project_streamed()

    def _allocate(self, memory: int | None) -> None:
        """Settle how many numbers the arena may hold. Half is tried if the system refuses that much."""
        widest, dtype, m = max(self.layers, key=width), self.activations.dtype, len(self.queries)
        needed = 3 * (self.k + 1) * width(widest) * dtype.itemsize
        if memory is not None and memory < needed:
            raise AdvgeomError(
                f"{self.k} neighbours at layer {widest.name!r}, of {width(widest)} features, need "
                f"memory={needed} bytes, not {memory}. Pass that, a lower k, or other layers."
            )
        memory = memory or max(needed, min(max(600_000_000, 500_000 * m), 2_000_000_000))
        self.room = memory // dtype.itemsize
        try:
            size = min(self.room, (m + self.n) * sum(map(width, self.layers)))
            self.arena = Scratch()("arena", size, dtype=dtype)
        except MemoryError as error:
            if memory == needed:
                raise AdvgeomError(
                    f"Layer {widest.name!r} needs {needed / 1e9:.1f} GB. Lower k, or choose other layers."
                ) from error
            self._allocate(max(needed, memory // 2))

    def _groups(self) -> list[list[Layer]]:
        """Layers that share a pass. A layer that fits in memory stays in a group that does."""
        m = len(self.queries)
        groups: dict[bool, list[list[Layer]]] = {True: [], False: []}
        for layer in reversed(self.layers):  # full groups go to the deep layers, whose passes cost the most
            fits = (m + self.n) * width(layer) <= self.room
            similar, rows = groups[fits], m + (self.n if fits else min(self.n, BLOCK))
            room = self.room if fits else STREAMED * self.room
            alone = fits and self._cheap(layer)
            if similar and not alone and rows * sum(map(width, [layer, *similar[-1]])) <= room:
                similar[-1].append(layer)
            else:
                similar.append([layer])
        return groups[True] + groups[False]

    def _cheap(self, layer: Layer) -> bool:
        """Whether a pass to this layer costs little beside its search: less than the memory to share one."""
        return CHEAP * self.activations.costs[layer] < len(self.queries) * width(layer)

    def _plan(self, group: list[Layer]) -> list[Pass]:
        m, n, features = len(self.queries), self.n, sum(map(width, group))
        capacity = m + n if (m + n) * features <= self.room else int(STREAMED * self.room) // features
        at_once = max(capacity - n, 2 * capacity // 3, capacity - BLOCK)
        affordable = max(BLOCK, 8 * CHUNK_COST // max(self.activations.costs[layer] for layer in group))
        if all(map(self._cheap, group)):  # touching fresh memory takes longer than further blocks do
            affordable = min(affordable, max(BLOCK, CHEAP_BLOCK // features))
        passes = []
        for rows in torch.arange(m).chunk(math.ceil(m / at_once)):
            size = capacity - len(rows)
            size = n if size >= n else math.ceil(n / math.ceil(n / min(size, affordable)))
            blocks = [range(start, min(n, start + size)) for start in range(0, n, size)]
            passes.append(Pass(sorted(group, key=width, reverse=True), rows, blocks))
        return passes

    def _find_neighbours(self) -> None:
        """A part is a pass with one of its blocks, or if it has only one, with one of its layers."""
        parts = [
            (number, piece)
            for number, one in enumerate(self.passes)
            for piece in (one.layers if len(one.blocks) == 1 else one.blocks)
        ]
        job = self.passes, self.queries, self.pairs, self.k
        found = self.activations.chunks(self._search, parts, job, title="Searching the references")
        for (number, piece), outcome in zip(parts, found, strict=True):
            one = self.passes[number]
            if isinstance(piece, Layer):
                at = one.rows, self.layers.index(piece)
                self.nearest[at], self.nearest_in_pair[at], self.distances[at], self.weights[at] = outcome
                continue
            if piece.start == 0:
                merged = {
                    k: self._begin(one, k, torch.empty(len(one.rows), 0), Scratch()) for k in one.layers
                }
            for layer, entries in zip(one.layers, outcome, strict=True):
                merged[layer].merge(*entries)
                if piece.stop == self.n:
                    at = one.rows, self.layers.index(layer)
                    self.nearest[at], self.nearest_in_pair[at] = merged.pop(layer).finish()[1].int().unbind(1)

    def _search(self, part: tuple[int, Layer | range]) -> list:
        one, piece = self.passes[part[0]], part[1]
        if self.present is not one:
            self._open(one)
        if isinstance(piece, Layer):
            search = self._begin(one, piece, self.points[piece], self.scratch)
            search.add(self.tables[piece], self.labels)
            nearest, in_pair = search.finish()[1].unbind(1)
            return [
                nearest.int(),
                in_pair.int(),
                *self._project(self.points[piece], self.tables[piece], nearest),
            ]
        for layer, table in self._load(one, piece).items():
            self.searches[layer].add(table, self.labels[piece.start : piece.stop], piece.start)
        return [self.searches[layer].entries(piece) for layer in one.layers]

    def _open(self, one: Pass) -> None:
        """Put the pass's queries in the arena, and all the references if they fit."""
        self.present, self.points = one, self._carve(one.layers, len(one.rows))
        self.activations.fill(self.queries.__getitem__, one.rows, self.points)
        used = (len(one.rows) + len(one.blocks[0])) * sum(map(width, one.layers))
        self.scratch = Scratch(codes=self.arena[used:])
        if len(one.blocks) == 1:
            self.searches, self.tables = {}, self._load(one, one.blocks[0])
        else:  # the lists go on from block to block: the nearer their entries, the fewer need measuring
            self.searches = {k: self._begin(one, k, self.points[k], self.scratch) for k in one.layers}

    def _begin(self, one: Pass, layer: Layer, points: Tensor, scratch: Scratch) -> Search:
        return Search(points, self.k, scratch, self.pairs[one.rows], name=f"Layer {layer.name!r}")

    def _load(self, one: Pass, block: range) -> dict[Layer, Tensor]:
        tables = self._carve(one.layers, len(block), len(one.rows) * sum(map(width, one.layers)))
        self.activations.references(torch.arange(block.start, block.stop), tables)
        return tables

    def _carve(self, layers: Sequence[Layer], rows: int, start: int = 0) -> dict[Layer, Tensor]:
        """A matrix of `rows` activations for each layer, in the arena from `start` on."""
        sizes = [rows * width(layer) for layer in layers]
        parts = self.arena[start : start + sum(sizes)].split(sizes)
        return {layer: part.view(rows, -1) for layer, part in zip(layers, parts, strict=True)}

    def _project(self, points: Tensor, table: Tensor, vertices: Tensor) -> list[Tensor]:
        return [values.to(self.activations.dtype) for values in project_indexed(points, table, vertices)]

    def _project_streamed(self) -> None:
        """A part is a layer, a group of queries whose vertices fit in memory together, and some of those."""
        self.searches, self.scratch, parts = {}, Scratch(), []
        for one in self.passes:
            for layer in one.layers if len(one.blocks) > 1 else ():
                column, capacity = self.layers.index(layer), len(self.arena) // width(layer)
                for group in overlapping_groups(self.nearest[one.rows, column].long(), capacity):
                    pieces = group.chunk(math.ceil(len(group) * width(layer) / PROJECTED))
                    parts += [(column, one.rows[group], one.rows[piece]) for piece in pieces]
        job = self.layers, self.queries, self.nearest
        found = self.activations.chunks(self._project_again, parts, job, title="Projecting on hulls")
        for (column, _, rows), outcome in zip(parts, found, strict=True):
            self.distances[rows, column], self.weights[rows, column] = outcome

    def _project_again(self, part: tuple[int, Tensor, Tensor]) -> list[Tensor]:
        """Computes only the vertices that earlier parts did not leave behind in the arena."""
        column, group, rows = part
        layer, nearest = self.layers[column], self.nearest[rows, column].long()
        capacity = len(self.arena) // width(layer)
        if self.present is not layer:  # `tenant` is the reference in each row of the pool; n for none
            self.present, self.tenant = layer, torch.full((capacity,), self.n)
        pool = self._carve([layer], capacity)[layer]
        points, table = pool[: len(rows)], pool[len(group) :]
        self.activations.fill(self.queries.__getitem__, rows, {layer: points})
        self.tenant[: len(group)] = self.n
        tenants, needed = self.tenant[len(group) :], nearest.unique()
        missing = needed[~torch.isin(needed, tenants)]
        idle = ~torch.isin(tenants, self.nearest[group, column].unique())
        free = idle.nonzero()[: len(missing), 0]
        self.activations.references(missing, {layer: table}, free)
        tenants[free] = missing
        held, slots = tenants.sort()
        return self._project(points, table, slots[torch.searchsorted(held, nearest)])
