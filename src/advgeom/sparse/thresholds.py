"""The LCA's threshold functions, each with the sparsity penalty that it minimises."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from advgeom.sparse.dictionaries import row_sum


class Rule(NamedTuple):
    """The threshold function T, and the cost that it minimises.

    Neurons lie along axis 1, in groups of `group_size` neighbours. A group is thresholded by the length of
    its potentials, so its neurons do not compete to be the only active one (Paiton, Shepard, Chan and
    Olshausen 2020). The soft threshold is then T(u) = u max(1 - threshold / |u_group|, 0).
    """

    threshold: float
    signed: bool
    hard: bool
    group_size: int = 1

    @property
    def for_kernels(self) -> tuple[float, bool, bool]:
        """The rule as the kernels take it. They know no groups."""
        return self.threshold, self.signed, self.hard

    def excitation(self, u: Tensor) -> Tensor:
        """Return, for each neuron, what is compared with the threshold."""
        if self.group_size == 1:
            return u.abs() if self.signed else u
        squares = self._group_sums(self._rectified(u).square())
        return squares.where(squares > 0, 1).sqrt() * (squares > 0)  # a root has no gradient at zero

    def code(self, u: Tensor) -> Tensor:
        """Return the code T(u) of some potentials."""
        if self.hard:
            return torch.where(self.excitation(u) > self.threshold, self._rectified(u), 0)
        if self.group_size == 1:
            return functional.softshrink(u, self.threshold) if self.signed else (u - self.threshold).relu_()
        length = self.excitation(u)
        return self._rectified(u) * ((length - self.threshold).relu() / length.where(length > 0, 1))

    def cost(self, code: Tensor) -> Tensor:
        """Return each code's penalty: threshold times the groups' lengths, or threshold^2 / 2 for each."""
        lengths = self.excitation(code)
        if self.hard:
            return row_sum((lengths != 0).to(code.dtype)) * (self.threshold**2 / 2 / self.group_size)
        return row_sum(lengths) * (self.threshold / self.group_size)

    def curvature(self, code: Tensor, direction: Tensor) -> Tensor:
        """Multiply a direction on the code's support by the soft penalty's Hessian, which needs groups."""
        length = self.excitation(code)
        length = length.where(length > 0, 1)
        along = code * self._group_sums(code * direction) / length.square()
        return self.threshold * (direction - along) / length

    def _rectified(self, u: Tensor) -> Tensor:
        return u if self.signed else u.relu()

    def _group_sums(self, values: Tensor) -> Tensor:
        groups = values.unflatten(1, (-1, self.group_size))
        return groups.sum(2, keepdim=True).expand_as(groups).flatten(1, 2)
