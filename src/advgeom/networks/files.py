"""Self-describing network files: the weights, with the architecture's name and options beside them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike, read_tensors, write_tensors
from advgeom.networks import autoencoders, convolutional_lca, populations, proximity, selectivity

# Files store these names and each function's keyword arguments, so neither may change once released.
ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "fc": proximity.fully_connected,
    "conv": proximity.convolutional,
    "vgg": proximity.vgg,
    "lca2": partial(selectivity.classifier, depth=2),
    "lca3": partial(selectivity.classifier, depth=3),
    "mlp2": partial(selectivity.classifier, depth=2),
    "mlp3": partial(selectivity.classifier, depth=3),
    "lca-conv": partial(convolutional_lca.classifier, sparse=True),
    "relu-conv": partial(convolutional_lca.classifier, sparse=False),
    "dictionary": selectivity.dictionary,
    "linear-ae": autoencoders.LinearAutoencoder,
    "relu-ae": autoencoders.ReluAutoencoder,
    "sigmoid-ae": autoencoders.SigmoidAutoencoder,
    "divisive-ae": autoencoders.DivisiveAutoencoder,
    "learned-divisive-ae": populations.LearnedDivisiveAutoencoder,
    "energy-ae": populations.EnergyAutoencoder,
}


def build(architecture: str, *, seed: int = 0, **options: Any) -> nn.Module:
    """Build an untrained network that remembers its architecture, so that `save` can store it.

    Parameters
    ----------
    architecture
        A name in `ARCHITECTURES`.
    seed
        The seed of the initial weights.
    **options
        The architecture's arguments, as JSON values. All take `shape`, the shape of one input, and the
        classifiers take the number of `classes`.

    Returns
    -------
    nn.Module
        The network.

    Raises
    ------
    AdvgeomError
        If the architecture is unknown, or cannot take inputs of that shape.

    Examples
    --------
    >>> build("fc", shape=[1, 8, 8], classes=10)(torch.rand(2, 1, 8, 8)).shape
    torch.Size([2, 10])
    """
    if architecture not in ARCHITECTURES:
        raise AdvgeomError(f"There is no network {architecture!r}. Choose from: {', '.join(ARCHITECTURES)}.")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network = ARCHITECTURES[architecture](**options)
    vars(network)["advgeom_description"] = {"architecture": architecture, "options": options}
    return network


def describe(network: nn.Module) -> dict[str, Any]:
    """Return the record that is saved with a network.

    Parameters
    ----------
    network
        Any module.

    Returns
    -------
    dict
        The architecture and its options, and after `train` the data, the settings and the test results.
        This is the record itself, so changes to it are saved. It is empty unless `build` made the network.
    """
    return vars(network).get("advgeom_description", {})


def save(network: nn.Module, path: PathLike) -> None:
    """Write a network and its record to one safetensors file.

    Parameters
    ----------
    network
        A network from `build`, `load` or `train`.
    path
        The file to write.

    Raises
    ------
    AdvgeomError
        If the network was made in another way, so that its architecture is unknown.
    """
    if "architecture" not in describe(network):
        raise AdvgeomError("This network was not made by networks.build. Save its state dict instead.")
    write_tensors(path, network.state_dict(), {**describe(network), "kind": "network"})


def load(path: PathLike) -> nn.Module:
    """Read a network from its file.

    Parameters
    ----------
    path
        A file that `train` or `save` wrote.

    Returns
    -------
    nn.Module
        The network, on the CPU and in evaluation mode.

    Raises
    ------
    AdvgeomError
        If the file is missing or damaged, or holds something else.
    """
    weights, header = read_tensors(path)
    kind = header.pop("kind")
    if kind != "network":
        raise AdvgeomError(f"{path} holds a {kind}, not a network. Give a file that `advgeom train` wrote.")
    network = build(header["architecture"], **header["options"])
    network.load_state_dict(weights)
    describe(network).update(header)
    return network.eval()
