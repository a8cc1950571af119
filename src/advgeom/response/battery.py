"""The standard battery of visual physiology: frequency, phase, contrast, size and plaids.

As in a recording, a response is the rise above the response to the blank, averaged over a cycle of the
grating's phase. Every test varies one property of the neuron's best grating.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from advgeom.core.results import RowResult
from advgeom.response.peaks import climb, full_width
from advgeom.response.results import finite_median
from advgeom.response.screen import Gratings, Screen

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PHASES = 8  # over which a response is averaged
CYCLE = 32  # phases of the phase test and of a plaid, with which F1/F0 of a rectified sine is right to 0.4%
NYQUIST = 0.5  # cycles per pixel; a finer grating would alias into a coarser one
FREQUENCY_POINTS = 12  # from half a cycle across the image up to `NYQUIST`, evenly in octaves
OCTAVE_STEP = 0.2  # the first step toward the best frequency
OCTAVE_OFFSETS = (0.25, 0.5, 1, 2, 3)  # from the best frequency, at which the half height is sought
CONTRASTS = tuple(2 ** (step / 2) for step in range(-8, 5))  # from 1/16 to 4 times the amplitude
SIZE_POINTS = 12  # from one pixel to the whole image, evenly in octaves
SUMMED = 0.95  # of the peak response: the smallest disc that reaches this is the preferred size
MEASURES = (
    "best_frequency",
    "frequency_bandwidth",
    "f1_f0",
    "half_contrast",
    "best_size",
    "surround_suppression",
    "cross_suppression",
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Battery(RowResult):
    """Tuning to frequency, phase, contrast and size, and two kinds of suppression, with one row per neuron.

    Every measure is NaN for a neuron that no grating excites.

    Attributes
    ----------
    units
        The neurons' indices.
    best_frequency
        In cycles per pixel.
    frequency_bandwidth
        The full width at half height in octaves, or NaN if one side never falls that far.
    frequencies, frequency_tuning
        The frequencies that were shown, and the responses.
    phase_tuning
        The responses around one cycle, from the phase that matches the preferred stimulus.
    contrasts, contrast_tuning
        The amplitudes that were shown, in the units of the stimuli, and the responses.
    diameters, size_tuning
        The discs that the grating filled, in pixels, and the responses. The last disc covers the image.
    plaid
        The response when a grating of the same contrast is added at right angles.
    control
        The same for each neuron's pointwise control.
    """

    units: Tensor
    best_frequency: Tensor
    frequency_bandwidth: Tensor
    frequencies: Tensor
    frequency_tuning: Tensor
    phase_tuning: Tensor
    contrasts: Tensor
    contrast_tuning: Tensor
    diameters: Tensor
    size_tuning: Tensor
    plaid: Tensor
    control: "Battery | None" = None

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Select some neurons with their controls."""
        return replace(RowResult.__getitem__(self, index), control=self.control and self.control[index])

    @property
    def f1_f0(self) -> Tensor:
        """The first harmonic over the mean: pi / 2 for a rectified filter, and 0 for an energy neuron."""
        angles = torch.arange(self.phase_tuning.shape[1]) * 2 * math.pi / self.phase_tuning.shape[1]
        sine, cosine = ((self.phase_tuning * wave).sum(1) for wave in (angles.sin(), angles.cos()))
        return 2 * sine.hypot(cosine) / self.phase_tuning.sum(1)

    @property
    def half_contrast(self) -> Tensor:
        """The amplitude at which the response first reaches half of the largest that was seen (C50)."""
        return _first_reaching(self.contrasts, self.contrast_tuning, 0.5)

    @property
    def best_size(self) -> Tensor:
        """The diameter in pixels at which the response first reaches 95% of its peak."""
        return _first_reaching(self.diameters, self.size_tuning, SUMMED)

    @property
    def surround_suppression(self) -> Tensor:
        """The share of the response to the best disc that is lost when the grating fills the image."""
        return 1 - self.size_tuning[:, -1] / self.size_tuning.amax(1)

    @property
    def cross_suppression(self) -> Tensor:
        """The share of the response that is lost to the grating at right angles. It is negative if gained."""
        alone = self.phase_tuning.mean(1)
        return (1 - self.plaid / alone).where(alone > 0, math.nan)

    def measures(self) -> dict[str, Tensor]:
        """Return every measure, and then the controls' under names that start with "control_"."""
        own = {name: getattr(self, name) for name in MEASURES}
        controls = self.control.measures() if self.control else {}
        return own | {f"control_{name}": values for name, values in controls.items()}

    def plot(self, **options: Any) -> "Figure":
        """Draw the four tuning curves, and histograms of F1/F0 and of both kinds of suppression."""
        from advgeom.response.tuning_figures import plot_battery

        return plot_battery(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, with one record per neuron."""
        return {"unit": self.units, **self.measures()}

    def summary(self) -> dict[str, Any]:
        """Return each measure's median over the neurons."""
        medians = {f"median_{name}": finite_median(values) for name, values in self.measures().items()}
        return {"neurons": len(self.units), **medians}


def run_battery(screen: Screen, angle: Tensor) -> dict[str, Tensor]:
    """Test neurons at their best angles, and return the fields of a `Battery` that are measured."""

    def rises(rows: Tensor, gratings: Gratings, phases: int = PHASES) -> Tensor:
        return (screen.show(rows, gratings, phases) - screen.resting[rows, None, None]).clamp_min(0)

    def by_octave(rows: Tensor, octaves: Tensor) -> Tensor:
        return rises(rows, Gratings(angle[rows, None], octaves.exp2().clamp_max(NYQUIST))).mean(2)

    rows, like = screen.rows, screen.images
    lowest = NYQUIST / max(like.shape[2:])
    octaves = torch.linspace(math.log2(lowest), math.log2(NYQUIST), FREQUENCY_POINTS).to(like)
    octaves = octaves.repeat(len(rows), 1)
    frequency_tuning = by_octave(rows, octaves)
    starts = [octaves[rows, frequency_tuning.argmax(1)], screen.fields.frequency.clamp_min(lowest).log2()]
    peak, height = climb(by_octave, torch.stack(starts, 1), OCTAVE_STEP)
    frequency = peak.exp2().clamp_max(NYQUIST)

    best = Gratings(angle[:, None], frequency[:, None])
    contrasts = like.new_tensor(CONTRASTS).repeat(len(rows), 1)
    covering = 2 * screen.distances.amax((1, 2))[:, None] + 1
    diameters = covering ** torch.linspace(0, 1, SIZE_POINTS)
    return {
        "best_frequency": frequency.where(height > 0, math.nan),
        "frequency_bandwidth": full_width(by_octave, peak, height, OCTAVE_OFFSETS),
        "frequencies": octaves.exp2(),
        "frequency_tuning": frequency_tuning,
        "phase_tuning": rises(rows, best, CYCLE)[:, 0],
        "contrasts": contrasts * screen.amplitude,
        "contrast_tuning": rises(rows, best._replace(contrast=contrasts)).mean(2),
        "diameters": diameters,
        "size_tuning": rises(rows, best._replace(diameter=diameters)).mean(2),
        "plaid": rises(rows, best._replace(mask=1.0), CYCLE).mean((1, 2)),
    }


def _first_reaching(positions: Tensor, curves: Tensor, share: float) -> Tensor:
    """Interpolate where each curve, which starts from zero at zero, first reaches a share of its peak."""
    positions, curves = (torch.nn.functional.pad(part, (1, 0)) for part in (positions, curves))
    excess = curves - share * curves.amax(1, keepdim=True)
    after = (excess >= 0).byte().argmax(1, keepdim=True).clamp_min(1)
    below, above = excess.gather(1, after - 1), excess.gather(1, after)
    return positions.gather(1, after - 1).lerp(positions.gather(1, after), below / (below - above))[:, 0]
