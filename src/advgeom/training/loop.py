"""Minibatch gradient descent that gives the same weights whether or not it was interrupted."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.seeding import seed_torch, seeded
from advgeom.core.validation import require_count, require_positive
from advgeom.models.borrowing import has_bfloat16, placement
from advgeom.networks.augmentation import mirror_half
from advgeom.training import checkpoints

# The time between checkpoints. A kill loses little, and writing takes a small share of the run.
SAVE_SECONDS = 10.0
# The share of the steps over which the step size rises. Large steps from random weights can diverge.
WARM_UP = 0.2
# The usual Nesterov momentum of SGD.
MOMENTUM = 0.9

# Takes the network, a batch and its labels, and returns a scalar.
Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]
# Takes the same and the share of the run that is done, and returns the batch to train on.
Adversary = Callable[[nn.Module, Tensor, Tensor, float], Tensor]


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
        "sgd" with Nesterov momentum, or "adam" for AdamW.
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
    optimiser: Literal["sgd", "adam"] = "sgd"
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
        # The fused kernel needs weights and state in one layout, and a restored state is contiguous.
        fused = all(weight.is_contiguous() for weight in weights)
        return torch.optim.AdamW(weights, weight_decay=self.weight_decay, fused=fused or None)

    def step_size_at(self, done: float) -> float:
        """Return the learning rate when the share `done` of the run is over."""
        return self.step_size * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


def cross_entropy(network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the mean cross-entropy loss of a batch."""
    return nn.functional.cross_entropy(network(x), y)


def fit(
    network: nn.Module,
    x: Tensor,
    y: Tensor,
    schedule: Schedule,
    *,
    loss: Loss = cross_entropy,
    adversary: Adversary | None = None,
    checkpoint: Path | None = None,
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
        A function that replaces each batch before the loss sees it.
    checkpoint
        A file to continue from if it exists, and to save to every ten seconds and at the end. The caller
        deletes it once the result is safe.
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
    if schedule.flip and x.ndim != 4:
        raise AdvgeomError(f"flip needs images, but each input has shape {tuple(x.shape[1:])}. Leave it out.")
    device, dtype = placement(network, x)
    batches = max(1, len(x) // schedule.batch_size)
    steps = schedule.epochs * batches
    bfloat16 = schedule.mixed_precision and has_bfloat16(device)
    _lay_out(network, torch.channels_last)  # Convolution and pooling run about twice as fast.
    optimiser = schedule.start(network)
    first = checkpoints.restore(checkpoint, network, optimiser) if checkpoint else 0
    last_saved = time.monotonic()
    network.train()
    with seeded(seed, device), torch.enable_grad(), progress("Training", steps) as advance:
        advance(first)
        for step, rows in _batch_rows(len(x), batches, range(first, steps), seed):
            seed_torch(seed * steps + step, device)
            done = (step + 0.5) / steps
            inputs = x[rows].to(device, dtype)
            labels = y[rows].to(device)
            if schedule.flip:
                inputs = mirror_half(inputs)
            if adversary:
                inputs = adversary(network, inputs, labels, done)
            with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
                value = loss(network, inputs, labels)
            _require_finite(value, step // batches + 1, schedule)
            optimiser.param_groups[0]["lr"] = schedule.step_size_at(done)
            value.backward()
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
            if checkpoint and (step + 1 == steps or time.monotonic() - last_saved >= SAVE_SECONDS):
                checkpoints.save(checkpoint, network, optimiser, step + 1)
                last_saved = time.monotonic()
    _lay_out(network.eval(), torch.contiguous_format)


def _batch_rows(count: int, batches: int, steps: range, seed: int) -> Iterator[tuple[int, Tensor]]:
    """Yield each step's number and the indices of its inputs. Each epoch has its own shuffle."""
    for step in steps:
        epoch, batch = divmod(step, batches)
        if step == steps.start or batch == 0:
            order = np.random.default_rng([seed, epoch]).permutation(count)
            rows = torch.from_numpy(order).tensor_split(batches)
        yield step, rows[batch]


def _require_finite(loss: Tensor, epoch: int, schedule: Schedule) -> None:
    if not math.isfinite(loss.item()):
        raise AdvgeomError(
            f"Training diverged in epoch {epoch}. Lower step_size from {schedule.step_size:g}, "
            "or scale the inputs to about [0, 1]."
        )


def _lay_out(network: nn.Module, layout: torch.memory_format) -> None:
    """Store the weights of the convolutions in this memory layout."""
    for part in network.modules():
        if isinstance(part, nn.Conv2d):
            part.weight.data = torch.empty_like(part.weight, memory_format=layout).copy_(part.weight.data)
