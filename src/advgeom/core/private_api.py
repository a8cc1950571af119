"""Every use of a private part of torch, each with a fallback for a version that lacks it.

Those of Numba are in `private_numba`, so that importing this module does not load Numba.
"""

import sys
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

COMPILER_PACKAGE = "torch._dynamo"


def write_count(tensor: Tensor) -> int | None:
    """Return how often a tensor has been written to in place, or None if torch does not say."""
    return getattr(tensor, "_version", None)


def cpu_has_bfloat16() -> bool:
    """Say whether the processor multiplies bfloat16 in hardware, and torch is set to use AVX-512."""
    query = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return query is not None and query() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Say whether a hook sees the module's passes. If torch does not say, one might."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind, True) for kind in kinds)


def run_eagerly() -> AbstractContextManager[Any]:
    """Return a context in which compiled models run uncompiled, without the slow import of the compiler.

    If torch renames the package, a compiled model is only compiled once more than it need be.
    """
    return torch.compiler.set_stance("force_eager") if COMPILER_PACKAGE in sys.modules else nullcontext()


def is_compiled(module: torch.nn.Module) -> bool:
    """Say whether a module is the wrapper that `torch.compile` returns."""
    return hasattr(module, "_orig_mod") or belongs_to_compiler(module)


def belongs_to_compiler(value: Any) -> bool:
    """Say whether an object's class is part of `torch.compile`. If torch renames the package, none is."""
    return str(type(value).__module__).startswith(COMPILER_PACKAGE)


def module_versions(state: Mapping[Any, Any]) -> Mapping[str, Any]:
    """Return the version that a state dict records for each module, or nothing if it records none."""
    return getattr(state, "_metadata", None) or {}


def set_module_versions(state: OrderedDict[str, Any], versions: Mapping[str, Any]) -> None:
    """Record in a state dict the versions by which some modules read their weights."""
    vars(state)["_metadata"] = versions


def under_func_transform() -> bool:
    """Say whether `torch.func` is at work, whose tensors no kernel can read. If torch does not say, it is."""
    query = getattr(torch._C, "_are_functorch_transforms_active", None)
    return query is None or query()


def backward_pass_reaches(tensor: Tensor) -> bool:
    """Say whether the running backward pass wants this view's gradient. If torch does not say, it does."""
    query = getattr(torch._C, "_will_engine_execute_node", None)
    return query is None or query(tensor.grad_fn)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias` by oneDNN, without autograd. If torch lacks that, use its own product."""
    product = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    if product is None:
        return torch.nn.functional.linear(x, weight, bias)
    return product.default(x, weight, bias, "none", [], "")
