"""Drawing gratings for neurons, and reading from a preferred image which grating suits it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

PADDED_SIDE = 128  # the least side of a spectrum, which resolves frequencies to 1/128 cycles per pixel
# The mask of a plaid drifts this many times as fast as its grating, so that their phases meet in all pairs.
MASK_SPEED = 5


class Gratings(NamedTuple):
    """The gratings sin(2 pi f (x sin(angle) + y cos(angle)) + phase). The fields broadcast to (neurons, k).

    Attributes
    ----------
    angle
        Of the stripes in degrees, anticlockwise from the horizontal as the image is shown.
    frequency
        In cycles per pixel.
    contrast
        In multiples of the screen's amplitude.
    diameter
        In pixels, of the disc around the receptive field's centre that the grating fills.
    mask
        The contrast of a second grating, which is added at right angles.
    """

    angle: Tensor
    frequency: Tensor
    contrast: Tensor | float = 1.0
    diameter: Tensor | float = math.inf
    mask: Tensor | float = 0.0


class Fields(NamedTuple):
    """What the spectra of preferred images say, with one row per neuron.

    Attributes
    ----------
    angle, frequency
        Of the grating at the spectrum's peak.
    envelope
        The (height, width) magnitude of the image without the half of its spectrum that faces away from that.
    """

    angle: Tensor
    frequency: Tensor
    envelope: Tensor

    @property
    def mask(self) -> Tensor:
        """Where the envelope is at least half its peak."""
        return self.envelope >= self.envelope.amax((1, 2), keepdim=True) / 2


def receptive_fields(images: Tensor) -> Fields:
    """Analyse (neurons, channels, height, width) images on the CPU."""
    height, width = images.shape[2:]
    side = max(PADDED_SIDE, 2 * height, 2 * width)
    frequencies = torch.fft.fftfreq(side).to(images)
    peaks, envelopes = images.new_zeros(len(images), 2), images.new_zeros(len(images), height, width)
    for index, image in enumerate(images):
        spectrum = torch.fft.fft2(image - image.mean((1, 2), keepdim=True), s=(side, side))
        down, across = frequencies[list(divmod(int(spectrum.abs().square().sum(0).argmax()), side))]
        toward_peak = frequencies[:, None] * down + frequencies * across
        analytic = torch.fft.ifft2(spectrum * (toward_peak.sign() + 1))[:, :height, :width]
        peaks[index] = torch.stack([across.atan2(down).rad2deg() % 180, down.hypot(across)])
        envelopes[index] = analytic.abs().square().sum(0).sqrt()
    return Fields(peaks[:, 0], peaks[:, 1], envelopes)


@dataclass(frozen=True, kw_only=True)
class Screen:
    """Shows gratings to some neurons, or to their controls.

    Attributes
    ----------
    respond
        Takes flat stimuli and the row of the neuron that sees each, and returns one response for each.
    images, fields
        The neurons' preferred stimuli as (neurons, channels, height, width) on the CPU, and their analysis.
    centre
        The flat blank to which gratings are added, on the model's device.
    amplitude
        Of a grating of contrast one.
    batch_size
        How many stimuli are drawn at once.
    """

    respond: Callable[[Tensor, Tensor], Tensor]
    images: Tensor
    fields: Fields
    centre: Tensor
    amplitude: float
    batch_size: int

    @property
    def rows(self) -> Tensor:
        """The rows of all neurons."""
        return torch.arange(len(self.images))

    @cached_property
    def resting(self) -> Tensor:
        """Each neuron's response to the blank."""
        return self.respond(self.centre.expand(len(self.images), -1), self.rows).cpu()

    @cached_property
    def distances(self) -> Tensor:
        """Each pixel's distance from the centre of each receptive field, as (neurons, height, width)."""
        y, x = self._coordinates
        mass = self.fields.envelope * self.fields.mask
        mass = (mass / mass.sum((1, 2), keepdim=True)).nan_to_num(0)
        down, across = (axis - (mass * axis).sum((1, 2), keepdim=True) for axis in (y, x))
        return down.hypot(across)

    def show(self, rows: Tensor, gratings: Gratings, phases: int, *, aligned: bool = True) -> Tensor:
        """Return the (rows, k, phases) responses, at phases that are spaced evenly around the circle.

        The first phase is the one that best matches the preferred stimulus if `aligned`, and else zero.
        """
        owners, *settings = torch.broadcast_tensors(rows[:, None], *map(torch.as_tensor, gratings))
        trials = torch.stack([setting.flatten().to(self.images) for setting in settings], 1)
        responses = self.images.new_empty(len(trials), phases)
        together = max(1, self.batch_size // phases)
        for start in range(0, len(trials), together):
            part = slice(start, start + together)
            seeing = owners.flatten()[part]
            waves = self._draw(seeing, trials[part], phases, aligned).to(self.centre)
            stimuli = waves[:, :, None].expand(-1, -1, self.images.shape[1], -1).flatten(2).flatten(0, 1)
            values = self.respond(self.centre + stimuli, seeing.repeat_interleave(phases))
            responses[part] = values.reshape(-1, phases).cpu()
        return responses.reshape(*owners.shape, phases)

    @cached_property
    def _coordinates(self) -> tuple[Tensor, Tensor]:
        y, x = (torch.arange(side).to(self.images) - (side - 1) / 2 for side in self.images.shape[2:])
        return y[:, None], x

    def _draw(self, rows: Tensor, trials: Tensor, phases: int, aligned: bool) -> Tensor:
        """Return (trials, phases, pixels) for rows of the five fields of `Gratings`."""
        angle, frequency, contrast, diameter, mask = trials.T[:, :, None, None]
        steps = torch.arange(phases).to(trials)[None] * 2 * math.pi / phases
        pair = self._sine_and_cosine(angle, frequency)
        matches = pair @ self.images[rows].sum(1).flatten(1)[:, :, None]
        first = matches[:, 1].atan2(matches[:, 0]) if aligned else 0
        waves = contrast * _mixed(pair, first + steps)
        if mask.any():
            waves += mask * _mixed(self._sine_and_cosine(angle + 90, frequency), MASK_SPEED * steps)
        # The disc's rim fades over one pixel, so that the response grows smoothly with its diameter.
        inside = (diameter / 2 - self.distances[rows] + 0.5).clamp(0, 1)
        return waves * (self.amplitude * inside.flatten(1)[:, None])

    def _sine_and_cosine(self, angle: Tensor, frequency: Tensor) -> Tensor:
        y, x = self._coordinates
        waves = 2 * math.pi * frequency * (x * angle.deg2rad().sin() + y * angle.deg2rad().cos())
        return torch.stack([waves.sin(), waves.cos()], 1).flatten(2)


def _mixed(pair: Tensor, phases: Tensor) -> Tensor:
    """Return sin(wave + phase) for every phase, from the wave's sine and cosine."""
    return torch.stack([phases.cos(), phases.sin()], 2) @ pair
