"""Sharing a batch's rows among the threads that run the kernels."""

from collections import deque
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.core.kernels import over_rows


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a CPU tensor's values in the form that kernels take."""
    return tensor.detach().contiguous().numpy()


def in_chunks(function: Callable[..., Any], n: int, *arguments: Any, least: int = 6) -> None:
    """Let threads take turns at `function(start, stop, *arguments)`, until it returns True or the rows end.

    Halving the rows would leave one thread idle: inputs differ in cost, and after each of torch's own
    operations its workers spin for some milliseconds, which slows whoever shares their core.
    """
    size = max(1, min(least, n // 2), least * min(4, n // (16 * least)))
    starts = iter(range(0, n, size))

    def drain(*_: int) -> None:
        try:
            any(function(start, min(start + size, n), *arguments) for start in starts)
        finally:
            deque(starts, 0)  # the other threads stop too

    over_rows(drain, n, grain=size)


def summed_over_threads(function: Callable[[int, int, np.ndarray], None], n: int, like: Tensor) -> Tensor:
    """Let each thread add to its own zeros, with `function(start, stop, zeros)`, and sum those in order."""
    parts: dict[int, Tensor] = {}

    def part(start: int, stop: int) -> None:
        parts[start] = torch.zeros_like(like)
        function(start, stop, parts[start].numpy())

    over_rows(part, n)
    return reduce(Tensor.add_, (parts[start] for start in sorted(parts)))
