"""Every use of a private part of Numba. Only the int8 product needs any, and it is left out without them."""

from functools import cache
from typing import Any

try:
    from numba.core import cgutils
    from numba.core.registry import cpu_target
except ImportError:
    cgutils = cpu_target = None  # type: ignore[assignment]

code_generation: Any = cgutils  # helpers that emit LLVM loops and variables


@cache
def compiles_for_vnni() -> bool:
    """Say whether Numba can emit AVX-512 VNNI, the instruction that multiplies 8-bit integers.

    The processor's own flags would not do, because the user can set another target for Numba.
    """
    if not all(hasattr(code_generation, helper) for helper in ("for_range", "alloca_once_value")):
        return False
    try:
        return "+avx512vnni" in cpu_target.target_context.codegen().magic_tuple()[2]
    except (AttributeError, IndexError):
        return False
