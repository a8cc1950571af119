"""A model with its preprocessing folded in, so that distances are in the data's own units."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from advgeom.core.errors import AdvgeomError
from advgeom.models.borrowing import Model, owner

Framing = Callable[[Image], Image]  # scales and crops a photograph as in the model's training


class Prepared(nn.Module):
    """network((x[:, order] - mean) / std), along the first axis of one input. Layers keep their names.

    Images of another size than that of `shape` are first scaled to it, whole.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        order: Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        framing: Framing | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.training = network, network.training
        self.order, self.shape, self.framing, self.classes = order, shape, framing, classes
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.as_tensor(values, dtype=torch.float32).flatten().clone())
        valid = self.mean.isfinite().all() and ((self.std > 0) & (self.std < math.inf)).all()
        if not valid or len({len(self.mean), len(self.std)} - {1}) > 1:
            raise AdvgeomError(
                f"mean is {mean} and std is {std}. Give finite numbers, std above 0, and of each either one "
                "or one per channel."
            )

    def forward(self, x: Tensor) -> Any:
        channels = max(len(self.mean), len(self.std))
        if channels != 1 and x.shape[1] not in (1, channels):
            raise ValueError(f"it is normalised for {channels} channels or features")
        if self.shape is not None and x.shape[2:] != tuple(self.shape[1:]):
            x = interpolate(x, tuple(self.shape[1:]), mode="bilinear", antialias=True)
        x = x if self.order is None else x[:, list(self.order)]
        mean, std = (values.to(x).view(-1, *[1] * (x.ndim - 2)) for values in (self.mean, self.std))
        return self.network((x - mean) / std)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, order={self.order}"


def root(model: Model) -> nn.Module:
    """The module whose `named_modules()` name the layers."""
    module = owner(model)
    return root(module.network) if isinstance(module, Prepared) else module
