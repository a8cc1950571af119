"""The networks of Paiton et al. (2020, Table 2): classifiers with and without LCA, and the LCA alone."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from advgeom.sparse import LCA

HIDDEN, SLOPE, DROPOUT = 512, 0.2, 0.5


class StandardisedCrop(nn.Module):
    """Each image scaled to zero mean and unit variance, then cut to its central `size` x `size` pixels."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        top, left = ((side - self.size) // 2 for side in x.shape[2:])
        x = nn.functional.layer_norm(x, x.shape[1:], eps=1 / 255**2)  # one gray level: flat images stay flat
        return x[:, :, top : top + self.size, left : left + self.size]


def front(shape: Sequence[int], crop: int | None) -> tuple[OrderedDict[str, nn.Module], int]:
    """The layers that turn an input into a vector, and that vector's length."""
    if crop is None:
        return OrderedDict(flatten=nn.Flatten()), math.prod(shape)
    return OrderedDict(crop=StandardisedCrop(crop), flatten=nn.Flatten()), shape[0] * crop**2


def dictionary(
    shape: Sequence[int], neurons: int, lca: dict[str, Any], crop: int | None = None
) -> nn.Sequential:
    """Inputs to their sparse code. `lca` holds the layer's settings."""
    layers, inputs = front(shape, crop)
    return nn.Sequential(layers | {"lca": LCA(inputs, neurons, **lca)})


def classifier(
    shape: Sequence[int],
    classes: int,
    neurons: int,
    depth: int,
    lca: dict[str, Any] | None = None,
    crop: int | None = None,
) -> nn.Sequential:
    """Two or three layers. The first is an LCA or, with as many weights, leaky ReLUs with dropout."""
    layers, inputs = front(shape, crop)
    if lca is None:
        layers |= {
            "fc1": nn.Linear(inputs, neurons),
            "relu1": nn.LeakyReLU(SLOPE),
            "drop1": nn.Dropout(DROPOUT),
        }
    else:
        layers["lca"] = LCA(inputs, neurons, **lca)
    if depth == 3:
        layers |= {
            "fc2": nn.Linear(neurons, HIDDEN),
            "relu2": nn.LeakyReLU(SLOPE),
            "drop2": nn.Dropout(DROPOUT),
        }
    return nn.Sequential(layers | {"logits": nn.Linear(HIDDEN if depth == 3 else neurons, classes)})
