"""The three classifiers of Pócoš, Bečková and Farkaš (2022), for inputs of any size.

The paper gives the depths and the widths of the two small networks. Kernel sizes, VGG widths and
dropout rates are not in it, and follow Polaško's 2025 implementation.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from advgeom.core.errors import AdvgeomError


def fully_connected(shape: Sequence[int], classes: int) -> nn.Module:
    """Build a classifier with two hidden layers of 128 ReLUs."""
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            fc1=nn.Linear(math.prod(shape), 128),
            relu1=nn.ReLU(),
            fc2=nn.Linear(128, 128),
            relu2=nn.ReLU(),
            logits=nn.Linear(128, classes),
        )
    )


def convolutional(shape: Sequence[int], classes: int) -> nn.Module:
    """Build a classifier with two blocks of 16 filters of 5x5, max-pooling and ReLU."""
    channels, height, width = image_shape(shape, least_side=16)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for i in (1, 2):
        layers[f"conv{i}"] = nn.Conv2d(channels, 16, 5)
        layers[f"pool{i}"] = nn.MaxPool2d(2)
        layers[f"relu{i}"] = nn.ReLU()
        channels = 16
        height = (height - 4) // 2
        width = (width - 4) // 2
    layers |= {"flatten": nn.Flatten(), "logits": nn.Linear(channels * height * width, classes)}
    return nn.Sequential(layers)


def vgg(shape: Sequence[int], classes: int) -> nn.Module:
    """Build a classifier with three VGG blocks, with batch norm and dropout, and then 256 ReLUs."""
    channels, height, width = image_shape(shape, least_side=8)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block, (filters, dropout) in enumerate([(32, 0.2), (64, 0.3), (128, 0.4)], 1):
        for i in (2 * block - 1, 2 * block):
            layers[f"conv{i}"] = nn.Conv2d(channels, filters, 3, padding=1, bias=False)
            layers |= {f"norm{i}": nn.BatchNorm2d(filters), f"relu{i}": nn.ReLU()}
            channels = filters
        layers |= {f"pool{block}": nn.MaxPool2d(2), f"drop{block}": nn.Dropout(dropout)}
    layers |= {
        "flatten": nn.Flatten(),
        "fc": nn.Linear(channels * (height // 8) * (width // 8), 256, bias=False),
        "norm7": nn.BatchNorm1d(256),
        "relu7": nn.ReLU(),
        "drop4": nn.Dropout(0.2),
        "logits": nn.Linear(256, classes),
    }
    return nn.Sequential(layers)


def image_shape(shape: Sequence[int], least_side: int) -> Sequence[int]:
    """Return `shape` if it is that of an image which is large enough to survive the pooling."""
    if len(shape) != 3 or min(shape[1:]) < least_side:
        raise AdvgeomError(
            f"Each input has shape {tuple(shape)}, but this network takes (channels, height, width) with at "
            f"least {least_side} pixels a side. Reshape the inputs, or use the network 'fc'."
        )
    return shape
