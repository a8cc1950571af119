"""Two kinds of neuron that combine several filters: energy models, and learned divisive normalisation.

Paiton et al. (2020) name both as models to compare with, and leave that to future work. Both learn their
filters as the linear autoencoder does.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advgeom.core.validation import require_count
from advgeom.networks.autoencoders import LinearAutoencoder

# Keeps the root of a pair's energy differentiable at zero. Sphered drives have a power of about one.
ENERGY_FLOOR = 0.01
# The inputs of a batch from which the normalisation learns. It needs fewer than the filters do.
NORMALISATION_ROWS = 128


class LearnedNormalisation(nn.Module):
    """Divisive normalisation with a weight for each pair of neurons (Schwartz and Simoncelli 2001).

    The response to the drives a, of shape (n, neurons), is

        r_i = max(a_i, 0)^2 / v_i,    v_i = semisaturation_i^2 + sum over j != i of weight_ij a_j^2.

    Minimising `surprise` makes v_i the best prediction of a_i^2 from the other neurons. The parameters are
    logarithms, so that the weights stay positive.

    Parameters
    ----------
    neurons
        The size of the population. At first all weights are equal.

    Raises
    ------
    AdvgeomError
        If `neurons` is no positive whole number.
    """

    def __init__(self, neurons: int) -> None:
        super().__init__()
        require_count("neurons", neurons)
        self.log_weight = nn.Parameter(torch.full((neurons, neurons), -math.log(2 * neurons)))
        self.log_semisaturation = nn.Parameter(torch.full((neurons,), -math.log(2) / 2))

    def forward(self, drive: Tensor) -> Tensor:
        return drive.relu().square() / self.variance(drive)

    def variance(self, drive: Tensor) -> Tensor:
        """Return each neuron's divisor v."""
        weight = self.log_weight.exp()
        between = weight - weight.diagonal().diag_embed()
        return nn.functional.linear(drive.square(), between, (2 * self.log_semisaturation).exp())

    def surprise(self, drive: Tensor) -> Tensor:
        """Return the mean negative log-likelihood of the drives, if each is normal with variance v."""
        variance = self.variance(drive)
        return (variance.log() + drive.square() / variance).sum() / (2 * len(drive))


class LearnedDivisiveAutoencoder(LinearAutoencoder):
    """The linear model's filters, then a `LearnedNormalisation` that is fitted to their responses."""

    code: LearnedNormalisation

    def __init__(self, shape: Sequence[int], neurons: int = 768) -> None:
        super().__init__(shape, neurons)
        self.code = LearnedNormalisation(neurons)

    def loss(self, rows: Tensor) -> Tensor:
        """Add the normalisation's loss on the unsphered inputs. It does not move the filters."""
        with torch.no_grad():
            drive = rows[:NORMALISATION_ROWS] @ self.unsphering @ self._filters().T
        return super().loss(rows) + self.code.surprise(drive)

    def finish(self) -> None:
        super().finish()
        self.code.log_semisaturation.data += math.log(self.input_rms)


class _PairEnergy(nn.Module):
    """Adds the squares of each two neighbouring drives."""

    def forward(self, drive: Tensor) -> Tensor:
        return drive.unflatten(1, (-1, 2)).square().sum(2)


class EnergyAutoencoder(LinearAutoencoder):
    """Energy neurons, r = (w . x)^2 + (w' . x)^2 for two filters at right angles: a sigma-pi model.

    The filters are learned by independent subspace analysis (Hyvärinen and Hoyer 2000), with the sum of the
    roots of the responses as the sparsity penalty. On natural images, a pair comes to differ mostly in phase.
    """

    def __init__(self, shape: Sequence[int], neurons: int = 768) -> None:
        require_count("neurons", neurons)
        super().__init__(shape, 2 * neurons)
        self.code = _PairEnergy()

    def _sparsity(self, drive: Tensor) -> Tensor:
        return 2 * (self.code(drive) + ENERGY_FLOOR).sqrt()  # once for each of the two filters

    def _filters(self) -> Tensor:
        """Also turn each second filter to right angles with the first, or the two would become copies."""
        first, second = super()._filters().unflatten(0, (-1, 2)).unbind(1)
        second = second - first * (first * second).sum(1, keepdim=True)
        return torch.stack([first, nn.functional.normalize(second)], 1).flatten(0, 1)
