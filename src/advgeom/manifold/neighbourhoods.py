"""Finding every query's neighbours and hull at each layer, by the passes that `memory_plan` lays out.

In a resident pass, one chunk of work searches one layer and projects onto its hulls. In a streamed pass,
one chunk searches one block of references at all its layers. The blocks' neighbours are then merged, and
the hulls' vertices are computed a second time for the projection.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.manifold.activations import Activations, Matrices, spread_sample, width
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.grouping import overlapping_groups
from advgeom.manifold.hulls import project_indexed
from advgeom.manifold.memory_plan import Pass, Planner, allocate_arena, total_width
from advgeom.manifold.neighbour_search import Search
from advgeom.models.layers import Layer
from advgeom.runtime.runner import Job

PROJECTED_VALUES = 1 << 23  # the queries' activations that one chunk projects, which keeps chunks short

SearchPart = tuple[int, Layer | range]  # a pass's number, with a layer if it is resident, or else a block
ProjectionPart = tuple[int, Tensor, Tensor]  # a layer's column, a group of queries, and some of its rows


class Neighbourhoods(NamedTuple):
    """Each query's neighbours and hull at each layer. `measures.Neighbourhood` describes the fields."""

    nearest: Tensor  # (queries, layers, k)
    nearest_in_pair: Tensor  # (queries, layers, k)
    distances: Tensor  # (queries, layers)
    weights: Tensor  # (queries, layers, k)

    @staticmethod
    def empty(queries: int, layers: int, k: int, dtype: torch.dtype) -> "Neighbourhoods":
        """Return uninitialised tensors to be filled in."""
        indices = torch.empty(queries, layers, k, dtype=torch.int32)
        weights = torch.empty(queries, layers, k, dtype=dtype)
        return Neighbourhoods(indices, torch.empty_like(indices), weights.new_empty(queries, layers), weights)


def find_neighbourhoods(
    activations: Activations, layers: list[Layer], queries: Tensor, pairs: Tensor, k: int, memory: int | None
) -> Neighbourhoods:
    """Search and project at every layer, with at most `memory` bytes of activations at a time."""
    n = len(activations.reference)
    arena, room = allocate_arena(layers, len(queries), n, k, activations.dtype, memory)
    activations.cache_costly_layers(room)
    passes = Planner(len(queries), n, room, activations.costs).passes(layers)
    found = Neighbourhoods.empty(len(queries), len(layers), k, activations.dtype)
    _SearchStage(activations, layers, queries, arena, found).run(passes, pairs)
    _ProjectionStage(activations, layers, queries, arena, found).run(passes)
    return found


class _Stage:
    """What both stages work on. They write their results into `found`."""

    def __init__(
        self,
        activations: Activations,
        layers: list[Layer],
        queries: Tensor,
        arena: Tensor,
        found: Neighbourhoods,
    ) -> None:
        self.activations = activations
        self.reference = activations.reference
        self.layers = layers
        self.queries = queries
        self.arena = arena
        self.found = found
        self.k = found.nearest.shape[2]

    def _matrices(self, layers: Sequence[Layer], rows: int, start: int = 0) -> Matrices:
        """Lay out a matrix of `rows` activations for each layer, in the arena from `start` on."""
        sizes = [rows * width(layer) for layer in layers]
        parts = self.arena[start : start + sum(sizes)].split(sizes)
        return {layer: part.view(rows, -1) for layer, part in zip(layers, parts, strict=True)}

    def _project(self, points: Tensor, table: Tensor, vertices: Tensor) -> list[Tensor]:
        return [values.to(self.activations.dtype) for values in project_indexed(points, table, vertices)]

    def _replay(self, layers: Sequence[Layer], queries: Tensor, references: Tensor) -> Tensor:
        """Run the model on a few of a chunk's own queries and references, which are given by index."""
        samples = self.queries[spread_sample(queries)], self.reference.take(spread_sample(references))
        return torch.cat([self.activations.replay(x, layers) for x in samples])


