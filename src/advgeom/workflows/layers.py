"""The `layers` workflow: listing what can be traced in a model."""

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
from advgeom.models.classifier import unwrapped
from advgeom.models.layers import Layer, list_layers
from advgeom.models.preprocessing import root


def layers(
    model: Model | PathLike,
    *,
    weights: PathLike | None = None,
    data: Source | None = None,
    shape: Sequence[int] | None = None,
    layers: str | Sequence[str] | None = None,
) -> list[tuple[str, str, tuple[int, ...] | None]]:
    """List the layers that an audit traces, in the order in which they run.

    The model is run to find them, so the shape of its input must be known. A model from a hub or from
    `train` knows its own. If the shape is unknown, the leaf modules are listed as they were defined.

    Parameters
    ----------
    model
        A module, a `Classifier`, or a name that `load_model` takes.
    weights
        A checkpoint, as for `load_model`.
    data
        Data whose inputs have the shape to run the model on.
    shape
        The shape of one input, without a batch axis. It takes precedence over `data`.
    layers
        Names or patterns that select layers in place of the default. "*" is all that can be traced.

    Returns
    -------
    list of tuple
        The name, the module's class and the shape of each layer. Shapes are None if the model was not run.

    Raises
    ------
    AdvgeomError
        If the model cannot be loaded or fails on that shape, or if `layers` selects nothing or is given
        without a shape.

    Examples
    --------
    >>> from torch import nn
    >>> layers(nn.Sequential(nn.Linear(4, 3), nn.ReLU()), shape=[4])
    [('input', 'Input', (4,)), ('0', 'Linear', (3,)), ('1', 'ReLU', (3,))]
    """
    model = unwrapped(load_model(model, weights=weights))
    if shape is None and data is not None:
        shape = read_for(model, data, None).shape
    shape = shape or known_shape(model)
    if shape is not None:
        return [(layer.name, layer.kind, layer.shape) for layer in _run_and_list(model, shape, layers)]
    if layers is not None:
        raise AdvgeomError("Selecting layers runs the model. Give --data or --shape.")
    modules = root(model).named_modules()
    return [(name, type(part).__name__, None) for name, part in modules if name and not list(part.children())]


def _run_and_list(model: Model, shape: Sequence[int], names: str | Sequence[str] | None) -> list[Layer]:
    for side in shape:
        require_count("Each side of the shape", side)
    with borrowed(model):
        sample = torch.rand(3, *shape)
        sample = sample.to(*placement(model, sample))
        try:
            return default_layers(model, sample) if names is None else list_layers(model, sample, names)
        except AdvgeomError:
            raise
        except (RuntimeError, ValueError) as error:
            raise AdvgeomError(
                f"The model fails on inputs of shape {tuple(shape)} ({cause(error)}). "
                "Give the shape of one input, without a batch axis."
            ) from error
