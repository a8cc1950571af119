"""How worker processes find each other, claim chunks and exchange outcomes."""

from __future__ import annotations  # Some builds of torch have an empty torch.distributed.

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from advgeom.core.errors import AdvgeomError, cause
from advgeom.core.results import from_bytes, to_bytes

# How long a worker waits for the slowest chunk of another. Noticing a dead worker is torchrun's job.
TIMEOUT = timedelta(hours=12)
# The pause between the leader's looks for workers that are joining: short beside a process's start.
JOIN_POLL_SECONDS = 0.01
TORCHRUN_VARIABLES = frozenset({"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"})


class Team:
    """Worker processes that all make the same calls in the same order.

    Parameters
    ----------
    store
        A key-value store that all workers see and nobody else uses.
    group
        A gloo process group of all workers.
    """

    def __init__(self, store: distributed.Store, group: distributed.ProcessGroup | None) -> None:
        self.store = store
        self.group = group
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self.exchanges = 0

    def claim(self, queue: int) -> int:
        """Return the next of 0, 1, 2, ... that no worker has got from this queue since the last exchange."""
        return self.store.add(f"{self.exchanges}/{queue}", 1) - 1

    def exchange(self, value: Any) -> list[Any]:
        """Wait for all workers, and return each one's value in the order of their ranks, without pickling."""
        self.exchanges += 1
        mine = torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)
        sizes = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        sizes[self.rank] = len(mine)
        values = []
        try:
            distributed.all_reduce(sizes, group=self.group)
            for rank, size in enumerate(sizes.tolist()):
                message = mine if rank == self.rank else mine.new_empty(size)
                distributed.broadcast(message, rank, group=self.group)
                values.append(value if rank == self.rank else from_bytes(message.numpy().tobytes()))
        except RuntimeError as error:
            raise AdvgeomError(f"A worker was lost ({cause(error)}). Start the run again.") from error
        return values


def world_size() -> int:
    """Count the processes in the user's own process group, or else those that `torchrun` started."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if os.environ.keys() >= TORCHRUN_VARIABLES else 1


@contextmanager
def join_team() -> Iterator[Team]:
    """Form a team with the other processes, in a gloo group that lasts as long as the block.

    The team never waits in a group of the user's. That has the user's timeout, which is ten minutes by
    default with NCCL, and one chunk may take longer.
    """
    if not (distributed.is_available() and distributed.is_gloo_available()):
        raise AdvgeomError(
            "This build of torch has no torch.distributed with gloo, so workers cannot share the work. "
            "Start one process, without torchrun."
        )
    if distributed.is_initialized():
        group = distributed.new_group(backend="gloo", timeout=TIMEOUT)
        store = _unused_prefix(group.get_group_store(), distributed.get_rank(), distributed.get_world_size())
    else:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        shared_store, rank, size = next(distributed.rendezvous("env://"))
        store = _unused_prefix(shared_store, rank, size)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        group = None  # This stands for the default group.
    try:
        yield Team(store, group)
    finally:
        distributed.destroy_process_group(group)


def _unused_prefix(store: distributed.Store, rank: int, size: int) -> distributed.Store:
    """Agree on a part of the store that nobody has used.

    The store outlives a restart, and still holds the dead workers' addresses and claims. So each worker
    asks under a new random token, and the leader answers with the new prefix until all have joined.
    """
    token = uuid.uuid4().hex
    if rank == 0:
        prefix = token
        while store.add(f"advgeom/joined/{prefix}", 0) < size - 1:
            for other in range(1, size):
                their_token = store.get(f"advgeom/asks/{other}").decode()
                store.set(f"advgeom/answers/{their_token}", prefix)
            time.sleep(JOIN_POLL_SECONDS)
    else:
        store.set(f"advgeom/asks/{rank}", token)
        prefix = store.get(f"advgeom/answers/{token}").decode()
        store.add(f"advgeom/joined/{prefix}", 1)
    return distributed.PrefixStore(f"advgeom/{prefix}", store)
