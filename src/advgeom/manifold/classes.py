"""Distances from projected images to the hulls of their nearest inputs of one class."""

import torch
from torch import Tensor

from advgeom.manifold.grouping import overlapping_groups
from advgeom.manifold.hulls import project_indexed
from advgeom.manifold.reference import Reference
from advgeom.manifold.scratch import Scratch
from advgeom.manifold.search import Search, as_rows


class Classes:
    """Holds the last class's inputs if they are few, and otherwise reads them a block at a time."""

    def __init__(self, reference: Reference, k: int, dtype: torch.dtype) -> None:
        self.reference, self.k, self.dtype, self.scratch = reference, k, dtype, Scratch()
        self.held: dict[int, Tensor] = {}

    def distances(self, images: Tensor, label: int) -> Tensor:
        members = (self.reference.labels == label).nonzero()[:, 0]
        search, capacity = Search(images, self.k, self.scratch), max(self.reference.capacity, 2 * self.k + 2)
        if len(members) <= capacity:
            if label not in self.held:
                self.held = {label: self._read(members)}
            search.add(self.held[label])
            return project_indexed(images, self.held[label], search.finish()[1][:, 0])[0]
        self.held = {}
        for block in members.split(capacity):
            search.add(self._read(block))
        nearest, distances = search.finish()[1][:, 0], torch.empty(len(images), dtype=torch.float64)
        for group in overlapping_groups(nearest, capacity):
            needed, vertices = nearest[group].unique(return_inverse=True)
            distances[group] = project_indexed(images[group], self._read(members[needed]), vertices)[0]
        return distances

    def _read(self, rows: Tensor) -> Tensor:
        return as_rows(self.reference.take(rows), self.dtype)
