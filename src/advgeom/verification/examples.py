"""The upper side of a certificate: adversarial examples that the judge has confirmed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.goal import Goal
from advgeom.attacks.run import margin_tolerance
from advgeom.models.classifier import OpenClassifier
from advgeom.threat.model import ThreatModel

LINE_POINTS = 32  # multiples of a candidate that the judge sees at once
LINE_ROUNDS = 2  # each narrows the search to the gap below the nearest multiple that fools the model


@dataclass
class NearestExample:
    """The nearest confirmed example for one input. Points are flat rows, as `threat` makes them."""

    classifier: OpenClassifier
    threat: ThreatModel
    clean: Tensor
    label: Tensor
    point: Tensor
    distance: float

    def offer(self, perturbation: Tensor) -> float:
        """Judge a candidate of the verifier and its shorter multiples. Return the least distance so far."""
        difference = perturbation.to(self.clean)[None]
        perturbation = self.threat.perturbation(torch.zeros_like(difference), difference)
        perturbation = self.threat.project(perturbation, self.threat.box(self.clean[None]))
        threat = self.threat[torch.zeros(LINE_POINTS, dtype=torch.int64)]
        clean = self.clean.expand(LINE_POINTS, -1)
        low, high = 0.0, 1.0
        for _ in range(LINE_ROUNDS):
            scales = torch.linspace(low, high, LINE_POINTS + 1).to(self.clean)
            points = threat.apply(clean, scales[1:, None] * perturbation)
            distances = threat.distance(threat.perturbation(clean, points)).where(
                self._fools(points), math.inf
            )
            nearest = int(distances.argmin())
            if not distances[nearest] < self.distance:
                break
            self.point = points[nearest]
            self.distance = float(distances[nearest])
            low, high = scales[nearest : nearest + 2].tolist()
        return self.distance

    def _fools(self, points: Tensor) -> Tensor:
        """Mark the points that the model misclassifies by more than rounding, which varies by batch."""
        scores = self.classifier.scores(self.threat.unflatten(points))
        labels = self.label.to(points.device).expand(len(points))
        tolerance = margin_tolerance(scores.logits, self.classifier.precision)
        goal = Goal(reject=self.classifier.reject_class)
        return goal.met(scores, labels, None) & (goal.margin(scores.logits, labels, None) >= tolerance)
