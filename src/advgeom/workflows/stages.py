"""The stages of a workflow."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from advgeom.core.errors import AdvgeomWarning
from advgeom.core.progress import progress


class Stages:
    """Shows and times each stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, description: str) -> Iterator[None]:
        began = time.perf_counter()
        with progress(description, None), warnings.catch_warnings():
            # The audit acts on both of these itself, once, and not in every stage.
            warnings.filterwarnings("ignore", "The gradient was zero|Accuracy is", AdvgeomWarning)
            yield
        self.seconds[description] = round(time.perf_counter() - began, 2)
