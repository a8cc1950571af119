"""The search for good multipliers: optimised slopes (alpha-CROWN) and split constraints (beta-CROWN).

Back-substitution through the reduced network gives each row the multiplier

    λ_i = c_i + s_i a_i ∓ beta_i,    where a = Mᵀλ.

For an unstable ReLU, s is the slope of the chord if a is negative, and otherwise any alpha in [0, 1] (Xu et
al. 2021). For a ReLU whose sign is fixed, s is 0 or 1, and beta ≥ 0 enforces that sign (Wang et al. 2021).
The gradient in alpha and beta comes from one forward pass through the same lines, so autograd is not needed.

All of this runs in float32 and proves nothing. `Reduced.dual_bound` does, from the multipliers found here.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.verification.reduced import Reduced

SLOPE_STEP = 0.4  # Adam's first step for alpha
SPLIT_STEP = 1.0  # and for beta, in units of the usual size of a multiplier
LAST_STEP = 0.1  # as a share of the first
MOMENTUM = 0.5
SQUARES_MOMENTUM = 0.9
AVERAGING = 0.25  # the weight of the newest point in the mean that estimates the relaxation's minimiser


class Ascent(NamedTuple):
    """The end of a search. All but the perturbations are (rows, batch).

    Attributes
    ----------
    multipliers, parameters
        The best λ, and the alpha or beta of each row that gave it.
    coefficients, values
        The last a, and the mean z, from which a ReLU is chosen for branching.
    perturbations
        The last and the mean minimisers of the relaxation, which may be adversarial examples.
    """

    multipliers: Tensor
    parameters: Tensor
    coefficients: Tensor
    values: Tensor
    perturbations: Tensor


class Relaxation:
    """A batch of linear relaxations of one reduced network, each with its own objective and bounds."""

    def __init__(self, network: Reduced, objective: Tensor, lower: Tensor, upper: Tensor) -> None:
        self.network = network.in_float32
        self.objective = objective.float()
        lower, upper = lower.float(), upper.float()
        top, bottom = upper.clamp_min(0), lower.clamp_max(0)
        self.unstable = ((top > 0) & (bottom < 0)).float()
        self.chord = (top / (top - bottom)).nan_to_num_(0)
        self.intercept = -self.chord * bottom
        self.side = (1 - self.unstable) * (1 - 2 * self.chord)  # 1 for z ≤ edge, and -1 for z ≥ edge
        self.edge = torch.where(self.side > 0, upper, lower)

    def ascend(self, parameters: Tensor, steps: int, split_unit: Tensor) -> Ascent:
        """Raise the bounds by Adam from a start, where `split_unit` is the usual size of each beta."""
        rates = torch.lerp(SPLIT_STEP * split_unit, self.unstable.new_tensor(SLOPE_STEP), self.unstable)
        ceiling = (1 / self.unstable).expand_as(parameters)
        momentum, squares = torch.zeros_like(parameters), torch.zeros_like(parameters)
        best = parameters.new_full(parameters.shape[1:], -math.inf)
        best_multipliers, best_parameters = momentum.clone(), parameters.clone()
        for step in range(steps):
            multipliers, coefficients, slopes = self._backward(parameters)
            point = self.network.region.minimiser(self.network.slopes(multipliers))
            values = self._forward(point, coefficients, slopes)
            violation = self.side * (values - self.edge)
            bound = (self.objective * values).addcmul_(parameters, violation).sum(0)
            better = (bound > best).float()
            best = torch.fmax(best, bound)
            best_multipliers.lerp_(multipliers, better)
            best_parameters.lerp_(parameters, better)
            if step == 0:
                mean_point, mean_values = point.clone(), values.clone()
            mean_point.lerp_(point, max(AVERAGING, 1 / (step + 1)))
            mean_values.lerp_(values, max(AVERAGING, 1 / (step + 1)))
            gradient = violation.addcmul_(coefficients.relu() * self.unstable, values)
            momentum.lerp_(gradient, 1 - MOMENTUM)
            squares.lerp_(gradient.square_(), 1 - SQUARES_MOMENTUM)
            correction = math.sqrt(1 - SQUARES_MOMENTUM ** (step + 1)) / (1 - MOMENTUM ** (step + 1))
            size = correction * LAST_STEP ** (step / steps)
            moved = parameters.addcdiv(momentum * rates, squares.sqrt().add_(1e-20), value=size)
            parameters = moved.clamp_min_(0).minimum(ceiling)
        return Ascent(
            best_multipliers, best_parameters, coefficients, mean_values, torch.cat([point, mean_point])
        )

    def _backward(self, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return λ, a and s, from the last layer to the first."""
        multipliers = self.objective.addcmul(self.side, parameters)
        coefficients = torch.zeros_like(multipliers)
        slopes = self.chord.expand_as(multipliers).clone()
        freedom = (parameters - self.chord).mul_(self.unstable)
        network = self.network
        for (layer, matrix), earlier in zip(network.from_earlier[::-1], network.layers[-2::-1], strict=True):
            coefficients[: layer.start].addmm_(matrix.transposed, multipliers[layer])
            slopes[earlier].addcmul_(freedom[earlier], coefficients[earlier].sign().relu_())
            multipliers[earlier].addcmul_(coefficients[earlier], slopes[earlier])
        return multipliers, coefficients, slopes

    def _forward(self, point: Tensor, coefficients: Tensor, slopes: Tensor) -> Tensor:
        """Return z at some perturbations, with each ReLU replaced by the line that `_backward` chose."""
        network = self.network
        values = torch.addmm(network.bias, network.from_inputs.plain, point.T)
        outputs = (1 - coefficients.sign().relu_()).mul_(self.intercept)
        for (layer, matrix), earlier in zip(network.from_earlier, network.layers, strict=False):
            outputs[earlier].addcmul_(slopes[earlier], values[earlier])
            values[layer].addmm_(matrix.plain, outputs[: layer.start])
        return values
