"""The linear maps of a graph. They act on batches of flat rows in float64."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input


@dataclass(frozen=True, eq=False)
class LinearMap(ABC):
    """A matrix W, whose entries are those of `weight` in an arrangement that the subclass knows."""

    weight: Tensor

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """Return W x for each row."""

    @abstractmethod
    def transposed(self, coefficients: Tensor) -> Tensor:
        """Return c W for each row c, which turns a linear function of the output into one of the input."""

    def rows(self, outputs: Tensor, size: int) -> Tensor:
        """Return some rows of W, which has `size` of them."""
        return self.transposed(self.weight.new_zeros(len(outputs), size).scatter_(1, outputs[:, None], 1))

    @property
    @abstractmethod
    def fan_in(self) -> int:
        """The most products that are summed for one output."""

    @cached_property
    def absolute(self) -> Self:
        """The map |W|."""
        return replace(self, weight=self.weight.abs())


@dataclass(frozen=True, eq=False)
class Scale(LinearMap):
    """Multiplies each value by its own weight."""

    def apply(self, x: Tensor) -> Tensor:
        return x * self.weight

    def transposed(self, coefficients: Tensor) -> Tensor:
        return coefficients * self.weight

    @property
    def fan_in(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class Gather(LinearMap):
    """Output i is the sum over k of weight[i, k] x[index[i, k]], as in pooling, padding and indexing."""

    index: Tensor
    inputs: int

    def apply(self, x: Tensor) -> Tensor:
        return (x[:, self.index] * self.weight).sum(2)

    def transposed(self, coefficients: Tensor) -> Tensor:
        products = (coefficients[:, :, None] * self.weight).flatten(1)
        index = self.index.flatten().expand_as(products)
        return coefficients.new_zeros(len(coefficients), self.inputs).scatter_add_(1, index, products)

    @property
    def fan_in(self) -> int:
        return self.index.shape[1]


@dataclass(frozen=True, eq=False)
class Dense(LinearMap):
    """A fully connected layer, applied to each run of `fan_in` consecutive values."""

    def apply(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, self.fan_in) @ self.weight.T).reshape(len(x), -1)

    def transposed(self, coefficients: Tensor) -> Tensor:
        runs = coefficients.reshape(-1, len(self.weight))
        used = runs.abs().sum(0).nonzero()[:, 0]  # inactive neurons, often the majority, have no coefficient
        return (runs.index_select(1, used) @ self.weight.index_select(0, used)).view(len(coefficients), -1)

    def rows(self, outputs: Tensor, size: int) -> Tensor:
        return (
            self.weight.index_select(0, outputs) if size == len(self.weight) else super().rows(outputs, size)
        )

    @property
    def fan_in(self) -> int:
        return self.weight.shape[1]


@dataclass(frozen=True, eq=False)
class Convolution(LinearMap):
    """A two-dimensional convolution between the shapes (channels, height, width) that it names."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def apply(self, x: Tensor) -> Tensor:
        images = x.reshape(-1, *self.input_shape)
        return torch.conv2d(images, self.weight, None, *self._geometry).flatten(1)

    def transposed(self, coefficients: Tensor) -> Tensor:
        shape = (len(coefficients), *self.input_shape)
        images = coefficients.reshape(-1, *self.output_shape)
        return conv2d_input(shape, self.weight, images, *self._geometry).flatten(1)

    @property
    def fan_in(self) -> int:
        return self.weight.shape[1:].numel()

    @property
    def _geometry(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]:
        return self.stride, self.padding, self.dilation, self.groups
