"""A faster linear layer for fixed weights.

torch multiplies float32 matrices with MKL, which reaches half the peak of AMD's AVX-512 processors.
oneDNN reaches all of it, given weights that were laid out for it beforehand.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

LEAST, WORK = 1 << 13, 1 << 23  # the weights, and the multiplications, that repay the dearer call
MOST = 1 << 29  # weights of a whole model: each is held twice more


def suitable(model: nn.Module) -> list[nn.Linear]:
    onednn = torch.backends.mkldnn
    if not (onednn.is_available() and onednn.enabled and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return []
    plain = [
        part for part in model.modules() if type(part) is nn.Linear and type(part.weight) is nn.Parameter
    ]
    found = [part for part in plain if part.weight.is_cpu and part.weight.numel() >= LEAST]
    return found if sum(part.weight.numel() for part in found) <= MOST else []


def forward_of(linear: nn.Linear) -> Callable[[Tensor], Tensor]:
    """`linear.forward` for fixed weights."""
    weight, bias = linear.weight, linear.bias

    @cache
    def packed(transposed: bool) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight((weight.T if transposed else weight).contiguous(), 256)

    def forward(x: Tensor) -> Tensor:
        special = type(x) is not Tensor or x.is_nested or torch._C._are_functorch_transforms_active()
        if special or x.numel() * len(weight) < WORK or torch.is_autocast_enabled("cpu"):
            return nn.functional.linear(x, weight, bias)
        return _Product.apply(x.reshape(-1, x.shape[-1]), packed, False, bias).view(*x.shape[:-1], -1)

    return forward


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Any, transposed: bool, bias: Tensor | None) -> Tensor:
        ctx.back = packed, not transposed, None
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed(transposed), bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Product.apply(gradient, *ctx.back), None, None, None
