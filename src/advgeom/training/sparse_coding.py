"""The sparse-coding side of `train`: its data, its dictionaries, and coding a training set once."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.seeding import seeded
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count
from advgeom.data import Source, natural_patches
from advgeom.data.sources import load_for_training
from advgeom.networks.selectivity import front
from advgeom.sparse import LCA, SparseCoder, learn_dictionary

SCENES = "vanhateren"
NEURONS, PATCH_SIZE, PATCH_VALUES = 768, 16, 1 << 27
STEP = 1 / 30
CROPS = {"gray-cifar10": 28}
HEADS = {"gray-cifar10": {"hidden": 1024, "dropout": 0.2}}  # from the authors' code
# The threshold, and the number of steps of size STEP, in the paper or its authors' code.
PAPER = {"mnist": (0.25, 75), "gray-cifar10": (0.35, 75), "patches": (0.72, 120)}
Checkpoints = Callable[
    [dict[str, Tensor], Any], Path | None
]  # the file for a stage with these inputs and settings


@dataclass(frozen=True)
class Unlabelled:
    name: str
    kind: str  # the name, or "patches"
    x_train: Tensor
    x_test: Tensor


def unlabelled(data: Source, patch_size: int | None = None, seed: int = 0) -> Unlabelled:
    """A data set's inputs; or whitened patches of "vanhateren" or, with `patch_size`, of a folder."""
    scenes = isinstance(data, str) and data == SCENES
    if not scenes and patch_size is None:
        data = load_for_training(data)
        return Unlabelled(data.name, data.name, data.x_train, data.x_test)
    if not isinstance(data, str | os.PathLike):
        raise AdvgeomError(f"patch_size needs a folder of photographs, or {SCENES!r}, as the data.")
    folder, size = (
        None if scenes else Path(data).expanduser(),
        PATCH_SIZE if patch_size is None else patch_size,
    )
    require_count("patch_size", size)
    n = max(1, min(500_000, PATCH_VALUES // size**2))
    train = natural_patches(folder, n=n, size=size, seed=seed)
    test = natural_patches(folder, n=min(n, 2000), size=size, seed=seed, held_out=True)
    return Unlabelled(folder.resolve().name if folder else SCENES, "patches", train, test)


@dataclass(frozen=True, kw_only=True)
class Coding:
    """How a network gets its LCA. None means the paper's value for the data, or else a general default."""

    neurons: int | None
    threshold: float | None
    lca_steps: int | None
    batches: int | None
    method: Literal["fast", "paper"] | None
    dictionary: PathLike | None

    def build(
        self,
        network: str,
        data: Unlabelled,
        checkpoints: Checkpoints,
        seed: int,
        device: torch.device,
        /,
        **options: Any,
    ) -> nn.Sequential:
        """The network of that name, with its dictionary learned and frozen."""
        shape, crop = list(data.x_train.shape[1:]), CROPS.get(data.kind)
        if self.dictionary is None:
            layer = self._learn(
                nn.Sequential(front(shape, crop)[0]).eval()(data.x_train).to(device),
                data.kind,
                checkpoints,
                seed,
            )
        else:
            layer = _stored(self.dictionary, shape, crop)
        lca = {"threshold": layer.threshold, "steps": layer.steps, "step_size": layer.step_size}
        model: Any = networks.build(
            network, seed=seed, shape=shape, neurons=len(layer.weight), lca=lca, crop=crop, **options
        )
        model.lca.load_state_dict(layer.state_dict())
        model.lca.requires_grad_(False)
        given = {name: value for name, value in asdict(self).items() if value is not None}
        source = {} if self.dictionary is None else {"dictionary": Path(self.dictionary).name}
        networks.describe(model).update(data=data.name, coding={**given, **source, "seed": seed})
        return model

    def _learn(self, x: Tensor, kind: str, checkpoints: Checkpoints, seed: int) -> SparseCoder:
        """Where the paper's step size could oscillate, the same time passes in more, shorter steps."""
        threshold, steps = PAPER.get(kind, (None, 75))
        if self.lca_steps is not None:
            require_count("lca_steps", self.lca_steps)
        layer = learn_dictionary(
            x.float(),
            NEURONS if self.neurons is None else self.neurons,
            threshold=threshold if self.threshold is None else self.threshold,
            method="fast" if self.method is None else self.method,
            batches=self.batches,
            checkpoint=checkpoints({"x": x}, (self, kind, seed)),
            seed=seed,
            steps=self.lca_steps or steps,
        )
        stretch = max(1.0, STEP / layer.stable_step())
        layer.steps, layer.step_size = self.lca_steps or math.ceil(steps * stretch), STEP / stretch
        return layer


def _stored(file: PathLike, shape: list[int], crop: int | None) -> SparseCoder:
    network = networks.load(file)
    options, layer = networks.describe(network)["options"], getattr(network, "lca", None)
    if not isinstance(layer, LCA):
        raise AdvgeomError(f"{file} has no LCA layer. Give a file that `advgeom train dictionary` wrote.")
    if (options["shape"], options["crop"]) != (shape, crop):
        raise AdvgeomError(
            f"{file} codes {networks.describe(network).get('data')} inputs of shape {options['shape']}, "
            f"and these have shape {shape}. Give a dictionary that was learned from such inputs."
        )
    return layer


def split(model: Any, x: Tensor, y: Tensor, views: int, seed: int) -> tuple[nn.Module, Tensor, Tensor]:
    """The layers after the LCA, the codes of `views` random crops of each input, and their labels."""
    cut = list(model).index(model.lca) + 1
    coder, device = model.train()[:cut], model.lca.weight.device
    codes = torch.empty(views, len(x), len(model.lca.weight), dtype=torch.half if views > 1 else None)
    with torch.no_grad(), seeded(seed), progress("Coding", views * len(x)) as advance:
        for view in codes:
            for part, out in zip(x.split(2000), view.split(2000), strict=True):
                advance(len(out.copy_(coder(part.to(device)))))
    return model[cut:], codes.flatten(0, 1), y.repeat(views)


def quality(model: Any, x: Tensor) -> dict[str, float]:
    """A dictionary's mean energy, and the mean share of its neurons that are active."""
    with torch.no_grad():
        end = model.lca.infer(model.eval()[:-1](x[:500]))
    return {"energy": float(end.energy.mean()), "active": float(end.code.ne(0).float().mean())}
