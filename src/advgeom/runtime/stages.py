"""The stages of a workflow."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from advgeom.core.errors import AdvgeomWarning
from advgeom.core.progress import progress


def overlapped(jobs: Mapping[Any, Callable[[], Any]]) -> dict[Any, Any]:
    """Run each job in turn."""
    return {name: job() for name, job in jobs.items()}


class Stages:
    """Shows and times each stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, description: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with progress(description, None), warnings.catch_warnings():
                # The audit acts on both of these itself, once, and not in every stage.
                warnings.filterwarnings("ignore", "The gradient was zero|Accuracy is", AdvgeomWarning)
                yield
        finally:  # a worker leaves a stage early, and comes back to it
            self.seconds[description] = round(
                self.seconds.get(description, 0) + time.perf_counter() - began, 2
            )

    def together(self, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Stages that do not depend on each other, by description. Workers do not wait between them."""
        return overlapped({description: self(description)(job) for description, job in jobs.items()})
