"""Finding every query's neighbours and hull at each layer, by the passes that `memory_plan` lays out.

In a resident pass, one chunk of work searches one layer and projects onto its hulls. In a streamed pass,
one chunk searches a random share of the references at all its layers. The shares' neighbours are then
merged, and the hulls' vertices are computed a second time for the projection.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.manifold.activations import Activations, Matrices, into, spread_sample, total_width, width
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.grouping import fitting_groups
from advgeom.manifold.hulls import project_indexed
from advgeom.manifold.memory_plan import Pass, pack, plan
from advgeom.manifold.neighbour_lists import VACANT, Lists, Search, require_finite
from advgeom.manifold.neighbour_search import new_search
from advgeom.models.layers import Layer
from advgeom.runtime.runner import Job

CHUNKS = 12  # of a streamed pass, so that workers can share it and a killed run loses little ...
MOST_BLOCKS = 16  # ... or more, if a chunk would have more blocks than this
LEAST_SHARE = 128  # references in a chunk, so that the inputs that its replay runs add little
HELD_SHARE = 1 / 32  # of the memory, on top of it, for narrow layers that then need not be computed again
UNSORTED_LISTS = 2  # the entries of chunks pile up to this many times k before they are sorted

SearchPart = tuple[int, Layer | range]  # a pass's number, with a layer if it is resident, or else a share
ProjectionPart = tuple[list[Layer], Tensor]  # some layers from last to first, and rows of the queries


class Queries(NamedTuple):
    """The inputs that are traced, the two classes of each, and which of them are projected onto hulls."""

    x: Tensor
    pairs: Tensor
    projected: Tensor


class Neighbourhoods(NamedTuple):
    """Each query's neighbours and hull at each layer. `measures.Neighbourhood` describes the fields."""

    nearest: Tensor  # (queries, layers, k)
    nearest_in_pair: Tensor  # (queries, layers, k)
    distances: Tensor  # (queries, layers)
    weights: Tensor  # (queries, layers, k)

    @staticmethod
    def empty(queries: int, layers: int, k: int, dtype: torch.dtype) -> "Neighbourhoods":
        """Return tensors to be filled in. The distances start as NaN."""
        indices = torch.empty(queries, layers, k, dtype=torch.int32)
        weights = torch.zeros(queries, layers, k, dtype=dtype)
        return Neighbourhoods(
            indices, indices.clone(), weights.new_full((queries, layers), math.nan), weights
        )


def find_neighbourhoods(
    activations: Activations, layers: list[Layer], queries: Queries, k: int, memory: int | None
) -> Neighbourhoods:
    """Search and project at every layer, with at most `memory` bytes of activations at a time."""
    arena, passes = plan(activations, layers, len(queries.x), int(queries.projected.sum()), k, memory)
    activations.use_cache()
    found = Neighbourhoods.empty(len(queries.x), len(layers), k, activations.dtype)
    work = _Work(activations, layers, queries, k, arena, found)
    streamed = [layer for layer in layers if any(one.block and layer in one.layers for one in passes)]
    activations.hold(streamed, int(HELD_SHARE * len(arena)))
    if unsettled := _SearchStage(work, passes, guessing=True).run():
        _SearchStage(work, unsettled, guessing=False).run()
    _project_again(work, streamed)
    return found


@dataclass(frozen=True)
class _Work:
    """What the search and the projection work on. They write their results into `found`."""

    activations: Activations
    layers: list[Layer]
    queries: Queries
    k: int
    arena: Tensor
    found: Neighbourhoods

    def matrices(self, rows: Mapping[Layer, int], start: int) -> Matrices:
        """Lay out a matrix with so many rows for each layer, in the arena from `start` on."""
        sizes = [count * width(layer) for layer, count in rows.items()]
        parts = self.arena[start : start + sum(sizes)].split(sizes)
        return {layer: part.view(-1, width(layer)) for layer, part in zip(rows, parts, strict=True)}

    def load_queries(self, layers: Sequence[Layer], rows: Tensor) -> Matrices:
        """Put the activations of these queries at the start of the arena."""
        points = self.matrices(dict.fromkeys(layers, len(rows)), 0)
        self.activations.compute(self.queries.x[rows], layers, into(points))
        return points

    def project(self, points: Tensor, table: Tensor, vertices: Tensor) -> list[Tensor]:
        """Return the distances and weights. Of a table on a GPU, only the vertices come to the CPU."""
        if not table.is_cpu:
            needed, vertices = vertices.unique(return_inverse=True)
            table = table[needed].cpu()
        return [values.to(points.dtype) for values in project_indexed(points.cpu(), table, vertices.long())]

    def replay(self, layers: Sequence[Layer], queries: Tensor, references: Tensor) -> Tensor:
        """Run the model on a few of a chunk's own queries and references, which are given by index."""
        take = self.activations.reference.take
        samples = self.queries.x[spread_sample(queries)], take(spread_sample(references.long()))
        return torch.cat([self.activations.replay(x, layers) for x in samples])


