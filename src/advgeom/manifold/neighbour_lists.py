"""Each query's lists of its nearest references so far, whichever search fills them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.models.precision import full_precision

VACANT = torch.iinfo(torch.int32).max  # the index at a place that no reference has taken
GUESS_RISK = 1e-9  # the chance that one guess is too low for one list, which then costs a second search
GUESS_GROWTH = 1.25  # the factor by which the references that were seen grow from one guess to the next


class Lists(NamedTuple):
    """Squared distances and indices of references, each of shape (queries, lists, places), on the CPU."""

    squares: Tensor
    indices: Tensor

    def nearest(self, k: int) -> "Lists":
        """Return the k nearest of each list in order. Of equally distant ones the lower index comes first."""
        squares, indices = (values.numpy() for values in self)
        order = squares.argsort(2)
        ascending = np.take_along_axis(squares, order, 2)
        tied = (ascending[..., 1:] == ascending[..., :-1])[..., :k].any(2) & (indices < VACANT).any(2)
        order[tied] = np.lexsort((indices[tied], squares[tied]))
        return Lists(
            torch.from_numpy(ascending[..., :k].copy()),
            torch.from_numpy(np.take_along_axis(indices, order[..., :k], 2)),
        )

    @staticmethod
    def joined(parts: Sequence["Lists"]) -> "Lists":
        """Put the places of the same queries' lists side by side."""
        return Lists(*(torch.cat(values, 2) for values in zip(*parts, strict=True)))


class Search(ABC):
    """A search for each query's k nearest references, which arrive in blocks.

    Parameters
    ----------
    queries
        A contiguous matrix, on the device of the search.
    k
        The length of each list.
    references
        How many references there are in all.
    pairs
        Two classes per query, for a second list of the nearest references of those. A query whose first
        class is -1 gets no second list.
    name
        What errors call the references.
    """

    def __init__(
        self, queries: Tensor, k: int, references: int, pairs: Tensor | None = None, name: str = "reference"
    ) -> None:
        self.queries = queries
        self.k = int(k)
        self.references = references
        self.name = name
        self.seen = 0
        self.seen_at_guess = 0
        device = queries.device
        shape = len(queries), 1 if pairs is None else 2, self.k
        self.pairs = (
            (torch.full((len(queries), 2), -1) if pairs is None else pairs).int().contiguous().to(device)
        )
        self.squares = torch.full(shape, math.inf, dtype=widest_float(device), device=device)
        self.indices = torch.full(shape, VACANT, dtype=torch.int32, device=device)

    def add(self, block: Tensor, labels: Tensor | None = None, indices: Tensor | None = None) -> None:
        """Take in the references with these indices, which by default count on from the last block's."""
        indices = torch.arange(self.seen, self.seen + len(block)) if indices is None else indices
        labels = torch.zeros_like(indices) if labels is None else labels
        self.seen += len(block)
        if len(self.queries):
            with full_precision():
                self._take_in(block, *(values.int().to(block.device) for values in (labels, indices)))

    @abstractmethod
    def _take_in(self, block: Tensor, labels: Tensor, indices: Tensor) -> None:
        """Let every reference of the block replace a list's worst entry if it is nearer."""

    def guess(self) -> None:
        """Vacate the places that are almost surely too far to last, so that fewer references are measured.

        The references must arrive in random order. Those seen so far then hold a binomial number of the true
        k nearest, so some rank among them lies beyond the true k-th distance. The places behind that rank
        keep its distance as their limit. If it is too low after all, they stay vacant to the end.
        """
        if self.seen < GUESS_GROWTH * self.seen_at_guess:
            return
        self.seen_at_guess = self.seen
        rank = 1 + int((bdtrc(np.arange(self.k), self.k, self.seen / self.references) > GUESS_RISK).sum())
        if rank < self.k:
            limit = self.squares.kthvalue(rank, keepdim=True).values
            self.indices.masked_fill_(self.squares > limit, VACANT)
            self.squares.clamp_(max=limit)

    def among(self, references: Tensor) -> tuple[Lists, Tensor]:
        """Return the entries for these references, and for each list a limit that no others of them beat."""
        squares, indices = self.squares.cpu(), self.indices.cpu()
        wanted = np.zeros(self.references + 1, bool)
        wanted[references.numpy()] = True
        others = ~wanted[indices.numpy().clip(max=self.references)]
        places = torch.from_numpy(others.argsort(2, kind="stable")[..., : self.k - others.sum(2).min()])
        padding = torch.from_numpy(others).gather(2, places)
        entries = Lists(
            squares.gather(2, places).masked_fill_(padding, math.inf),
            indices.gather(2, places).masked_fill_(padding, VACANT),
        )
        return entries, squares.amax(2)

    def finish(self) -> Lists:
        """Return the sorted lists."""
        return require_finite(Lists(self.squares.cpu(), self.indices.cpu()).nearest(self.k), self.name)

    def _refuse_values(self) -> AdvgeomError:
        return AdvgeomError(
            f"{self.name} has NaN or infinite values, which have no distance. Leave those out."
        )


def require_finite(lists: Lists, name: str) -> Lists:
    """Return sorted lists as they are, unless some query's least distance has overflowed."""
    if lists.squares[:, 0, 0].isinf().any():
        raise AdvgeomError(f"{name} has values whose squared distances overflow. Scale them down.")
    return lists


def widest_float(device: torch.device) -> torch.dtype:
    """Return double precision, except on MPS, which has none."""
    return torch.float32 if device.type == "mps" else torch.float64
