"""What can be traced in a model."""

from collections.abc import Sequence

import torch
from torch import nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError, cause
from advgeom.core.inputs import require_count
from advgeom.core.layers import list_layers
from advgeom.core.model import Model, borrowed, owner, placement
from advgeom.core.storage import PathLike
from advgeom.data import Source, load
from advgeom.workflows.models import load_model


def layers(
    model: Model | PathLike,
    *,
    weights: PathLike | None = None,
    data: Source | None = None,
    shape: Sequence[int] | None = None,
) -> list[tuple[str, str, tuple[int, ...] | None]]:
    """The name, kind and shape of the layers that a trace visits by default, in execution order.

    The model runs on inputs of `shape`, or like those of `data`; a file from `train` knows its own.
    Without a shape it cannot run, and its leaf modules are listed as they were defined, with None for shapes.
    """
    model = load_model(model, weights=weights)
    if shape is None and data is not None:
        shape = load(data).shape
    if shape is None and isinstance(model, nn.Module):
        shape = networks.describe(model).get("options", {}).get("shape")
    if shape is None:
        parts = owner(model).named_modules()
        return [
            (name, type(part).__name__, None) for name, part in parts if name and not list(part.children())
        ]
    for side in shape:
        require_count("Each side of the shape", side)
    with borrowed(model):
        sample = torch.rand(3, *shape)
        try:
            found = list_layers(model, sample.to(*placement(model, sample)))
        except RuntimeError as error:
            raise AdvgeomError(
                f"The model fails on inputs of shape {tuple(shape)} ({cause(error)}). "
                "Give the shape of one input, without a batch axis."
            ) from error
    return [(layer.name, layer.kind, layer.shape) for layer in found]
