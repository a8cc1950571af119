"""Random changes to training images."""

import torch
from torch import Tensor


def mirror_half(images: Tensor) -> Tensor:
    """Mirror each image of a batch left to right, with probability one half."""
    mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(mirrored, images.flip(-1), images)
