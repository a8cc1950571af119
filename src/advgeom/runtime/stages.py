"""The stages of a workflow."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from advgeom.core.errors import NearChanceWarning, UnreliableAttackWarning
from advgeom.core.progress import progress


def clock() -> float:
    """Return the time in seconds by which stages are measured and runs are planned."""
    return time.perf_counter()


class Stages:
    """Shows and times the stages of a workflow. Use it as `with stages("Attacking"): ...`.

    Attributes
    ----------
    seconds
        The wall time of each stage so far, by its description.
    on_begin
        Functions that are called with the description of each stage as it begins.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.on_begin: list[Callable[[str], None]] = []
        self._began = clock()

    @property
    def elapsed(self) -> float:
        """The seconds since the workflow began."""
        return clock() - self._began

    @contextmanager
    def __call__(self, description: str) -> Iterator[None]:
        began = self.elapsed
        for listener in self.on_begin:
            listener(description)
        with progress(description, None), warnings.catch_warnings():
            # A workflow acts on both of these itself, once, and not in every stage.
            warnings.simplefilter("ignore", NearChanceWarning)
            warnings.simplefilter("ignore", UnreliableAttackWarning)
            yield
        self.seconds[description] = round(self.seconds.get(description, 0) + self.elapsed - began, 2)
