"""A small convolutional classifier whose first layer is a `ConvLCA`, and its control network."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advgeom.networks.proximity import image_shape
from advgeom.sparse import ConvLCA
from advgeom.sparse.layers import unit_atoms

# The filters of every layer. In the first, they make the code of a colour image 2.5 times overcomplete.
FILTERS = 64
# Each pixel lies under four positions of the first layer, so neighbouring positions compete too.
KERNEL_SIZE = 6
STRIDE = 3
PADDING = 2
# With inputs of unit variance, this threshold leaves about a tenth of the neurons active. Every step costs as
# much as the control's whole layer, so there are few, and they end short of the equilibrium.
LCA_SETTINGS: dict[str, Any] = {"threshold": 1.0, "steps": 10}
# The limit on the singular values of the atoms as a matrix. Random atoms of length one reach about this.
LARGEST_SINGULAR_VALUE = 1.75


class ConditionedConvLCA(ConvLCA):
    """A `ConvLCA` whose atoms return to length one, and are drawn apart, before each training pass.

    Gradient descent would otherwise make them long and alike. That shortens the default step, which the
    gradient does not see, until the few steps bring hardly any neuron to its threshold.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            left, values, right = torch.linalg.svd(self.weight.data.flatten(1).cpu(), full_matrices=False)
            with torch.autocast("cpu", enabled=False):
                atoms = unit_atoms(left * values.clamp(max=LARGEST_SINGULAR_VALUE) @ right)
            self.weight.data.copy_(atoms.view_as(self.weight))
        return super().forward(x)


def classifier(shape: Sequence[int], classes: int, *, sparse: bool) -> nn.Sequential:
    """Build three convolutional layers and a linear one. The first is a `ConvLCA` if `sparse`, else ReLUs."""
    channels, *sides = image_shape(shape, least_side=KERNEL_SIZE)
    geometry: dict[str, Any] = {"kernel_size": KERNEL_SIZE, "stride": STRIDE, "padding": PADDING}
    layers: OrderedDict[str, nn.Module] = OrderedDict(standardise=nn.BatchNorm2d(channels, affine=False))
    if sparse:
        layers["lca"] = ConditionedConvLCA(channels, FILTERS, **geometry | LCA_SETTINGS)
    else:
        layers |= {"conv1": nn.Conv2d(channels, FILTERS, **geometry), "relu1": nn.ReLU()}
    sides = [(side + 2 * PADDING - KERNEL_SIZE) // STRIDE + 1 for side in sides]
    for i in (2, 3):
        layers[f"conv{i}"] = nn.Conv2d(FILTERS, FILTERS, 3, stride=2, padding=1, bias=False)
        layers |= {f"norm{i}": nn.BatchNorm2d(FILTERS), f"relu{i}": nn.ReLU()}
        sides = [(side + 1) // 2 for side in sides]
    layers |= {"flatten": nn.Flatten(), "logits": nn.Linear(FILTERS * sides[0] * sides[1], classes)}
    return nn.Sequential(layers)
