"""The networks of Paiton et al. (2020, Table 2): classifiers with and without LCA, and the LCA alone."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advgeom.networks.augmentation import mirror_half
from advgeom.networks.dropout import ByteDropout
from advgeom.sparse import LCA

# The slope of the leaky ReLUs below zero.
SLOPE = 0.2
# The variance of one gray level. It is added to each image's, so that a flat image stays flat.
VARIANCE_FLOOR = 1 / 255**2


class StandardisedCrop(nn.Module):
    """Scales each image to zero mean and unit variance, and then cuts it to `size` x `size` pixels.

    The cut is central. In training mode it is anywhere, and half of the images are mirrored.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.layer_norm(x, x.shape[1:], eps=VARIANCE_FLOOR)
        if not self.training:
            top, left = ((side - self.size) // 2 for side in x.shape[2:])
            return x[:, :, top : top + self.size, left : left + self.size]
        windows = mirror_half(x).unfold(2, self.size, 1).unfold(3, self.size, 1)
        tops, lefts = (torch.randint(places, (len(x),), device=x.device) for places in windows.shape[2:4])
        return windows[torch.arange(len(x), device=x.device), :, tops, lefts]


def input_layers(shape: Sequence[int], crop: int | None) -> tuple[OrderedDict[str, nn.Module], int]:
    """Return the layers that turn an input into a vector, and that vector's length."""
    if crop is None:
        return OrderedDict(flatten=nn.Flatten()), math.prod(shape)
    return OrderedDict(crop=StandardisedCrop(crop), flatten=nn.Flatten()), shape[0] * crop**2


def dictionary(
    shape: Sequence[int], neurons: int, lca: dict[str, Any], crop: int | None = None
) -> nn.Sequential:
    """Build a network that returns its input's sparse code. The parameters are those of `classifier`."""
    layers, inputs = input_layers(shape, crop)
    return nn.Sequential(layers | {"lca": LCA(inputs, neurons, **lca)})


def classifier(
    shape: Sequence[int],
    classes: int,
    neurons: int,
    depth: int,
    lca: dict[str, Any] | None = None,
    crop: int | None = None,
    hidden: int = 512,
    dropout: float = 0.5,
) -> nn.Sequential:
    """Build a classifier whose first layer is an LCA, or its control network with as many weights.

    Parameters
    ----------
    shape
        The shape of one input.
    classes
        The number of logits.
    neurons
        The width of the first layer.
    depth
        The number of layers with weights, 2 or 3.
    lca
        The keyword arguments of `LCA`. With None, the first layer has leaky ReLUs with dropout instead.
    crop
        The side to which images are cut after they are standardised. With None they are taken as they are.
    hidden
        The width of the second of three layers.
    dropout
        The probability of dropping a leaky ReLU in training.

    Returns
    -------
    nn.Sequential
        The untrained network.
    """
    layers, inputs = input_layers(shape, crop)
    if lca is None:
        layers |= {
            "fc1": nn.Linear(inputs, neurons),
            "relu1": nn.LeakyReLU(SLOPE),
            "drop1": ByteDropout(dropout),
        }
    else:
        layers["lca"] = LCA(inputs, neurons, **lca)
    if depth == 3:
        layers |= {
            "fc2": nn.Linear(neurons, hidden),
            "relu2": nn.LeakyReLU(SLOPE),
            "drop2": ByteDropout(dropout),
        }
    return nn.Sequential(layers | {"logits": nn.Linear(hidden if depth == 3 else neurons, classes)})
