"""The adversary of adversarial training, and the losses of PGD training and TRADES."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from advgeom.attacks.adversarial_training import ascend, noisy_start
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive
from advgeom.models.convolution import FixedConvolution
from advgeom.runtime.team import Team
from advgeom.threat import ThreatModel
from advgeom.training.loop import Batch
from advgeom.training.parallel import gathered

# The share of a run over which the budget grows. A full budget from the start stalls learning.
BUDGET_RAMP = 0.3
# Perturbations are carried from one epoch to the next if they fit in this. They are in every checkpoint too.
MEMORY_BYTES = 1 << 29
MEMORY_TYPE = torch.float16

# Takes the network and a batch, and returns the function of the perturbed inputs that the attack raises.
InnerLoss = Callable[[nn.Module, Batch], Callable[[Tensor], Tensor]]


def wrong_class_odds(network: nn.Module, batch: Batch) -> Callable[[Tensor], Tensor]:
    """Return the log odds of a wrong class. They rise with the cross-entropy, but never saturate."""

    def odds(x: Tensor) -> Tensor:
        logits, labels = network(x), batch.y[:, None]
        return logits.scatter(1, labels, -math.inf).logsumexp(1) - logits.gather(1, labels)[:, 0]

    return odds


@dataclass(frozen=True)
class Trades:
    """The loss CE(f(x), y) + beta * KL(f(x) || f(x')), in which x' maximises the KL (Zhang et al. 2019)."""

    beta: float

    def __call__(self, network: nn.Module, batch: Batch) -> Tensor:
        # In one pass, batch norm treats both halves alike, as it will in evaluation mode.
        clean, perturbed = network(torch.cat([batch.x, batch.perturbed])).chunk(2)
        return nn.functional.cross_entropy(clean, batch.y) + self.beta * _divergence(clean, perturbed).mean()

    @staticmethod
    def inner(network: nn.Module, batch: Batch) -> Callable[[Tensor], Tensor]:
        """Return the divergence from the answers on the clean inputs."""
        with torch.no_grad():
            clean = network(batch.x)
        return lambda x: _divergence(clean, network(x))


def _divergence(logits: Tensor, others: Tensor) -> Tensor:
    """Return each row's KL divergence. A class that both mask with -inf adds nothing."""
    lowest = torch.finfo(logits.dtype).min
    first, second = (values.log_softmax(1).clamp_min(lowest) for values in (logits, others))
    return (first.exp() * (first - second)).sum(1)


class PGDAdversary:
    """Replaces each input by the point where a short run of PGD ends (Madry et al. 2018).

    The budget grows from zero over the first part of the run.

    Parameters
    ----------
    threat
        The threat model of the training set.
    steps
        The attack's steps for each batch.
    inner
        What the attack maximises.
    carried_rows
        The size of the training set, to start each input from its perturbation of the epoch before (Zheng et
        al. 2020). A few steps then do the work of many. With 0, or too little memory, starts are random.
    team
        The workers, which all remember every input, because any of them may get it next.

    Raises
    ------
    AdvgeomError
        If the budget or `steps` is not positive, or the norm is L0.
    """

    def __init__(
        self,
        threat: ThreatModel,
        steps: int,
        inner: InnerLoss = wrong_class_odds,
        carried_rows: int = 0,
        team: Team | None = None,
    ) -> None:
        require_trainable(threat.budget, threat.norm)
        require_count("steps", steps)
        self.threat = threat
        self.steps = steps
        self.inner = inner
        self.team = team
        features = math.prod(threat.shape)
        fits = carried_rows * features * MEMORY_TYPE.itemsize <= MEMORY_BYTES
        self.memory = torch.zeros(carried_rows if fits else 0, features, dtype=MEMORY_TYPE)  # in budgets

    def perturb(self, network: nn.Module, batch: Batch) -> Tensor:
        """Attack a batch of the training set within the budget that the ramp has reached."""
        budget = self.threat.budget * min(1, batch.done / BUDGET_RAMP)
        threat = replace(self.threat[batch.rows], budget=budget).to(batch.x.device)
        clean = threat.flatten(batch.x)
        start = noisy_start(threat, clean)
        if len(self.memory):
            earlier = self.memory[batch.rows].to(start)
            start = torch.where(earlier.abs().amax(1, keepdim=True) > 0, budget * earlier, start)
        with _fast_input_gradients(network):
            loss = self.inner(network, batch)
            perturbation = ascend(lambda x: loss(x.to(batch.x)), threat, clean, start, self.steps)
        if len(self.memory):
            reached = (perturbation / budget).to(MEMORY_TYPE)
            self.memory[gathered(batch.rows, self.team)] = gathered(reached, self.team)
        return threat.unflatten(threat.apply(clean, perturbation)).to(batch.x).contiguous()

    def describe(self) -> dict[str, Any]:
        """Return the settings that are saved with the network."""
        return {"budget": self.threat.budget, "norm": self.threat.norm, "steps": self.steps}

    def state_dict(self) -> dict[str, Any]:
        """Return the carried perturbations, and the steps, which a supervisor may have raised."""
        return {"steps": self.steps, "memory": self.memory}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """Go on from a state that `state_dict` returned."""
        self.steps, self.memory = state["steps"], state["memory"]


def require_trainable(budget: float, norm: float) -> None:
    """Refuse a budget or a norm that adversarial training cannot work with."""
    require_positive("budget", budget)
    if norm not in (1, 2, math.inf):
        raise AdvgeomError(
            f"norm is {norm!r}, but training needs 1, 2 or math.inf. Against sparse attacks, train in L1."
        )


@contextmanager
def _fast_input_gradients(network: nn.Module) -> Iterator[None]:
    """Speed up the first convolution of images inside the block, in which no weight may change or learn."""
    with ExitStack() as restore:
        for part in network.modules():
            plain = FixedConvolution.suits(part) and "forward" not in vars(part)
            if plain and (fixed := FixedConvolution(part)).block:
                fixed.filters = fixed.weight.detach()  # in their own layout, which decides the result's
                vars(part)["forward"] = fixed
                restore.callback(vars(part).pop, "forward")
        yield
