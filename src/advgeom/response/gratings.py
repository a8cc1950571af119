"""Orientation tuning with full-field gratings (Paiton et al. 2020, Figure 4)."""

import math

import torch
from torch import Tensor

from advgeom.response.probe import Probe

PADDED = 128


def image_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(channels, height, width) of a stimulus. A vector of 64, 81, 100, ... counts as a square image."""
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0] >= 64:
        shape = side, side
    if len(shape) not in (2, 3) or min(shape[-2:]) < 4:
        return None
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def analyse(image: Tensor) -> tuple[float, Tensor]:
    """The peak frequency of a (c, h, w) image in cycles per pixel, and its (h, w) Hilbert envelope.

    The envelope is the magnitude of the image without the half of its spectrum that faces away from the peak.
    """
    height, width = image.shape[1:]
    side = max(PADDED, 2 * height, 2 * width)
    spectrum = torch.fft.fft2(image - image.mean((1, 2), keepdim=True), s=(side, side))
    ticks = torch.fft.fftfreq(side).to(image)
    row, column = divmod(int(spectrum.abs().square().sum(0).argmax()), side)
    facing = (ticks[:, None] * ticks[row] + ticks * ticks[column]).sign() + 1
    envelope = torch.fft.ifft2(spectrum * facing)[:, :height, :width].abs().square().sum(0).sqrt()
    return float(ticks[row].hypot(ticks[column])), envelope


def gratings(shape: tuple[int, int, int], frequency: float, orientations: int, phases: int) -> Tensor:
    """(orientations, phases, *shape) of sin(2 pi f (x sin(theta) + y cos(theta)) + phase).

    theta = k pi / orientations is the stripes' angle, anticlockwise from the horizontal as shown.
    """
    y, x = (torch.arange(side, dtype=torch.float64) - (side - 1) / 2 for side in shape[1:])
    theta = torch.arange(orientations, dtype=torch.float64)[:, None, None] * math.pi / orientations
    phase = torch.arange(phases, dtype=torch.float64)[:, None, None] * 2 * math.pi / phases
    waves = 2 * math.pi * frequency * (x * theta.sin() + y[:, None] * theta.cos())
    return (waves[:, None] + phase).sin()[:, :, None].expand(-1, -1, *shape)


def tuning(probe: Probe, unit: Tensor, waves: Tensor, centre: Tensor | None) -> Tensor:
    """The mean over phases of |response|; around a (1, features) centre, of |response - response there|."""
    stimuli = probe.flat(waves.flatten(0, 1))
    values = probe.values(stimuli if centre is None else centre + stimuli, unit.expand(len(stimuli)))
    baseline = 0 if centre is None else probe.values(centre, unit[None])
    return (values - baseline).abs().reshape(waves.shape[:2]).mean(1)


def circular_variance(curves: Tensor) -> Tensor:
    """1 - |sum r exp(2 i theta)| / sum r for each row r: 0 for one orientation, 1 for flat or silent."""
    turns = torch.arange(curves.shape[1], dtype=curves.dtype) * 2 * math.pi / curves.shape[1]
    length, total = torch.hypot(curves @ turns.cos(), curves @ turns.sin()), curves.sum(1)
    return (1 - length / total).clamp(0, 1).masked_fill(total == 0, 1)


def bandwidth(curves: Tensor) -> Tensor:
    """Each peak's full width at half height in degrees, interpolated; NaN if it never falls that far."""
    n = curves.shape[1]
    top, peak = curves.max(1, keepdim=True)
    width = torch.zeros_like(top)
    for way in (1, -1):
        excess = curves.gather(1, (peak + way * torch.arange(n + 1)) % n) - top / 2
        first = (excess < 0).byte().argmax(1, keepdim=True).clamp_min(1)
        inside, outside = excess.gather(1, first - 1), excess.gather(1, first)
        width += (first - 1 + inside / (inside - outside)).where(outside < 0, math.nan)
    return width[:, 0] * 180 / n
