"""The neighbour search in tensor operations, for activations that are on a GPU and should stay there."""

import math

import torch
from torch import Tensor

from advgeom.manifold.neighbour_lists import VACANT, Search

TILE_VALUES = 1 << 24  # in any working array: large enough to fill a GPU, and small beside its memory
SLICE = 2048  # features per partial sum of a product: the worst rounding error grows with a sum's length
OTHER_ROUNDINGS = 16  # of centring the points and of the bound's own arithmetic, with room to spare


class DeviceSearch(Search):
    """Bounds each distance from below by a product, and measures the references that this leaves in doubt.

    The lists are kept sorted. Only single numbers go to the host until the lists are asked for.
    """

    def _take_in(self, block: Tensor, labels: Tensor, indices: Tensor) -> None:
        centre = block.mean(0)
        step = max(1, TILE_VALUES // max(len(block), SLICE))
        for rows in (slice(start, start + step) for start in range(0, len(self.queries), step)):
            bounds = _lower_bounds(self.queries[rows], block, centre)
            if not bounds.isfinite().all():
                if not (_is_finite(block) and _is_finite(self.queries[rows])):
                    raise self._refuse_values()
                bounds.nan_to_num_(0, 0, 0)
            pairs = self.pairs[rows]
            in_pair = ((labels == pairs[:, :1]) | (labels == pairs[:, 1:])) & (pairs[:, :1] >= 0)
            for which in range(self.squares.shape[1]):
                allowed = bounds.masked_fill(~in_pair, math.inf) if which else bounds
                self._fill(rows, which, *allowed.sort(1), block, indices)

    def _fill(
        self, rows: slice, which: int, bounds: Tensor, order: Tensor, block: Tensor, indices: Tensor
    ) -> None:
        """Merge k references at a time into one list of each query, until no ascending bound is in doubt."""
        squares, listed = self.squares[rows, which], self.indices[rows, which]
        for least, places in zip(bounds.split(self.k, 1), order.split(self.k, 1), strict=True):
            doubtful = ((least <= squares[:, -1:]) & least.isfinite()).nonzero().unbind(1)
            if not len(doubtful[0]):
                return
            offered = squares.new_full(places.shape, math.inf)
            offered[doubtful] = _measure(
                self.queries[rows], doubtful[0], block, places[doubtful], squares.dtype
            )
            newcomers = listed.new_full(places.shape, VACANT)
            newcomers[doubtful] = indices[places[doubtful]]
            by_index = torch.cat([listed, newcomers], 1).sort(1)
            by_distance = (
                torch.cat([squares, offered], 1).gather(1, by_index.indices).sort(dim=1, stable=True)
            )
            squares.copy_(by_distance.values[:, : self.k])
            listed.copy_(by_index.values.gather(1, by_distance.indices[:, : self.k]))


def _lower_bounds(queries: Tensor, block: Tensor, centre: Tensor) -> Tensor:
    """Return the squared distances less the most that rounding can have added to them."""
    d = len(centre)
    step = max(1, min(SLICE, TILE_VALUES // len(block)))
    products = queries.new_zeros(len(queries), len(block))
    own, theirs = queries.new_zeros(len(queries)), block.new_zeros(len(block))
    for features in (slice(start, start + step) for start in range(0, d, step)):
        left, right = queries[:, features] - centre[features], block[:, features] - centre[features]
        products += left @ right.T
        own += left.square().sum(1)
        theirs += right.square().sum(1)
    precision = torch.finfo(queries.dtype)
    rounding = math.expm1((min(d, step) + d // step + OTHER_ROUNDINGS) * precision.eps)
    return (own[:, None] + theirs).mul_(1 - rounding).sub_(products, alpha=2).sub_(4 * d * precision.tiny)


def _measure(queries: Tensor, rows: Tensor, block: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the squared distance from each of `queries[rows]` to its own one of `block[columns]`."""
    step = max(1, TILE_VALUES // block.shape[1])
    pieces = zip(rows.split(step), columns.split(step), strict=True)
    return torch.cat([queries[i].to(dtype).sub_(block[j]).square_().sum(1) for i, j in pieces])


def _is_finite(values: Tensor) -> bool:
    """Say whether all values are finite, without making a mask as large as they are."""
    return bool(values.amin().isfinite() & values.amax().isfinite())
