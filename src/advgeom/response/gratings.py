"""Orientation tuning with full-field gratings (Paiton et al. 2020, Figure 4)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgeom.response.open_response import OpenResponse
from advgeom.response.results import concatenated
from advgeom.runtime.runner import Job

PADDED_SIDE = 128  # the least side of a spectrum, which resolves frequencies to 1/128 cycles per pixel
LEAST_SIDE = 4  # of an image; a smaller one cannot show an orientation
LEAST_FOLDED_SIDE = 8  # of the square that a vector is folded into; shorter vectors are taken for tables


@dataclass(frozen=True, kw_only=True)
class GratingExperiment:
    """Shows each neuron gratings of every orientation, at the peak frequency of its preferred stimulus.

    Attributes
    ----------
    response, units
        The neurons.
    images
        Their preferred stimuli, as (neurons, channels, height, width) on the CPU.
    centre
        A flat stimulus to which the gratings are added, and whose response is subtracted, or None.
    amplitude, orientations, phases
        As for `selectivity`.
    """

    response: OpenResponse
    units: Tensor
    images: Tensor
    centre: Tensor | None
    amplitude: float
    orientations: int
    phases: int

    def run(self) -> dict[str, Tensor]:
        """Return each neuron's "frequency", its "tuning" curve, and its receptive field's flat "mask"."""
        job = Job(
            title="Showing gratings",
            parts=self.response.slices(max(1, len(self.units))),
            compute=self._measure,
            key=self._key,
            replay=self._replay,
        )
        return concatenated(self.response.runner.map(job))

    def _key(self) -> tuple[Any, ...]:
        options = self.amplitude, self.orientations, self.phases
        return self.response.fingerprint, self.units, self.images, self.centre, options

    def _measure(self, rows: slice) -> dict[str, Tensor]:
        images = self.images[rows]
        frequencies = torch.zeros(len(images))
        curves = images.new_zeros(len(images), self.orientations)
        masks = torch.zeros(images.shape, dtype=torch.bool)
        for row, (unit, image) in enumerate(zip(self.units[rows], images, strict=True)):
            frequency, envelope = frequency_and_envelope(image)
            frequencies[row] = frequency
            curves[row] = self._tuning(unit, frequency, torch.arange(self.orientations))
            masks[row] = envelope >= envelope.max() / 2
        return {"frequency": frequencies, "tuning": curves, "mask": masks.flatten(1)}

    def _replay(self, rows: slice, fields: dict[str, Tensor]) -> Tensor:
        """Measure each neuron again at its best orientation."""
        best = fields["tuning"].argmax(1, keepdim=True)
        peaks = map(self._tuning, self.units[rows], fields["frequency"].tolist(), best)
        return torch.cat([torch.empty(0), *peaks])

    def _tuning(self, unit: Tensor, frequency: float, orientation_indices: Tensor) -> Tensor:
        """Return the mean over phases of the size of one neuron's response, for some of the orientations."""
        angles = orientation_indices.double() * math.pi / self.orientations
        waves = self.amplitude * gratings(self.images.shape[1:], frequency, angles, self.phases)
        stimuli = self.response.flatten(waves.flatten(0, 1))
        units = unit.expand(len(stimuli))
        if self.centre is None:
            values = self.response.values(stimuli, units)
        else:
            baseline = self.response.values(self.centre, unit[None])
            values = self.response.values(self.centre + stimuli, units) - baseline
        return values.abs().reshape(len(angles), self.phases).mean(1).cpu()


def image_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return the (channels, height, width) of a stimulus, or None if it is no image.

    A vector of 64, 81, 100, ... values counts as a square image.
    """
    if len(shape) == 1:
        side = math.isqrt(shape[0])
        return (1, side, side) if side**2 == shape[0] and side >= LEAST_FOLDED_SIDE else None
    if len(shape) not in (2, 3) or min(shape[-2:]) < LEAST_SIDE:
        return None
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def frequency_and_envelope(image: Tensor) -> tuple[float, Tensor]:
    """Return a (c, h, w) image's peak frequency in cycles per pixel, and its (h, w) Hilbert envelope.

    The envelope is the magnitude of the image without the half of its spectrum that faces away from the peak.
    """
    height, width = image.shape[1:]
    side = max(PADDED_SIDE, 2 * height, 2 * width)
    spectrum = torch.fft.fft2(image - image.mean((1, 2), keepdim=True), s=(side, side))
    frequencies = torch.fft.fftfreq(side).to(image)
    row, column = divmod(int(spectrum.abs().square().sum(0).argmax()), side)
    toward_peak = frequencies[:, None] * frequencies[row] + frequencies * frequencies[column]
    analytic = torch.fft.ifft2(spectrum * (toward_peak.sign() + 1))[:, :height, :width]
    return float(frequencies[row].hypot(frequencies[column])), analytic.abs().square().sum(0).sqrt()


def gratings(shape: tuple[int, ...], frequency: float, angles: Tensor, phases: int) -> Tensor:
    """Return sin(2 pi f (x sin(angle) + y cos(angle)) + phase), as (angles, phases, *shape).

    An angle is that of the stripes in radians, anticlockwise from the horizontal as the image is shown.
    """
    y, x = (torch.arange(side, dtype=torch.float64) - (side - 1) / 2 for side in shape[1:])
    theta = angles[:, None, None]
    phase = torch.arange(phases, dtype=torch.float64)[:, None, None] * 2 * math.pi / phases
    waves = 2 * math.pi * frequency * (x * theta.sin() + y[:, None] * theta.cos())
    return (waves[:, None] + phase).sin()[:, :, None].expand(-1, -1, *shape)


def circular_variance(curves: Tensor) -> Tensor:
    """Return 1 - |sum r exp(2 i theta)| / sum r for each curve r, or 1 for a silent one."""
    doubled_angles = torch.arange(curves.shape[1], dtype=curves.dtype) * 2 * math.pi / curves.shape[1]
    resultant = torch.hypot(curves @ doubled_angles.cos(), curves @ doubled_angles.sin())
    total = curves.sum(1)
    return (1 - resultant / total).clamp(0, 1).masked_fill(total == 0, 1)


def bandwidth(curves: Tensor) -> Tensor:
    """Return each peak's full width at half height in degrees, or NaN if it never falls that far."""
    n = curves.shape[1]
    height, peak = curves.max(1, keepdim=True)
    width = torch.zeros_like(height)
    for side in (1, -1):
        above_half = curves.gather(1, (peak + side * torch.arange(n + 1)) % n) - height / 2
        first_below = (above_half < 0).byte().argmax(1, keepdim=True).clamp_min(1)
        inside = above_half.gather(1, first_below - 1)
        outside = above_half.gather(1, first_below)
        width += (first_below - 1 + inside / (inside - outside)).where(outside < 0, math.nan)
    return width[:, 0] * 180 / n