class _SearchStage:
    """Finds the neighbours at all layers of some passes, and the hulls at resident ones.

    With `guessing`, a streamed search saves time by `Search.guess`, which on rare occasions leaves it short.
    """

    loaded: Pass | None = None  # the pass that the next three belong to
    points: Matrices  # its queries' activations
    tables: Matrices  # its references' activations, if it is resident
    searches: dict[Layer, Search]  # its searches, if it is streamed

    def __init__(self, work: _Work, passes: list[Pass], guessing: bool) -> None:
        self.work = work
        self.passes = passes
        self.guessing = guessing
        self.reference = work.activations.reference
        self.order = torch.randperm(len(self.reference), generator=torch.Generator().manual_seed(0))
        self.buffers = Buffers()

    def run(self) -> list[Pass]:
        """Search, and return passes for the queries whose lists a guess has left short."""
        work = self.work
        parts: list[SearchPart] = [
            (number, piece) for number, one in enumerate(self.passes) for piece in self._pieces(one)
        ]
        job = Job(
            title="Searching the references",
            parts=parts,
            compute=self._search,
            key=lambda: (work.activations.key, self.passes, work.queries, work.k, self.guessing),
            replay=self._replay,
        )
        unsettled = []
        merged: dict[Layer, tuple[Lists, Tensor]] = {}
        for (number, piece), outcome in zip(parts, work.activations.runner.map(job), strict=True):
            one = self.passes[number]
            if isinstance(piece, Layer):
                column = work.layers.index(piece)
                work.found.nearest[:, column], work.found.nearest_in_pair[:, column] = outcome[0].unbind(1)
                at = work.queries.projected, column
                work.found.distances[at], work.found.weights[at] = outcome[1:]
                continue
            for layer, (squares, indices, limits) in zip(one.layers, outcome, strict=True):
                merged[layer] = self._merge(merged.get(layer), Lists(squares, indices), limits)
            if piece.stop == len(self.reference):
                short = [self._store(one, layer, *merged.pop(layer)) for layer in one.layers]
                rows = one.rows[torch.stack(short).any(0)]
                unsettled += [replace(one, rows=rows)] if len(rows) else []
        return unsettled

    def _pieces(self, one: Pass) -> Sequence[Layer | range]:
        """Divide a pass into the work of chunks. A share of the references is a range of `order`."""
        if one.block is None:
            return one.layers
        n = len(self.reference)
        step = one.block * min(MOST_BLOCKS, math.ceil(max(LEAST_SHARE, n / CHUNKS) / one.block))
        return [range(start, min(n, start + step)) for start in range(0, n, step)]

    def _search(self, part: SearchPart) -> list:
        """Return a resident layer's neighbours and hulls, or each layer's candidates within a share."""
        number, piece = part
        one = self.passes[number]
        if self.loaded is not one:
            self._load(one)
        if isinstance(piece, Layer):
            points, table, projected = self.points[piece], self.tables[piece], self.work.queries.projected
            search = self._new_search(one, piece)
            search.add(table, self.reference.labels)
            indices = search.finish().indices
            points = points if projected.all() else points[projected]
            return [indices, *self.work.project(points, table, indices[projected, 0])]
        assert one.block is not None
        share = self.order[piece.start : piece.stop]
        for block in share.split(one.block):
            rows = block.sort().values  # the order in which they are quickest to read
            for layer, table in self._load_references(one, rows).items():
                self.searches[layer].add(table, self.reference.labels[rows], rows)
                if self.guessing:
                    self.searches[layer].guess()
        candidates = (search.among(share) for search in self.searches.values())
        return [[*lists, limits] for lists, limits in candidates]

    def _replay(self, part: SearchPart, outcome: list) -> Tensor:
        number, piece = part
        one = self.passes[number]
        if isinstance(piece, Layer):
            return self.work.replay([piece], one.rows, outcome[0][:, 0, 0])
        return self.work.replay(one.layers, one.rows, self.order[piece.start : piece.stop])

    def _merge(
        self, before: tuple[Lists, Tensor] | None, lists: Lists, limits: Tensor
    ) -> tuple[Lists, Tensor]:
        """Add a share's candidates to those of earlier shares, whoever searched them."""
        if before is not None:
            lists, limits = Lists.joined([before[0], lists]), limits.minimum(before[1])
        if lists.indices.shape[2] > UNSORTED_LISTS * self.work.k:
            lists = lists.nearest(self.work.k)
        return lists, limits

    def _store(self, one: Pass, layer: Layer, lists: Lists, limits: Tensor) -> Tensor:
        """Store a layer's neighbours, and return the mask of the queries for which they are not certain."""
        work = self.work
        if lists.indices.shape[2] < work.k:
            return torch.ones(len(one.rows), dtype=torch.bool)
        squares, indices = require_finite(lists.nearest(work.k), f"Layer {layer.name!r}")
        at = one.rows, work.layers.index(layer)
        work.found.nearest[at], work.found.nearest_in_pair[at] = indices.unbind(1)
        short = (indices[..., -1] == VACANT) | (squares[..., -1] > limits)
        return short[:, 0] | (short[:, 1] & (work.queries.pairs[one.rows, 0] >= 0))

    def _load(self, one: Pass) -> None:
        """Put a pass's queries in the arena, and if it is resident, all the references too."""
        self.loaded = one
        self.searches = {}
        self.points = self.work.load_queries(one.layers, one.rows)
        if one.block is None:
            self.tables = self._load_references(one, torch.arange(len(self.reference)))
        else:  # A search goes on from block to block: the nearer its neighbours, the fewer need measuring.
            self.searches = {layer: self._new_search(one, layer) for layer in one.layers}

    def _load_references(self, one: Pass, rows: Tensor) -> Matrices:
        start = len(one.rows) * total_width(one.layers)
        tables = self.work.matrices(dict.fromkeys(one.layers, len(rows)), start)
        self.work.activations.compute_references(rows, one.layers, into(tables))
        return tables

    def _new_search(self, one: Pass, layer: Layer) -> Search:
        pairs = self.work.queries.pairs[one.rows]
        name = f"Layer {layer.name!r}"
        return new_search(self.points[layer], self.work.k, len(self.reference), self.buffers, pairs, name)


