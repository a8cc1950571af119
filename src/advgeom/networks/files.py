"""Self-describing network files: the weights, with the architecture's name and options beside them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike, read_tensors, write_tensors
from advgeom.networks import autoencoders, proximity, selectivity

# Files store these names and each function's keyword arguments, so neither may change once released.
ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "fc": proximity.fully_connected,
    "conv": proximity.convolutional,
    "vgg": proximity.vgg,
    "lca2": partial(selectivity.classifier, depth=2),
    "lca3": partial(selectivity.classifier, depth=3),
    "mlp2": partial(selectivity.classifier, depth=2),
    "mlp3": partial(selectivity.classifier, depth=3),
    "dictionary": selectivity.dictionary,
    "linear-ae": autoencoders.LinearAutoencoder,
    "relu-ae": autoencoders.ReluAutoencoder,
    "sigmoid-ae": autoencoders.SigmoidAutoencoder,
    "divisive-ae": autoencoders.DivisiveAutoencoder,
}


def build(architecture: str, *, seed: int = 0, **options: Any) -> nn.Module:
    """An untrained network. The classifiers' options are `shape`, that of one input, and `classes`."""
    if architecture not in ARCHITECTURES:
        raise AdvgeomError(f"There is no network {architecture!r}. Choose from: {', '.join(ARCHITECTURES)}.")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network = ARCHITECTURES[architecture](**options)
    vars(network)["advgeom_description"] = {"architecture": architecture, "options": options}
    return network


def describe(network: nn.Module) -> dict[str, Any]:
    """The JSON record that is saved with a network: architecture, options and training. Empty for others."""
    return vars(network).get("advgeom_description", {})


def save(network: nn.Module, path: PathLike) -> None:
    """Write a network that `build` or `load` made."""
    if "architecture" not in describe(network):
        raise AdvgeomError("This network was not made by networks.build. Save its state dict instead.")
    write_tensors(path, network.state_dict(), {**describe(network), "kind": "network"})


def load(path: PathLike) -> nn.Module:
    """The network in a file that `train` or `save` wrote, in evaluation mode."""
    weights, header = read_tensors(path)
    if (kind := header.pop("kind")) != "network":
        raise AdvgeomError(f"{path} holds a {kind}, not a network. Give a file that `advgeom train` wrote.")
    network = build(header["architecture"], **header["options"])
    network.load_state_dict(weights)
    describe(network).update(header)
    return network.eval()
