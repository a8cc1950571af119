"""What the neurons prefer, and from that, the centre and the scale of their planes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.data.natural import PIXEL_NORM
from advgeom.response import preferred_stimuli
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.sparse import LCA
from advgeom.threat.norms import unit_length
from advgeom.workflows.neurons.stimuli import Stimuli, training_record
from advgeom.workflows.neurons.subject import Subject

THRESHOLDS_PER_NORM = 16 * PIXEL_NORM / 0.72  # the paper's mean patch length over its LCA's threshold
ROUGH_RADIUS = 1 / 8  # of the inputs' mean length: the sphere of the first search, which only sets the scale
ROUGH_STEPS = 25  # of that search


@dataclass(frozen=True, kw_only=True)
class Frame:
    """Where the stimuli of all populations lie, and how large they are.

    Attributes
    ----------
    blank
        The input from which stimuli are measured, or None for the origin.
    input_length
        The mean distance of the real inputs from there.
    scale
        The length of a plane's unit.
    """

    blank: Tensor | None
    input_length: float
    scale: float


@dataclass(frozen=True, kw_only=True)
class Preferences:
    """Preferred stimuli of length one, on the CPU. A neuron that never responded has zeros.

    Attributes
    ----------
    preferred
        Those of the measured neurons.
    pool, pool_units
        All that are known, and their neurons. In a first layer these are all of the layer's weights.
    blank, scale
        As in the `Frame`, with the blank in the shape that this model takes.
    """

    preferred: Tensor
    pool: Tensor
    pool_units: Tensor
    blank: Tensor | None
    scale: float

    @property
    def responsive(self) -> Tensor:
        """Whether each measured neuron has a preferred stimulus."""
        return self.preferred.flatten(1).any(1)


def find_frame(
    subjects: Sequence[Subject], stimuli: Stimuli, scale: float | None, batch_size: int | None, seed: int
) -> Frame:
    """Choose one centre and one scale for all populations.

    The centre is the origin if all are first layers. The scale is the largest that any would get alone, since
    at a smaller one its neurons might not reach their thresholds.
    """
    blank = None
    if stimuli.inputs is None:
        length = max(map(_length_without_data, subjects))
        return Frame(blank=None, input_length=length, scale=scale or length)
    if any(subject.input_weights is None for subject in subjects):
        blank = _blank_input(stimuli.inputs)
    centred = stimuli.inputs if blank is None else stimuli.inputs - blank
    length = _mean_length(centred)

    def own_scale(subject: Subject) -> float:
        if subject.input_weights is not None or blank is None:
            return length
        with open_response(subject.response, subject.stimuli.examples, "data", batch_size, seed) as (
            opened,
            like,
        ):
            centre, radius = blank.reshape(opened.shape), ROUGH_RADIUS * length
            rough = preferred_stimuli(
                opened, subject.units, like, radius, centre=centre, steps=ROUGH_STEPS, seed=seed
            )
        return _scale_of_data(centred, rough.cpu()) or 0

    return Frame(blank=blank, input_length=length, scale=scale or max(map(own_scale, subjects)) or length)


def find_preferences(response: OpenResponse, subject: Subject, frame: Frame, seed: int) -> Preferences:
    """Read the preferred stimuli from a first layer's weights, or else find them by gradient ascent."""
    shape, units = subject.stimuli.shape, subject.units
    blank = None if frame.blank is None else frame.blank.reshape(shape)
    if subject.input_weights is None:
        examples = subject.stimuli.examples
        preferred = preferred_stimuli(response, units, examples, frame.scale, centre=blank, seed=seed).cpu()
        pool, pool_units = preferred, units
    else:
        pool = unit_length(subject.input_weights.weight.detach().cpu()).reshape(-1, *shape)
        preferred, pool_units = pool[units], torch.arange(len(pool))
    return Preferences(preferred=preferred, pool=pool, pool_units=pool_units, blank=blank, scale=frame.scale)


def _length_without_data(subject: Subject) -> float:
    """Return the inputs' mean length as training saw it, or else as an LCA's threshold suggests it."""
    layer = subject.input_weights
    suggested = layer.threshold * THRESHOLDS_PER_NORM if isinstance(layer, LCA) else None
    return training_record(subject.model).get("input_length") or suggested or 1.0


def _blank_input(inputs: Tensor) -> Tensor:
    """Return the mean input, or for images one that has each channel's mean everywhere."""
    over = (0, 2, 3) if inputs.ndim == 4 else 0
    return inputs.mean(over, keepdim=True)[0].expand(inputs.shape[1:])


def _mean_length(inputs: Tensor) -> float:
    return float(inputs.flatten(1).float().norm(dim=1).mean()) or 1.0


def _scale_of_data(centred: Tensor, directions: Tensor) -> float | None:
    """Return the unit at which a plane's edge lies as far out as the data reach along a typical direction."""
    reach = (centred.flatten(1).float() @ directions.flatten(1).float().T).abs().amax(0)
    return float(reach[reach > 0].median()) / 2 if reach.any() else None
