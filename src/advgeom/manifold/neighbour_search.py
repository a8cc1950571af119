"""Exact nearest neighbours among references that arrive in blocks."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.kernels import over_rows
from advgeom.core.validation import as_inputs, as_tensor, require_count
from advgeom.manifold._kernels.neighbour_scan import merge, scan, unheap
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.sketch import Sketch, sketches
from advgeom.models.precision import full_precision

CODE_BYTES = 90 << 20  # the references' codes that exist at one time
TILE_BYTES = 24 << 20  # the queries' codes and bounds that exist at one time
CACHE_BYTES = 8 << 20  # the references that all queries measure before any goes on to the next ones
QUEUE = 1 << 20  # candidates that wait to be measured in that order
FINE_PRODUCTS_PER_DISTANCE = 14  # products of two float32 codes that take as long as one exact distance
COARSE_PRODUCTS_PER_DISTANCE = 60  # the same for int8 codes
CANDIDATES_PER_NEIGHBOUR = 4  # exact distances that even a tight bound leaves to be measured
USELESS_SHARE = 0.9  # a sketch that leaves more of the queries unsettled is not tried on later blocks
LEAST_CODE_BYTES = 8 << 20  # few queries do not repay much fresh memory, so their codes start from this
CODE_BYTES_PER_QUERY = 1 << 19  # and grow by this, up to CODE_BYTES


class Nearest(NamedTuple):
    """The result of a `Search`. Both are (queries, lists, k), nearest first."""

    distances: Tensor
    indices: Tensor


def neighbours(queries: Any, reference: Any, k: int) -> tuple[Tensor, Tensor]:
    """Find each query's k nearest references by Euclidean distance.

    The result is that of comparing all distances in double precision. Of equally distant references, the
    one with the lower index comes first.

    Parameters
    ----------
    queries, reference
        Batches of shape (n, ...) and (m, ...), whose rows are flattened.
    k
        The number of neighbours.

    Returns
    -------
    distances, indices
        Each of shape (n, k), nearest first, on the queries' device.

    Raises
    ------
    AdvgeomError
        If the rows differ in shape, k is above m, a value is not finite, or the squared distances overflow.

    Examples
    --------
    >>> neighbours(torch.tensor([[1.0]]), torch.tensor([[5.0], [0.0], [3.0]]), k=2)
    (tensor([[1., 2.]]), tensor([[1, 2]]))
    """
    queries = as_inputs(queries, "queries")
    reference = as_points(reference, "reference")
    require_count("k", k)
    if queries.shape[1:] != reference.shape[1:]:
        raise AdvgeomError(
            f"A query has shape {tuple(queries.shape[1:])} and a reference {tuple(reference.shape[1:])}. "
            "Take both from the same layer."
        )
    if k > len(reference):
        raise AdvgeomError(f"k is {k}, but there are only {len(reference)} references. Lower k.")
    dtype = working_type(queries, reference)
    search = Search(as_rows(queries, dtype), k, Buffers())
    search.add(as_rows(reference, dtype))
    distances, indices = search.finish()
    return to_device(distances[:, 0], queries.device, dtype), indices[:, 0].to(queries.device)


def as_points(value: Any, name: str) -> Tensor:
    """Check a batch as `as_inputs` does, but leave it to the kernels to notice values that are not finite."""
    x = as_tensor(value, name)
    return x if x.ndim > 1 and x.numel() and x.is_floating_point() else as_inputs(x, name)


def working_type(*tensors: Tensor) -> torch.dtype:
    """Return float64 if any of the tensors has it, and otherwise float32."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a matrix on the CPU that the kernels can read, copying only if that is needed."""
    return x.flatten(1).cpu().to(dtype).contiguous()


