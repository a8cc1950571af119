"""`train`, and the default schedule and the options of each network that it can train."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.core.validation import Bounds, require_count
from advgeom.data import Source
from advgeom.data.sources import load_for_training
from advgeom.models.devices import Device, as_device
from advgeom.threat import ThreatModel
from advgeom.training import autoencoders
from advgeom.training.adversary import PGDAdversary
from advgeom.training.classifiers import train_classifier
from advgeom.training.loop import Schedule
from advgeom.training.run import TrainingRun
from advgeom.training.sparse_coding import Coding, train_dictionary, unlabelled

# The options of gradient descent, and those of dictionary learning.
FITTING = frozenset({"epochs", "step_size", "batch_size", "weight_decay", "flip", "budget"})
LEARNING = frozenset({"neurons", "threshold", "lca_steps", "batches", "method", "group_size"})


class Recipe(NamedTuple):
    """A network's default schedule, or None if it needs no gradient descent, and the options it takes."""

    schedule: Schedule | None
    options: frozenset[str] = FITTING


_HIDDEN = Schedule(epochs=20, step_size=3e-3, optimiser="adam", weight_decay=0.02, mixed_precision=True)
_MLP = Recipe(_HIDDEN, FITTING | {"neurons"})
_SMALL_CONVOLUTIONAL = Recipe(replace(_HIDDEN, epochs=10, step_size=5e-3))
_LCA_OPTIONS = (FITTING - {"flip"}) | LEARNING | {"dictionary", "views"}
_AUTOENCODER_OPTIONS = (FITTING - {"budget", "flip"}) | {"neurons", "patch_size"}
RECIPES = {
    "fc": Recipe(Schedule(epochs=12, step_size=0.15, weight_decay=1e-4)),
    "conv": Recipe(Schedule(epochs=6, step_size=0.08, weight_decay=2e-4)),
    "vgg": Recipe(
        Schedule(epochs=30, step_size=2e-3, optimiser="adam", weight_decay=0.05, mixed_precision=True)
    ),
    "lca2": Recipe(
        Schedule(epochs=10, step_size=0.02, optimiser="adam", batch_size=256, weight_decay=0.1), _LCA_OPTIONS
    ),
    "lca3": Recipe(replace(_HIDDEN, epochs=12, step_size=5e-3, weight_decay=0.05), _LCA_OPTIONS),
    "mlp2": _MLP,
    "mlp3": _MLP,
    "lca-conv": _SMALL_CONVOLUTIONAL,
    "relu-conv": _SMALL_CONVOLUTIONAL,
    "dictionary": Recipe(None, LEARNING | {"patch_size"}),
    **{name: Recipe(schedule, _AUTOENCODER_OPTIONS) for name, schedule in autoencoders.SCHEDULES.items()},
}


@dataclass(frozen=True)
class _ScheduleOptions:
    """The options of `train` that change a recipe's schedule. None leaves a value as it is."""

    epochs: int | None
    step_size: float | None
    batch_size: int | None
    weight_decay: float | None
    flip: bool | None

    def applied_to(self, schedule: Schedule) -> Schedule:
        return replace(schedule, **{name: value for name, value in vars(self).items() if value is not None})


