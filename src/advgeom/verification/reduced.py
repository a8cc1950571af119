"""The network reduced to its unstable ReLUs, and the dual bound on which every later proof rests.

Within a region most ReLUs keep their sign, so they are linear and can be multiplied out. What remains is

    z = W δ + M relu(z) + b ± noise,

with one row for each unstable ReLU, and then one for each margin. M is block triangular, since a row reads
only earlier layers. Whatever the architecture, optimised slopes and branching then need two dense matrices.
"""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from advgeom.verification.crown import Crown
from advgeom.verification.graph import Relu
from advgeom.verification.region import Region

MOST_ENTRIES = 1 << 24  # in W and M together, which takes 128 MB in float64
# Convolutions leave most entries zero. A sparse product is faster below this density and from this size on.
SPARSE_DENSITY = 0.2
SPARSE_ENTRIES = 1 << 15


class Matrix:
    """A matrix that is stored for fast products with it and with its transpose."""

    def __init__(self, dense: Tensor) -> None:
        entries = int(dense.count_nonzero())
        self.plain, self.transposed = dense, dense.T
        self.cost = dense.numel()
        if dense.numel() >= SPARSE_ENTRIES and entries < SPARSE_DENSITY * dense.numel():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sparse", UserWarning)  # torch calls the format a beta
                self.plain = dense.to_sparse_csr()
                self.transposed = self.plain.t().to_sparse_csr()
            self.cost = round(entries / SPARSE_DENSITY)


