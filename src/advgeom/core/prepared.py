"""A model with its preprocessing folded in, so that distances are in the data's own units.

Pickles of what `load_model` returns name this module, so the class must stay here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from advgeom.core.errors import AdvgeomError

Framing = Callable[[Image], Image]  # Scales and crops a photograph as in the model's training.


class Prepared(nn.Module):
    """A network behind its normalisation: network((x[:, order] - mean) / std). Layers keep their names.

    Parameters
    ----------
    network
        The module that takes normalised inputs.
    mean, std
        One number, or one for each channel or feature along the first axis of an input.
    order
        The order in which the network takes the channels, such as (2, 1, 0) for BGR.
    shape
        The (channels, height, width) that the network takes. Images of another size are scaled to it whole.
    framing
        How the files of an image folder are scaled and cropped for this network.
    classes
        The names of the network's outputs.

    Raises
    ------
    AdvgeomError
        If `mean` or `std` is not finite, `std` is not above 0, or their lengths disagree.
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
        self.network = network
        self.training = network.training
        self.order = order
        self.shape = shape
        self.framing = framing
        self.classes = classes
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.as_tensor(values, dtype=torch.float32).flatten().clone())
        valid = self.mean.isfinite().all() and ((self.std > 0) & (self.std < math.inf)).all()
        if not valid or len({len(self.mean), len(self.std)} - {1}) > 1:
            raise AdvgeomError(
                f"mean is {mean} and std is {std}. Give finite numbers, std above 0, and of each either one "
                "or one per channel."
            )

    @property
    def channels(self) -> int:
        """How many channels or features the normalisation is made for. With 1, it suits any number."""
        return max(len(self.mean), len(self.std), len(self.order or ()))

    def forward(self, x: Tensor) -> Any:
        if self.channels != 1 and x.shape[1] not in (1, self.channels):
            raise ValueError(f"it is normalised for {self.channels} channels or features")
        if self.shape is not None and x.shape[2:] != tuple(self.shape[1:]):
            x = interpolate(x, tuple(self.shape[1:]), mode="bilinear", antialias=True)
        if self.order is not None:
            x = x.expand(-1, self.channels, *x.shape[2:])[:, list(self.order)]
        mean, std = (values.to(x).view(-1, *[1] * (x.ndim - 2)) for values in (self.mean, self.std))
        return self.network((x - mean) / std)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, order={self.order}"