class _SearchStage(_Stage):
    """Finds the neighbours at all layers, and the hulls at resident ones."""

    passes: list[Pass]
    pairs: Tensor
    loaded: Pass | None = None  # the pass that the next four belong to
    points: Matrices  # its queries' activations
    tables: Matrices  # its references' activations, if it is resident
    searches: dict[Layer, Search]  # its searches, if it is streamed
    buffers: Buffers
    merged: dict[Layer, Search]  # the best candidates of all blocks so far, whoever searched them

    def run(self, passes: list[Pass], pairs: Tensor) -> None:
        self.passes = passes
        self.pairs = pairs
        self.merged = {}
        parts: list[SearchPart] = [
            (number, piece)
            for number, one in enumerate(passes)
            for piece in (one.layers if one.resident else one.blocks)
        ]
        job = Job(
            title="Searching the references",
            parts=parts,
            compute=self._search,
            key=lambda: (self.activations.key, passes, self.queries, pairs, self.k),
            replay=self._replay_search,
        )
        for (number, piece), outcome in zip(parts, self.activations.runner.map(job), strict=True):
            if isinstance(piece, Layer):
                for table, values in zip(self.found, outcome, strict=True):
                    table[passes[number].rows, self.layers.index(piece)] = values
            else:
                self._merge(passes[number], piece, outcome)

    def _search(self, part: SearchPart) -> list:
        """Return a resident layer's fields of `Neighbourhoods`, or for a block each layer's candidates."""
        number, piece = part
        one = self.passes[number]
        if self.loaded is not one:
            self._load_queries(one)
        if isinstance(piece, Layer):
            search = self._new_search(one, piece, self.points[piece], self.buffers)
            search.add(self.tables[piece], self.reference.labels)
            nearest, in_pair = search.finish().indices.unbind(1)
            hulls = self._project(self.points[piece], self.tables[piece], nearest)
            return [nearest.int(), in_pair.int(), *hulls]
        for layer, table in self._load_references(one, piece).items():
            self.searches[layer].add(table, self.reference.labels[piece.start : piece.stop], piece.start)
        return [self.searches[layer].entries(piece) for layer in one.layers]

    def _replay_search(self, part: SearchPart, outcome: list) -> Tensor:
        number, piece = part
        one = self.passes[number]
        if isinstance(piece, Layer):
            return self._replay([piece], one.rows, outcome[0][:, 0].long())
        return self._replay(one.layers, one.rows, torch.arange(piece.start, piece.stop))

    def _merge(self, one: Pass, block: range, candidates: list) -> None:
        """Merge a block's candidates with those of earlier blocks, and store the result after the last."""
        for layer, entries in zip(one.layers, candidates, strict=True):
            if block.start == 0:
                self.merged[layer] = self._new_search(one, layer, torch.empty(len(one.rows), 0), Buffers())
            self.merged[layer].merge(*entries)
            if block.stop == len(self.reference):
                at = one.rows, self.layers.index(layer)
                indices = self.merged.pop(layer).finish().indices.int()
                self.found.nearest[at], self.found.nearest_in_pair[at] = indices.unbind(1)

    def _load_queries(self, one: Pass) -> None:
        """Put a pass's queries in the arena, and if it is resident, all the references too."""
        self.loaded = one
        self.points = self._matrices(one.layers, len(one.rows))
        self.activations.fill(self.queries.__getitem__, one.rows, self.points)
        used = (len(one.rows) + len(one.blocks[0])) * total_width(one.layers)
        self.buffers = Buffers(codes=self.arena[used:])
        self.searches = {}
        if one.resident:
            self.tables = self._load_references(one, one.blocks[0])
            return
        # A search goes on from block to block: the nearer its neighbours so far, the fewer need measuring.
        for layer in one.layers:
            self.searches[layer] = self._new_search(one, layer, self.points[layer], self.buffers)

    def _load_references(self, one: Pass, block: range) -> Matrices:
        tables = self._matrices(one.layers, len(block), start=len(one.rows) * total_width(one.layers))
        self.activations.fill_references(torch.arange(block.start, block.stop), tables)
        return tables

    def _new_search(self, one: Pass, layer: Layer, points: Tensor, buffers: Buffers) -> Search:
        return Search(points, self.k, buffers, self.pairs[one.rows], name=f"Layer {layer.name!r}")


class _ProjectionStage(_Stage):
    """Projects onto the hulls at streamed layers, for groups of queries whose vertices fit together."""

    loaded: Layer | None = None  # the layer whose activations are in the arena
    contents: Tensor  # the reference in each row of the arena

    def run(self, passes: list[Pass]) -> None:
        parts = [part for one in passes if not one.resident for part in self._parts(one)]
        job = Job(
            title="Projecting on hulls",
            parts=parts,
            compute=self._project_rows,
            key=lambda: (self.activations.key, self.layers, self.queries, self.found.nearest),
            replay=self._replay_projection,
        )
        for (column, _, rows), outcome in zip(parts, self.activations.runner.map(job), strict=True):
            self.found.distances[rows, column], self.found.weights[rows, column] = outcome

    def _parts(self, one: Pass) -> list[ProjectionPart]:
        parts = []
        for layer in one.layers:
            column = self.layers.index(layer)
            nearest = self.found.nearest[one.rows, column].long()
            for group in overlapping_groups(nearest, len(self.arena) // width(layer)):
                pieces = group.chunk(math.ceil(len(group) * width(layer) / PROJECTED_VALUES))
                parts += [(column, one.rows[group], one.rows[piece]) for piece in pieces]
        return parts

    def _project_rows(self, part: ProjectionPart) -> list[Tensor]:
        """Return distances and weights, computing only the vertices that earlier parts did not leave."""
        column, group, rows = part
        layer = self.layers[column]
        capacity = len(self.arena) // width(layer)
        nothing = len(self.reference)
        if self.loaded is not layer:
            self.loaded = layer
            self.contents = torch.full((capacity,), nothing)

        # The arena's first rows are reserved for the group's queries, and the others hold vertices.
        matrix = self._matrices([layer], capacity)[layer]
        points = matrix[: len(rows)]
        table = matrix[len(group) :]
        self.activations.fill(self.queries.__getitem__, rows, {layer: points})
        self.contents[: len(group)] = nothing
        contents = self.contents[len(group) :]

        nearest = self.found.nearest[rows, column].long()
        needed = nearest.unique()
        missing = needed[~torch.isin(needed, contents)]
        unneeded = ~torch.isin(contents, self.found.nearest[group, column].unique())
        free = unneeded.nonzero()[: len(missing), 0]
        self.activations.fill_references(missing, {layer: table}, free)
        contents[free] = missing
        held, slots = contents.sort()
        return self._project(points, table, slots[torch.searchsorted(held, nearest)])

    def _replay_projection(self, part: ProjectionPart, outcome: list[Tensor]) -> Tensor:
        column, _, rows = part
        return self._replay([self.layers[column]], rows, self.found.nearest[rows, column, 0].long())
