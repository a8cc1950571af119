"""Every use of a private part of Numba. Without them, kernels assume a plain processor."""

from functools import cache
from typing import Any

try:
    from numba.core import cgutils
    from numba.core.registry import cpu_target
except ImportError:
    cgutils = cpu_target = None  # type: ignore[assignment]

code_generation: Any = cgutils  # helpers that emit LLVM loops and variables


@cache
def compiles_for(feature: str) -> bool:
    """Say whether Numba's target has a processor feature, by LLVM's name for it.

    The processor's own flags would not do, because the user can set another target for Numba.
    """
    try:
        return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    except (AttributeError, IndexError):
        return False


def can_emit_loops() -> bool:
    """Say whether `code_generation` has the helpers for a loop that keeps sums in registers."""
    return all(hasattr(code_generation, helper) for helper in ("for_range", "alloca_once_value"))


def was_compiled(kernel: Any) -> bool:
    """Say whether a kernel's machine code is in memory or on disk. If Numba does not say, it is not."""
    try:
        return bool(kernel.signatures or kernel._cache._cache_file._load_index())
    except (AttributeError, OSError):
        return False
