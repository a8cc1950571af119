"""Matrix products at the processor's full speed.

torch multiplies float32 matrices with MKL, which reaches half the peak of AMD's AVX-512 processors.
oneDNN, which torch also carries, reaches all of it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

WORK = 1 << 23  # multiplications that repay the dearer call
AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x weight^T + bias, as `nn.functional.linear` computes it, up to rounding."""
    if x.numel() * len(weight) < WORK or not _suits(x, weight, *([] if bias is None else [bias])):
        return nn.functional.linear(x, weight, bias)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def transformed() -> bool:
    """Whether `torch.func` is at work. Its tensors cannot be handed to a kernel, or kept."""
    return torch._C._are_functorch_transforms_active()


def _suits(x: Tensor, *fixed: Tensor) -> bool:
    plain = all(
        type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == torch.float32 and not t.is_nested
        for t in (x, *fixed)
    )
    learning = torch.is_grad_enabled() and any(t.requires_grad for t in fixed)
    traced = torch.compiler.is_compiling() or transformed() or forward_ad._current_level >= 0
    allowed = AVAILABLE and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return allowed and plain and not (learning or traced)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, ctx.saved_tensors[0].T), None, None
