"""Giving a network its LCA layer: the unlabelled data, the dictionary, and coding a training set once."""

import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.seeding import seeded
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count
from advgeom.data import Source, natural_patches
from advgeom.data.published import PUBLISHED
from advgeom.data.sources import load_for_training
from advgeom.networks.selectivity import input_layers
from advgeom.sparse import LCA, SparseCoder, learn_dictionary
from advgeom.training.run import Trained, TrainingRun


class LCASettings(NamedTuple):
    """An LCA's threshold, where None derives it from the data, and its number of steps of `STEP_SIZE`."""

    threshold: float | None
    steps: int


# The name of the natural scenes that Paiton et al. (2020) learn from.
SCENES = "vanhateren"
# The paper's width of the first layer.
NEURONS = 768
# The side of the paper's patches, in pixels.
PATCH_SIZE = 16
# The number of training patches, unless they would exceed PATCH_VALUES.
TRAINING_PATCHES = 500_000
# The values in all training patches together: half a gigabyte as float32.
PATCH_VALUES = 1 << 27
# Enough held-out patches for a steady mean.
TEST_PATCHES = 2000
# The held-out inputs that a dictionary is measured on. Each needs a whole run of the LCA.
QUALITY_INPUTS = 500
# The inputs that are coded in one call: enough to run at full speed, and the progress bar still moves.
CODING_BATCH = 2000
# The Euler step of the LCA in the paper, as a share of the time constant.
STEP_SIZE = 1 / 30
# The side to which the paper crops the images of a data set.
CROPS = {"gray-cifar10": 28}
# From the paper or its authors' code, by the kind of data.
PAPER_SETTINGS = {
    "mnist": LCASettings(threshold=0.25, steps=75),
    "gray-cifar10": LCASettings(threshold=0.35, steps=75),
    "patches": LCASettings(threshold=0.72, steps=120),
}
GENERAL_SETTINGS = LCASettings(threshold=None, steps=75)


@dataclass(frozen=True)
class Unlabelled:
    """Inputs without labels. `kind` selects the paper's settings: it is "patches", or else the name.

    `path` is the user's file or folder that they were read from, if there is one.
    """

    name: str
    kind: str
    x_train: Tensor
    x_test: Tensor
    path: Path | None = None

    def origin(self) -> dict[str, Any]:
        """Return what a network records so that `neurons` can find these inputs again, or their scale."""
        found: dict[str, Any] = {"input_length": float(self.x_train.flatten(1).float().norm(dim=1).mean())}
        if self.path is not None:
            path, home = self.path.resolve(), Path.home().resolve()
            # The home folder names its owner, and network files get shared.
            found["path"] = str(Path("~", path.relative_to(home)) if path.is_relative_to(home) else path)
            found["patch_size"] = self.x_train.shape[-1] if self.kind == "patches" else None
        return found


