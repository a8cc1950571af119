"""What small random steps show about a gradient: whether it hides some slope, and whether it holds still.

Along the gradient itself, or along an example that was found with it, a hidden part does not show. Along a
random direction every part shows in proportion to its length. The margin is taken a step to either side of a
point, less what the gradient foretells. A hidden slope leaves two remainders of opposite sign. Kinks and
rounding leave remainders whose sum is about as large as their difference, and that is how they are set aside.

A fine ripple has a true gradient, which misleads because it points elsewhere a short way off.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from advgeom.attacks import row_noise
from advgeom.attacks.goal import Goal
from advgeom.attacks.result import Adversarial
from advgeom.attacks.search import SearchModel
from advgeom.models.classifier import OpenClassifier
from advgeom.threat.norms import unit_length

# Steps are uniform noise. Their reach is in root mean square changes of the input's L2 example.
WITHOUT_EXAMPLE = 0.01  # of the input's length, which stands in for that of a missing example
DIRECTIONS = 6
REACHES = (0.02, 0.2, 1, 4)  # the first suits single precision, and the others coarser arithmetic
JITTER = 3  # steps by which a point is first moved, since inputs and minimal examples often lie on kinks
ROUGHNESS = 3  # times the squared sums: what chance may add to the squared differences
EXPLAINED = 0.01  # squared remainders, as a share of the squared changes, after which no other reach is tried
TURN_REACH = 0.5
# Of the input's range. An honest robust network's gradient turns within a small part of its large distances.
LONGEST_TURN_REACH = 0.015


@dataclass(frozen=True)
class Surroundings:
    """The margin near one point for each input of an L2 attack, toward the class of its example."""

    classifier: OpenClassifier
    l2: Adversarial
    points: Tensor

    def hidden_shares(self) -> Tensor:
        """Return the length of what each gradient hides, as a share of the true slope's.

        A row is judged at the reach at which its gradient does best, since a hidden part shows at all.
        """
        least, hidden = torch.full((len(self.points),), math.inf), torch.zeros(len(self.points))
        for reach in REACHES:
            if not len(rows := (least > EXPLAINED).nonzero()[:, 0]):
                break
            opposed, common = Surroundings(self.classifier, self.l2[rows], self.points[rows])._remainders(
                reach
            )
            better = opposed + common < least[rows]
            least[rows[better]] = (opposed + common)[better]
            hidden[rows[better]] = (opposed - ROUGHNESS * common).clamp(0, 1).sqrt()[better]
        return hidden

    def turns(self) -> Tensor:
        """Return one less the cosine between the gradients at two nearby points, or 0 if one has none."""
        threat = self.l2.threat
        extent = threat.width if threat.bounded else self._values.abs().amax(1, keepdim=True)
        step = self._allowed((TURN_REACH * self._unit).clamp_max(LONGEST_TURN_REACH * extent))
        centre = self._inside(self._perturbation, step)
        first, second = (
            unit_length(self._gradient(self._valid(centre + step * self._noise(draw)))[1] * (step > 0))
            for draw in range(2)
        )
        return (1 - (first * second).sum(1)).where(first.any(1) & second.any(1), 0).cpu().float()

    def _remainders(self, reach: float) -> tuple[Tensor, Tensor]:
        """Return the squared differences and sums of the remainders, as shares of the squared changes."""
        threat, step = self.l2.threat, self._allowed(reach * self._unit)
        centre = self._inside(self._inside(self._perturbation, step) + JITTER * step * self._noise(-1), step)
        middle = self._valid(centre)
        value, gradient = self._gradient(middle)
        changes, slopes = [], []
        for draw in range(DIRECTIONS):
            for side in (1, -1):
                point = self._valid(centre + side * step * self._noise(draw))
                logits = self.classifier.logits(threat.unflatten(point))
                changes.append(Goal().margin(logits, *self._classes) - value)
                slopes.append((gradient * threat.perturbation(middle, point)).sum(1))
        actual, foretold = (
            torch.stack(one).cpu().double().view(DIRECTIONS, 2, -1) for one in (changes, slopes)
        )
        ahead, behind = (actual - foretold).unbind(1)
        whole = 2 * actual.square().sum((0, 1)).maximum(foretold.square().sum((0, 1)))
        opposed, common = ((ahead + side * behind).square().sum(0) / whole for side in (-1, 1))
        return opposed.nan_to_num(0).float(), common.nan_to_num(0).float()

    @cached_property
    def _clean(self) -> Tensor:
        return self.l2.threat.flatten(self.l2.inputs)

    @cached_property
    def _values(self) -> Tensor:
        """The inputs in the units of a perturbation."""
        return self.l2.threat.perturbation(torch.zeros_like(self._clean), self._clean)

    @cached_property
    def _perturbation(self) -> Tensor:
        return self.l2.threat.perturbation(self._clean, self.l2.threat.flatten(self.points))

    @cached_property
    def _unit(self) -> Tensor:
        length = self.l2.distance.nan_to_num(0, 0).to(self._clean)[:, None]
        length = length.where(length > 0, WITHOUT_EXAMPLE * self._values.norm(dim=1, keepdim=True))
        return length / math.sqrt(self._clean.shape[1])

    @cached_property
    def _classes(self) -> tuple[Tensor, Tensor]:
        assert self.l2.labels is not None
        goal, logits = Goal(reject=self.classifier.reject_class), self.classifier.logits(self.l2.examples)
        return self.l2.labels, goal.strongest_wrong_classes(logits, self.l2.labels, 1)[:, 0]

    def _allowed(self, step: Tensor) -> Tensor:
        """Fit a step to each feature's room. Discrete columns stay, as a gradient says nothing of a jump."""
        threat = self.l2.threat
        low, high = threat.box(self._clean)
        step = step.minimum((high - low) / 2)
        return step if threat.columns is None else step * ~threat.columns.whole

    def _inside(self, perturbation: Tensor, step: Tensor) -> Tensor:
        low, high = self.l2.threat.box(self._clean)
        return perturbation.clamp(low + step, high - step)

    def _noise(self, draw: int) -> Tensor:
        keys = row_noise.fork(row_noise.keys(self.points, self.l2.settings["seed"]), draw)
        return 2 * row_noise.draw(keys, self._clean.shape[1], self._clean.dtype) - 1

    def _valid(self, perturbation: Tensor) -> Tensor:
        return self.l2.threat.nearest_valid(self._clean, perturbation)

    def _gradient(self, point: Tensor) -> tuple[Tensor, Tensor]:
        threat = self.l2.threat
        value, gradient = margin_and_gradient(self.classifier, threat.unflatten(point), *self._classes)
        return value, threat.gradient(threat.flatten(gradient)).nan_to_num(0, 0, 0)


def margin_and_gradient(
    classifier: OpenClassifier, x: Tensor, labels: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the margin, and its gradient as the model gives it, NaN included."""
    own_gradient = classifier.without_surrogate()

    def run(rows: slice) -> tuple[Tensor, Tensor]:
        batch, own, other = (values[rows].to(classifier.device) for values in (x, labels, target))
        return SearchModel(own_gradient).gradient(batch, lambda logits: Goal().margin(logits, own, other))[1:]

    value, gradient = (
        torch.cat(column).to(x.device) for column in zip(*classifier.batches.map(run, len(x)), strict=True)
    )
    return value, gradient
