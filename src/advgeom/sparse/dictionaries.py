"""Dictionaries as linear maps between inputs and codes, with whatever is worth computing only once."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from advgeom.core.matmul import linear
from advgeom.models.precision import full_precision
from advgeom.sparse._kernels.simd import LANES, PANEL, SHORT

POWER_STEPS = 40  # of the power iteration, whose error the margin in `stable_step` has to cover
PROBE_ATOMS = 8  # the side of the image on which a convolution's gain is measured, in atoms


def pad_last(tensor: Tensor, lanes: int = LANES) -> Tensor:
    """Return a contiguous copy with zeros added to the last axis, up to a whole number of SIMD vectors."""
    return functional.pad(tensor, (0, -tensor.shape[-1] % lanes)).contiguous()


class Dictionary:
    """The atoms W, one per row of `weight`. The weight must not change, since derived values are cached."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def using(self, weight: Tensor) -> "Dictionary":
        """Return the same kind of dictionary with other atoms."""
        return type(self)(weight)

    def analyse(self, x: Tensor) -> Tensor:
        """Return W x, the product of each atom with each input."""
        return linear(x, self.weight)

    def synthesise(self, code: Tensor, shape: torch.Size) -> Tensor:
        """Return a W, the inputs of this shape that the codes stand for. It is the adjoint of `analyse`."""
        return linear(code, self.weight.T)

    def correlate(self, code: Tensor, x: Tensor) -> Tensor:
        """Return the gradient of <code, analyse(x)> with respect to the weight."""
        return linear(code.T, x.T)

    def inhibition(self, shape: torch.Size, uses: int) -> Callable[[Tensor], Tensor]:
        """Return the product with the Gram matrix G = W W^T, in the form that is cheaper for `uses` codes."""
        neurons, inputs = self.weight.shape
        if uses * (2 * inputs - neurons) <= neurons * inputs:
            return lambda code: self.analyse(self.synthesise(code, shape))
        return lambda code: code @ self.gram[:neurons, :neurons]

    def probe_shape(self) -> tuple[int, ...]:
        """Return the shape of the input on which `gain` is measured."""
        return (self.weight.shape[1],)

    @cached_property
    def gain(self) -> float:
        """The largest eigenvalue of G, from below, by power iteration from a fixed random start."""
        frozen = self.using(self.weight.detach())
        shape = torch.Size(self.probe_shape())
        vector = torch.from_numpy(np.random.default_rng(0).standard_normal((1, *shape))).to(frozen.weight)
        for _ in range(POWER_STEPS):
            before = vector / vector.abs().amax().clamp_min(torch.finfo(vector.dtype).tiny)
            vector = frozen.synthesise(frozen.analyse(before), shape)
        return float(vector.norm()) / max(float(before.norm()), 1.0)

    @property
    def stable_step(self) -> float:
        """A step size at which the energy always falls: min(1, 2 / gain), with a tenth to spare."""
        return 1 / max(1.0, self.gain / 1.8)

    @property
    def default_step(self) -> float:
        """A step of about min(1, 1 / gain), rounded to a quarter octave so that it has no gradient."""
        return 2 ** (-round(4 * math.log2(min(max(1.0, self.gain), 1e300))) / 4)

    @cached_property
    def atoms(self) -> Tensor:
        """The atoms as rows, with both axes padded for the kernels."""
        return functional.pad(pad_last(self.weight.flatten(1)), (0, 0, 0, -len(self.weight) % LANES))

    @cached_property
    def gram(self) -> Tensor:
        """The padded Gram matrix G. It is always in full precision, because the equilibrium may reuse it."""
        with full_precision():
            return linear(self.atoms, self.atoms)

    @cached_property
    def panels(self) -> Tensor:
        """The atoms as `simd.correlate` reads them."""
        return self.atoms[:, : self.weight[0].numel()].unflatten(0, (-1, PANEL)).mT.contiguous()

    @cached_property
    def norms(self) -> Tensor:
        """The padded atoms' lengths, and after them the longest."""
        lengths = self.atoms.norm(dim=1)
        return torch.cat([lengths, lengths.amax(0, keepdim=True)])


class Convolution(Dictionary):
    """The atoms (neurons, channels, height, width), repeated at every `stride` of a zero-padded image."""

    def __init__(self, weight: Tensor, stride: tuple[int, int], padding: tuple[int, int]) -> None:
        super().__init__(weight)
        self.stride = stride
        self.padding = padding

    def using(self, weight: Tensor) -> "Convolution":
        return Convolution(weight, self.stride, self.padding)

    def analyse(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weight, None, self.stride, self.padding)

    def synthesise(self, code: Tensor, shape: torch.Size) -> Tensor:
        sides = zip(shape[1:], self.weight.shape[2:], self.stride, self.padding, strict=True)
        spare = [(side + 2 * pad - size) % stride for side, size, stride, pad in sides]
        return functional.conv_transpose2d(code, self.weight, None, self.stride, self.padding, spare)

    def correlate(self, code: Tensor, x: Tensor) -> Tensor:
        return conv2d_weight(x, self.weight.shape, code, self.stride, self.padding)

    def inhibition(self, shape: torch.Size, uses: int) -> Callable[[Tensor], Tensor]:
        return lambda code: self.analyse(self.synthesise(code, shape))

    @cached_property
    def atoms(self) -> Tensor:
        """The atoms as rows, with the channels last and each row of pixels padded to whole short vectors."""
        return pad_last(pad_last(self.weight.permute(0, 2, 3, 1).flatten(2), SHORT).flatten(1))

    @cached_property
    def panels(self) -> Tensor:
        """The atoms as `simd.correlate` reads them, with the channels last."""
        by_tap = pad_last(self.weight.permute(2, 3, 1, 0).flatten(0, 2), PANEL)
        return by_tap.unflatten(1, (-1, PANEL)).transpose(0, 1).contiguous()

    def probe_shape(self) -> tuple[int, ...]:
        """Return the shape of an image so wide that no larger one has a gain higher by a tenth."""
        sides = zip(self.weight.shape[2:], self.stride, strict=True)
        return (self.weight.shape[1], *(PROBE_ATOMS * max(size, stride) for size, stride in sides))


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per row so that it broadcasts against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def row_sum(tensor: Tensor) -> Tensor:
    """Add up each row of a batch."""
    return tensor.flatten(1).sum(1)
