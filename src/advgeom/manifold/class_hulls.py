"""Distances in input space from projected images to the hulls of their nearest references of one class."""

import math

import torch
from torch import Tensor

from advgeom.manifold.buffers import Buffers
from advgeom.manifold.grouping import fitting_groups
from advgeom.manifold.hulls import project_indexed
from advgeom.manifold.neighbour_search import as_rows, new_search
from advgeom.manifold.neighbourhoods import Neighbourhoods
from advgeom.manifold.reference import Reference
from advgeom.runtime.runner import Job, Runner

IMAGE_BYTES = 32 << 20  # the projected images that exist at one time


def class_distances(found: Neighbourhoods, pairs: Tensor, reference: Reference, runner: Runner) -> Tensor:
    """Measure each projected image against both classes of its query, as (queries, layers, 2).

    The distance is NaN for a query that was not projected, and to the class -1, which rubbish has as its
    original. The job needs no replay, because it does not run the model.
    """
    queries, layers, k = found.nearest.shape
    dtype = found.weights.dtype
    row_bytes = layers * reference.width * dtype.itemsize
    parts = []
    projected = ~found.distances[:, 0].isnan()
    for label in pairs[projected[:, None] & (pairs >= 0)].unique().tolist():
        involved = (projected & (pairs == label).any(1)).nonzero()[:, 0]
        parts += [
            (label, rows) for rows in involved.chunk(math.ceil(len(involved) * row_bytes / IMAGE_BYTES))
        ]
    hulls = _ClassHulls(reference, k, dtype)

    def compute(part: tuple[int, Tensor]) -> Tensor:
        label, rows = part
        images = reference.combine(
            found.nearest[rows].flatten(0, 1), found.weights[rows].flatten(0, 1), measured=True
        )
        return hulls.distances(images, label).view(len(rows), -1).to(dtype)

    job = Job(
        title="Measuring projections",
        parts=parts,
        compute=compute,
        key=lambda: (reference.key, found.nearest, found.weights),
    )
    result = torch.full((queries, layers, 2), math.nan, dtype=dtype)
    for (label, rows), distances in zip(parts, runner.map(job), strict=True):
        for side in range(2):
            on_side = pairs[rows, side] == label
            result[rows[on_side], :, side] = distances[on_side]
    return result


class _ClassHulls:
    """Holds the last class's inputs if they are few, and otherwise reads them a block at a time."""

    def __init__(self, reference: Reference, k: int, dtype: torch.dtype) -> None:
        self.reference = reference
        self.k = k
        self.dtype = dtype
        self.capacity = max(reference.capacity, 2 * k + 2)
        self.buffers = Buffers()
        self.held: dict[int, Tensor] = {}

    def distances(self, images: Tensor, label: int) -> Tensor:
        """Return each flat image's distance to the hull of its k nearest inputs of the class `label`."""
        members = (self.reference.labels == label).nonzero()[:, 0]
        search = new_search(images, self.k, len(members), self.buffers)
        if len(members) <= self.capacity:
            if label not in self.held:
                self.held = {label: self._read(members)}
            search.add(self.held[label])
            return project_indexed(images, self.held[label], search.finish().indices[:, 0].long())[0]
        self.held = {}
        for block in members.split(self.capacity):
            search.add(self._read(block))
        nearest = search.finish().indices[:, 0].long()
        distances = torch.empty(len(images), dtype=torch.float64)
        for group in fitting_groups(nearest, self.capacity):
            needed, vertices = nearest[group].unique(return_inverse=True)
            distances[group] = project_indexed(images[group], self._read(members[needed]), vertices)[0]
        return distances

    def _read(self, rows: Tensor) -> Tensor:
        return as_rows(self.reference.measured(rows), self.dtype)
