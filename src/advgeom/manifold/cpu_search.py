"""The neighbour search on the CPU, by the bounds of sketches and a kernel that measures what they leave."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.core.kernels import over_rows
from advgeom.manifold._kernels.neighbour_scan import scan
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.neighbour_lists import Search
from advgeom.manifold.sketch import Encoded, Sketch, sketches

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


class CpuSearch(Search):
    """Lets a block of references meet one `Sketch` after another, from the loosest to the tightest.

    Each settles the queries for which its bound leaves few references to measure. The last one settles all
    that remain. The lists are kept as heaps. `buffers` is working memory, which searches may share.
    """

    def __init__(self, *arguments: Any, buffers: Buffers) -> None:
        super().__init__(*arguments)
        self.buffers = buffers
        self.sketches: list[Sketch] = []
        self.seeding = True
        self.longest = 0  # of the blocks so far
        self.kept: dict[tuple[Sketch, int, int], Encoded] = {}  # the codes of runs of queries

    def _take_in(self, block: Tensor, labels: Tensor, indices: Tensor) -> None:
        self.seeding = 2 * len(block) > self.seen  # Otherwise the lists so far already bar most of the block.
        self.sketches = self.sketches or sketches(block, len(self.queries), self.references, self.k)
        rows = torch.arange(len(self.queries))
        self._descend(self.sketches, rows, (block, labels, indices), repeated=False)

    def _descend(
        self, to_try: list[Sketch], rows: Tensor, references: tuple[Tensor, ...], repeated: bool
    ) -> None:
        """Merge a block, with its labels and indices, into the lists of `rows` by each sketch in turn.

        The block is `repeated` if a looser sketch may have put some of it in those lists already.
        """
        sketch, *finer = to_try
        room = min(CODE_BYTES, LEAST_CODE_BYTES + CODE_BYTES_PER_QUERY * len(rows))
        spans = math.ceil(len(references[0]) * sketch.code_bytes / room)
        for part in zip(*(values.chunk(spans) for values in references), strict=True):
            patience = self._patience(len(part[0]), finer[0]) if finer else len(part[0])
            left = self._settle(sketch, rows, part, patience, repeated) if sketch in self.sketches else rows
            if len(left) > USELESS_SHARE * len(self.queries):
                self.sketches = [other for other in self.sketches if other is not sketch]
            if len(left):
                self._descend(finer, left, part, repeated=True)

    def _patience(self, references: int, finer: Sketch) -> int:
        """Return how many exact distances for one query are still cheaper than trying the finer sketch."""
        products = COARSE_PRODUCTS_PER_DISTANCE if finer.coarse else FINE_PRODUCTS_PER_DISTANCE
        return CANDIDATES_PER_NEIGHBOUR * self.k + references // products

    def _settle(
        self, sketch: Sketch, rows: Tensor, part: tuple[Tensor, ...], patience: int, repeated: bool
    ) -> Tensor:
        """Merge a block into the lists of `rows`, and return the rows for which the bound was too loose."""
        block = part[0]
        codes = self._encode(sketch, block, self.buffers, references=True)
        state = tuple(values.numpy() for values in (self.queries, self.pairs, self.squares, self.indices))
        self.longest = max(self.longest, len(block))  # A short last block must not change the tiles.
        row_bytes = self.longest * (2 if sketch.coarse else 4) + sketch.code_bytes
        left = []
        for tile in rows.chunk(math.ceil(len(rows) * row_bytes / TILE_BYTES)):
            again = sketch.coarse and len(rows) == len(self.queries) and len(block) < self.references
            bounds = sketch.bounds(self._own_codes(sketch, tile, keep=again), codes, self.buffers)
            done = torch.empty(len(tile), dtype=torch.bool)
            dropped_bits = 32 - 8 * bounds.itemsize
            references = *(values.numpy() for values in part), sketch.scale**2, dropped_bits, repeated
            limits = self.seeding, patience, QUEUE, CACHE_BYTES
            over_rows(scan, len(tile), tile.numpy(), bounds, limits, state, references, done.numpy(), grain=8)
            left.append(tile[~done])
        return torch.cat(left)

    def _own_codes(self, sketch: Sketch, tile: Tensor, keep: bool) -> Encoded:
        """Encode some queries. With `keep` they are a run, whose codes later blocks will need again."""
        first, last = int(tile[0]), int(tile[-1])
        queries = self.queries[first : last + 1] if last - first < len(tile) else self.queries[tile]
        if not keep:
            return self._encode(sketch, queries, self.buffers, references=False)
        if (sketch, first, last) not in self.kept:
            if first == 0:  # the runs or the sketch have changed
                self.kept = {}
            self.kept[sketch, first, last] = self._encode(sketch, queries, Buffers(), references=False)
        return self.kept[sketch, first, last]

    def _encode(self, sketch: Sketch, points: Tensor, buffers: Buffers, references: bool) -> Encoded:
        """Encode points by a sketch, and refuse those that are not finite."""
        codes = sketch.encode(points, buffers, references=references)
        if not np.isfinite(points.numpy()[np.isinf(codes.terms[0])]).all():
            raise self._refuse_values()
        return codes
