"""Orientation tuning with full-field gratings (Paiton et al. 2020, Figure 4)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgeom.response.battery import run_battery
from advgeom.response.control import Control
from advgeom.response.open_response import OpenResponse
from advgeom.response.peaks import climb, full_width
from advgeom.response.results import concatenated
from advgeom.response.screen import Fields, Gratings, Screen
from advgeom.runtime.runner import Job

LEAST_SIDE = 4  # of an image; a smaller one cannot show an orientation
LEAST_FOLDED_SIDE = 8  # of the square that a vector is folded into; shorter vectors are taken for tables
FINE_PHASES = 16  # for the bandwidth, whatever the tuning curve has, so that no option changes it
ANGLE_STEP = 6  # degrees of the first step toward the best orientation
ANGLE_OFFSETS = (4, 8, 16, 32, 60, 90)  # degrees from the best, at which the half height is sought


@dataclass(frozen=True, kw_only=True)
class GratingExperiment:
    """Shows each neuron gratings of every orientation, at the peak frequency of its preferred stimulus.

    Attributes
    ----------
    response, units
        The neurons.
    images, fields
        Their preferred stimuli as (neurons, channels, height, width) on the CPU, and their analysis.
    centre
        The flat stimulus to which the gratings are added.
    relative
        Whether the response to that stimulus is subtracted from the tuning curve.
    amplitude, orientations, phases, battery
        As for `selectivity`.
    """

    response: OpenResponse
    units: Tensor
    images: Tensor
    fields: Fields
    centre: Tensor
    relative: bool
    amplitude: float
    orientations: int
    phases: int
    battery: bool

    def run(self) -> dict[str, Tensor]:
        """Return each neuron's "tuning" curve and its "width", and the fields of a `Battery` if asked."""
        job = Job(
            title="Showing gratings",
            parts=self.response.slices(max(1, len(self.units))),
            compute=lambda rows: self._measure(self._screen(rows)),
            key=self._key,
            replay=lambda rows, found: self._tuning(self._screen(rows), found["tuning"].argmax(1)[:, None]),
        )
        return concatenated(self.response.runner.map(job))

    def run_control(self, control: Control) -> dict[str, Tensor]:
        """Return the same for the neurons' controls."""
        return self._measure(self._screen(slice(None), control))

    def tuning_of(self, control: Control) -> Tensor:
        """Return only the tuning curves of some controls."""
        return self._tuning(self._screen(slice(None), control), torch.arange(self.orientations))

    def _key(self) -> tuple[Any, ...]:
        options = self.relative, self.amplitude, self.orientations, self.phases, self.battery
        return self.response.fingerprint, self.units, self.images, self.centre, options

    def _screen(self, rows: slice, control: Control | None = None) -> Screen:
        units = self.units[rows]
        return Screen(
            respond=control.paired if control else lambda x, seeing: self.response.values(x, units[seeing]),
            images=self.images[rows],
            fields=Fields(*(part[rows] for part in self.fields)),
            centre=self.centre,
            amplitude=self.amplitude,
            batch_size=self.response.batch_size,
        )

    def _measure(self, screen: Screen) -> dict[str, Tensor]:
        def by_angle(rows: Tensor, angles: Tensor) -> Tensor:
            return self._mean_size(screen, rows, angles, FINE_PHASES, aligned=True)

        tuning = self._tuning(screen, torch.arange(self.orientations))
        starts = torch.stack([screen.fields.angle, tuning.argmax(1) * 180 / self.orientations], 1)
        angle, height = climb(by_angle, starts, ANGLE_STEP)
        found = {"tuning": tuning, "width": full_width(by_angle, angle, height, ANGLE_OFFSETS)}
        return found | (run_battery(screen, angle) if self.battery else {})

    def _tuning(self, screen: Screen, orientation_indices: Tensor) -> Tensor:
        angles = orientation_indices.double() * 180 / self.orientations
        return self._mean_size(screen, screen.rows, angles, self.phases, aligned=False)

    def _mean_size(self, screen: Screen, rows: Tensor, angles: Tensor, phases: int, aligned: bool) -> Tensor:
        """Return the mean over phases of the size of the responses."""
        values = screen.show(
            rows, Gratings(angles, screen.fields.frequency[rows, None]), phases, aligned=aligned
        )
        return (values - screen.resting[rows, None, None] if self.relative else values).abs().mean(2)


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


def circular_variance(curves: Tensor) -> Tensor:
    """Return 1 - |sum r exp(2 i theta)| / sum r for each curve r, or 1 for a silent one."""
    doubled_angles = torch.arange(curves.shape[1], dtype=curves.dtype) * 2 * math.pi / curves.shape[1]
    resultant = torch.hypot(curves @ doubled_angles.cos(), curves @ doubled_angles.sin())
    total = curves.sum(1)
    return (1 - resultant / total).clamp(0, 1).masked_fill(total == 0, 1)


def bandwidth(curves: Tensor) -> Tensor:
    """Read each peak's full width at half height in degrees from the samples, as stored results need."""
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
