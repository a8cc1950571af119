"""Mapping a function over chunks of work: in memory, resumably, or across workers.

A chunk's name is a hash of everything that decides its outcome. Resuming is therefore only a matter of
finding a file of that name, and no worker needs to know which other one computed it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.seeding import seeded
from advgeom.runtime.chunks import Chunk, ChunkStore
from advgeom.runtime.hashing import digest, installation
from advgeom.runtime.team import Team

Part = TypeVar("Part")
Outcome = TypeVar("Outcome")
Watch = Callable[[int, Any, Any], None]  # is given a job's place in a list, a part, and that part's outcome

_current: ContextVar["Runner | None"] = ContextVar("runner", default=None)


def unwatched(*_: Any) -> None:
    """Take no notice of a chunk's outcome."""


@dataclass(frozen=True, kw_only=True)
class Job(Generic[Part, Outcome]):
    """Work that is divided into parts. Computing one part is a chunk, which has its own random stream.

    Attributes
    ----------
    title
        What the progress bar says.
    parts
        What each chunk works on.
    compute
        Turns a part into its outcome: tensors on the CPU, JSON values, results, or containers of those.
    key
        Returns everything besides the part that decides an outcome: the model's fingerprint, the data and
        the settings. It is called only if chunks are saved or shared, because hashing takes time.
    replay
        Runs the model on the points that an outcome rests on, and returns its outputs. They are saved
        with the chunk, which counts later only if the model still gives them.
    warm_start
        For a search: computes a part anew, starting from the outcome that another run found. Such an
        outcome is never taken as it is.
    seed
        The seed of the first chunk; the others count up from it. By default it is drawn from torch's
        global generator, which must then be seeded, as it is while a model is borrowed.
    """

    title: str
    parts: Sequence[Part]
    compute: Callable[[Part], Outcome]
    key: Callable[[], Any]
    replay: Callable[[Part, Outcome], Tensor] | None = None
    warm_start: Callable[[Part, Outcome], Outcome] | None = None
    seed: int | None = None


@dataclass(frozen=True)
class _Plan:
    """A job with its seed drawn and its key hashed."""

    job: Job[Any, Any]
    seed: int
    name: str

    @property
    def indices(self) -> range:
        return range(len(self.job.parts))

    def chunk_name(self, index: int) -> str:
        return digest(self.name, index)


