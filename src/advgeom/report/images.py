"""Inputs and perturbations as small pictures."""

import io

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, adaptive_max_pool2d

from advgeom.report.pages import data_url

SIDE = 96  # larger pictures are scaled down to this
LOSSLESS = 48 * 48  # pixels; larger pictures are JPEG, which keeps a page of ImageNet inputs small
RAISED = torch.tensor([200, 69, 47]).view(3, 1, 1) / 255  # red
LOWERED = torch.tensor([33, 102, 172]).view(3, 1, 1) / 255  # blue


def is_image(x: Tensor) -> bool:
    """Say whether a batch can be shown as gray or colour pictures."""
    return x.ndim == 4 and x.shape[1] in (1, 3) and min(x.shape[2:]) >= 4


def extent(x: Tensor) -> tuple[float, float]:
    """Choose the values that are drawn as black and as white: 0 and 1 if the inputs look like that range."""
    low, high = float(x.min()), float(x.max())
    return (0, 1) if low >= 0 and 0.5 <= high <= 1 else (low, high if high > low else low + 1)


def picture(x: Tensor, black: float, white: float) -> str:
    """Draw one (channels, height, width) input, and return the picture as a data URL."""
    return _encode(adaptive_avg_pool2d((x.float().cpu() - black) / (white - black), _fitted(x)))


def difference(perturbation: Tensor) -> str:
    """Draw a perturbation at full contrast, red where values rose and blue where they fell, as a data URL."""
    perturbation = perturbation.float().cpu()
    up = adaptive_max_pool2d(perturbation.amax(0, keepdim=True), _fitted(perturbation))
    down = adaptive_max_pool2d(-perturbation.amin(0, keepdim=True), _fitted(perturbation))
    strength = up.maximum(down)
    tint = torch.where(up >= down, RAISED, LOWERED)
    return _encode(torch.ones_like(tint).lerp(tint, strength / strength.max().clamp_min(1e-30)))


def to_image(x: Tensor) -> Image.Image:
    """Round one (channels, height, width) input in [0, 1] to an 8-bit image."""
    pixels = (x.float().cpu().nan_to_num(0).clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def _fitted(x: Tensor) -> tuple[int, int]:
    scale = min(1, SIDE / max(x.shape[1:]))
    return max(1, round(x.shape[1] * scale)), max(1, round(x.shape[2] * scale))


def _encode(x: Tensor) -> str:
    kind = "png" if x[0].numel() <= LOSSLESS else "jpeg"
    file = io.BytesIO()
    to_image(x).save(file, kind, quality=85)
    return data_url(file.getvalue(), f"image/{kind}")
