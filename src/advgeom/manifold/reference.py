"""The labelled inputs whose activations stand for the class manifolds."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from advgeom.data.objects import labelled
from advgeom.runtime.hashing import digest
from advgeom.runtime.runner import Runner

HELD_BYTES = 128 << 20  # the inputs that are copied at one time


class Reference:
    """Anything that `labelled` takes. Only the labels have to be in memory."""

    def __init__(self, value: Any) -> None:
        self.inputs, self.labels = labelled(value, "reference")
        self.shape = tuple(self.inputs.shape[1:])
        self.capacity = max(1, HELD_BYTES // (4 * self.inputs.shape[1:].numel()))

    @cached_property
    def key(self) -> str:
        """Names the values. That takes a pass, so it is empty unless the work is saved or shared."""
        return digest(self.inputs, self.labels) if Runner.current().records else ""

    def take(self, rows: Tensor) -> Tensor:
        if isinstance(self.inputs, Tensor):
            return self.inputs.index_select(0, rows.to(self.inputs.device))
        return self.inputs[rows]

    def mix(self, rows: Tensor, weights: Tensor) -> Tensor:
        """sum_j weights[i, j] input[rows[i, j]] for each i, flat and on the CPU, in the type of `weights`."""

        def add(table: Tensor, places: Tensor, used: Tensor) -> Tensor:
            counts, shares = used.sum(1), weights[used]
            starts = counts.cumsum(0) - counts
            return embedding_bag(places, table.flatten(1), starts, mode="sum", per_sample_weights=shares)

        table, rows, used = self.inputs, rows.long(), weights > 0
        if (
            isinstance(table, Tensor)
            and table.is_cpu
            and table.is_contiguous()
            and table.dtype == weights.dtype
        ):
            return add(table, rows[used], used)
        total = weights.new_zeros(len(rows), table.shape[1:].numel())
        for needed in rows[used].unique().split(self.capacity) if len(rows) else ():
            now = used & (rows >= needed[0]) & (rows <= needed[-1])
            total += add(
                self.take(needed).to("cpu", weights.dtype), torch.searchsorted(needed, rows[now]), now
            )
        return total
