"""Long work in chunks, which a journal saves and workers share.

A chunk's name is a fingerprint of everything that decides its outcome. So finding a chunk is all that
resuming or reusing takes, and no worker needs to know which other one computed it.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.results import read_value, write_value
from advgeom.core.seeding import seeded
from advgeom.core.storage import PARTIAL, PathLike
from advgeom.runtime import cache
from advgeom.runtime.hashing import digest, installation
from advgeom.runtime.lock import locked
from advgeom.runtime.workers import Team, by_leader, team

WORK = ".work"
WRITING = ".writing"  # in the work folder: the results are not all there yet
Part = TypeVar("Part")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Journal:
    """The chunks of an unfinished run, with those of finished runs behind them."""

    folder: Path
    cache: Path | None

    def recall(self, name: str, compute: Callable[[], Any]) -> Any:
        """The chunk of this name. One that is missing or damaged is computed and saved."""
        for folder in filter(None, (self.folder, self.cache)):
            with suppress(AdvgeomError, OSError):
                stored, value = read_value(path := folder / f"{name}.chunk", "chunk")
                if stored == name:
                    os.utime(path)
                    return value
        value = compute()
        write_value(self.folder / f"{name}.chunk", (name, value), "chunk")
        return value


@dataclass
class _Round:
    """The work that a team shares out between two exchanges."""

    queues: list[str] = field(default_factory=list)
    done: dict[str, Any] = field(default_factory=dict)
    open: bool = True

    def close(self, workers: Team) -> None:
        for queues, done in workers.exchange((self.queues, self.done)):
            if queues != self.queues:
                raise AdvgeomError(
                    "The workers differ in their model, data, options or arithmetic. Give all of them the "
                    "same files, versions, number of threads and kind of processor."
                )
            self.done.update(done)
        self.open = False


class _Unfinished(BaseException):
    """This worker has done its share of a job, and moves on to the next."""


journal: ContextVar[Journal | None] = ContextVar("journal", default=None)
_round: ContextVar[_Round | None] = ContextVar("round", default=None)


@contextmanager
def resumable(folder: PathLike) -> Iterator[None]:
    """Lock `folder`, and save the work inside there as it goes, so that the same calls can resume it.

    Once the block ends without an error, that work moves to the cache, where any later run can find it.
    """
    work = Path(folder, WORK).absolute()
    with ExitStack() as stack:
        by_leader(lambda: stack.enter_context(locked(work / "lock", Path(folder))))
        with _using(journal, Journal(work, cache.home())):
            yield
        by_leader(lambda: _tidy(work))


def recording() -> bool:
    """Whether chunks are saved or shared, and so need their keys."""
    return bool(journal.get() or team.get())


def chunks(
    work: Callable[[Part], Value],
    parts: Sequence[Part],
    key: Callable[[], Any],
    *,
    title: str,
) -> Iterator[Value]:
    """Yield `work(part)` for each part. Call this on a borrowed model.

    The outcome must follow from the part, the model and `key`, and be of the kinds that a `Result` holds,
    on the CPU. Each chunk has its own random stream. Chunks within a chunk are saved but not shared.
    """
    with torch.random.fork_rng([]):  # the caller's later draws must not depend on whether it had chunks
        seed = int(torch.randint(1 << 31, ()))
    saving, workers, queue = journal.get(), team.get(), ""
    if parts and recording():
        queue = digest(installation(), title, seed, key(), parts)

    def obtain(index: int) -> Value:
        def compute() -> Value:
            with seeded(seed + index), _using(team, None):
                return work(parts[index])

        return saving.recall(digest(queue, index), compute) if saving else compute()

    shared = _round.get() if workers else None
    with progress(title, len(parts)) as advance:
        if workers and parts and (shared is None or shared.open or queue not in shared.queues):
            ahead, shared = (True, shared) if shared and shared.open else (False, _Round())
            shared.queues.append(queue)
            reached = 0
            while (index := workers.claim(queue)) < len(parts):
                shared.done[f"{queue}/{index}"] = obtain(index)
                advance(index + 1 - reached)
                reached = index + 1
            if ahead:
                raise _Unfinished
            shared.close(workers)
        for index in range(len(parts)):
            yield shared.done[f"{queue}/{index}"] if shared else obtain(index)
            advance(0 if shared else 1)


def overlapped(jobs: Mapping[Any, Callable[[], Value]]) -> dict[Any, Value]:
    """The results of independent jobs. A worker that finds no chunk left in one goes on to the next.

    For that a team calls each job twice: as far as its first chunks, and again once all have those.
    """
    if (workers := team.get()) is None:
        return {name: job() for name, job in jobs.items()}
    results = {}
    with _using(_round, shared := _Round()):
        for name, job in jobs.items():
            with suppress(_Unfinished):
                results[name] = job()
        shared.close(workers)
        return {name: results[name] if name in results else job() for name, job in jobs.items()}


@contextmanager
def _using(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _tidy(work: Path) -> None:
    cache.retire(list(work.glob(cache.PATTERN)))
    for leftover in (*work.glob(PARTIAL.format("*")), work / WRITING):
        leftover.unlink(missing_ok=True)
