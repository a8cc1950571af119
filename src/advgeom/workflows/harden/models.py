"""Finding the network to train inside a user's model, and handing back its weights in the same form."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.private_api import is_compiled
from advgeom.core.storage import copied, write_atomically
from advgeom.models.classifier import unwrapped
from advgeom.models.converted import is_converted
from advgeom.models.preprocessing import root
from advgeom.training.checkpoints import Weights
from advgeom.training.trainee import copy_of


def trainable_module(model: Any) -> nn.Module:
    """Return the module of a model, without a compiler's or a data-parallel wrapper around it.

    Raises
    ------
    AdvgeomError
        If the model is no PyTorch module with weights.
    """
    module = unwrapped(model)
    if not isinstance(module, nn.Module):
        raise AdvgeomError(
            f"harden trains the weights of a PyTorch nn.Module, but the model is a {type(module).__name__}. "
            "Pass the module itself, with any preprocessing inside it. An estimator has to be fitted again "
            "by its own library."
        )
    if is_converted(module):
        raise AdvgeomError(
            "An ONNX file cannot be trained. Harden the PyTorch module that it was exported from, and export "
            "that again."
        )
    if not any(weight.is_floating_point() for weight in module.parameters()):
        raise AdvgeomError(
            "The model has no parameters to train. If it was quantised or frozen, harden it before that step."
        )
    while is_compiled(module) or isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = next(module.children())
    return module


def with_weights(model: nn.Module, trained: nn.Module) -> nn.Module:
    """Copy a model, and give it the weights of its trained copy. The two may have different wrappers."""
    better = copy_of(model)
    Weights(_own_network(better)).load_state_dict(Weights(_own_network(trained)).state_dict())
    better.zero_grad()
    # The test accuracy that `train` recorded is that of the old weights.
    networks.describe(root(better)).pop("accuracy", None)
    return better.eval()


def write_weights(path: Path, model: nn.Module) -> None:
    """Write the state dict of the user's own network. Tied weights appear under each of their names."""
    network = _own_network(model)
    if "architecture" in networks.describe(network):
        networks.save(network, path)
    else:
        tensors: Mapping[str, Tensor] = Weights(network).state_dict()
        write_atomically(path, safetensors.torch.save(copied(tensors), {"format": "pt"}))


def _own_network(model: nn.Module) -> nn.Module:
    """Return the network inside advgeom's wrappers and torch's."""
    return trainable_module(root(model))
