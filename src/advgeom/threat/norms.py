"""The four norms in which a perturbation is measured.

To add one, name it in `NORMS`, measure it in `size`, project onto its ball in `balls.py`, and give the attack
methods a step for it. Audits and comparisons then include it. docs/architecture.md lists every place.
"""

import math

import torch
from torch import Tensor

NORMS: dict[str, float] = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
NAMES = {norm: name for name, norm in NORMS.items()}
MOST_CHANNELS = 4  # of an ordinary image: red, green, blue and alpha


def find_channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the axis of one input along which features form a pixel, or None if it is no image."""
    if len(shape) != 3:
        return None
    usual_channels_last = shape[2] in (1, 3) and shape[0] not in (1, 3)
    return 2 if usual_channels_last or shape[2] <= MOST_CHANNELS < min(shape[:2]) else 0


def channels(shape: tuple[int, ...]) -> int:
    """Return how many features of one input form a pixel."""
    axis = find_channel_axis(shape)
    return 1 if axis is None else shape[axis]


def size(perturbation: Tensor, norm: float, channels: int = 1) -> Tensor:
    """Measure each flat row, whose channels come first. L0 counts the pixels in which any channel changes."""
    if norm == 0:
        changed = (perturbation != 0).unflatten(1, (channels, -1)).any(1)
        return changed.sum(1).to(perturbation.dtype)
    if norm == 1:
        return perturbation.abs().sum(1)
    if norm == math.inf:
        return perturbation.abs().amax(1)  # several times faster than `vector_norm`
    return torch.linalg.vector_norm(perturbation, norm, dim=1)


def unit_length(vectors: Tensor) -> Tensor:
    """Scale each vector along the last axis to length one. Zero vectors stay zero."""
    vectors = vectors / vectors.abs().amax(-1, keepdim=True)  # so that squaring cannot overflow or vanish
    return (vectors / vectors.norm(dim=-1, keepdim=True)).nan_to_num(0)