@dataclass(frozen=True, eq=False)
class Reduced:
    """The system in the module's equation. Batches of values for its rows have the shape (rows, batch).

    Attributes
    ----------
    region
        Where δ lies.
    inputs, hidden, bias, noise
        W, M, b and the allowance for rounding. The last two are columns.
    lower, upper
        Bounds on z, as columns.
    sizes
        The number of rows in each layer. The margins are the last layer.
    """

    region: Region
    inputs: Tensor
    hidden: Tensor
    bias: Tensor
    noise: Tensor
    lower: Tensor
    upper: Tensor
    sizes: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.bias)

    @cached_property
    def layers(self) -> list[slice]:
        """The rows of each layer that has any."""
        return [slice(*ends) for ends in pairwise(accumulate(self.sizes, initial=0)) if ends[0] < ends[1]]

    @cached_property
    def from_inputs(self) -> Matrix:
        """W, ready for products."""
        return Matrix(self.inputs)

    @cached_property
    def from_earlier(self) -> list[tuple[slice, Matrix]]:
        """Each layer but the first, with its rows of M up to the layer's own columns."""
        return [(layer, Matrix(self.hidden[layer, : layer.start])) for layer in self.layers[1:]]

    @property
    def margins(self) -> slice:
        """The rows of the margins."""
        return self.layers[-1]

    @cached_property
    def in_float32(self) -> "Reduced":
        """A copy for the search for multipliers. Any multipliers are valid, so it needs no accuracy."""
        tensors: dict[str, Any] = {
            name: value.float() for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, region=self.region.in_float32(), **tensors)

    def without_inactive(self) -> "Reduced":
        """Drop the ReLUs that are never active."""
        keep = self.upper[:, 0] > 0
        keep[self.margins] = True
        sizes = tuple(int(part.sum()) for part in keep.split(self.sizes))
        rows = keep.nonzero()[:, 0]
        bias, noise, lower, upper = (part[rows] for part in (self.bias, self.noise, self.lower, self.upper))
        hidden = self.hidden[rows[:, None], rows]
        return Reduced(self.region, self.inputs[rows], hidden, bias, noise, lower, upper, sizes)

    def least_margin(self, perturbations: Tensor) -> Tensor:
        """Run the network on perturbations of shape (batch, features)."""
        z = torch.addmm(self.bias, self.from_inputs.plain, perturbations.T)
        for layer, matrix in self.from_earlier:
            z[layer] += matrix.plain @ z[: layer.start].relu()
        return z[self.margins].amin(0)

    def slopes(self, multipliers: Tensor) -> Tensor:
        """Return λᵀW, as (batch, features)."""
        return (self.from_inputs.transposed @ multipliers).T

    def dual_bound(
        self, objective: Tensor, multipliers: Tensor, lower: Tensor, upper: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Bound c·z from below where z lies between `lower` and `upper`, as `Region.bound_and_rate` does.

        With multipliers λ on the system's equations, c·z is

            λ·(W δ + b ± noise) + Σ_i [(c - λ)_i z_i + (Mᵀλ)_i relu(z_i)].

        Each part is minimised alone. A term of the sum is least at an end of its interval, or at the kink.
        This is valid for every λ, so nothing depends on how accurately λ was found.
        """
        multipliers = multipliers.to(self.bias.dtype)
        bound, rate = self.region.bound_and_rate(self.slopes(multipliers))
        on_outputs = torch.zeros_like(multipliers)
        for layer, matrix in self.from_earlier:
            on_outputs[: layer.start] += matrix.transposed @ multipliers[layer]
        terms = neuron_minima(objective - multipliers, on_outputs, lower, upper)
        terms += multipliers * self.bias - (multipliers.abs() + objective.abs()) * self.noise
        return bound + terms.sum(0), rate


def neuron_minima(on_input: Tensor, on_output: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Minimise p z + q relu(z) for z between `lower` and `upper`, value by value."""
    kink = lower.clamp_min(0).minimum(upper)
    at_lower, at_kink, at_upper = (on_input * z + on_output * z.relu() for z in (lower, kink, upper))
    return at_lower.minimum(at_kink).minimum(at_upper)


def reduce(crown: Crown, margins: Tensor) -> Reduced | None:
    """Multiply out the stable ReLUs, for the margins listed. Return None if that is too much."""
    graph = crown.graph
    relus = {index: node.source for index, node in enumerate(graph.nodes) if isinstance(node, Relu)}
    unstable = {index: crown.unstable(source) for index, source in relus.items()}
    sizes = (*map(len, unstable.values()), len(margins))
    work = sum(len(unstable[index]) * graph.row_work[source] for index, source in relus.items())
    if sum(sizes) * (sum(sizes) + len(crown.x)) > MOST_ENTRIES or work > crown.most_work:
        return None
    starts = dict(zip(relus, accumulate(sizes, initial=0), strict=False))
    hidden = crown.x.new_zeros(sum(sizes), sum(sizes))
    forms = []
    rows = slice(0, 0)

    def at_relu(index: int, coefficients: Tensor) -> tuple[Tensor, float]:
        hidden[rows, starts[index] : starts[index] + len(unstable[index])] = coefficients[:, unstable[index]]
        return coefficients * (crown.ranges[relus[index]].lower >= 0), 0.0

    matrix, offsets = graph.margins(crown.label)
    layers = [(source, unstable[index]) for index, source in relus.items() if len(unstable[index])]
    for position, (node, values) in enumerate([*layers, (graph.output, margins)]):
        for block in values.split(crown.block_rows):
            rows = slice(rows.stop, rows.stop + len(block))
            if position < len(layers):
                forms.append(crown.substitute_values(node, block, at_relu))
            else:
                forms.append(crown.substitute(node, matrix[block], at_relu))
    inputs, bias, noise = (torch.cat(parts) for parts in zip(*forms, strict=True))
    bias[-len(margins) :] += offsets[margins]
    lower = torch.cat(
        [*(crown.ranges[node].lower[values] for node, values in layers), crown.margins[margins]]
    )
    logits = crown.ranges[graph.output]
    highest = matrix.clamp_min(0) @ logits.upper + matrix.clamp_max(0) @ logits.lower + offsets
    upper = torch.cat([*(crown.ranges[node].upper[values] for node, values in layers), highest[margins]])
    bias, noise, lower, upper = (column[:, None] for column in (bias, noise, lower, upper))
    return Reduced(crown.region, inputs, hidden, bias, noise, lower, upper, sizes)
