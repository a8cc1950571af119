"""A table's perturbations by variable. A variable is one column, or a whole one-hot group."""

import math

import torch
from torch import Tensor

from advgeom.attacks.decision.oracle import Oracle

ROUNDING = 1e-5  # of a number of steps, so that a whole one is not rounded down


class Variables:
    """Converts between columns and variables, for tensors of shape (inputs, points, columns or variables).

    Attributes
    ----------
    count
        How many variables there are.
    unordered
        Marks those that hold a category.
    """

    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        threat, ones = oracle.task.threat, torch.ones_like(oracle.task.clean)
        self._owner = torch.arange(ones.shape[1], device=ones.device)
        self._whole = torch.zeros_like(oracle.unordered)
        if threat.columns is not None:
            group, self._whole = threat.columns.group, threat.columns.whole
            self._owner = self._owner.where(group < 0, -1 - group).unique(return_inverse=True)[1]
        self._step = threat.perturbation(0 * ones, ones)[:, None]
        self.count = int(self._owner.max()) + 1
        self.unordered = self._sums(oracle.unordered.to(ones)[None, None]) > 0

    def sizes(self, perturbation: Tensor) -> Tensor:
        """Return the square of the distance that each variable's change has by itself."""
        threat = self._oracle.repeated(perturbation.shape[1]).threat
        squares = threat.counted(perturbation.flatten(0, 1)).view_as(perturbation).square()
        if threat.norm == 2:
            return self._sums(squares)
        empty = squares.new_zeros(*squares.shape[:2], self.count)
        return empty.scatter_reduce_(2, self._owner.expand_as(squares), squares, "amax")

    def to_columns(self, values: Tensor) -> Tensor:
        """Give each column the value of its variable."""
        return values.gather(2, self._owner.expand(*values.shape[:2], -1))

    def filled(self, perturbation: Tensor, flexible: Tensor, radius: Tensor) -> Tensor:
        """Scale the `flexible` columns until the whole has the radius. Whole numbers round toward zero."""
        oracle = self._oracle
        if oracle.task.threat.norm == math.inf:
            stretched = (perturbation.sign() * radius).where(flexible, perturbation.clamp(-radius, radius))
            return self._truncated(stretched).where(~oracle.unordered, perturbation)
        # The continuous columns take up what the rounding and the bounds have left over.
        for scaled in (flexible, flexible & ~self._whole):
            room = radius.square() - oracle.distance(perturbation * ~scaled)[..., None].square()
            factor = room.clamp_min(0).sqrt() / (perturbation * scaled).norm(dim=2, keepdim=True)
            stretched = (perturbation * factor.nan_to_num(0, 0)).clamp(*oracle.box)
            perturbation = self._truncated(stretched).where(scaled, perturbation)
        return perturbation

    def _truncated(self, perturbation: Tensor) -> Tensor:
        if self._oracle.task.threat.columns is None:
            return perturbation
        steps = (perturbation / self._step * (1 + ROUNDING)).trunc()
        return (steps * self._step).where(self._whole, perturbation)

    def _sums(self, columns: Tensor) -> Tensor:
        empty = columns.new_zeros(*columns.shape[:2], self.count)
        return empty.scatter_add_(2, self._owner.expand_as(columns), columns)
