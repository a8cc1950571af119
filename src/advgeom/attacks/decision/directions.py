"""Families of random directions, and the record of which ones move a model's decision.

Networks differ too much for one choice. Those for digits respond to low spatial frequencies and to the
directions in which the data vary, while a CIFAR-10 ResNet responds almost only to the finest detail.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from advgeom.attacks.decision.oracle import Oracle, choose
from advgeom.threat import ThreatModel
from advgeom.threat.norms import unit_length

Family = Callable[[Tensor], Tensor]  # turns rows of white noise into directions

BANDS = ((0, 0.25), (0.2, 0.5), (0.45, 0.8), (0.7, 4))  # of frequency, where 1 is the Nyquist limit
COLOUR_BAND = (0, 0.5)  # the frequencies at which channels also move against each other
SMALLEST_SIGNAL = 64  # values per channel; with fewer, a band has too few frequencies to be a family
TAPER = 0.5  # the power of the sine arch by which noise fades toward the borders, which matter less
PRIOR_TRIALS, PRIOR_RATE = 4.0, 0.4  # with which each family's record begins
MEMORY = 0.9995  # per trial: the record fades, so that a family with an unlucky start can come back
GREED = 6  # a family is drawn in proportion to this power of its rate, since the rates differ little


class Directions:
    """Draws directions for each input, mostly from the families that have moved its decision."""

    def __init__(self, oracle: Oracle, references: Tensor | None) -> None:
        self.oracle = oracle
        self._families = [torch.clone, *_frequency_bands(oracle.task.threat)]
        self._from_data = len(self._families)
        if references is not None:
            self._families.append(partial(_difference, references))
        self._trials = oracle.task.clean.new_full((len(oracle.task), len(self._families)), PRIOR_TRIALS)
        self._successes = PRIOR_RATE * self._trials

    def __len__(self) -> int:
        return len(self._families)

    def choose(self, points: int, draw: int) -> Tensor:
        """Choose a family for each of `points` directions per input."""
        return choose((self._successes / self._trials) ** GREED, self.oracle.uniform(points, 1, draw)[..., 0])

    def draw(self, family: Tensor, draw: int) -> Tensor:
        """Return a unit direction from each family, over the ordered features that may change."""
        task = self.oracle.repeated(family.shape[1])
        rows = task.normal(task.clean.shape[1], draw)
        for number in family.unique().tolist():
            members = (family.flatten() == number).nonzero()[:, 0]
            rows[members] = self._families[number](rows[members])
        if len(self) > self._from_data:  # the references are in the user's units
            in_units = task.threat.perturbation(torch.zeros_like(rows), rows)
            rows = in_units.where(family.reshape(-1, 1) >= self._from_data, rows)
        return unit_length(rows.unflatten(0, family.shape) * self.oracle.ordered)

    def weight(self, family: Tensor) -> Tensor:
        """Return how often each family has moved its input's decision, relative to the best family."""
        rates = self._successes / self._trials
        return rates.gather(1, family) / rates.amax(1, keepdim=True)

    def record(self, family: Tensor, moved: Tensor, asked: Tensor) -> None:
        """Note which trials moved the decision, for the inputs that `asked` marks."""
        weight = asked[:, None].expand_as(family).to(self._trials)
        fading = 1 - MEMORY ** weight.sum(1, keepdim=True)
        self._trials += fading * (PRIOR_TRIALS - self._trials)
        self._successes += fading * (PRIOR_RATE * PRIOR_TRIALS - self._successes)
        self._trials.scatter_add_(1, family, weight)
        self._successes.scatter_add_(1, family, weight * moved)


def has_axes(threat: ThreatModel) -> bool:
    """Say whether inputs are images, signals or volumes, whose neighbouring features belong together."""
    return len(threat.shape) > 1 and torch.Size(_layout(threat)[1:]).numel() >= SMALLEST_SIGNAL


def _layout(threat: ThreatModel) -> tuple[int, ...]:
    """Return the shape of a flat row as (channels, *axes). Two axes are taken for one gray image."""
    return (1, *threat.layout) if len(threat.shape) == 2 and threat.channel_axis is None else threat.layout


def _frequency_bands(threat: ThreatModel) -> list[Family]:
    """Return a family for each band that the inputs have, or none for a table."""
    if not has_axes(threat):
        return []
    channels, *axes = layout = _layout(threat)
    frequencies = [*map(torch.fft.fftfreq, axes[:-1]), torch.fft.rfftfreq(axes[-1])]
    radius = 2 * torch.stack(torch.meshgrid(*frequencies, indexing="ij")).norm(dim=0).to(threat.lower.device)
    bands = [(band, False) for band in BANDS] + [(COLOUR_BAND, True)] * (channels > 1)
    masks = [((radius >= low) & (radius < high), coloured) for (low, high), coloured in bands]
    arches = [torch.sin(math.pi * (torch.arange(length) + 0.5) / length) ** TAPER for length in axes]
    window = torch.stack(torch.meshgrid(*arches, indexing="ij")).prod(0).to(threat.lower)
    return [partial(_filtered, layout, window, mask, coloured) for mask, coloured in masks if mask.sum() > 1]


def _filtered(layout: tuple[int, ...], window: Tensor, band: Tensor, coloured: bool, noise: Tensor) -> Tensor:
    """Keep one band of the noise: the same in all channels, or else summing to zero over them."""
    noise = noise.view(-1, *layout)
    source = noise - noise.mean(1, keepdim=True) if coloured else noise[:, :1]
    spectrum = torch.fft.rfftn(source, s=layout[1:])
    return (window * torch.fft.irfftn(spectrum * band, s=layout[1:])).expand_as(noise).flatten(1)


def _difference(references: Tensor, noise: Tensor) -> Tensor:
    """Subtract one random reference from another, which gives a direction with the data's covariance."""
    pair = (torch.special.ndtr(noise[:, [0, -1]]) * len(references)).long().clamp_max(len(references) - 1)
    return (references[pair[:, 0]] - references[pair[:, 1]]).nan_to_num(0)
