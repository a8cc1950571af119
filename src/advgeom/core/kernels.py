"""Compiling Numba kernels, and running them on torch's number of threads.

Numba's own `parallel=True` changes torch's thread count and kills forked children, so kernels
release the GIL and run in plain threads.
"""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import extending, types

# Defines a function by the LLVM code that it emits. Callers leave out its first argument.
intrinsic: Any = extending.intrinsic
FAST_MATH = {
    "reassoc",
    "contract",
    "nsz",
    "arcp",
}  # sums may be reordered, but NaN and inf keep their meaning


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function on its first call, and keep the machine code on disk."""
    compiled = numba.njit(nogil=True, fastmath=FAST_MATH, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
        compiled.enable_caching()
    return compiled


def subroutine(function: Callable[..., Any]) -> Any:
    """Let kernels call a function, which is compiled and kept as part of them.

    It compiles faster than a kernel would: it needs no wrapper for Python, and no second version for an
    argument that is a constant.
    """
    return extending.register_jitable(fastmath=FAST_MATH, error_model="numpy")(function)


def over_rows(function: Callable[..., None], n: int, *arguments: Any, grain: int = 1) -> None:
    """Call `function(start, stop, *arguments)` on slices of range(n), each of at least `grain` rows."""
    threads = max(1, min(torch.get_num_threads(), n // grain))
    first, *others = pairwise(n * i // threads for i in range(threads + 1))
    jobs = [_pool(os.getpid()).submit(function, *span, *arguments) for span in others]
    try:
        function(*first, *arguments)
    finally:
        for job in jobs:
            job.result()


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the position of the lowest bit that is set, inside a kernel. `bits` must not be zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


def llvm_function(builder: Any, signature: Any, name: str) -> Any:
    """Return LLVM's built-in function of this name, for an intrinsic to call. It is declared on first use."""
    return builder.module.globals.get(name) or ir.Function(builder.module, signature, name)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's threads. A forked child inherits none of its parent's."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="advgeom")
