"""Minibatch gradient descent that gives the same weights whether or not it was interrupted."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.validation import require_count, require_positive
from advgeom.models.borrowing import has_bfloat16, placement
from advgeom.networks.augmentation import mirror_half
from advgeom.training import checkpoints

SAVE_SECONDS = 10.0
WARM_UP = 0.2  # the share of the steps over which the step size rises

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]  # (network, x, y) -> scalar
Adversary = Callable[[nn.Module, Tensor, Tensor, float], Tensor]  # (network, x, y, share done) -> new x


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How long and how fast to train. The step size rises linearly to `step_size`, then falls to zero.

    With `flip`, half of the images in each batch are mirrored left to right. With `mixed_precision`,
    passes run in bfloat16 where the hardware computes in it; the weights stay as they are.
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
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        if self.optimiser == "adam":
            fused = all(weight.is_contiguous() for weight in weights)  # a restored state is contiguous
            return torch.optim.AdamW(weights, weight_decay=self.weight_decay, fused=fused or None)
        return torch.optim.SGD(weights, momentum=0.9, nesterov=True, weight_decay=self.weight_decay)

    def step_size_at(self, done: float) -> float:
        return self.step_size * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


def cross_entropy(network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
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
    """Train `network` in place and leave it in evaluation mode.

    `adversary` replaces each batch before the loss sees it. The run continues from `checkpoint` if
    that exists, and saves there every ten seconds; the caller deletes it once the result is safe.
    Batches and random draws depend only on `seed` and the step's number.
    """
    if schedule.flip and x.ndim != 4:
        raise AdvgeomError(f"flip needs images, but each input has shape {tuple(x.shape[1:])}. Leave it out.")
    device, dtype = placement(network, x)
    batches = max(1, len(x) // schedule.batch_size)  # the remainder is spread over them
    steps = schedule.epochs * batches
    _lay_out(network, torch.channels_last)  # convolution and pooling run about twice as fast
    optimiser = schedule.start(network)
    first = checkpoints.restore(checkpoint, network, optimiser) if checkpoint and checkpoint.exists() else 0
    saved, half = time.monotonic(), schedule.mixed_precision and has_bfloat16(device)
    network.train()
    with torch.random.fork_rng(), torch.enable_grad(), progress("Training", steps) as advance:
        advance(first)
        for step in range(first, steps):
            epoch, batch = divmod(step, batches)
            if step == first or batch == 0:
                order = np.random.default_rng([seed, epoch]).permutation(len(x))
                rows = torch.from_numpy(order).tensor_split(batches)
            _seed(device, seed * steps + step)
            done = (step + 0.5) / steps
            inputs, labels = x[rows[batch]].to(device, dtype), y[rows[batch]].to(device)
            inputs = mirror_half(inputs) if schedule.flip else inputs
            inputs = adversary(network, inputs, labels, done) if adversary else inputs
            with torch.autocast(device.type, torch.bfloat16, enabled=half):
                value = loss(network, inputs, labels)
            if not math.isfinite(value.item()):
                raise AdvgeomError(
                    f"Training diverged in epoch {epoch + 1}. Lower step_size from {schedule.step_size:g}, "
                    "or scale the inputs to about [0, 1]."
                )
            optimiser.param_groups[0]["lr"] = schedule.step_size_at(done)
            value.backward()
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
            if checkpoint and time.monotonic() - saved >= SAVE_SECONDS:
                checkpoints.save(checkpoint, network, optimiser, step + 1)
                saved = time.monotonic()
    _lay_out(network.eval(), torch.contiguous_format)


def _lay_out(network: nn.Module, layout: torch.memory_format) -> None:
    for part in network.modules():
        if isinstance(part, nn.Conv2d):
            part.weight.data = torch.empty_like(part.weight, memory_format=layout).copy_(part.weight.data)


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
