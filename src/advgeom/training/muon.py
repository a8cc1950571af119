"""The Muon optimiser, which needs fewer passes over the data than Adam when every pass is costly."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
SQUARES_MOMENTUM = 0.99  # Adam's second moment. Its usual 0.999 adapts too slowly for a run of few steps.
# The Newton-Schulz iteration of Jordan et al. (2024). Five rounds bring the singular values near 1.
QUINTIC = (3.4445, -4.775, 2.0315)
ROUNDS = 5
ADAM_SIZE = 0.2  # The usual root mean square of Adam's update, so that one learning rate serves both rules.
WIDEST_MATRIX = 256  # Past this shorter side, the iteration would cost many times a dense layer's own passes.
TINY = 1e-8  # Added to divisors. Gradients below it are rounding, and should not become full steps.


class Muon(torch.optim.Optimizer):
    """Momentum whose update of each weight matrix is orthogonalised (Jordan et al. 2024).

    With M = U S V' the Nesterov momentum of a matrix, the step is W <- W - lr * c * U V', where c gives the
    update the size of Adam's (Liu et al. 2025). Vectors and wide dense layers take Adam's step. Torch's own
    Muon takes no convolutions, and computes in bfloat16, which most processors emulate.
    """

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Move every weight that has a gradient."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    rule = _orthogonal_update if _suits_muon(weight) else _adam_update
                    update = rule(weight.grad.to_dense(), self.state[weight])
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, whose singular values are all near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = QUINTIC
    matrix = matrix / (matrix.norm() + TINY)
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def _suits_muon(weight: Tensor) -> bool:
    if weight.ndim < 2 or len(weight) == 1:
        return False
    return weight.ndim > 2 or min(weight.shape) <= WIDEST_MATRIX


def _orthogonal_update(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state["mean"] = torch.zeros_like(gradient)
    matrix = gradient.lerp(state["mean"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM).contiguous().flatten(1)
    return (orthogonalised(matrix) * (ADAM_SIZE * max(matrix.shape) ** 0.5)).reshape(gradient.shape)


def _adam_update(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    state["step"] += 1
    mean = state["mean"].lerp_(gradient, 1 - MOMENTUM) / (1 - MOMENTUM ** state["step"])
    square = state["square"].lerp_(gradient.square(), 1 - SQUARES_MOMENTUM)
    return mean / ((square / (1 - SQUARES_MOMENTUM ** state["step"])).sqrt() + TINY)
