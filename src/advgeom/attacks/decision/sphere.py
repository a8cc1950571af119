"""Perturbations of a chosen size: how a direction is brought to it, and the least size that succeeds."""

import torch
from torch import Tensor

from advgeom.attacks.decision.oracle import Oracle

SATURATION = 2.0  # in Linf, a direction's typical feature overshoots the radius by this, and is clipped
LONGEST = 8  # times its length after clipping: the most that a direction may have before it
NEAREST_CROSSING = 1 / 32  # of the way to an example: the least at which the boundary is looked for
ROUGH_BISECTIONS = 5


class Sphere:
    """The valid perturbations around each input that keep the categories of its best example.

    Directions have the shape (inputs, points, features), and radii (inputs, points or 1, 1). A radius
    measures only the ordered features.
    """

    def __init__(self, oracle: Oracle) -> None:
        self.oracle = oracle
        best = oracle.task.best[:, None]
        self.categories = best * oracle.unordered
        self.low, self.high = (side.where(oracle.ordered, 0) for side in oracle.box)
        self._free = oracle.ordered.sum(2, keepdim=True).to(best)
        self._norm = oracle.task.threat.norm

    def best(self) -> tuple[Tensor, Tensor]:
        """Return the ordered part of each input's best example, and its radius."""
        direction = self.oracle.task.best[:, None] * self.oracle.ordered
        return direction, self.oracle.distance(direction)[..., None]

    def length(self, radius: Tensor) -> Tensor:
        """Return the L2 length to which `fitted` brings a direction."""
        return radius if self._norm == 2 else SATURATION * radius * self._free.sqrt()

    def fitted(self, direction: Tensor, radius: Tensor) -> Tensor:
        """Scale directions so that they have the radius once they are clipped."""
        for _ in range(2):  # clipping changes little after the first scaling
            counted = direction.clamp(self.low, self.high) if self._norm == 2 else direction
            direction = direction * (self.length(radius) / counted.norm(dim=2, keepdim=True)).nan_to_num(1, 1)
        # Where the bounds leave no room for the radius, the scaling would otherwise grow without end.
        longest = LONGEST * self.length(radius)
        return direction * (longest / direction.norm(dim=2, keepdim=True)).nan_to_num(1).clamp_max(1)

    def unblocked(self, direction: Tensor) -> Tensor:
        """Return directions without the part that the bounds clip away."""
        if self._norm == 2:
            return direction.clamp(self.low, self.high)
        return direction.where((direction > 0) & (self.high > 0) | (direction < 0) & (self.low < 0), 0)

    def point(self, direction: Tensor, radius: Tensor) -> Tensor:
        """Return the perturbation at the radius in each direction."""
        clipped = self.fitted(direction, radius).clamp(self.low, self.high)
        return self.categories + (clipped if self._norm == 2 else clipped.clamp(-radius, radius))

    def approach(self) -> None:
        """Bring each input's best example roughly to the boundary, along its own direction."""
        direction, radius = self.best()
        self.bisect(direction, NEAREST_CROSSING * radius, radius, ROUGH_BISECTIONS, radius.flatten() > 0)

    def bisect(self, direction: Tensor, near: Tensor, far: Tensor, steps: int, wanted: Tensor) -> None:
        """Search one direction for each input between two radii, on a logarithmic scale."""
        for _ in range(steps):
            middle = near.sqrt() * far.sqrt()
            met = self.oracle.ask(self.point(direction, middle), wanted).met[..., None]
            near, far = near.where(met, middle), torch.where(met, middle, far)
