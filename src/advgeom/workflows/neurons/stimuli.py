"""The real inputs that `neurons` shows to a layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, require_count
from advgeom.data import Data, home, natural_patches
from advgeom.data.published import PUBLISHED
from advgeom.loading.data_matching import known_shape, read_for
from advgeom.models.borrowing import Model
from advgeom.models.classifier import unwrapped
from advgeom.models.preprocessing import root
from advgeom.training.sparse_coding import PATCH_SIZE, SCENES
from advgeom.workflows.neurons.options import DataOptions

MOST_SAMPLES = 100_000  # inputs that are shown by default, as in the paper ...
MOST_SAMPLE_VALUES = 1 << 25  # ... unless they would take more than 128 MB ...
FEWEST_SAMPLES = 100  # ... though fewer than this would say nothing about selectivity
EXAMPLES = 256  # inputs that are tried as starts of the search for preferred stimuli


@dataclass(frozen=True, kw_only=True)
class Stimuli:
    """Real inputs, if there are any, and in any case a few examples of what the model takes.

    Attributes
    ----------
    examples
        The first inputs, on the device that the data came on. Without data they are uniform noise.
    name
        What the report calls the data.
    inputs
        All the real inputs to show, on the CPU.
    labelled
        The data set that they were drawn from, if it has labels.
    """

    examples: Tensor
    name: str | None = None
    inputs: Tensor | None = None
    labelled: Data | None = None

    @property
    def shape(self) -> torch.Size:
        """The shape of one input."""
        return self.examples.shape[1:]

    def test_input(self, index: int) -> Tensor:
        """Return the input that the option `around` names."""
        inputs = self.inputs if self.labelled is None else self.labelled.x_test
        if inputs is None or index >= len(inputs):
            have = "there is no data" if inputs is None else f"the inputs run from 0 to {len(inputs) - 1}"
            raise AdvgeomError(f"around is {index}, but {have}. Name an input of --data.")
        return inputs[index].reshape(self.shape).cpu()


def find_stimuli(model: Model, options: DataOptions, seed: int) -> Stimuli:
    """Read and draw the inputs for a borrowed model. Without data, a file from `train` names its own."""
    shape = options.shape or known_shape(model)
    for side in shape or ():
        require_count("Each side of the shape", side)
    source = _training_data(unwrapped(model)) if options.source is None else options.source
    if source is None:
        if shape is None:
            raise AdvgeomError("The shape of the model's input is not known. Give --data, or --shape.")
        return Stimuli(examples=torch.rand(3, *shape))

    labelled = None
    if options.patch_size is not None or (isinstance(source, str) and source == SCENES):
        x = _cut_patches(source, shape, options, seed)
        name = Path(source).resolve().name
    elif isinstance(source, Tensor | np.ndarray):
        x = _draw_from_array(source, options.samples)
        name = "an array"
    else:
        labelled = read_for(model, source, shape if shape and len(shape) == 3 else None, options.label)
        x = _draw_from_splits(labelled, options.samples)
        name = labelled.name
    if shape is not None and math.prod(shape) == x.shape[1:].numel():
        x = x.reshape(len(x), *shape)
    return Stimuli(examples=x[:EXAMPLES], name=name, inputs=x.cpu(), labelled=labelled)


def _training_data(model: Model) -> str | None:
    """Return the data set that a network from `train` has learnt from, if its name is enough to load it."""
    name = networks.describe(root(model)).get("data")
    downloaded = name == SCENES and (home() / SCENES).is_dir()
    return name if downloaded or name == "digits" or name in PUBLISHED else None


def _sample_count(samples: int | None, features: int) -> int:
    return samples or max(FEWEST_SAMPLES, min(MOST_SAMPLES, MOST_SAMPLE_VALUES // features))


def _cut_patches(source: Any, shape: Sequence[int] | None, options: DataOptions, seed: int) -> Tensor:
    """Cut whitened patches from photographs that training does not see."""
    if not isinstance(source, str | PathLike):
        raise AdvgeomError(f"patch_size needs a folder of photographs, or {SCENES!r}, as the data.")
    size = options.patch_size or (math.isqrt(math.prod(shape)) if shape else PATCH_SIZE)
    folder = None if source == SCENES else Path(source).expanduser()
    count = _sample_count(options.samples, size**2)
    return natural_patches(folder, n=count, size=size, held_out=True, seed=seed)


def _draw_from_array(array: Any, samples: int | None) -> Tensor:
    x = as_inputs(array, "data")
    if not len(x):
        raise AdvgeomError("data is empty. Pass some inputs.")
    rows = torch.randperm(len(x))[: _sample_count(samples, x.shape[1:].numel())]
    return x[rows.sort().values]


def _draw_from_splits(data: Data, samples: int | None) -> Tensor:
    """Draw test inputs, and training inputs only if the test set has too few."""
    count = _sample_count(samples, math.prod(data.shape))
    test_rows = torch.randperm(len(data.x_test))[:count]
    train_rows = torch.randperm(len(data.x_train))[: count - len(test_rows)]
    return torch.cat([data.x_test[test_rows], data.x_train[train_rows]])
