"""Neighbours and hulls at every layer, in few passes over the references and a fixed amount of memory.

Layers whose activations fit in memory are searched and projected on at once. Wider ones are
searched block by block, several layers to a pass, and their hulls' vertices are computed again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.layers import Layer
from advgeom.manifold.activations import Activations, width
from advgeom.manifold.grouping import overlapping_groups
from advgeom.manifold.hulls import project_indexed
from advgeom.manifold.reference import Reference
from advgeom.manifold.scratch import Scratch
from advgeom.manifold.search import Search

BLOCK = 2048  # references per block below which exact distances cost more than a further pass
STREAMED = 5 / 6  # the share of the arena for streamed activations; the search's codes take the rest


@dataclass(frozen=True)
class Neighbourhood:
    """What some queries have around them at one layer."""

    layer: Layer
    rows: Tensor  # (m,) which queries
    nearest: Tensor  # (m, k) references of any class
    nearest_in_pair: Tensor  # (m, k) references of the query's two classes; meaningless without a pair
    weights: Tensor  # (m, k) of the projection onto the hull of `nearest`
    distances: Tensor  # (m,) to that hull


class Passes:
    """The queries, the references, and the one stretch of memory that holds activations."""

    def __init__(
        self,
        activations: Activations,
        reference: Reference,
        queries: Tensor,
        pairs: Tensor,
        k: int,
        memory: int | None,
    ) -> None:
        self.activations, self.reference = activations, reference
        self.queries, self.pairs, self.k = queries, pairs, k
        self.n, self.memory = len(reference.labels), memory

    def run(self, layers: Sequence[Layer], advance: Callable[[float], None]) -> Iterator[Neighbourhood]:
        """Every query's neighbourhood at each layer. `advance` receives shares of the work done."""
        self.room = self._room(max(layers, key=width))
        m, total = len(self.queries), sum(map(width, layers))
        self.arena = Scratch()("arena", min(self.room, (m + self.n) * total), dtype=self.activations.dtype)
        for group in self._groups(layers):
            features = sum(map(width, group))
            fits = (m + self.n) * features <= self.room
            capacity = m + self.n if fits else int(STREAMED * self.room) // features
            at_once = max(capacity - self.n, 2 * capacity // 3, capacity - BLOCK)
            for rows in torch.arange(m).chunk(math.ceil(m / at_once)):
                yield from self._pass(group, rows, capacity - len(rows), advance, len(rows) / (m * total))

    def _room(self, widest: Layer) -> int:
        """How many numbers the arena may hold."""
        itemsize = self.activations.dtype.itemsize
        needed = 3 * (self.k + 1) * width(widest) * itemsize
        if self.memory is None:
            return max(needed, min(max(600_000_000, 500_000 * len(self.queries)), 2_000_000_000)) // itemsize
        if self.memory < needed:
            raise AdvgeomError(
                f"{self.k} neighbours at layer {widest.name!r}, of {width(widest)} features, need "
                f"memory={needed} bytes, not {self.memory}. Pass that, a lower k, or other layers."
            )
        return self.memory // itemsize

    def _groups(self, layers: Sequence[Layer]) -> list[list[Layer]]:
        """Layers that share a pass. A layer that fits in memory stays in a group that does."""
        m = len(self.queries)
        groups: dict[bool, list[list[Layer]]] = {True: [], False: []}
        for layer in reversed(layers):  # full groups go to the deep layers, whose passes cost the most
            fits = (m + self.n) * width(layer) <= self.room
            similar, rows = groups[fits], m + (self.n if fits else min(self.n, BLOCK))
            room = self.room if fits else STREAMED * self.room
            if similar and rows * sum(map(width, [layer, *similar[-1]])) <= room:
                similar[-1].append(layer)
            else:
                similar.append([layer])
        return groups[True] + groups[False]

    def _carve(self, layers: Sequence[Layer], rows: int, start: int = 0) -> dict[Layer, Tensor]:
        """A matrix of `rows` activations for each layer, in the arena from `start` on."""
        sizes = [rows * width(layer) for layer in layers]
        parts = self.arena[start : start + sum(sizes)].split(sizes)
        return {layer: part.view(rows, -1) for layer, part in zip(layers, parts, strict=True)}

    def _pass(
        self, layers: Sequence[Layer], rows: Tensor, block: int, advance: Callable[[float], None], work: float
    ) -> Iterator[Neighbourhood]:
        """One pass, `block` references at a time. `work` is one feature's share of all the work."""
        features = sum(map(width, layers))
        points = self._carve(layers, len(rows))
        self.activations.fill(self.queries.__getitem__, rows, points)
        spans = torch.arange(self.n).chunk(math.ceil(self.n / block))
        scratch = Scratch(codes=self.arena[(len(rows) + len(spans[0])) * features :])
        searches = {
            layer: Search(points[layer], self.k, scratch, self.pairs[rows], name=f"Layer {layer.name!r}")
            for layer in layers
        }
        for span in spans:
            blocks = self._carve(layers, len(span), len(rows) * features)
            self.activations.fill(self.reference.take, span, blocks)
            for layer in layers:
                searches[layer].add(blocks[layer], self.reference.labels[span])
                advance(0.6 * work * width(layer) * len(span) / self.n)
        for layer in layers:
            nearest, in_pair = searches.pop(layer).finish()[1].unbind(1)
            if len(spans) == 1:
                distances, weights = project_indexed(points[layer], blocks[layer], nearest)
            else:
                distances, weights = self._project_again(layer, rows, nearest)
            advance(0.4 * work * width(layer))
            yield Neighbourhood(layer, rows, nearest, in_pair, weights, distances)

    def _project_again(self, layer: Layer, rows: Tensor, nearest: Tensor) -> tuple[Tensor, Tensor]:
        """Project group by group, computing only the vertices that the last group did not leave behind."""
        distances = torch.empty(len(rows), dtype=torch.float64)
        weights = torch.empty(nearest.shape, dtype=torch.float64)
        capacity = len(self.arena) // width(layer)
        pool = self._carve([layer], capacity)[layer]
        tenant = torch.full((capacity,), self.n)  # the reference in each row of the pool; n for none
        for group in overlapping_groups(nearest, capacity):
            points, table = pool[: len(group)], pool[len(group) :]
            self.activations.fill(self.queries.__getitem__, rows[group], {layer: points})
            tenant[: len(group)] = self.n
            tenants, needed = tenant[len(group) :], nearest[group].unique()
            missing = needed[~torch.isin(needed, tenants)]
            free = (~torch.isin(tenants, needed)).nonzero()[:, 0].flip(0)[: len(missing)].flip(0)
            self.activations.fill(self.reference.take, missing, {layer: table}, free)
            tenants[free] = missing
            slots = torch.empty(self.n + 1, dtype=torch.int64).index_put_(
                (tenants,), torch.arange(len(table))
            )
            distances[group], weights[group] = project_indexed(points, table, slots[nearest[group]])
        return distances, weights