class Runner:
    """Runs jobs. A public function gets it once, from `current`, and passes it down.

    Parameters
    ----------
    store
        Where chunks are saved as they end. Without one, nothing is saved.
    team
        The workers that share the chunks. Without one, this process computes them all.
    """

    def __init__(self, store: ChunkStore | None = None, team: Team | None = None) -> None:
        self.store = store
        self.team = team
        # The jobs started by the chunk that is being computed. Between chunks it is None.
        self._inner_jobs: list[Job[Any, Any]] | None = None

    @staticmethod
    def current() -> "Runner":
        """Return the runner that `resumable` and `workers` have set up, or else one that works in memory."""
        return _current.get() or Runner()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make this the runner that `current` returns inside the block."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def records(self) -> bool:
        """Whether chunks are saved or shared, so that their keys are needed."""
        return self.store is not None or self.team is not None

    @property
    def leads(self) -> bool:
        """Whether this process writes and prints, because it is alone or the first worker."""
        return self.team is None or self.team.rank == 0

    @property
    def notes(self) -> list[str]:
        """Sentences for the report on what has been taken from other runs so far."""
        return list(self.store.notes) if self.store else []

    def activation_files(self, sizes: Mapping[str, int]) -> dict[str, Path]:
        """Return a file in the cache for each name that there is room for. Without a cache there are none.

        `sizes` maps names, which come from `digest`, to the bytes that each file will take. The most
        valuable file comes first. A file may hold content already, and may be deleted at any time.
        """
        return self.store.activation_files(sizes) if self.store else {}

    def map(self, job: Job[Part, Outcome]) -> Iterator[Outcome]:
        """Yield the outcome of each part, in order.

        A chunk may run jobs of its own. Their chunks are saved, but not shared with other workers.
        """
        plan = self._plan(job)
        if self.team and self._inner_jobs is None:
            yield from self._share([plan], self.team, unwatched)[0]
        else:
            yield from self._work_alone(plan, unwatched)

    def map_together(self, jobs: Sequence[Job[Any, Any]], watch: Watch = unwatched) -> list[list[Any]]:
        """Return the outcomes of independent jobs. Workers do not wait for each other between them.

        `watch` sees each outcome once: this process's as they end, and those of other workers at last.
        """
        plans = [self._plan(job) for job in jobs]
        if self.team and self._inner_jobs is None:
            return self._share(plans, self.team, watch)
        return [list(self._work_alone(plan, partial(watch, number))) for number, plan in enumerate(plans)]

    def _plan(self, job: Job[Any, Any]) -> _Plan:
        """Name a job's chunks, and check all those that are saved before any of them is used."""
        if self._inner_jobs is not None:
            self._inner_jobs.append(job)
        with torch.random.fork_rng([]):  # The caller's later draws must not depend on whether it had jobs.
            seed = int(torch.randint(1 << 31, ())) if job.seed is None else job.seed
        if not (self.records and len(job.parts)):
            return _Plan(job, seed, name="")
        plan = _Plan(job, seed, digest(installation(), job.title, seed, job.key(), job.parts))
        if self.store and job.replay:
            for index in plan.indices:
                chunk, _ = self.store.find(plan.chunk_name(index))
                if chunk and not chunk.matches(self._replay(plan, index, chunk.outcome)):
                    self.store.distrust(chunk)
        return plan

    def _work_alone(self, plan: _Plan, watch: Callable[[Any, Any], None]) -> Iterator[Any]:
        with progress(plan.job.title, len(plan.indices)) as advance:
            for index in plan.indices:
                outcome = self._obtain(plan, index)
                watch(plan.job.parts[index], outcome)
                yield outcome
                advance(1)

    def _share(self, plans: Sequence[_Plan], team: Team, watch: Watch) -> list[list[Any]]:
        """Take free chunks from one job after another, and then exchange outcomes with the other workers."""
        outcomes = {}
        for number, plan in enumerate(plans):
            with progress(plan.job.title, len(plan.indices)) as advance:
                reached = 0
                while (index := team.claim(number)) in plan.indices:
                    outcomes[number, index] = self._obtain(plan, index)
                    watch(number, plan.job.parts[index], outcomes[number, index])
                    advance(index + 1 - reached)
                    reached = index + 1
        names = [plan.name for plan in plans]
        for their_names, their_outcomes, their_notes in team.exchange((names, outcomes, self.notes)):
            if their_names != names:
                raise AdvgeomError(
                    "The workers differ in their model, data, options or arithmetic. Give all of them the "
                    "same files, versions, number of threads and kind of processor."
                )
            for number, index in their_outcomes.keys() - outcomes.keys():
                watch(number, plans[number].job.parts[index], their_outcomes[number, index])
            outcomes.update(their_outcomes)
            if self.store:
                self.store.add_notes(*their_notes)
        return [[outcomes[number, index] for index in plan.indices] for number, plan in enumerate(plans)]

    def _obtain(self, plan: _Plan, index: int) -> Any:
        """Return one chunk's outcome: the saved one if it counts, or else a new one, which is then saved."""
        job, part = plan.job, plan.job.parts[index]
        if self.store is None:
            with self._inside_chunk(plan.seed + index):
                return job.compute(part)

        name = plan.chunk_name(index)
        saved, from_cache = self.store.find(name)
        if saved and not (from_cache and saved.searched):
            self.store.announce_use(saved, from_cache)
            return saved.outcome

        with self._inside_chunk(plan.seed + index) as inner_jobs:
            if saved and job.warm_start:
                self.store.announce_warm_start()
                outcome = job.warm_start(part, saved.outcome)
            else:
                outcome = job.compute(part)
        # Saving a chunk that cannot be replayed would let the chunks inside it escape their own check.
        if job.replay or not any(inner.replay for inner in inner_jobs):
            searched = any(each.warm_start for each in (job, *inner_jobs))
            self.store.save(Chunk(name, outcome, self._replay(plan, index, outcome), searched))
        return outcome

    def _replay(self, plan: _Plan, index: int, outcome: Any) -> Tensor | None:
        """Run the model on an outcome's points, under the chunk's seed so that a random model repeats."""
        if plan.job.replay is None:
            return None
        store = self.store
        self.store = None  # If the replay runs a job, no saved chunk may answer in the model's place.
        try:
            with self._inside_chunk(plan.seed + index):
                return plan.job.replay(plan.job.parts[index], outcome).detach().cpu()
        finally:
            self.store = store

    @contextmanager
    def _inside_chunk(self, seed: int) -> Iterator[list[Job[Any, Any]]]:
        """Give the block its own random stream, keep its jobs from the other workers, and list those jobs."""
        outer_jobs = self._inner_jobs
        inner_jobs: list[Job[Any, Any]] = []
        self._inner_jobs = inner_jobs
        try:
            with seeded(seed):
                yield inner_jobs
        finally:
            self._inner_jobs = outer_jobs
            if outer_jobs is not None:
                outer_jobs += inner_jobs
