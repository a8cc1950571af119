"""Batches that shrink when memory runs out."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from advgeom.core.errors import AdvgeomError, cause

Value = TypeVar("Value")


class Batches:
    """A batch size that halves, for good, whenever a pass runs out of memory."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, run: Callable[[slice], Value], n: int) -> Iterator[Value]:
        """`run` on consecutive slices of range(n). A slice that fails is tried again in parts."""
        start = 0
        while start < n:
            stop = min(n, start + self.size)
            try:
                value = run(slice(start, stop))
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                if self.size == 1:
                    raise AdvgeomError(
                        f"Even one input does not fit in memory ({cause(error)}). "
                        "Free some, or use another device."
                    ) from error
                self.size = max(1, (stop - start) // 2)
            else:
                yield value
                start = stop


def out_of_memory(error: BaseException) -> bool:
    """The CPU allocator, cuDNN, cuBLAS and Metal report it with a plain RuntimeError."""
    words = r"OutOfMemory|MemoryError|out of memory|(can't|cannot) allocate|bad_alloc|ALLOC_FAILED"
    return bool(re.search(words, f"{type(error).__name__} {error}", re.IGNORECASE))
