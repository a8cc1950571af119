"""Exact nearest neighbours among references that arrive in blocks."""

import math
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.inputs import as_inputs, as_tensor, require_count
from advgeom.core.kernels import over_rows
from advgeom.manifold.scan import scan, unheap
from advgeom.manifold.sketch import Codes, Sketch, allocate, full_precision, raw, sketches

CODE_BYTES = 128 << 20  # the references' codes that exist at one time
TILE_BYTES = 64 << 20  # the queries' codes and products that exist at one time
PRODUCTS_PER_DISTANCE = 24  # one exact distance takes as long as this many entries of a matrix product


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
    search = Search(as_rows(queries, dtype), k)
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

    def __init__(self, queries: Tensor, k: int, pairs: Tensor | None = None, name: str = "reference") -> None:
        """`pairs` is (n, 2); a query whose first class is -1 gets no second list."""
        self.queries, self.k, self.name, self.seen = queries, int(k), name, 0
        self.pairs = (torch.empty(0, 2) if pairs is None else pairs).int().contiguous()
        shape = len(queries), 1 if pairs is None else 2, self.k
        self.squares = torch.full(shape, math.inf, dtype=torch.float64)
        self.indices = torch.full(shape, torch.iinfo(torch.int64).max)
        self.ladder: list[Sketch] = []

    def add(self, block: Tensor, labels: Tensor | None = None) -> None:
        """Take in the next references."""
        if not len(self.queries):
            return
        with full_precision():
            self.ladder = self.ladder or sketches(block, len(self.queries))
            labels = torch.zeros(len(block)) if labels is None else labels
            self._descend(self.ladder, torch.arange(len(self.queries)), block, labels.int(), self.seen)
        self.seen += len(block)

    def finish(self) -> tuple[Tensor, Tensor]:
        """Distances and indices, each (n, lists, k), nearest first. Ends the search."""
        if bool(self.squares[:, 0, 0].isinf().any()):
            raise AdvgeomError(f"{self.name} has values whose squared distances overflow. Scale them down.")
        squares, indices = self.squares.view(-1, self.k), self.indices.view(-1, self.k)
        over_rows(unheap, len(squares), squares.numpy(), indices.numpy(), grain=256)
        return self.squares.sqrt_(), self.indices

    def _encode(self, sketch: Sketch, points: Tensor) -> Codes:
        codes = sketch.encode(points)
        if not bool(points[codes.terms[0].isinf()].isfinite().all()):
            raise AdvgeomError(
                f"{self.name} has NaN or infinite values, which have no distance. Leave those out."
            )
        return codes

    def _descend(
        self, ladder: list[Sketch], rows: Tensor, block: Tensor, labels: Tensor, offset: int
    ) -> None:
        sketch, *finer = ladder
        spans = math.ceil(len(block) * sketch.width * sketch.dtype.itemsize / CODE_BYTES)
        for part, classes in zip(block.chunk(spans), labels.chunk(spans), strict=True):
            patience = 4 * self.k + len(part) // PRODUCTS_PER_DISTANCE if finer else len(part)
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
        codes = self._encode(sketch, block)
        tiles = rows.chunk(
            math.ceil(len(rows) * (len(block) + sketch.width) * sketch.dtype.itemsize / TILE_BYTES)
        )
        room = allocate(len(tiles[0]), len(block), dtype=sketch.dtype)
        left = []
        for tile in tiles:
            first, last = int(tile[0]), int(tile[-1])
            own = self._encode(
                sketch, self.queries[first : last + 1] if last - first < len(tile) else self.queries[tile]
            )
            products = torch.mm(own.values, codes.values.T, out=room[: len(tile)])
            done = torch.empty(len(tile), dtype=torch.bool)
            over_rows(
                scan,
                len(tile),
                *(tile.numpy(), raw(products), sketch.query_terms(own, codes).numpy(), codes.terms.numpy()),
                *(sketch.scale**2, patience, self.queries.numpy(), self.pairs.numpy()),
                *(
                    block.numpy(),
                    labels.numpy(),
                    offset,
                    self.squares.numpy(),
                    self.indices.numpy(),
                    done.numpy(),
                ),
                grain=8,
            )
            left.append(tile[~done])
        return torch.cat(left)
