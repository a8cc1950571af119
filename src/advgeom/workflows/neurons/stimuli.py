"""The real inputs that `neurons` shows to a layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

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
from advgeom.workflows.neurons.colour import takes_colour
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
    whitened
        Whether they are whitened patches of photographs.
    notes
        Sentences on where they came from, and on how they were read.
    """

    examples: Tensor
    name: str | None = None
    inputs: Tensor | None = None
    labelled: Data | None = None
    whitened: bool = False
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> torch.Size:
        """The shape of one input."""
        return self.examples.shape[1:]

    def shaped(self, shape: Sequence[int] | None) -> Self:
        """Give the inputs another shape, if that holds as many values."""
        if shape is None or math.prod(shape) != self.shape.numel():
            return self
        inputs = None if self.inputs is None else self.inputs.reshape(-1, *shape)
        return replace(self, examples=self.examples.reshape(-1, *shape), inputs=inputs)

    def test_input(self, index: int) -> Tensor:
        """Return the input that the option `around` names."""
        inputs = self.inputs if self.labelled is None else self.labelled.x_test
        if inputs is None or index >= len(inputs):
            have = "there is no data" if inputs is None else f"the inputs run from 0 to {len(inputs) - 1}"
            raise AdvgeomError(f"around is {index}, but {have}. Name an input of --data.")
        return inputs[index].reshape(self.shape).cpu()


class _Source(NamedTuple):
    """What to read, and the side of the patches if it is a folder of photographs."""

    data: Any
    patch_size: int | None


def input_shapes(models: Sequence[Model], given: Sequence[int] | None) -> list[Sequence[int] | None]:
    """Return the shape of each model's input. Among several, `given` is for those that do not know theirs."""
    for side in given or ():
        require_count("Each side of the shape", side)
    return [given if given and len(models) == 1 else known_shape(model) or given for model in models]


def find_stimuli(models: Sequence[Model], options: DataOptions, seed: int) -> Stimuli:
    """Read and draw one set of inputs for all models. Without data, files from `train` name their own.

    The inputs suit the first model that knows its shape, or the first gray one, since gray stimuli can be
    shown to a colour network and not the reverse.
    """
    candidates = zip(models, input_shapes(models, options.shape), strict=True)
    model, shape = min(candidates, key=lambda pair: (pair[1] is None, takes_colour(*pair)))
    source, notes = _choose_source(models, options)
    if source is None:
        if shape is None:
            message = "The shape of the model's input is not known. Give --data, or --shape."
            raise AdvgeomError(" ".join([*notes, message]))
        return Stimuli(examples=torch.rand(3, *shape), notes=notes)

    labelled = None
    whitened = source.patch_size is not None or (isinstance(source.data, str) and source.data == SCENES)
    if whitened:
        x = _cut_patches(source, shape, options.samples, seed)
        name = Path(source.data).resolve().name
    elif isinstance(source.data, Tensor | np.ndarray):
        x = _draw_from_array(source.data, options.samples)
        name = "an array"
    else:
        labelled = read_for(model, source.data, shape if shape and len(shape) == 3 else None, options.label)
        x = _draw_from_splits(labelled, options.samples)
        name, notes = labelled.name, (*notes, *labelled.notes)
    return Stimuli(
        examples=x[:EXAMPLES], name=name, inputs=x.cpu(), labelled=labelled, whitened=whitened, notes=notes
    )


def training_record(model: Model) -> dict[str, Any]:
    """Return what a network from `train` remembers. It is empty for any other model."""
    return networks.describe(root(unwrapped(model)))


def _choose_source(models: Sequence[Model], options: DataOptions) -> tuple[_Source | None, tuple[str, ...]]:
    """Return the user's data, or else the one set that the models have learnt from, with notes on it."""
    records = [training_record(model) for model in models]
    if options.source is not None:
        sizes = (record["patch_size"] for record in records if record.get("patch_size"))
        is_folder = isinstance(options.source, str | PathLike) and Path(options.source).expanduser().is_dir()
        return _Source(options.source, options.patch_size or (next(sizes, None) if is_folder else None)), ()
    known = {source.data: source for source in map(_training_data, records) if source is not None}
    if len(known) > 1:
        raise AdvgeomError(f"The models have learnt from different data: {', '.join(known)}. Give --data.")
    if known:
        (source,) = known.values()
        own_files = any(record.get("path") == source.data for record in records)
        notes = (f"The inputs come from {source.data}, which training read.",) if own_files else ()
        return source._replace(patch_size=options.patch_size or source.patch_size), notes
    paths = dict.fromkeys(record["path"] for record in records if record.get("path"))
    return None, tuple(f"Training read {path}, which is not there any more." for path in paths)


def _training_data(record: dict[str, Any]) -> _Source | None:
    """Return the data that a network from `train` has learnt from, if it can still be loaded."""
    if path := record.get("path"):
        return _Source(path, record.get("patch_size")) if Path(path).expanduser().exists() else None
    name = record.get("data")
    downloaded = name == SCENES and (home() / SCENES).is_dir()
    return _Source(name, None) if downloaded or name == "digits" or name in PUBLISHED else None


def _sample_count(samples: int | None, features: int) -> int:
    return samples or max(FEWEST_SAMPLES, min(MOST_SAMPLES, MOST_SAMPLE_VALUES // features))


def _cut_patches(source: _Source, shape: Sequence[int] | None, samples: int | None, seed: int) -> Tensor:
    """Cut whitened patches from photographs that training does not see."""
    if not isinstance(source.data, str | PathLike):
        raise AdvgeomError(f"patch_size needs a folder of photographs, or {SCENES!r}, as the data.")
    fitting = PATCH_SIZE if not shape else min(shape[1:]) if len(shape) == 3 else math.isqrt(math.prod(shape))
    size = source.patch_size or fitting
    folder = None if source.data == SCENES else Path(source.data).expanduser()
    return natural_patches(folder, n=_sample_count(samples, size**2), size=size, held_out=True, seed=seed)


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
