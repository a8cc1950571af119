"""Sharing each batch among the workers of a `torchrun` job."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from advgeom.runtime.team import Team


class _WithLoss(nn.Module):
    """A network and its loss as one module, since DDP expects one forward pass for each backward pass."""

    def __init__(self, network: nn.Module, loss: Callable[[nn.Module, Any], Tensor]) -> None:
        super().__init__()
        self.network = network
        self.loss = loss

    def forward(self, batch: Any) -> Tensor:
        # DDP waits for a gradient of every weight, so those that a pass leaves out get one of zero.
        weights = (weight for weight in self.parameters() if weight.requires_grad)
        return self.loss(self.network, batch) + sum(weight.reshape(-1)[:0].sum() for weight in weights)


def averaging_gradients(
    network: nn.Module, loss: Callable[[nn.Module, Any], Tensor], team: Team | None
) -> Callable[[Any], Tensor]:
    """Return the function from a batch to its loss, whose backward pass averages the workers' gradients."""
    if team is None:
        return lambda batch: loss(network, batch)
    return nn.parallel.DistributedDataParallel(_WithLoss(network, loss), process_group=team.group)


def own_part(rows: Tensor, team: Team | None) -> Tensor:
    """Return the rows that this worker computes."""
    return rows if team is None else rows.tensor_split(team.size)[team.rank]


def gathered(part: Tensor, team: Team | None) -> Tensor:
    """Join every worker's rows in the order of their ranks, on the CPU."""
    return part.cpu() if team is None else torch.cat(team.exchange(part.cpu()))


def follow_leader(network: nn.Module, team: Team | None) -> None:
    """Give every worker the leader's buffers. Each has updated its batch statistics from its own rows."""
    if team is not None:
        for buffer in network.buffers():
            distributed.broadcast(buffer, 0, group=team.group)
