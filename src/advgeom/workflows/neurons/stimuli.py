"""What `neurons` studies: a layer, its weights if it has any on the input, and the stimuli for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, require_count
from advgeom.data import Data, home, natural_patches
from advgeom.data.published import PUBLISHED
from advgeom.loading.data_matching import known_shape, read_for
from advgeom.models.blocks import default_layers
from advgeom.models.borrowing import Model, placement
from advgeom.models.layers import list_layers
from advgeom.models.preprocessing import root
from advgeom.networks.autoencoders import Autoencoder
from advgeom.sparse import LCA, ConvLCA
from advgeom.training.sparse_coding import PATCH_SIZE, SCENES

SAMPLES, SAMPLE_VALUES = 100_000, 1 << 25  # the default number of inputs is at most, and holds at most


@dataclass(frozen=True)
class Stimuli:
    """Real inputs, if there are any, and a few that show the model's input shape in any case."""

    like: Tensor
    name: str | None = None
    x: Tensor | None = None
    labelled: Data | None = None


def find_stimuli(
    model: Model,
    data: Any,
    shape: Sequence[int] | None,
    patch_size: int | None,
    samples: int | None,
    seed: int,
    label: str | None = None,
) -> Stimuli:
    """Test inputs before training inputs. Without `data`, a file from `train` names its own."""
    record, shape = networks.describe(root(model)), shape or known_shape(model)
    for side in shape or ():
        require_count("Each side of the shape", side)
    at_hand = {"digits", *PUBLISHED, *([SCENES] if (home() / SCENES).is_dir() else [])}
    if data is None and record.get("data") in at_hand:
        data = record["data"]
    if data is None:
        if shape is None:
            raise AdvgeomError("The shape of the model's input is not known. Give --data, or --shape.")
        return Stimuli(torch.rand(3, *shape))

    def enough(features: int) -> int:
        return samples or max(100, min(SAMPLES, SAMPLE_VALUES // features))

    scenes, labelled = isinstance(data, str) and data == SCENES, None
    if scenes or patch_size is not None:
        if not isinstance(data, str | PathLike):
            raise AdvgeomError(f"patch_size needs a folder of photographs, or {SCENES!r}, as the data.")
        size = patch_size if patch_size is not None else math.isqrt(math.prod(shape)) if shape else PATCH_SIZE
        require_count("patch_size", size)
        name, folder = Path(data).resolve().name, None if scenes else Path(data).expanduser()
        x = natural_patches(folder, n=enough(size**2), size=size, held_out=True, seed=seed)
    elif isinstance(data, Tensor | np.ndarray):
        name, x = "an array", as_inputs(data, "data")
        x = x[torch.randperm(len(x))[: enough(x.shape[1:].numel())].sort().values]
        if not len(x):
            raise AdvgeomError("data is empty. Pass some inputs.")
    else:
        labelled = read_for(model, data, shape if shape and len(shape) == 3 else None, label)
        name, test, train, n = (
            labelled.name,
            labelled.x_test,
            labelled.x_train,
            enough(math.prod(labelled.shape)),
        )
        drawn = torch.randperm(len(test))[:n], torch.randperm(len(train))[: max(0, n - len(test))]
        x = torch.cat([test[drawn[0]], train[drawn[1]]])
    if shape is not None and math.prod(shape) == x.shape[1:].numel():
        x = x.reshape(len(x), *shape)
    return Stimuli(x[:256], name, x, labelled)


def default_layer(model: Model, sample: Tensor) -> str:
    """An LCA, an autoencoder's code, or else the layer in the middle."""
    if isinstance(model, Autoencoder):
        return "code"
    if not isinstance(model, nn.Module) or not any(model.children()):
        return "output"
    leaves = list_layers(model, sample := sample.to(*placement(model, sample)))[1:]
    coders = [leaf for leaf in leaves if isinstance(root(model).get_submodule(leaf.site[0]), LCA | ConvLCA)]
    blocks = default_layers(model, sample)[1:]
    return (coders or blocks[len(blocks) // 2 :])[0].name


def first_layer(model: Model, name: str, sample: Tensor) -> nn.Linear | LCA | None:
    """The module whose weights meet the untouched input, if no other weights lie before layer `name`."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return None
    sample = sample.to(*placement(model, sample))
    (layer,) = list_layers(model, sample, [name])
    order = list_layers(model, sample, [name, *(leaf.name for leaf in list_layers(model, sample))])
    parts = [root(model).get_submodule(one.site[0]) for one in order[1 : order.index(layer) + 1]]
    weighted = [part for part in parts if list(part.parameters(recurse=False))]
    if len(weighted) != 1 or not isinstance(first := weighted[0], nn.Linear | LCA):
        return None
    seen: list[Tensor] = []
    with first.register_forward_pre_hook(lambda module, args: seen.extend(x.clone() for x in args[:1])):
        model(sample.clone())
    direct = len(seen) == 1 and torch.equal(seen[0].flatten(), sample.flatten())
    return first if direct and first.weight.shape == (*layer.shape, sample[0].numel()) else None
