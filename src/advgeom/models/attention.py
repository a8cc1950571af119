"""Self-attention without the copies that `nn.MultiheadAttention` makes when a gradient is wanted."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from advgeom.core import matmul


def suits(part: Any) -> bool:
    """Say whether a module is plain attention on the CPU, with the batch first and without dropout."""
    if type(part) is not nn.MultiheadAttention or part.in_proj_weight is None:
        return False
    plain = part.bias_k is None and not (part.add_zero_attn or part.training)
    return plain and part.batch_first and part.in_proj_weight.is_cpu


def attend(part: Any, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
    """Stand in for the module's `forward`, which takes over for masks, weights or other keys than queries."""
    unusual = any(option is not None and option is not False for option in options.values())
    if more or unusual or "need_weights" not in options or not (query is key is value and query.ndim == 3):
        return nn.MultiheadAttention.forward(part, query, key, value, *more, **options)
    projected = matmul.linear(query, part.in_proj_weight, part.in_proj_bias)
    heads = (one.transpose(1, 2) for one in projected.unflatten(2, (3, part.num_heads, -1)).unbind(2))
    mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    return matmul.linear(mixed, part.out_proj.weight, part.out_proj.bias), None
