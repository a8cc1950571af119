"""Matrix products at the processor's full speed.

torch multiplies float32 matrices with MKL, which reaches half the peak of AMD's AVX-512 processors.
oneDNN, which torch also carries, reaches all of it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from advgeom.core.private_api import onednn_linear, under_func_transform

WORK = 1 << 22  # multiplications from which the faster product repays the overhead of its call
AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T + bias` as `nn.functional.linear` does, up to rounding."""
    parameters = [weight] if bias is None else [weight, bias]
    if x.numel() * len(weight) < WORK or not suits_onednn(x, parameters):
        return nn.functional.linear(x, weight, bias)
    product = _Linear.apply if x.requires_grad and torch.is_grad_enabled() else plain_product
    if x.ndim == 2:
        return product(x, weight, bias)
    return product(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def suits_onednn(x: Tensor, parameters: list[Tensor]) -> bool:
    """Say whether oneDNN applies: to plain float32 on the CPU, with no derivative but the input's."""
    if not (AVAILABLE and torch.backends.mkldnn.enabled) or torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_compiling() or under_func_transform():
        return False
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters):
        return False
    return all(map(_is_plain, (x, *parameters)))


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        return False
    return tensor.is_cpu and tensor.dtype == torch.float32 and forward_ad.unpack_dual(tensor).tangent is None


def plain_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `linear` of a matrix that `suits_onednn`, without autograd."""
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return onednn_linear(x.contiguous(), dense, None if bias is None else bias.contiguous())


class _Linear(torch.autograd.Function):
    """The product by oneDNN, with a gradient for the input only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return plain_product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, ctx.saved_tensors[0].T), None, None
