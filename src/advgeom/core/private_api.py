"""Every use of a private part of torch, each with a fallback for a version that lacks it."""

import torch
from torch import Tensor


def write_count(tensor: Tensor) -> int | None:
    """Return how often a tensor has been written to in place, or None if torch does not say."""
    return getattr(tensor, "_version", None)


def cpu_has_bfloat16() -> bool:
    """Say whether the processor multiplies bfloat16 in hardware."""
    query = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return query is not None and query()


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Say whether a hook sees the module's passes. If torch does not say, one might."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind, True) for kind in kinds)
