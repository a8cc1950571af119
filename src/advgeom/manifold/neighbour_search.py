"""Exact nearest neighbours, on the device where the points are."""

from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, as_tensor, require_count
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.cpu_search import CpuSearch
from advgeom.manifold.device_search import DeviceSearch
from advgeom.manifold.neighbour_lists import Search


def neighbours(queries: Any, reference: Any, k: int) -> tuple[Tensor, Tensor]:
    """Find each query's k nearest references by Euclidean distance.

    The result is that of comparing all distances in double precision. Of equally distant references, the
    one with the lower index comes first. If both batches are on one GPU the search runs there, and on MPS it
    compares in single precision.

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
    device = queries.device if queries.device == reference.device else torch.device("cpu")
    search = new_search(as_rows(queries, dtype, device), k, len(reference), Buffers())
    search.add(as_rows(reference, dtype, device))
    squares, indices = search.finish()
    return to_device(squares[:, 0].sqrt(), queries.device, dtype), indices[:, 0].long().to(queries.device)


def new_search(
    queries: Tensor,
    k: int,
    references: int,
    buffers: Buffers,
    pairs: Tensor | None = None,
    name: str = "reference",
) -> Search:
    """Start the kind of `Search` that suits the queries' device. One on the CPU works in `buffers`."""
    arguments = queries, k, references, pairs, name
    return CpuSearch(*arguments, buffers=buffers) if queries.is_cpu else DeviceSearch(*arguments)


def as_points(value: Any, name: str) -> Tensor:
    """Check a batch as `as_inputs` does, but leave it to the kernels to notice values that are not finite."""
    x = as_tensor(value, name)
    return x if x.ndim > 1 and x.numel() and x.is_floating_point() else as_inputs(x, name)


def working_type(*tensors: Tensor) -> torch.dtype:
    """Return float64 if any of the tensors has it, and otherwise float32."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def as_rows(x: Tensor, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Return a contiguous matrix, copying only if that is needed."""
    return x.flatten(1).to(device).to(dtype).contiguous()


def to_device(values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move a result from the CPU to the caller's device. MPS has no double precision."""
    return values.to(torch.float32 if device.type == "mps" else dtype).to(device)
