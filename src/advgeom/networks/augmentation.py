"""Random changes to training images."""

import torch
from torch import Tensor


def mirror_half(images: Tensor) -> Tensor:
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(-1), images)
