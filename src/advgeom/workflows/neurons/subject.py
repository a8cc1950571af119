"""What `neurons` studies: a layer of a model, some of its neurons, and the stimuli for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.seeding import seeded
from advgeom.core.validation import as_tensor
from advgeom.models import devices
from advgeom.models.blocks import default_layers
from advgeom.models.borrowing import Model, borrowed, placement
from advgeom.models.classifier import unwrapped
from advgeom.models.layers import list_layers
from advgeom.models.preprocessing import root
from advgeom.networks.autoencoders import Autoencoder
from advgeom.networks.populations import LearnedNormalisation
from advgeom.response import at_layer
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.response.views import between
from advgeom.sparse import LCA, ConvLCA
from advgeom.workflows.neurons.colour import InColour, takes_colour
from advgeom.workflows.neurons.options import NeuronOptions
from advgeom.workflows.neurons.stimuli import Stimuli

DEPTH_LAYERS = 8  # through which a network is followed, since each takes as long as a study of its own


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
    in_colour
        Whether those are gray, and are adapted to a model that takes colour.
    notes
        Sentences on what stands between the stimuli and the responses.
    """

    model: Model
    layer: str
    response: Model
    units: Tensor
    input_weights: nn.Linear | LCA | None
    stimuli: Stimuli
    in_colour: bool
    notes: list[str]


def choose_subjects(
    model: Model,
    layers: Sequence[str],
    stimuli: Stimuli,
    shape: Sequence[int] | None,
    neurons: NeuronOptions,
    device: devices.Device,
    batch_size: int | None,
    seed: int,
) -> list[Subject]:
    """Place a model whose input has `shape` on its device, and settle its layers and their neurons."""
    stimuli = stimuli.shaped(shape)
    colour = None
    if takes_colour(model, shape) and len(stimuli.shape) == 3 and stimuli.shape[0] == 1:
        colour = InColour(stimuli.shape[1:], shape[1:] if shape else None, stimuli.whitened)
    examples = stimuli.examples if colour is None else colour(stimuli.examples)
    with borrowed(unwrapped(model), seed):
        model = devices.placed(model, device, examples)
        network = unwrapped(model)
        # Looking for layers runs the model, so first let a misfit of model and data end in a clear message.
        with open_response(
            at_layer(model, layers[0] if layers else "output"), examples, "data", batch_size, seed
        ):
            sample = examples[:3].to(*placement(network, examples))
            layers = layers or (
                _depth(network, sample) if neurons.depth else [_default_layer(network, sample)]
            )
            weights = [None if colour else _input_weights(network, layer, sample) for layer in layers]

    subjects = []
    for layer, input_weights in zip(layers, weights, strict=True):
        response, notes = _response(model, layer, neurons.position, colour)
        with open_response(response, stimuli.examples, "data", batch_size, seed) as (opened, _), seeded(seed):
            drawn = torch.randperm(opened.neurons)[: neurons.count].sort().values
            units = drawn if neurons.units is None else _listed_units(opened, neurons.units)
        subjects.append(
            Subject(
                model=model,
                layer=layer,
                response=response,
                units=units,
                input_weights=input_weights,
                stimuli=stimuli,
                in_colour=colour is not None,
                notes=notes,
            )
        )
    return subjects


def _response(model: Model, layer: str, position: str, colour: InColour | None) -> tuple[Model, list[str]]:
    """Make the function from stimuli to a layer's responses, and say what it adds to the model.

    The middle contour of a signed code is its zero, which says nothing. So only its positive half is taken,
    which is what a code without signs has in the same place.
    """
    network = root(unwrapped(model))
    module = network if layer == "output" else dict(network.named_modules()).get(layer)
    signed = isinstance(module, LCA | ConvLCA) and module.signed
    response = at_layer(model, layer, position=position)
    if colour is None and not signed:
        return response, []
    notes = [colour.note] if colour else []
    notes += ["The code is signed, and a neuron's response is its positive part."] if signed else []
    return between(colour or nn.Identity(), response, nn.ReLU() if signed else nn.Identity()), notes


def _depth(model: Model, sample: Tensor) -> list[str]:
    """Name layers from the first to the last, evenly spread, without those that pass their input on."""
    layers = default_layers(model, sample)
    names = [layer.name for before, layer in pairwise(layers) if layer.origin != before.origin]
    places = torch.linspace(0, len(names) - 1, min(DEPTH_LAYERS, len(names))).round().long()
    return [names[place] for place in places] or ["output"]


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
    """Return the only module with filters up to layer `name`, if it is dense and takes the raw input."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return None
    (layer,) = list_layers(model, sample, [name])
    order = list_layers(model, sample, [name, *(leaf.name for leaf in list_layers(model, sample))])
    modules = [root(model).get_submodule(earlier.site[0]) for earlier in order[1 : order.index(layer) + 1]]
    filtering = (module for module in modules if not isinstance(module, LearnedNormalisation))
    weighted = [module for module in filtering if list(module.parameters(recurse=False))]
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
