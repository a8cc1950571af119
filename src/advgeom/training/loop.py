"""Minibatch gradient descent that gives the same weights whether or not it was interrupted."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.rows import Inputs
from advgeom.core.seeding import seed_torch, seeded
from advgeom.core.validation import require_count, require_positive
from advgeom.models.borrowing import has_bfloat16, placement
from advgeom.networks.augmentation import mirror_half
from advgeom.runtime.team import Team
from advgeom.training.checkpoints import Checkpoint, Stateful, Weights
from advgeom.training.muon import Muon
from advgeom.training.parallel import averaging_gradients, follow_leader, own_part

# The share of the steps over which the step size rises. Large steps from random weights can diverge.
WARM_UP = 0.2
# The usual Nesterov momentum of SGD.
MOMENTUM = 0.9


@dataclass(frozen=True)
class Batch:
    """The inputs of one step.

    Attributes
    ----------
    x, y
        The inputs and their labels, on the network's device.
    rows
        Their places in the training set, on the CPU.
    done
        The share of the run that is over.
    perturbed
        The inputs after the adversary has changed them. Without an adversary it is `x`.
    """

    x: Tensor
    y: Tensor
    rows: Tensor
    done: float
    perturbed: Tensor


# Takes the network and a batch, and returns the mean loss.
Loss = Callable[[nn.Module, Batch], Tensor]


class Adversary(Stateful, Protocol):
    """What makes training adversarial."""

    def perturb(self, network: nn.Module, batch: Batch) -> Tensor:
        """Return the inputs to train on. The network is in evaluation mode."""


class Supervisor(Stateful, Protocol):
    """What measures a network while it trains, and may step in."""

    def is_due(self, step: int, steps: int) -> bool:
        """Say whether to review the network after `step` of all the `steps`."""

    def review(self, done: float, optimiser: torch.optim.Optimizer) -> None:
        """Measure the network when the share `done` of the run is over."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How long and how fast to train.

    Parameters
    ----------
    epochs
        The number of passes over the training set.
    step_size
        The peak learning rate. The rate rises linearly to it, and then falls linearly to zero.
    optimiser
        "sgd" with Nesterov momentum, "adam" for AdamW, or "muon".
    batch_size
        The number of inputs in a step. A remainder is spread over the batches.
    weight_decay
        The pull of the weights toward zero.
    flip
        Whether half of the images in each batch are mirrored left to right.
    mixed_precision
        Whether passes run in bfloat16 where the hardware computes in it. The weights keep their type.

    Raises
    ------
    AdvgeomError
        If a count or the step size is not positive, or the weight decay is negative.
    """

    epochs: int
    step_size: float
    optimiser: Literal["sgd", "adam", "muon"] = "sgd"
    batch_size: int = 128
    weight_decay: float = 0.0
    flip: bool = False
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        require_count("epochs", self.epochs)
        require_count("batch_size", self.batch_size)
        require_positive("step_size", self.step_size)
        require_positive("weight_decay", self.weight_decay, or_zero=True)

    def start(self, network: nn.Module) -> torch.optim.Optimizer:
        """Create the optimiser for the weights of `network` that are not frozen."""
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        if self.optimiser == "sgd":
            return torch.optim.SGD(weights, momentum=MOMENTUM, nesterov=True, weight_decay=self.weight_decay)
        if self.optimiser == "muon":
            return Muon(weights, self.weight_decay)
        # The fused kernel needs weights and state in one layout, and a restored state is contiguous.
        fused = all(weight.is_contiguous() for weight in weights)
        return torch.optim.AdamW(weights, weight_decay=self.weight_decay, fused=fused or None)

    def step_size_at(self, done: float) -> float:
        """Return the learning rate when the share `done` of the run is over."""
        return self.step_size * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


def cross_entropy(network: nn.Module, batch: Batch) -> Tensor:
    """Return the mean cross-entropy loss on the perturbed inputs."""
    return nn.functional.cross_entropy(network(batch.perturbed), batch.y)


def fit(
    network: nn.Module,
    x: Inputs,
    y: Tensor,
    schedule: Schedule,
    *,
    loss: Loss = cross_entropy,
    adversary: Adversary | None = None,
    supervisor: Supervisor | None = None,
    checkpoint: Path | None = None,
    team: Team | None = None,
    seed: int = 0,
) -> None:
    """Train a network in place, and leave it in evaluation mode.

    Batches and random draws depend only on the seed and the step's number, which makes resuming exact.

    Parameters
    ----------
    network
        The network, on the device where it is to be trained.
    x, y
        The training inputs and labels. They move to the device one batch at a time.
    schedule
        The optimiser and its settings.
    loss
        The function to minimise.
    adversary
        Perturbs each batch before the loss sees it.
    supervisor
        Reviews the network between steps.
    checkpoint
        A file to continue from if it exists, and to save to about every ten seconds and at the end. The
        caller deletes it once the result is safe.
    team
        The workers that share each batch, through `DistributedDataParallel`. All must make this call.
    seed
        The seed of the batches' order and of random layers.

    Raises
    ------
    AdvgeomError
        If the loss stops being finite, or the schedule mirrors inputs that are not images.

    Examples
    --------
    >>> network, x = nn.Linear(2, 2), torch.eye(2)
    >>> fit(network, x, torch.tensor([1, 0]), Schedule(epochs=50, step_size=0.5))
    >>> network(x).argmax(1)
    tensor([1, 0])
    """
    if schedule.flip and len(x.shape) != 4:
        raise AdvgeomError(f"flip needs images, but each input has shape {tuple(x.shape[1:])}. Leave it out.")
    device, dtype = placement(network, x[:2])
    batches = max(1, len(x) // schedule.batch_size)
    steps = schedule.epochs * batches
    descent = _Descent(network, schedule, loss, team, device)
    parts: dict[str, Stateful | None] = {"network": Weights(network), "optimiser": descent.optimiser}
    parts |= {"adversary": adversary, "supervisor": supervisor}
    saved = checkpoint and Checkpoint(checkpoint, {name: part for name, part in parts.items() if part}, team)
    first = saved.restore() if saved else 0
    rank, workers = (team.rank, team.size) if team else (0, 1)
    with seeded(seed, device), torch.enable_grad(), progress("Training", steps) as advance:
        advance(first)
        for step, all_rows in _batch_rows(len(x), batches, range(first, steps), seed):
            seed_torch((seed * steps + step) * workers + rank, device)
            rows = own_part(all_rows, team)
            inputs = x[rows].to(device, dtype)
            inputs = mirror_half(inputs) if schedule.flip else inputs
            batch = Batch(inputs, y[rows].to(device), rows, (step + 0.5) / steps, inputs)
            if adversary:
                batch = replace(batch, perturbed=adversary.perturb(network.eval(), batch))
            descent.step(batch, share=len(rows) * workers / len(all_rows))
            if supervisor and supervisor.is_due(step + 1, steps):
                follow_leader(network, team)
                supervisor.review((step + 1) / steps, descent.optimiser)
            advance(1)
            if saved:
                saved.save_if_due(step + 1, last=step + 1 == steps)
    follow_leader(network.eval(), team)


class _Descent:
    """The optimiser, with what it needs to take a step on a batch."""

    def __init__(
        self, network: nn.Module, schedule: Schedule, loss: Loss, team: Team | None, device: torch.device
    ) -> None:
        self.network = network
        self.schedule = schedule
        self.optimiser = schedule.start(network)
        self.loss = averaging_gradients(network, loss, team)
        bfloat16 = schedule.mixed_precision and has_bfloat16(device)
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=bfloat16)

    def step(self, batch: Batch, share: float) -> None:
        """Take one step. `share` weighs this worker's rows, of which it may have one more than another."""
        self.network.train()
        with self.autocast:
            value = self.loss(batch)
        if not math.isfinite(value.item()):
            raise AdvgeomError(
                f"Training diverged in epoch {math.ceil(batch.done * self.schedule.epochs)}. Lower step_size "
                f"from {self.schedule.step_size:g}, or scale the inputs to about [0, 1]."
            )
        (share * value).backward()
        self.optimiser.param_groups[0]["lr"] = self.schedule.step_size_at(batch.done)
        self.optimiser.step()
        self.optimiser.zero_grad()


def _batch_rows(count: int, batches: int, steps: range, seed: int) -> Iterator[tuple[int, Tensor]]:
    """Yield each step's number and the indices of its inputs. Each epoch has its own shuffle."""
    for step in steps:
        epoch, batch = divmod(step, batches)
        if step == steps.start or batch == 0:
            order = np.random.default_rng([seed, epoch]).permutation(count)
            rows = torch.from_numpy(order).tensor_split(batches)
        yield step, rows[batch]


@contextmanager
def channels_last(network: nn.Module) -> Iterator[None]:
    """Put the channels of convolutions last inside the block, where they and pooling run twice as fast."""
    _lay_out(network, torch.channels_last)
    try:
        yield
    finally:
        _lay_out(network, torch.contiguous_format)


def _lay_out(network: nn.Module, layout: torch.memory_format) -> None:
    """Store the weights of the convolutions in this memory layout."""
    for part in network.modules():
        if isinstance(part, nn.Conv2d):
            part.weight.data = torch.empty_like(part.weight, memory_format=layout).copy_(part.weight.data)
