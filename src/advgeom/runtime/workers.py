"""The processes that `torchrun` started, as one team."""

import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from advgeom.core.errors import AdvgeomError, cause
from advgeom.core.progress import console
from advgeom.core.results import from_bytes, to_bytes

PATIENCE = timedelta(hours=12)  # for the slowest chunk of work; noticing a dead worker is torchrun's job


class Team:
    """Every worker makes the same calls in the same order."""

    def __init__(self, store: distributed.Store) -> None:
        self.store, self.round = store, 0
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.device = "cpu" if "cpu:" in distributed.get_backend_config() else "cuda"

    def claim(self, queue: str) -> int:
        """The next of 0, 1, 2, ... that no worker has been given since the last exchange."""
        return self.store.add(f"{self.round}/{queue}", 1) - 1

    def exchange(self, value: Any) -> list[Any]:
        """Every worker's value, by rank. Nothing is pickled."""
        self.round += 1
        mine = torch.from_numpy(np.frombuffer(to_bytes(value), np.uint8).copy()).to(self.device)
        sizes = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        sizes[self.rank] = len(mine)
        try:
            distributed.all_reduce(sizes)
            messages = [mine if r == self.rank else mine.new_empty(n) for r, n in enumerate(sizes.tolist())]
            for rank, message in enumerate(messages):
                distributed.broadcast(message, rank)
        except RuntimeError as error:
            raise AdvgeomError(f"A worker was lost ({cause(error)}). Start the run again.") from error
        return [value if m is mine else from_bytes(m.cpu().numpy().tobytes()) for m in messages]


team: ContextVar[Team | None] = ContextVar("team", default=None)


def leading() -> bool:
    """Whether this process writes and prints: it is alone, or the first worker."""
    return (current := team.get()) is None or current.rank == 0


def by_leader(action: Callable[[], Any]) -> None:
    """Only the leader acts. The others wait for it, and share its refusal."""
    if (current := team.get()) is None:
        action()
        return
    refusal = None
    try:
        if current.rank == 0:
            action()
    except AdvgeomError as error:
        refusal = str(error)
    if refusal := current.exchange(refusal)[0]:
        raise AdvgeomError(refusal)


@contextmanager
def workers() -> Iterator[bool]:
    """Share the work inside among the processes of a `torchrun` job. Yields whether this one leads.

    Every process must make the same calls, and each gets the whole results. A process group that exists
    already is used, with gloo or NCCL; otherwise one is made. A process on its own just works alone.
    """
    own = distributed.is_available() and distributed.is_initialized()
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    size = distributed.get_world_size() if own else int(os.environ["WORLD_SIZE"]) if launched else 1
    if size == 1 or team.get() is not None:
        yield leading()
        return
    with ExitStack() as stack:
        if own:
            store = _fresh(distributed.distributed_c10d._get_default_store(), distributed.get_rank(), size)
        else:
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            store = _fresh(*next(distributed.rendezvous("env://")))
            rank = int(os.environ["RANK"])
            distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
            stack.callback(distributed.destroy_process_group)
        stack.callback(team.reset, team.set(Team(store)))
        if not leading():
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(setattr, console, "quiet", console.quiet)
            console.quiet = True
        yield leading()


def _fresh(store: distributed.Store, rank: int, size: int) -> distributed.Store:
    """An unused corner of the store, which outlives a restart along with the dead workers' addresses."""
    token = uuid.uuid4().hex
    if rank:
        store.set(f"advgeom/asks/{rank}", token)
        token = store.get(f"advgeom/answers/{token}").decode()
        store.add(f"advgeom/joined/{token}", 1)
    while not rank and store.add(f"advgeom/joined/{token}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"advgeom/answers/{store.get(f'advgeom/asks/{other}').decode()}", token)
        time.sleep(0.01)
    return distributed.PrefixStore(f"advgeom/{token}", store)
