"""The pointwise models that Paiton et al. (2020) compare with sparse coding, and divisive normalisation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive

# The paper's Table 1. KL_WEIGHT is absent from it, and comes from the authors' code.
SPARSITY = 1.25  # lambda
KEEP = 0.3  # the share of the ReLU code that dropout leaves
RELU_PENALTIES, SIGMOID_PENALTIES = (0.002, 0.0001), (0.06, 1.0)  # beta_1, beta_2
TARGET_ACTIVITY, KL_WEIGHT = 0.01, 8.0  # rho, gamma
LEAST_POWER = 1e-3  # as a share of the mean: weaker directions are left out of the sphering


class DivisiveNormalisation(nn.Module):
    """max(a_i, 0)^2 / (semisaturation^2 + the mean of a_j^2), over axis 1 (Carandini and Heeger 2012)."""

    semisaturation: Tensor

    def __init__(self, semisaturation: float = 1.0) -> None:
        super().__init__()
        require_positive("semisaturation", semisaturation)
        self.register_buffer("semisaturation", torch.tensor(float(semisaturation)))

    def forward(self, drive: Tensor) -> Tensor:
        return drive.relu().square() / (self.semisaturation**2 + drive.square().mean(1, keepdim=True))


class Autoencoder(nn.Module):
    """Returns its code. Training minimises `loss` on what `prepare` returns, and ends with `finish`."""

    def __init__(self, shape: Sequence[int], neurons: int, code: nn.Module, bias: bool) -> None:
        super().__init__()
        require_count("neurons", neurons)
        self.encoder, self.code = nn.Linear(math.prod(shape), neurons, bias), code
        self.encoder.weight.data /= 10  # the weight decay is too weak to clear away a larger start
        self.spread = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return self.code(self.encoder(x.flatten(1)))

    def prepare(self, x: Tensor) -> Tensor:
        """The training inputs as rows of unit power, so that the settings suit data of any scale."""
        self.spread = float(x.square().mean().sqrt())
        if not self.spread:
            raise AdvgeomError("The training inputs are all zero. Pass data with something to learn.")
        return x.flatten(1) / self.spread

    def loss(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def finish(self) -> None:
        """Adapt the trained weights to inputs as they came."""
        raise NotImplementedError

    def reconstruct(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class LinearAutoencoder(Autoencoder):
    """Reconstruction ICA (Le et al. 2011): |W^T a - x|^2 / lambda + sum log cosh a, for a = W x.

    Rows have length one. They are learned from sphered inputs, within the directions in which those
    vary: otherwise most rows hide where there is no signal. They are then applied to inputs as they are.
    """

    def __init__(self, shape: Sequence[int], neurons: int = 768) -> None:
        super().__init__(shape, neurons, nn.Identity(), bias=False)
        self.unused = torch.zeros(math.prod(shape), 0)

    def prepare(self, x: Tensor) -> Tensor:
        rows = super().prepare(x)
        powers, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
        used = powers > LEAST_POWER
        self.unused = directions[:, ~used]
        return rows @ (directions[:, used] / powers[used].sqrt() @ directions[:, used].T)

    def loss(self, rows: Tensor) -> Tensor:
        """On sphered inputs the mean error is |W^T W - I|^2, which spares the gradient a batch's noise."""
        weight = self._filters()
        code = rows @ weight.T
        error = (weight.T @ weight).square().sum() - 2 * len(weight) + len(self.unused) - self.unused.shape[1]
        log_cosh = code + nn.functional.softplus(-2 * code) - math.log(2)
        return error / SPARSITY + log_cosh.sum() / len(rows)

    def finish(self) -> None:
        self.encoder.weight.data = self._filters().detach()

    def reconstruct(self, x: Tensor) -> Tensor:
        """By least squares, since unit rows that outnumber the inputs would amplify them."""
        return (self.encoder(x.flatten(1)) @ torch.linalg.pinv(self.encoder.weight, rtol=1e-4).T).view_as(x)

    def _filters(self) -> Tensor:
        weight = self.encoder.weight
        return nn.functional.normalize(weight - weight @ self.unused @ self.unused.T)


class DivisiveAutoencoder(LinearAutoencoder):
    """The linear model's filters, then divisive normalisation with the inputs' RMS as its semisaturation."""

    code: DivisiveNormalisation

    def __init__(self, shape: Sequence[int], neurons: int = 768) -> None:
        super().__init__(shape, neurons)
        self.code = DivisiveNormalisation()

    def finish(self) -> None:
        super().finish()
        self.code.semisaturation.fill_(self.spread)


class _Untied(Autoencoder):
    def __init__(self, shape: Sequence[int], neurons: int, code: nn.Module) -> None:
        super().__init__(shape, neurons, code, bias=True)
        self.decoder = nn.Linear(neurons, math.prod(shape))
        self.decoder.weight.data /= 10

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decoder(self(x)).view_as(x)

    def finish(self) -> None:
        self.encoder.weight.data /= self.spread
        for part in self.decoder.parameters():
            part.data *= self.spread

    def _cost(self, rows: Tensor, code: Tensor, decay: float, unit_norm: float) -> Tensor:
        """Half of |x - decoded|^2 + beta_1 sum |w|^2 + beta_2 sum (1 - |w|^2)^2, over columns w."""
        powers = torch.cat([part.weight.square().sum(0) for part in (self.encoder, self.decoder)])
        error = (self.decoder(code) - rows).square().sum() / len(rows)
        return (error + decay * powers.sum() + unit_norm * (1 - powers).square().sum()) / 2


class ReluAutoencoder(_Untied):
    """Rectified neurons, trained with dropout."""

    def __init__(self, shape: Sequence[int], neurons: int = 768) -> None:
        super().__init__(shape, neurons, nn.ReLU())

    def loss(self, rows: Tensor) -> Tensor:
        return self._cost(rows, nn.functional.dropout(self(rows), 1 - KEEP, self.training), *RELU_PENALTIES)


class SigmoidAutoencoder(_Untied):
    """The sparse autoencoder of Ng (2011): adds gamma sum KL(rho || each neuron's mean over the batch)."""

    def __init__(self, shape: Sequence[int], neurons: int = 768) -> None:
        super().__init__(shape, neurons, nn.Sigmoid())
        nn.init.constant_(self.encoder.bias, math.log(TARGET_ACTIVITY))

    def loss(self, rows: Tensor) -> Tensor:
        code, rho = self(rows), TARGET_ACTIVITY
        mean = code.mean(0).clamp(1e-6, 1 - 1e-6)
        divergence = rho * (rho / mean).log() + (1 - rho) * ((1 - rho) / (1 - mean)).log()
        return self._cost(rows, code, *SIGMOID_PENALTIES) + KL_WEIGHT * divergence.sum()