def to_device(values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move a result from the CPU to the caller's device. MPS has no double precision."""
    return values.to(torch.float32 if device.type == "mps" else dtype).to(device)


class Search:
    """Each query's list of its k nearest references so far.

    A block of references meets one `Sketch` after another, from the loosest to the tightest. Each settles
    the queries for which its bound leaves few references to measure. The last one settles all that remain.

    Parameters
    ----------
    queries
        A matrix from `as_rows`.
    k
        The length of each list.
    buffers
        The working memory, which several searches may share.
    pairs
        Two classes per query, for a second list of the nearest references of those. A query whose first
        class is -1 gets no second list.
    name
        What errors call the references.
    """

    def __init__(
        self, queries: Tensor, k: int, buffers: Buffers, pairs: Tensor | None = None, name: str = "reference"
    ) -> None:
        self.queries = queries
        self.k = int(k)
        self.buffers = buffers
        self.name = name
        self.seen = 0
        self.pairs = (torch.full((len(queries), 2), -1) if pairs is None else pairs).int().contiguous()
        shape = len(queries), 1 if pairs is None else 2, self.k
        self.squares = torch.full(shape, math.inf, dtype=torch.float64)
        self.indices = torch.full(shape, torch.iinfo(torch.int64).max)
        self.sketches: list[Sketch] = []

    def add(self, block: Tensor, labels: Tensor | None = None, first: int | None = None) -> None:
        """Take in the next references, or those from index `first` on."""
        self.seen = self.seen if first is None else first
        if not len(self.queries):
            return
        with full_precision():
            self.sketches = self.sketches or sketches(block, len(self.queries))
            labels = torch.from_numpy(np.zeros(len(block), np.int32)) if labels is None else labels
            self._descend(self.sketches, torch.arange(len(self.queries)), block, labels.int(), self.seen)
        self.seen += len(block)

    def entries(self, block: range) -> list[Tensor]:
        """Return the listed references within `block`. No others of it can be nearest in a larger set."""
        at = ((self.indices >= block.start) & (self.indices < block.stop)).view(-1).nonzero()[:, 0]
        return [(at // self.k).int(), self.squares.view(-1)[at], self.indices.view(-1)[at].int()]

    def merge(self, *entries: Tensor) -> None:
        """Take in the `entries` of another search for the same queries."""
        lists = self.squares.view(-1, self.k), self.indices.view(-1, self.k)
        merge(*(tensor.numpy() for tensor in (*lists, *entries)))

    def finish(self) -> Nearest:
        """Sort the lists, which ends the search."""
        if bool(self.squares[:, 0, 0].isinf().any()):
            raise AdvgeomError(f"{self.name} has values whose squared distances overflow. Scale them down.")
        squares = self.squares.view(-1, self.k)
        indices = self.indices.view(-1, self.k)
        over_rows(unheap, len(squares), squares.numpy(), indices.numpy(), grain=256)
        return Nearest(self.squares.sqrt_(), self.indices)

    def _encode(self, sketch: Sketch, points: Tensor, references: bool) -> tuple[Any, np.ndarray]:
        """Encode points by a sketch, and refuse those that are not finite."""
        codes = sketch.encode(points, self.buffers, references=references)
        if not np.isfinite(points.numpy()[np.isinf(codes[1][0])]).all():
            raise AdvgeomError(
                f"{self.name} has NaN or infinite values, which have no distance. Leave those out."
            )
        return codes

    def _descend(
        self, to_try: list[Sketch], rows: Tensor, block: Tensor, labels: Tensor, offset: int
    ) -> None:
        """Merge `block`, whose first index is `offset`, into the lists of `rows` by each sketch in turn."""
        sketch, *finer = to_try
        room = min(CODE_BYTES, LEAST_CODE_BYTES + CODE_BYTES_PER_QUERY * len(rows))
        spans = math.ceil(len(block) * sketch.code_bytes / room)
        for part, classes in zip(block.chunk(spans), labels.chunk(spans), strict=True):
            patience = self._patience(len(part), finer[0]) if finer else len(part)
            useful = any(sketch is other for other in self.sketches)
            left = self._settle(sketch, rows, part, classes, offset, patience) if useful else rows
            if len(left) > USELESS_SHARE * len(self.queries):
                self.sketches = [other for other in self.sketches if other is not sketch]
            if len(left):
                self._descend(finer, left, part, classes, offset)
            offset += len(part)

    def _patience(self, references: int, finer: Sketch) -> int:
        """Return how many exact distances for one query are still cheaper than trying the finer sketch."""
        products = COARSE_PRODUCTS_PER_DISTANCE if finer.coarse else FINE_PRODUCTS_PER_DISTANCE
        return CANDIDATES_PER_NEIGHBOUR * self.k + references // products

    def _settle(
        self, sketch: Sketch, rows: Tensor, block: Tensor, labels: Tensor, offset: int, patience: int
    ) -> Tensor:
        """Merge `block` into the lists of `rows`, and return the rows for which the bound was too loose."""
        codes = self._encode(sketch, block, references=True)
        left = []
        limits = patience, QUEUE, CACHE_BYTES
        row_bytes = len(block) * (2 if sketch.coarse else 4) + sketch.code_bytes
        for tile in rows.chunk(math.ceil(len(rows) * row_bytes / TILE_BYTES)):
            first, last = int(tile[0]), int(tile[-1])
            queries = self.queries[first : last + 1] if last - first < len(tile) else self.queries[tile]
            bounds = sketch.bounds(self._encode(sketch, queries, references=False), codes, self.buffers)
            done = torch.empty(len(tile), dtype=torch.bool)
            state = tuple(t.numpy() for t in (self.queries, self.pairs, self.squares, self.indices))
            dropped_bits = 32 - 8 * bounds.itemsize
            references = block.numpy(), labels.numpy(), offset, sketch.scale**2, dropped_bits
            over_rows(scan, len(tile), tile.numpy(), bounds, limits, state, references, done.numpy(), grain=8)
            left.append(tile[~done])
        return torch.cat(left)
