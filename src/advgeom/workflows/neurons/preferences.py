"""What the neurons prefer, and from that, the centre and the scale of their planes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.data.natural import PIXEL_NORM
from advgeom.response import preferred_stimuli
from advgeom.response.open_response import OpenResponse
from advgeom.sparse import LCA
from advgeom.threat.norms import unit_length
from advgeom.workflows.neurons.subject import Subject

THRESHOLDS_PER_NORM = 16 * PIXEL_NORM / 0.72  # the paper's mean patch length over its LCA's threshold
ROUGH_RADIUS = 1 / 8  # of the inputs' mean length: the sphere of the first search, which only sets the scale
ROUGH_STEPS = 25  # of that search


@dataclass(frozen=True, kw_only=True)
class Preferences:
    """Preferred stimuli of length one, on the CPU. A neuron that never responded has zeros.

    Attributes
    ----------
    preferred
        Those of the measured neurons.
    pool, pool_units
        All that are known, and their neurons. In a first layer these are all of the layer's weights.
    blank
        The input from which stimuli are measured, or None for the origin.
    input_length
        The mean distance of the real inputs from there.
    scale
        The length of a plane's unit.
    """

    preferred: Tensor
    pool: Tensor
    pool_units: Tensor
    blank: Tensor | None
    input_length: float
    scale: float

    @property
    def responsive(self) -> Tensor:
        """Whether each measured neuron has a preferred stimulus."""
        return self.preferred.flatten(1).any(1)


def find_preferences(response: OpenResponse, subject: Subject, scale: float | None, seed: int) -> Preferences:
    """Read the preferred stimuli from a first layer's weights, or else find them by gradient ascent."""
    if subject.input_weights is None:
        return _optimised(response, subject, scale, seed)
    layer, inputs = subject.input_weights, subject.stimuli.inputs
    if inputs is not None:
        length = _mean_length(inputs)
    elif isinstance(layer, LCA) and layer.threshold:
        length = layer.threshold * THRESHOLDS_PER_NORM
    else:
        length = 1.0
    pool = unit_length(layer.weight.detach().cpu()).reshape(-1, *subject.stimuli.shape)
    return Preferences(
        preferred=pool[subject.units],
        pool=pool,
        pool_units=torch.arange(len(pool)),
        blank=None,
        input_length=length,
        scale=scale or length,
    )


def _optimised(response: OpenResponse, subject: Subject, scale: float | None, seed: int) -> Preferences:
    """Search around a blank input, on a sphere that suits the data unless a `scale` is given."""
    inputs, examples = subject.stimuli.inputs, subject.stimuli.examples
    blank, length = None, 1.0
    if inputs is not None:
        blank = _blank_input(inputs)
        centred = inputs - blank
        length = _mean_length(centred)
        if scale is None:
            radius = ROUGH_RADIUS * length
            rough = preferred_stimuli(
                response, subject.units, examples, radius, centre=blank, steps=ROUGH_STEPS, seed=seed
            )
            scale = _scale_of_data(centred, rough.cpu())
    scale = scale or length
    preferred = preferred_stimuli(response, subject.units, examples, scale, centre=blank, seed=seed).cpu()
    return Preferences(
        preferred=preferred,
        pool=preferred,
        pool_units=subject.units,
        blank=blank,
        input_length=length,
        scale=scale,
    )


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
