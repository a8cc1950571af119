"""What a rule knows of the call that it turns into nodes, and the steps that all rules share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgeom.verification.symbols import Recording, Symbol

MOST_MAGNIFICATION = 8  # of a constant that underflows: the allowance for underflow covers no more


@dataclass(frozen=True)
class Call:
    """One call of a torch function, with its result for the sample."""

    graph: Recording
    name: str
    function: Callable[..., Any]
    result: Tensor

    def require(self, condition: Any, what: str) -> None:
        """Refuse a form of the function that its rule does not cover."""
        if not condition:
            self.graph.refuse(f"it calls {self.name} {what}")

    def require_batch(self, x: Any, axes: int) -> None:
        """Refuse anything but a symbol with a batch axis and `axes` more."""
        self.require(isinstance(x, Symbol), "with weights that depend on the input")
        self.require(x.ndim == axes + 1 and len(x) == self.graph.rows, "across the inputs of a batch")

    def spread(self, value: Any) -> Tensor:
        """Broadcast a constant to one flat row of the result."""
        return self.graph.per_row(self.graph.constant(value), self.result.shape)

    def per_channel(self, value: Tensor | None, default: float = 0.0) -> Tensor:
        """Broadcast one number for each channel to one flat row of the result."""
        channels = self.graph.constant(default if value is None else value)
        return self.spread(channels.view(-1, *[1] * (self.result.ndim - 2)))

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        """Multiply two constants, unless one underflows in the model and the other magnifies that error."""
        smaller, larger = torch.stack([first, second]).abs().aminmax(dim=0)
        underflows = (smaller > 0) & (smaller < torch.finfo(self.result.dtype).tiny)
        self.require(
            not (underflows & (larger > MOST_MAGNIFICATION)).any(), "with a constant that underflows"
        )
        return first * second

    def broadcast(self, x: Symbol) -> int:
        """Return the node of a symbol after broadcasting to the result's shape."""
        if x.shape == self.result.shape:
            return x.node
        term = self.graph.picking(x, self.graph.positions(x).expand(self.result.shape))
        return self.graph.affine([term], self.spread(0))

    def weighted_sum(self, *operands: tuple[Any, Any]) -> int:
        """Add up symbols and constants, each with a factor."""
        weights: list[tuple[int, Tensor | float]] = [
            (self.broadcast(x), self.spread(factor)) for x, factor in operands if isinstance(x, Symbol)
        ]
        constants = [
            self.product(self.spread(x), self.spread(factor))
            for x, factor in operands
            if not isinstance(x, Symbol)
        ]
        return self.graph.combine(weights, sum(constants))
