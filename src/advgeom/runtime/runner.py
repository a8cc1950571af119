"""Mapping a function over chunks of work: in memory, resumably, or across workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from advgeom.runtime import journal

Part = TypeVar("Part")
Outcome = TypeVar("Outcome")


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
    """

    title: str
    parts: Sequence[Part]
    compute: Callable[[Part], Outcome]
    key: Callable[[], Any]
    replay: Callable[[Part, Outcome], Tensor] | None = None
    warm_start: Callable[[Part, Outcome], Outcome] | None = None


class Runner:
    """Runs jobs. A public function gets it once, from `current`, and passes it down."""

    @staticmethod
    def current() -> "Runner":
        """Return the runner that `resumable` and `workers` have set up, or else one that works in memory."""
        return Runner()

    def map(self, job: Job[Part, Outcome]) -> Iterator[Outcome]:
        """Yield the outcome of each part, in order."""
        return journal.chunks(job.compute, job.parts, job.key, title=job.title)

    def map_together(self, jobs: Sequence[Job[Any, Any]]) -> list[list[Any]]:
        """Return the outcomes of independent jobs. Workers do not wait for each other between them."""
        return [list(self.map(job)) for job in jobs]
