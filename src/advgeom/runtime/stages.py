"""The stages of a workflow."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from advgeom.core.errors import NearChanceWarning, UnreliableAttackWarning
from advgeom.core.progress import progress


class Stages:
    """Shows and times the stages of a workflow. Use it as `with stages("Attacking"): ...`.

    Attributes
    ----------
    seconds
        The wall time of each stage so far, by its description.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, description: str) -> Iterator[None]:
        began = time.perf_counter()
        with progress(description, None), warnings.catch_warnings():
            # A workflow acts on both of these itself, once, and not in every stage.
            warnings.simplefilter("ignore", NearChanceWarning)
            warnings.simplefilter("ignore", UnreliableAttackWarning)
            yield
        elapsed = time.perf_counter() - began
        self.seconds[description] = round(self.seconds.get(description, 0) + elapsed, 2)
