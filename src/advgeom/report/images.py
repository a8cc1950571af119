"""Inputs and perturbations as small pictures."""

import io

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, adaptive_max_pool2d

from advgeom.report.canvas import address

SIDE = 96  # larger pictures are scaled down to this
LOSSLESS = 48 * 48  # pixels; larger pictures are JPEG, which keeps a page of ImageNet inputs small
RAISED, LOWERED = torch.tensor([[200, 69, 47], [33, 102, 172]])[:, :, None, None] / 255


def is_image(x: Tensor) -> bool:
    """Whether a batch can be shown as gray or colour pictures."""
    return x.ndim == 4 and x.shape[1] in (1, 3) and min(x.shape[2:]) >= 4


def extent(x: Tensor) -> tuple[float, float]:
    """The values drawn as black and as white: 0 and 1 where the inputs look like that range."""
    low, high = float(x.min()), float(x.max())
    return (0, 1) if low >= 0 and 0.5 <= high <= 1 else (low, high if high > low else low + 1)


def picture(x: Tensor, black: float, white: float) -> str:
    """The address of one (channels, height, width) input."""
    return _encode(adaptive_avg_pool2d((x.float().cpu() - black) / (white - black), _fitted(x)))


def difference(change: Tensor) -> str:
    """The address of a perturbation at full contrast: red where values rose and blue where they fell."""
    change = change.float().cpu()
    up, down = (adaptive_max_pool2d(c.amax(0, keepdim=True), _fitted(change)) for c in (change, -change))
    strength = up.maximum(down)
    tint = torch.where(up >= down, RAISED, LOWERED)
    return _encode(torch.ones_like(tint).lerp(tint, strength / strength.max().clamp_min(1e-30)))


def _fitted(x: Tensor) -> tuple[int, int]:
    scale = min(1, SIDE / max(x.shape[1:]))
    return max(1, round(x.shape[1] * scale)), max(1, round(x.shape[2] * scale))


def _encode(x: Tensor) -> str:
    pixels = (x.nan_to_num(0).clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy()
    kind = "png" if x[0].numel() <= LOSSLESS else "jpeg"
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=85)
    return address(file.getvalue(), f"image/{kind}")