def train(
    network: str,
    data: Source,
    *,
    out: PathLike | None = None,
    epochs: int | None = None,
    step_size: float | None = None,
    batch_size: int | None = None,
    weight_decay: float | None = None,
    flip: bool | None = None,
    budget: float | None = None,
    norm: float = math.inf,
    steps: int = 7,
    bounds: Bounds = (0, 1),
    neurons: int | None = None,
    threshold: float | None = None,
    lca_steps: int | None = None,
    batches: int | None = None,
    method: Literal["fast", "paper"] | None = None,
    group_size: int | None = None,
    dictionary: PathLike | None = None,
    views: int | None = None,
    patch_size: int | None = None,
    device: Device = "cpu",
    seed: int = 0,
    overwrite: bool = False,
) -> nn.Module:
    """Train one of the reference networks. An option that is left at None takes the network's default.

    Parameters
    ----------
    network
        A classifier: "fc", "conv", "vgg", "lca2", "lca3", "mlp2", "mlp3", "lca-conv" or "relu-conv". "lca2"
        and "lca3" first learn their dictionary and leave it frozen, while "lca-conv" trains end to end. Or a
        network that needs no labels: "dictionary" (an LCA alone), "linear-ae", "relu-ae", "sigmoid-ae",
        "divisive-ae", "learned-divisive-ae" or "energy-ae".
    data
        Anything that `data.load` takes. A network that needs no labels also learns from natural scenes:
        "vanhateren", or with `patch_size` any folder of photographs.
    out
        The file to write. An interrupted run with an `out` continues when the same call is made again.
    epochs
        The number of passes over the training set.
    step_size
        The peak learning rate.
    batch_size
        The number of inputs in a step.
    weight_decay
        The pull of the weights toward zero.
    flip
        Whether to mirror half of the training images.
    budget
        Makes training adversarial (Madry et al. 2018): every input is replaced by the point where PGD
        ends, within this distance.
    norm
        The norm of `budget`.
    steps
        The number of PGD steps for each batch.
    bounds
        The range that PGD keeps the inputs in.
    neurons
        The width of the first layer, for all but "fc" and the convolutional networks.
    threshold
        The LCA's threshold, lambda.
    lca_steps
        The number of the LCA's Euler steps.
    batches
        The number of batches of dictionary learning.
    method
        How the dictionary is learned, as in `learn_dictionary`.
    group_size
        Above 1, the LCA does group sparse coding, with signed codes and this many neurons in a group.
    dictionary
        A network file whose LCA is taken, in place of learning one.
    views
        For an LCA classifier of "gray-cifar10": how many random crops of each image are coded in advance.
    patch_size
        The side of the whitened patches that are cut from photographs.
    device
        Where training runs. It may be "auto".
    seed
        The seed of the initial weights and of every random draw.
    overwrite
        Whether `out` may exist already.

    Returns
    -------
    nn.Module
        The network, on the CPU and in evaluation mode. `networks.describe` gives its settings and how well
        it does on the test set.

    Raises
    ------
    AdvgeomError
        If the network is unknown or has no use for an option, `out` exists, or training diverges.

    Examples
    --------
    >>> import advgeom as ag
    >>> model = ag.train("fc", "digits", epochs=3)
    >>> ag.networks.describe(model)["accuracy"] > 0.8
    True
    """
    changes = _ScheduleOptions(epochs, step_size, batch_size, weight_decay, flip)
    coding = Coding(
        neurons=neurons,
        threshold=threshold,
        lca_steps=lca_steps,
        batches=batches,
        method=method,
        group_size=group_size,
        dictionary=dictionary,
    )
    recipe = _recipe(
        network, **asdict(changes), **asdict(coding), budget=budget, views=views, patch_size=patch_size
    )
    run = _start(network, out, device, seed, overwrite)

    if recipe.schedule is None:
        trained = train_dictionary(run, unlabelled(data, patch_size, seed), coding)
    elif network in autoencoders.SCHEDULES:
        schedule = changes.applied_to(recipe.schedule)
        inputs = unlabelled(data, patch_size, seed)
        if epochs is None:
            schedule = autoencoders.scaled_to_data(schedule, inputs)
        trained = autoencoders.train_autoencoder(run, inputs, schedule, neurons)
    else:
        schedule = changes.applied_to(recipe.schedule)
        labelled = load_for_training(data)
        adversary = None
        if budget is not None:
            threat = ThreatModel.of(labelled.x_train.float(), norm=norm, budget=budget, bounds=bounds)
            adversary = PGDAdversary(threat, steps)
        trained = train_classifier(run, labelled, schedule, coding, adversary, views)
    return run.finish(trained)


def _recipe(network: str, **options: object) -> Recipe:
    """Look up a network's recipe, and refuse any option that was given but would have no effect."""
    if network not in RECIPES:
        raise AdvgeomError(f"There is no network {network!r}. Choose from: {', '.join(RECIPES)}.")
    recipe = RECIPES[network]
    subject = network
    usable = recipe.options
    if options["dictionary"] is not None and "dictionary" in usable:
        subject = f"{network} with a stored dictionary"
        usable -= LEARNING
    unused = [name for name, value in options.items() if value is not None and name not in usable]
    if unused:
        raise AdvgeomError(f"The network {subject} has no use for {' or '.join(unused)}. Leave that out.")
    return recipe


def _start(network: str, out: PathLike | None, device: Device, seed: int, overwrite: bool) -> TrainingRun:
    require_count("seed", seed, 0)
    if out is not None and (Path(out).is_dir() or (Path(out).exists() and not overwrite)):
        raise AdvgeomError(f"{out} exists. Name a new file, or replace a file with --overwrite.")
    return TrainingRun(network, seed, as_device(device) or torch.device("cpu"), out)
