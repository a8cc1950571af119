"""The labelled inputs whose activations stand for the class manifolds."""

from typing import Any, Protocol

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.inputs import as_inputs, as_labels


class Reference(Protocol):
    """All that a trace needs of its references. Only the labels have to be in memory."""

    labels: Tensor  # (n,) on the CPU
    shape: tuple[int, ...]  # of one input

    def take(self, rows: Tensor) -> Tensor:
        """The inputs at these indices, which ascend."""

    def mix(self, rows: Tensor, weights: Tensor) -> Tensor:
        """sum_j weights[i, j] input[rows[i, j]] for each i, flat and on the CPU, in the type of `weights`."""


class InMemory:
    """References given as (inputs, labels)."""

    def __init__(self, pair: Any) -> None:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise AdvgeomError(
                f"reference is a {type(pair).__name__}, but must be a pair: reference=(train_x, train_y)."
            )
        self.inputs = as_inputs(pair[0], "reference x")
        self.labels = as_labels(pair[1], len(self.inputs), name="reference y").cpu()
        self.shape = tuple(self.inputs.shape[1:])

    def take(self, rows: Tensor) -> Tensor:
        return self.inputs.index_select(0, rows.to(self.inputs.device))

    def mix(self, rows: Tensor, weights: Tensor) -> Tensor:
        used = weights > 0
        counts, rows, table = used.sum(1), rows[used].long(), self.inputs
        if not (table.is_cpu and table.is_contiguous() and table.dtype == weights.dtype):
            needed, rows = rows.unique(return_inverse=True)
            table = self.take(needed).to("cpu", weights.dtype)
        return torch.nn.functional.embedding_bag(
            rows, table.flatten(1), counts.cumsum(0) - counts, mode="sum", per_sample_weights=weights[used]
        )
