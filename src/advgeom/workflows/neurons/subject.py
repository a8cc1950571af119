"""What `neurons` studies: a layer of a model, some of its neurons, and the stimuli for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_tensor
from advgeom.models import devices
from advgeom.models.blocks import default_layers
from advgeom.models.borrowing import Model, borrowed, placement
from advgeom.models.classifier import unwrapped
from advgeom.models.layers import list_layers
from advgeom.models.preprocessing import root
from advgeom.networks.autoencoders import Autoencoder
from advgeom.response import at_layer
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.sparse import LCA, ConvLCA
from advgeom.workflows.neurons.options import DataOptions, NeuronOptions
from advgeom.workflows.neurons.stimuli import Stimuli, find_stimuli


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The neurons under study.

    Attributes
    ----------
    model
        The user's module, function or `Classifier`, or its copy on the chosen device.
    layer
        The layer's name.
    response
        The function from inputs to that layer's activations.
    units
        The neurons that are measured.
    input_weights
        The module whose weights give the neurons their input directly, or None in a deeper layer.
    stimuli
        The inputs to show.
    """

    model: Model
    layer: str
    response: Model
    units: Tensor
    input_weights: nn.Linear | LCA | None
    stimuli: Stimuli


def choose_subject(
    model: Model,
    data: DataOptions,
    neurons: NeuronOptions,
    device: devices.Device,
    batch_size: int | None,
    seed: int,
) -> Subject:
    """Read the data, place the model on its device, and settle the layer and the neurons."""
    with borrowed(unwrapped(model), seed):
        stimuli = find_stimuli(model, data, seed)
        model = devices.placed(model, device, stimuli.examples)
        # Looking for layers runs the model, so first let a misfit of model and data end in a clear message.
        whole = at_layer(model, "output" if neurons.layer is None else neurons.layer)
        with open_response(whole, stimuli.examples, "data", batch_size, seed):
            network = unwrapped(model)
            sample = stimuli.examples[:3]
            sample = sample.to(*placement(network, sample))
            layer = _default_layer(network, sample) if neurons.layer is None else neurons.layer
            input_weights = _input_weights(network, layer, sample)
        response = at_layer(model, layer, position=neurons.position)
        with open_response(response, stimuli.examples, "data", batch_size, seed) as (opened, _):
            listed = None if neurons.units is None else _listed_units(opened, neurons.units)
        drawn = torch.randperm(opened.neurons)[: neurons.count].sort().values
    return Subject(
        model=model,
        layer=layer,
        response=response,
        units=drawn if listed is None else listed,
        input_weights=input_weights,
        stimuli=stimuli,
    )


def _listed_units(response: OpenResponse, units: Sequence[int]) -> Tensor:
    indices = as_tensor(units, "units").flatten()
    if not len(indices) or len(indices.unique()) < len(indices):
        raise AdvgeomError("units is empty or repeats a neuron. List each neuron's index once.")
    return response.as_units(indices, len(indices))


def _default_layer(model: Model, sample: Tensor) -> str:
    """Name an autoencoder's code, an LCA, or else the layer in the middle."""
    if isinstance(model, Autoencoder):
        return "code"
    if not isinstance(model, nn.Module) or not any(model.children()):
        return "output"
    for leaf in list_layers(model, sample)[1:]:
        if isinstance(root(model).get_submodule(leaf.site[0]), LCA | ConvLCA):
            return leaf.name
    blocks = default_layers(model, sample)[1:]
    return blocks[len(blocks) // 2].name


def _input_weights(model: Model, name: str, sample: Tensor) -> nn.Linear | LCA | None:
    """Return the only module with weights up to layer `name`, if it is dense and takes the raw input."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return None
    (layer,) = list_layers(model, sample, [name])
    order = list_layers(model, sample, [name, *(leaf.name for leaf in list_layers(model, sample))])
    modules = [root(model).get_submodule(earlier.site[0]) for earlier in order[1 : order.index(layer) + 1]]
    weighted = [module for module in modules if list(module.parameters(recurse=False))]
    if len(weighted) != 1:
        return None
    (first,) = weighted
    if not isinstance(first, nn.Linear | LCA) or first.weight.shape != (*layer.shape, sample[0].numel()):
        return None
    received: list[Tensor] = []
    with first.register_forward_pre_hook(lambda module, args: received.extend(x.clone() for x in args[:1])):
        model(sample.clone())
    untouched = len(received) == 1 and torch.equal(received[0].flatten(), sample.flatten())
    return first if untouched else None
