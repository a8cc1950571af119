"""Batches that shrink when memory runs out."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from advgeom.core.errors import AdvgeomError, cause

Value = TypeVar("Value")

# What the libraries say that report a failed allocation with a plain RuntimeError.
OUT_OF_MEMORY_MESSAGES = (
    "can(no|')t allocate",  # torch's CPU allocator on x86 Linux and macOS
    "not enough memory",  # the same on Windows and ARM Linux
    "out of memory",  # the CUDA driver and Metal
    "invalid buffer size",  # Metal, for one tensor that is too large
    "alloc(ation)?_failed",  # cuBLAS and cuDNN
    "bad.alloc",  # C++
)


class Batches:
    """A batch size that halves whenever a pass runs out of memory, and then stays halved.

    Parameters
    ----------
    size
        The number of inputs per pass to start with.

    Examples
    --------
    >>> list(Batches(2).map(lambda rows: "abcde"[rows], 5))
    ['ab', 'cd', 'e']
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, run: Callable[[slice], Value], n: int) -> Iterator[Value]:
        """Call `run` on consecutive slices of range(n). A slice that is too large is tried again in halves.

        Parameters
        ----------
        run
            Processes the inputs in a slice. It must be safe to repeat after it has failed.
        n
            The number of inputs.

        Yields
        ------
        Value
            What `run` returns for each slice, in order.

        Raises
        ------
        AdvgeomError
            If even one input does not fit in memory.
        """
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
    """Say whether an error means that memory ran out.

    Only Python and torch's CUDA allocator have a type for it. For the rest the message is all there is to
    go by, which makes this the one place where the text of an error is matched.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    pattern = "|".join(OUT_OF_MEMORY_MESSAGES)
    return isinstance(error, RuntimeError) and re.search(pattern, str(error), re.IGNORECASE) is not None
