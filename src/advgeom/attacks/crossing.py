"""Where a path through the box crosses a plane: the step that every linearised attack takes.

The path is p(t) = clip(soft(base + t * direction, threshold), low, high), where `soft` shrinks
values towards zero by the threshold. With base = 0 its first point on normal . p = offset is the
exact minimal perturbation in L2 (direction = normal), in Linf (direction = its sign) and, as the
threshold grows, in L1 (direction = normal).
"""

import torch
from torch import Tensor

from advgeom.attacks._kernels.crossing import cross_rows
from advgeom.core.kernels import over_rows

VALUES_PER_THREAD = 1 << 19  # fewer do not repay handing work to another thread
BITS = 20  # to which `cross_by_sections` brackets t; few sections of that width still hold a kink
ROUND_BITS = (5, 4, 2)  # those of them that one round may settle; each divides BITS
VALUES_PER_ROUND = 1 << 23  # a larger tensor keeps a GPU busy by itself, so more sections would only add work


def cross(
    base: Tensor,
    direction: Tensor,
    threshold: Tensor,
    normal: Tensor,
    offset: Tensor,
    box: tuple[Tensor, Tensor],
    furthest: Tensor,
) -> Tensor:
    """Return each row's first p(t) with normal . p >= offset, for t up to `furthest`, or else the last."""
    if base.device.type != "cpu":
        return cross_by_sections(base, direction, threshold, normal, offset, box, furthest)
    result = torch.empty_like(base)
    arrays = (
        t.contiguous().numpy() for t in (base, direction, threshold, normal, offset, *box, furthest, result)
    )
    over_rows(cross_rows, len(base), *arrays, grain=1 + VALUES_PER_THREAD // base.shape[1])
    return result


def cross_by_sections(
    base: Tensor,
    direction: Tensor,
    threshold: Tensor,
    normal: Tensor,
    offset: Tensor,
    box: tuple[Tensor, Tensor],
    furthest: Tensor,
) -> Tensor:
    """Compute `cross` on any device, in few operations and with no transfer.

    Each round tries several evenly spaced t at once, and keeps the section in which the plane is first
    reached. The path is piecewise linear, so the result is where the last section's chord meets the plane.
    """
    bits = next((bits for bits in ROUND_BITS if base.numel() << bits <= VALUES_PER_ROUND), 1)
    base, way, low, high = (part[:, None] for part in (base, direction * furthest[:, None], *box))
    cut, normal, offset = threshold[:, None, None], normal[:, :, None], offset[:, None, None]
    least = -cut

    def path(shares: Tensor) -> Tensor:
        moved = base.addcmul(shares, way)
        return moved.sub_(moved.clamp(least, cut)).clamp_(low, high)

    marks = torch.arange(1, 1 << bits, dtype=base.dtype, device=base.device)[:, None]
    near, width = torch.zeros_like(offset), 1.0
    for _ in range(BITS // bits):
        width /= 1 << bits
        short = path(near.add(marks, alpha=width)).bmm(normal) < offset
        near = near.add(short.cumprod(1).sum(1, keepdim=True), alpha=width)
    first, last = path(near), path(near + width)
    missing, rise = offset - first.bmm(normal), (last - first).bmm(normal)
    share = (missing / rise.clamp_min(0)).nan_to_num_(0).clamp_(0, 1)
    return first.lerp(last, share)[:, 0]


def shrink(values: Tensor, threshold: Tensor) -> Tensor:
    """Apply the soft threshold."""
    return values - values.clamp(-threshold, threshold)
