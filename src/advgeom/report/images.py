"""Inputs and perturbations as small pictures."""

import io

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, adaptive_max_pool2d

from advgeom.report.pages import data_url

SIDE = 96  # larger pictures are scaled down to this
LOSSLESS = 48 * 48  # pixels; larger pictures are JPEG, which keeps a page of ImageNet inputs small
CHANNELS = (1, 3)  # gray and colour
LEAST_SIDE = 4  # of an array that counts as a picture
RAISED = torch.tensor([200, 69, 47]).view(3, 1, 1) / 255  # red
LOWERED = torch.tensor([33, 102, 172]).view(3, 1, 1) / 255  # blue
TINTS = 5  # strengths of each colour in a perturbation; more would show little and compress badly
STRIP_QUALITY = 70  # of lossy WebP, at which a thumbnail of 32 by 32 pixels takes about 300 bytes


def is_image(x: Tensor) -> bool:
    """Say whether a batch can be shown as gray or colour pictures, with its channels first or last."""
    if x.ndim != 4:
        return False
    channels, *sides = _channels_first(x).shape[1:]
    return channels in CHANNELS and min(sides) >= LEAST_SIDE


def aspect(x: Tensor) -> float:
    """Return the width over the height of a batch's pictures."""
    height, width = _channels_first(x).shape[2:]
    return width / height


def extent(x: Tensor) -> tuple[float, float]:
    """Choose the values that are drawn as black and as white: 0 and 1 if the inputs look like that range."""
    low, high = float(x.min()), float(x.max())
    return (0, 1) if low >= 0 and 0.5 <= high <= 1 else (low, high if high > low else low + 1)


def thumbnail(x: Tensor, black: float, white: float, side: int = SIDE) -> Tensor:
    """Bring an input, or each of a batch, to (channels, height, width) in [0, 1], at most `side` long."""
    x = _channels_first(x).float().cpu()
    return (adaptive_avg_pool2d(x, _fitted(x, side)) - black) / (white - black)


def tinted(perturbation: Tensor, side: int = SIDE) -> Tensor:
    """Colour a perturbation, or each of a batch, at full contrast: red where it raises, and else blue.

    Each pixel of a smaller picture takes the largest change that it covers, so one changed pixel shows.
    """
    perturbation = _channels_first(perturbation).float().cpu()
    size = _fitted(perturbation, side)
    up = adaptive_max_pool2d(perturbation.amax(-3, keepdim=True), size)
    down = adaptive_max_pool2d(-perturbation.amin(-3, keepdim=True), size)
    strength = up.maximum(down)
    largest = strength.amax((-2, -1), keepdim=True).clamp_min(1e-30)
    strength = (TINTS * strength / largest).round() / TINTS
    tint = torch.where(up >= down, RAISED, LOWERED)
    return torch.ones_like(tint).lerp(tint, strength)


def picture(x: Tensor, black: float, white: float) -> str:
    """Draw one input, and return the picture as a data URL."""
    return _encode(thumbnail(x, black, white))


def difference(perturbation: Tensor) -> str:
    """Draw one perturbation as `tinted` does, and return the picture as a data URL."""
    return _encode(tinted(perturbation))


def strip(tiles: Tensor, *, lossless: bool = False) -> str:
    """Put a batch of pictures side by side in one WebP file, which is much smaller than a file for each."""
    file = io.BytesIO()
    effort = {"method": 1, "quality": 0} if lossless else {"method": 2, "quality": STRIP_QUALITY}
    to_image(torch.cat(tiles.unbind(), 2)).save(file, "webp", lossless=lossless, **effort)
    return data_url(file.getvalue(), "image/webp")


def to_image(x: Tensor) -> Image.Image:
    """Round one (channels, height, width) input in [0, 1] to an 8-bit image."""
    pixels = (x.float().cpu().nan_to_num(0).clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def _channels_first(x: Tensor) -> Tensor:
    return x.movedim(-1, -3) if x.shape[-3] not in CHANNELS and x.shape[-1] in CHANNELS else x


def _fitted(x: Tensor, side: int) -> tuple[int, int]:
    scale = min(1, side / max(x.shape[-2:]))
    return max(1, round(x.shape[-2] * scale)), max(1, round(x.shape[-1] * scale))


def _encode(x: Tensor) -> str:
    kind = "png" if x[0].numel() <= LOSSLESS else "jpeg"
    file = io.BytesIO()
    to_image(x).save(file, kind, quality=85)
    return data_url(file.getvalue(), f"image/{kind}")