def unlabelled(data: Source, patch_size: int | None = None, seed: int = 0) -> Unlabelled:
    """Load a data set's inputs, or cut whitened patches from "vanhateren" or a folder of photographs."""
    scenes = isinstance(data, str) and data == SCENES
    if not scenes and patch_size is None:
        loaded = load_for_training(data)
        path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
        own = path is not None and path.exists() and data not in (*PUBLISHED, "digits")
        return Unlabelled(loaded.name, loaded.name, loaded.x_train, loaded.x_test, path if own else None)
    if not isinstance(data, str | os.PathLike):
        raise AdvgeomError(f"patch_size needs a folder of photographs, or {SCENES!r}, as the data.")
    folder = None if scenes else Path(data).expanduser()
    size = PATCH_SIZE if patch_size is None else patch_size
    require_count("patch_size", size)
    count = max(1, min(TRAINING_PATCHES, PATCH_VALUES // size**2))
    train = natural_patches(folder, n=count, size=size, seed=seed)
    test = natural_patches(folder, n=min(count, TEST_PATCHES), size=size, seed=seed, held_out=True)
    return Unlabelled(folder.resolve().name if folder else SCENES, "patches", train, test, folder)


@dataclass(frozen=True, kw_only=True)
class Coding:
    """The options of `train` that say how a network gets its LCA.

    None stands for the paper's value for the data, or else a general default.
    """

    neurons: int | None
    threshold: float | None
    lca_steps: int | None
    batches: int | None
    method: Literal["fast", "paper"] | None
    group_size: int | None
    dictionary: PathLike | None

    def build(self, run: TrainingRun, data: Unlabelled, /, **options: Any) -> nn.Module:
        """Build the run's network, with its dictionary learned or loaded, and frozen."""
        shape = list(data.x_train.shape[1:])
        crop = CROPS.get(data.kind)
        if self.dictionary is None:
            layers, _ = input_layers(shape, crop)
            layer = self._learn(run, nn.Sequential(layers).eval()(data.x_train), data.kind)
        else:
            layer = _stored_layer(self.dictionary, shape, crop)
        lca = {"threshold": layer.threshold, "steps": layer.steps, "step_size": layer.step_size}
        if layer.group_size > 1:
            lca |= {"signed": layer.signed, "group_size": layer.group_size}
        neurons = len(layer.weight)
        network = networks.build(
            run.architecture, seed=run.seed, shape=shape, neurons=neurons, lca=lca, crop=crop, **options
        )
        network.get_submodule("lca").requires_grad_(False).load_state_dict(layer.state_dict())

        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.dictionary is not None:
            given["dictionary"] = Path(self.dictionary).name
        networks.describe(network).update(data=data.name, coding={**given, "seed": run.seed})
        return network

    def _learn(self, run: TrainingRun, x: Tensor, kind: str) -> SparseCoder:
        """Learn a dictionary from rows of inputs, and set the LCA's steps to the paper's."""
        defaults = PAPER_SETTINGS.get(kind, GENERAL_SETTINGS)
        if self.lca_steps is not None:
            require_count("lca_steps", self.lca_steps)
        group_size = 1 if self.group_size is None else self.group_size
        layer = learn_dictionary(
            x.float().to(run.device),
            NEURONS if self.neurons is None else self.neurons,
            threshold=defaults.threshold if self.threshold is None else self.threshold,
            method="fast" if self.method is None else self.method,
            batches=self.batches,
            checkpoint=run.checkpoint({"x": x}, (self, kind, run.seed)),
            seed=run.seed,
            steps=self.lca_steps or defaults.steps,
            group_size=group_size,
            signed=group_size != 1,
        )
        # Where the paper's step size could oscillate, the same time passes in more and shorter steps.
        stretch = max(1.0, STEP_SIZE / layer.stable_step())
        layer.steps = self.lca_steps or math.ceil(defaults.steps * stretch)
        layer.step_size = STEP_SIZE / stretch
        return layer


def _stored_layer(file: PathLike, shape: list[int], crop: int | None) -> SparseCoder:
    """Take the LCA from a network file, if it codes inputs like these."""
    network = networks.load(file)
    record = networks.describe(network)
    layer = getattr(network, "lca", None)
    if not isinstance(layer, LCA):
        raise AdvgeomError(f"{file} has no LCA layer. Give a file that `advgeom train dictionary` wrote.")
    if (record["options"]["shape"], record["options"]["crop"]) != (shape, crop):
        raise AdvgeomError(
            f"{file} codes {record.get('data')} inputs of shape {record['options']['shape']}, "
            f"and these have shape {shape}. Give a dictionary that was learned from such inputs."
        )
    return layer


def train_dictionary(run: TrainingRun, data: Unlabelled, coding: Coding) -> Trained:
    """Learn an LCA alone. Its measures are the mean `energy` and the share of neurons that are `active`."""
    network = coding.build(run, data).eval()
    networks.describe(network).update(data.origin())
    return Trained(network, lambda: _quality(network, data.x_test[:QUALITY_INPUTS].cpu().float()))


def _quality(network: Any, x: Tensor) -> dict[str, float]:
    with torch.no_grad():
        end = network.lca.infer(network[:-1](x))
    return {"energy": float(end.energy.mean()), "active": float(end.code.ne(0).float().mean())}


def encode_once(
    network: Any, x: Tensor, y: Tensor, views: int, seed: int
) -> tuple[nn.Module, Tensor, Tensor]:
    """Run the training set through the layers up to the frozen LCA, so that no epoch has to.

    Returns the layers after the LCA, the codes of `views` random crops of each input, and their labels.
    Several views are stored in half precision, to save memory.
    """
    after_lca = list(network).index(network.lca) + 1
    encoder = network.train()[:after_lca]
    dictionary = network.lca.weight
    codes = torch.empty(views, len(x), len(dictionary), dtype=torch.half if views > 1 else None)
    with torch.no_grad(), seeded(seed, dictionary.device), progress("Coding", views * len(x)) as advance:
        for view in codes:
            for inputs, out in zip(x.split(CODING_BATCH), view.split(CODING_BATCH), strict=True):
                out.copy_(encoder(inputs.to(dictionary.device, dictionary.dtype)))
                advance(len(inputs))
    return network[after_lca:], codes.flatten(0, 1), y.repeat(views)
