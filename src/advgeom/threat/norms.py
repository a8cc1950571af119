"""The four norms in which a perturbation is measured."""

import math

import torch
from torch import Tensor

NORMS: dict[str, float] = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
NAMES = {norm: name for name, norm in NORMS.items()}


def channels(shape: tuple[int, ...]) -> int:
    """How many features of one input form a pixel: the channels of a (c, h, w) image, otherwise one."""
    return shape[0] if len(shape) == 3 else 1


def size(change: Tensor, norm: float) -> Tensor:
    """The norm of each row. L0 counts pixels in (n, c, h, w) images, and features in anything else."""
    if norm == 0:
        changed = (change != 0).any(1) if change.ndim == 4 else change != 0
        return changed.flatten(1).sum(1).to(change.dtype)
    flat = change.flatten(1)
    if norm == 2:
        return torch.linalg.vector_norm(flat, dim=1)
    return flat.abs().sum(1) if norm == 1 else flat.abs().amax(1)


def unit_length(vectors: Tensor) -> Tensor:
    """Each vector along the last axis scaled to length one. Zero vectors stay zero."""
    vectors = vectors / vectors.abs().amax(-1, keepdim=True)  # so that squaring cannot overflow or vanish
    return (vectors / vectors.norm(dim=-1, keepdim=True)).nan_to_num(0)