def _project_again(work: _Work, layers: list[Layer]) -> None:
    """Project onto the hulls at streamed layers, whose vertices are no longer in memory."""
    found = work.found

    def replay(part: ProjectionPart, outcome: list) -> Tensor:
        group, rows = part
        return work.replay(group, rows, found.nearest[rows, work.layers.index(group[0]), 0])

    parts = list(_projection_parts(work, layers))
    job = Job(
        title="Projecting on hulls",
        parts=parts,
        compute=lambda part: _project(work, *part),
        key=lambda: (work.activations.key, work.layers, work.queries.x, found.nearest),
        replay=replay,
    )
    for (group, rows), outcome in zip(parts, work.activations.runner.map(job), strict=True):
        for layer, hulls in zip(group, outcome, strict=True):
            at = rows, work.layers.index(layer)
            found.distances[at], found.weights[at] = hulls


def _projection_parts(work: _Work, layers: list[Layer]) -> Iterator[ProjectionPart]:
    """Join layers whose queries and vertices fit in the arena together, and divide the queries of others."""
    rows = work.queries.projected.nonzero()[:, 0]
    nearest = {layer: work.found.nearest[rows, work.layers.index(layer)] for layer in layers}
    sizes = {layer: (len(rows) + len(nearest[layer].unique())) * width(layer) for layer in layers}

    def fit(group: list[Layer]) -> bool:
        """A saved layer would only make the others run on its vertices too."""
        alike = len({layer in work.activations.saved for layer in group}) == 1
        return alike and sum(sizes[layer] for layer in group) <= len(work.arena)

    for group in pack(layers, fit):
        for some in fitting_groups(nearest[group[0]], len(work.arena) // width(group[0])):
            yield group, rows[some]


def _project(work: _Work, layers: list[Layer], rows: Tensor) -> list[list[Tensor]]:
    """Return each layer's distances and weights. A vertex runs once, up to the last layer that needs it."""
    nearest = {layer: work.found.nearest[rows, work.layers.index(layer)].long() for layer in layers}
    needed = {layer: indices.unique() for layer, indices in nearest.items()}
    points = work.load_queries(layers, rows)
    tables = work.matrices({layer: len(needed[layer]) for layer in layers}, len(rows) * total_width(layers))
    slots = {layer: torch.full((len(work.activations.reference),), -1) for layer in layers}
    for layer, vertices in needed.items():
        slots[layer][vertices] = torch.arange(len(vertices))

    def store(references: Tensor, layer: Layer, span: slice, values: Tensor) -> None:
        places = slots[layer][references[span]]
        wanted = (places >= 0).nonzero()[:, 0]
        values = values if len(wanted) == len(places) else values.index_select(0, wanted.to(values.device))
        tables[layer].index_copy_(0, places[wanted].to(work.arena.device), values.to(work.arena))

    done = torch.zeros(len(work.activations.reference), dtype=torch.bool)
    for depth, vertices in enumerate(needed.values()):
        new = vertices[~done[vertices]]
        work.activations.compute_references(new, layers[depth:], partial(store, new))
        done[new] = True
    return [work.project(points[layer], tables[layer], slots[layer][nearest[layer]]) for layer in layers]
