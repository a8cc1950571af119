"""Exact nearest neighbours among references that arrive in blocks."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.kernels import over_rows
from advgeom.core.validation import as_inputs, as_tensor, require_count
from advgeom.manifold.scan import merge, scan, unheap
from advgeom.manifold.scratch import Scratch
from advgeom.manifold.sketch import Sketch, sketches
from advgeom.models.precision import full_precision

CODE_BYTES = 90 << 20  # the references' codes that exist at one time
TILE_BYTES = 24 << 20  # the queries' codes and bounds that exist at one time
CACHE_BYTES = 8 << 20  # the references that all queries measure before any goes on to the next ones
QUEUE = 1 << 20  # candidates that wait for that
PRODUCTS_PER_DISTANCE = 14, 60  # the products of two codes, fine or coarse, that cost one exact distance


def neighbours(queries: Any, reference: Any, k: int) -> tuple[Tensor, Tensor]:
    """The Euclidean distances and indices, each (n, k), of every query's k nearest references, nearest first.

    Exact: the result is that of comparing all distances in double precision, and of equally
    distant references the one with the lower index comes first. Inputs of shape (n, ...) are flattened.
    """
    queries, reference = as_inputs(queries, "queries"), as_points(reference, "reference")
    require_count("k", k)
    if queries.shape[1:] != reference.shape[1:]:
        raise AdvgeomError(
            f"A query has shape {tuple(queries.shape[1:])} and a reference {tuple(reference.shape[1:])}. "
            "Take both from the same layer."
        )
    if k > len(reference):
        raise AdvgeomError(f"k is {k}, but there are only {len(reference)} references. Lower k.")
    dtype = working_type(queries, reference)
    search = Search(as_rows(queries, dtype), k, Scratch())
    search.add(as_rows(reference, dtype))
    distances, indices = search.finish()
    return distances[:, 0].to(queries.device, dtype), indices[:, 0].to(queries.device)


def as_points(value: Any, name: str) -> Tensor:
    """`as_inputs` without its read of every value: the kernels notice those that are not finite."""
    x = as_tensor(value, name)
    return x if x.ndim > 1 and x.numel() and x.is_floating_point() else as_inputs(x, name)


def working_type(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A matrix that the kernels can read, copied only if it has to be."""
    return x.flatten(1).to("cpu", dtype).contiguous()


class Search:
    """Each query's k nearest references so far; with `pairs`, also the k nearest of its two classes.

    A block goes down a ladder of sketches. Each settles the queries for which its bound leaves few
    references to measure, and hands on the rest; the last settles all.
    """

    def __init__(
        self, queries: Tensor, k: int, scratch: Scratch, pairs: Tensor | None = None, name: str = "reference"
    ) -> None:
        """`pairs` is (n, 2); a query whose first class is -1 gets no second list."""
        self.queries, self.k, self.scratch, self.name, self.seen = queries, int(k), scratch, name, 0
        self.pairs = (torch.full((len(queries), 2), -1) if pairs is None else pairs).int().contiguous()
        shape = len(queries), 1 if pairs is None else 2, self.k
        self.squares = torch.full(shape, math.inf, dtype=torch.float64)
        self.indices = torch.full(shape, torch.iinfo(torch.int64).max)
        self.ladder: list[Sketch] = []

    def add(self, block: Tensor, labels: Tensor | None = None, first: int | None = None) -> None:
        """Take in the next references, or those from index `first` on."""
        self.seen = self.seen if first is None else first
        if not len(self.queries):
            return
        with full_precision():
            self.ladder = self.ladder or sketches(block, len(self.queries))
            labels = torch.from_numpy(np.zeros(len(block), np.int32)) if labels is None else labels
            self._descend(self.ladder, torch.arange(len(self.queries)), block, labels.int(), self.seen)
        self.seen += len(block)

    def entries(self, block: range) -> list[Tensor]:
        """The listed references within `block`: all of it that can be among the nearest of any larger set."""
        at = ((self.indices >= block.start) & (self.indices < block.stop)).view(-1).nonzero()[:, 0]
        return [(at // self.k).int(), self.squares.view(-1)[at], self.indices.view(-1)[at].int()]

    def merge(self, *entries: Tensor) -> None:
        """Take in the `entries` of another search for the same queries."""
        lists = self.squares.view(-1, self.k), self.indices.view(-1, self.k)
        merge(*(tensor.numpy() for tensor in (*lists, *entries)))

    def finish(self) -> tuple[Tensor, Tensor]:
        """Distances and indices, each (n, lists, k), nearest first. Ends the search."""
        if bool(self.squares[:, 0, 0].isinf().any()):
            raise AdvgeomError(f"{self.name} has values whose squared distances overflow. Scale them down.")
        squares, indices = self.squares.view(-1, self.k), self.indices.view(-1, self.k)
        over_rows(unheap, len(squares), squares.numpy(), indices.numpy(), grain=256)
        return self.squares.sqrt_(), self.indices

    def _encode(self, sketch: Sketch, points: Tensor, references: bool) -> tuple[Any, np.ndarray]:
        codes = sketch.encode(points, self.scratch, references=references)
        if not np.isfinite(points.numpy()[np.isinf(codes[1][0])]).all():
            raise AdvgeomError(
                f"{self.name} has NaN or infinite values, which have no distance. Leave those out."
            )
        return codes

    def _descend(
        self, ladder: list[Sketch], rows: Tensor, block: Tensor, labels: Tensor, offset: int
    ) -> None:
        sketch, *finer = ladder
        room = min(CODE_BYTES, (8 + len(rows) // 2) << 20)  # few queries do not repay much fresh memory
        spans = math.ceil(len(block) * sketch.code_bytes / room)
        for part, classes in zip(block.chunk(spans), labels.chunk(spans), strict=True):
            patience = (
                4 * self.k + len(part) // PRODUCTS_PER_DISTANCE[finer[0].coarse] if finer else len(part)
            )
            useful = any(sketch is other for other in self.ladder)
            left = self._settle(sketch, rows, part, classes, offset, patience) if useful else rows
            if len(left) > 0.9 * len(self.queries):
                self.ladder = [other for other in self.ladder if other is not sketch]
            if len(left):
                self._descend(finer, left, part, classes, offset)
            offset += len(part)

    def _settle(
        self, sketch: Sketch, rows: Tensor, block: Tensor, labels: Tensor, offset: int, patience: int
    ) -> Tensor:
        """Merge `block` into the lists of `rows`, and return the rows for which the bound was too loose."""
        codes, left = self._encode(sketch, block, True), []
        limits = patience, QUEUE, CACHE_BYTES
        row_bytes = len(block) * (2 if sketch.coarse else 4) + sketch.code_bytes
        for tile in rows.chunk(math.ceil(len(rows) * row_bytes / TILE_BYTES)):
            first, last = int(tile[0]), int(tile[-1])
            queries = self.queries[first : last + 1] if last - first < len(tile) else self.queries[tile]
            bounds = sketch.bounds(self._encode(sketch, queries, False), codes, self.scratch)
            done = torch.empty(len(tile), dtype=torch.bool)
            state = tuple(t.numpy() for t in (self.queries, self.pairs, self.squares, self.indices))
            references = block.numpy(), labels.numpy(), offset, sketch.scale**2, 32 - 8 * bounds.itemsize
            over_rows(scan, len(tile), tile.numpy(), bounds, limits, state, references, done.numpy(), grain=8)
            left.append(tile[~done])
        return torch.cat(left)
