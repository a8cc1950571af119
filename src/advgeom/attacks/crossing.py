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
BISECTIONS = 40  # enough for twelve digits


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
        return cross_by_bisection(base, direction, threshold, normal, offset, box, furthest)
    result = torch.empty_like(base)
    arrays = (
        t.contiguous().numpy() for t in (base, direction, threshold, normal, offset, *box, furthest, result)
    )
    over_rows(cross_rows, len(base), *arrays, grain=1 + VALUES_PER_THREAD // base.shape[1])
    return result


def cross_by_bisection(
    base: Tensor,
    direction: Tensor,
    threshold: Tensor,
    normal: Tensor,
    offset: Tensor,
    box: tuple[Tensor, Tensor],
    furthest: Tensor,
) -> Tensor:
    """Compute `cross` on any device. This is its definition, against which the kernel is tested."""

    def path(t: Tensor) -> Tensor:
        return shrink(base.addcmul(t[:, None], direction), threshold[:, None]).clamp_(*box)

    near, far = torch.zeros_like(furthest), furthest
    for _ in range(BISECTIONS):
        middle = (near + far) / 2
        crossed = torch.linalg.vecdot(normal, path(middle)) >= offset
        near, far = near.where(crossed, middle), middle.where(crossed, far)
    return path(far)


def shrink(values: Tensor, threshold: Tensor) -> Tensor:
    """Apply the soft threshold."""
    return values - values.clamp(-threshold, threshold)
