"""The wrappers that adapt a model to the data: giving it gray images, and finding the network inside."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from advgeom.core.prepared import Prepared
from advgeom.models.borrowing import Model, owner


class GrayToColour(nn.Module):
    """A module, or one of its methods, that is given gray images as three equal channels."""

    def __init__(self, network: nn.Module, method: str = "__call__") -> None:
        super().__init__()
        self.network = network
        self.training = network.training
        self.method = method

    def forward(self, x: Tensor) -> Any:
        return _call_in_colour(getattr(self.network, self.method), x)


def gray_to_colour(model: Model) -> Model:
    """Make a model that takes colour images take gray ones. A module's layers keep their names."""
    if isinstance(model, nn.Module):
        return GrayToColour(model)
    if isinstance(getattr(model, "__self__", None), nn.Module):
        return GrayToColour(owner(model), model.__name__)
    return partial(_call_in_colour, model)


def _call_in_colour(model: Model, gray: Tensor) -> Any:
    return model(gray.repeat(1, 3, 1, 1))


def preparation(model: Model) -> Prepared | None:
    """Give the `Prepared` wrapper of a model, if it has one."""
    module = model.network if isinstance(model, GrayToColour) else model
    return module if isinstance(module, Prepared) else None


def root(model: Model) -> nn.Module:
    """Give the module whose `named_modules()` name the layers, which is the one inside any wrappers."""
    module = owner(model)
    return root(module.network) if isinstance(module, Prepared | GrayToColour) else module
