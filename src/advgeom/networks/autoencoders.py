"""The pointwise models that Paiton et al. (2020) compare with sparse coding, and divisive normalisation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive

# The next five are from the paper's Table 1.
# lambda, the weight of the linear model's sparsity against its reconstruction error.
SPARSITY = 1.25
# The share of the ReLU code that dropout leaves.
KEEP = 0.3
# beta_1 and beta_2 of the ReLU model: its weight decay, and the pull of its weights to length one.
RELU_PENALTIES = (0.002, 0.0001)
# The same for the sigmoid model.
SIGMOID_PENALTIES = (0.06, 1.0)
# rho, the mean activity that each sigmoid neuron is drawn to.
TARGET_ACTIVITY = 0.01
# gamma, the weight of that pull. It is not in the paper, and comes from the authors' code.
KL_WEIGHT = 8.0
# Directions with less than this share of the mean power are left out, as sphering would amplify their noise.
LEAST_POWER = 1e-3
# Weights start this many times smaller than torch's, since the weight decay is too weak to clear more away.
INITIAL_SHRINK = 10
# Singular values below this share of the largest are rounding, left by the directions that are left out.
RANK_TOLERANCE = 1e-4
# A mean activity stays this far from 0 and 1, where the divergence is infinite.
ACTIVITY_MARGIN = 1e-6


class DivisiveNormalisation(nn.Module):
    """Divides each neuron's rectified energy by that of its population (Carandini and Heeger 2012).

    The response to the drives a, which lie along axis 1, is

        r_i = max(a_i, 0)^2 / (semisaturation^2 + mean_j a_j^2).

    Parameters
    ----------
    semisaturation
        The population's RMS drive at which a response is halved.

    Raises
    ------
    AdvgeomError
        If `semisaturation` is not positive.

    Examples
    --------
    >>> DivisiveNormalisation()(torch.tensor([[1.0, -1.0]]))
    tensor([[0.5000, 0.0000]])
    """

    semisaturation: Tensor

    def __init__(self, semisaturation: float = 1.0) -> None:
        super().__init__()
        require_positive("semisaturation", semisaturation)
        self.register_buffer("semisaturation", torch.tensor(float(semisaturation)))

    def forward(self, drive: Tensor) -> Tensor:
        return drive.relu().square() / (self.semisaturation**2 + drive.square().mean(1, keepdim=True))


class Autoencoder(nn.Module):
    """An autoencoder whose forward pass returns the code, so that its neurons can be studied.

    Training minimises `loss` on the rows that `prepare` returns, and ends with `finish`.

    Parameters
    ----------
    shape
        The shape of one input.
    neurons
        The length of the code.
    code
        The nonlinearity after the encoder's weights.
    bias
        Whether the encoder has a bias.
    """

    def __init__(self, shape: Sequence[int], neurons: int, code: nn.Module, bias: bool) -> None:
        super().__init__()
        require_count("neurons", neurons)
        self.encoder = nn.Linear(math.prod(shape), neurons, bias)
        self.encoder.weight.data /= INITIAL_SHRINK
        self.code = code
        self.input_rms = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return self.code(self.encoder(x.flatten(1)))

    def prepare(self, x: Tensor) -> Tensor:
        """Return the training inputs as rows of unit power, so that the settings suit data of any scale."""
        self.input_rms = float(x.square().mean().sqrt())
        if not self.input_rms:
            raise AdvgeomError("The training inputs are all zero. Pass data with something to learn.")
        return x.flatten(1) / self.input_rms

    def loss(self, rows: Tensor) -> Tensor:
        """Return the mean training loss of a batch of prepared rows."""
        raise NotImplementedError

    def finish(self) -> None:
        """Undo the preparation in the trained weights, so that they take the original inputs."""
        raise NotImplementedError

    def reconstruct(self, x: Tensor) -> Tensor:
        """Encode and decode a batch of inputs."""
        raise NotImplementedError


class LinearAutoencoder(Autoencoder):
    """Reconstruction ICA (Le et al. 2011): |W^T a - x|^2 / lambda + sum log cosh a, for a = W x.

    Rows have length one. They are learned from sphered inputs, within the directions in which those
    vary: otherwise most rows hide where there is no signal. They are then applied to inputs as they are.
    """

    unused: Tensor  # Its columns are the directions in which the training inputs do not vary.
    unsphering: Tensor  # Takes prepared rows back to inputs of unit power.

    def __init__(self, shape: Sequence[int], neurons: int = 768) -> None:
        super().__init__(shape, neurons, nn.Identity(), bias=False)
        self.register_buffer("unused", torch.zeros(math.prod(shape), 0), persistent=False)
        self.register_buffer("unsphering", torch.zeros(0), persistent=False)

    def prepare(self, x: Tensor) -> Tensor:
        """Return the training inputs sphered, and note the directions in which they do not vary."""
        rows = super().prepare(x)
        covariance = rows.T @ rows / len(rows)
        powers, directions = torch.linalg.eigh(covariance.cpu())  # MPS has no eigh.
        used = powers > LEAST_POWER
        self.unused = directions[:, ~used].to(rows.device)
        sphering = directions[:, used] / powers[used].sqrt() @ directions[:, used].T
        self.unsphering = covariance @ sphering.to(rows.device)
        return rows @ sphering.to(rows.device)

    def loss(self, rows: Tensor) -> Tensor:
        """Return the loss, with the mean error in closed form, which spares the gradient a batch's noise.

        On sphered inputs that error is |W^T W - I|^2 = |W^T W|^2 - 2 neurons + dimensions.
        """
        weight = self._filters()
        inputs, left_out = self.unused.shape
        error = (weight.T @ weight).square().sum() - 2 * len(weight) + inputs - left_out
        return error / SPARSITY + self._sparsity(rows @ weight.T).sum() / len(rows)

    def finish(self) -> None:
        self.encoder.weight.data = self._filters().detach()

    def reconstruct(self, x: Tensor) -> Tensor:
        """Decode by least squares, since W^T would amplify the inputs when unit rows outnumber them."""
        decoder = torch.linalg.pinv(self.encoder.weight, rtol=RANK_TOLERANCE)
        return (self.encoder(x.flatten(1)) @ decoder.T).view_as(x)

    def _sparsity(self, drive: Tensor) -> Tensor:
        """Return log cosh of each drive."""
        return drive + nn.functional.softplus(-2 * drive) - math.log(2)

    def _filters(self) -> Tensor:
        """Return the weights without their unused directions, as rows of length one."""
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
        self.code.semisaturation.fill_(self.input_rms)


class _Untied(Autoencoder):
    """An autoencoder whose decoder has weights of its own."""

    def __init__(self, shape: Sequence[int], neurons: int, code: nn.Module) -> None:
        super().__init__(shape, neurons, code, bias=True)
        self.decoder = nn.Linear(neurons, math.prod(shape))
        self.decoder.weight.data /= INITIAL_SHRINK

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decoder(self(x)).view_as(x)

    def finish(self) -> None:
        self.encoder.weight.data /= self.input_rms
        for part in self.decoder.parameters():
            part.data *= self.input_rms

    def _cost(self, rows: Tensor, code: Tensor, decay: float, unit_norm: float) -> Tensor:
        """Return half of |x - decoded|^2 + beta_1 sum |w|^2 + beta_2 sum (1 - |w|^2)^2, over columns w."""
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
        code = self(rows)
        rho = TARGET_ACTIVITY
        mean = code.mean(0).clamp(ACTIVITY_MARGIN, 1 - ACTIVITY_MARGIN)
        divergence = rho * (rho / mean).log() + (1 - rho) * ((1 - rho) / (1 - mean)).log()
        return self._cost(rows, code, *SIGMOID_PENALTIES) + KL_WEIGHT * divergence.sum()
