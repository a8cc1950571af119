"""What can be traced in a model."""

from collections.abc import Sequence

import torch

from advgeom.core.errors import AdvgeomError, cause
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count
from advgeom.data import Source
from advgeom.loading.data_matching import known_shape, read_for
from advgeom.loading.models import load_model
from advgeom.models.blocks import default_layers
from advgeom.models.borrowing import Model, borrowed, placement
from advgeom.models.layers import list_layers
from advgeom.models.preprocessing import root


def layers(
    model: Model | PathLike,
    *,
    weights: PathLike | None = None,
    data: Source | None = None,
    shape: Sequence[int] | None = None,
    layers: str | Sequence[str] | None = None,
) -> list[tuple[str, str, tuple[int, ...] | None]]:
    """The name, kind and shape of the layers that an audit traces, in execution order.

    layers: names or patterns, in place of the default; "*" is all that can be traced.
    The model runs on inputs of `shape`, or like those of `data`; one from a hub or `train` knows its own.
    Without a shape it cannot run, and its leaf modules are listed as they were defined, with None for shapes.
    """
    model = load_model(model, weights=weights)
    if shape is None and data is not None:
        shape = read_for(model, data, None).shape
    shape = shape or known_shape(model)
    if shape is None and layers is not None:
        raise AdvgeomError("Selecting layers runs the model. Give --data or --shape.")
    if shape is None:
        parts = root(model).named_modules()
        return [
            (name, type(part).__name__, None) for name, part in parts if name and not list(part.children())
        ]
    for side in shape:
        require_count("Each side of the shape", side)
    with borrowed(model):
        sample = torch.rand(3, *shape)
        sample = sample.to(*placement(model, sample))
        try:
            found = default_layers(model, sample) if layers is None else list_layers(model, sample, layers)
        except AdvgeomError:
            raise
        except (RuntimeError, ValueError) as error:
            raise AdvgeomError(
                f"The model fails on inputs of shape {tuple(shape)} ({cause(error)}). "
                "Give the shape of one input, without a batch axis."
            ) from error
    return [(layer.name, layer.kind, layer.shape) for layer in found]
