"""Training a named network on a data set."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.attacks import PGD, worst_case
from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike, fingerprint
from advgeom.core.validation import Bounds, as_box, require_count, require_positive
from advgeom.data import Data, Source
from advgeom.data.sources import load_for_training
from advgeom.models.classifier import open_classifier
from advgeom.models.devices import Device, as_device
from advgeom.models.outputs import decide
from advgeom.training import autoencoders as autoencoding
from advgeom.training import sparse_coding as coding
from advgeom.training.loop import Adversary, Schedule, fit

FITTING = frozenset({"epochs", "step_size", "batch_size", "weight_decay", "flip", "budget"})
LEARNING = frozenset({"neurons", "threshold", "lca_steps", "batches", "method"})


class Recipe(NamedTuple):
    schedule: Schedule | None  # of gradient descent
    options: frozenset[str] = FITTING


_HIDDEN = Schedule(epochs=20, step_size=3e-3, optimiser="adam", weight_decay=0.02, mixed_precision=True)
_MLP = Recipe(_HIDDEN, FITTING | {"neurons"})
_LCA = FITTING - {"flip"} | LEARNING | {"dictionary", "views"}
_AUTOENCODER = FITTING - {"budget", "flip"} | {"neurons", "patch_size"}
RECIPES = {
    "fc": Recipe(Schedule(epochs=12, step_size=0.15, weight_decay=1e-4)),
    "conv": Recipe(Schedule(epochs=6, step_size=0.08, weight_decay=2e-4)),
    "vgg": Recipe(
        Schedule(epochs=30, step_size=2e-3, optimiser="adam", weight_decay=0.05, mixed_precision=True)
    ),
    "lca2": Recipe(
        Schedule(epochs=10, step_size=0.02, optimiser="adam", batch_size=256, weight_decay=0.1), _LCA
    ),
    "lca3": Recipe(replace(_HIDDEN, epochs=12, step_size=5e-3, weight_decay=0.05), _LCA),
    "mlp2": _MLP,
    "mlp3": _MLP,
    "dictionary": Recipe(None, LEARNING | {"patch_size"}),
    **{name: Recipe(schedule, _AUTOENCODER) for name, schedule in autoencoding.SCHEDULES.items()},
}
RAMP = 0.4  # the share of an adversarial run over which the budget grows; a full one from the start stalls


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
    dictionary: PathLike | None = None,
    views: int | None = None,
    patch_size: int | None = None,
    device: Device = "cpu",
    seed: int = 0,
    overwrite: bool = False,
) -> nn.Module:
    """Train the network of that name, and save it to `out`. Options left at None are the recipe's.

    With a `budget`, training is adversarial (Madry et al. 2018): every input is replaced by the point
    where `steps` of PGD end, within that budget in `norm` and inside `bounds`.

    "lca2" and "lca3" first learn a dictionary (`learn_dictionary`), or take the one in the file
    `dictionary`, and leave it frozen. "dictionary" stops there. It also learns from natural scenes:
    the data "vanhateren", or with `patch_size` any folder of photographs. So do the autoencoders
    "linear-ae", "relu-ae", "sigmoid-ae" and "divisive-ae". On "gray-cifar10", training sees random crops;
    behind an LCA these are coded in advance, `views` of each image.

    Training runs on `device`, which may be "auto". The network comes back on the CPU.
    An interrupted run with an `out` continues when it is called again with the same data and options.
    `networks.describe` gives the settings and the test accuracy of the returned network.
    """
    if network not in RECIPES:
        raise AdvgeomError(f"There is no network {network!r}. Choose from: {', '.join(RECIPES)}.")
    require_count("seed", seed, 0)
    if out is not None and (Path(out).is_dir() or (Path(out).exists() and not overwrite)):
        raise AdvgeomError(f"{out} exists. Name a new file, or replace a file with --overwrite.")
    there = as_device(device) or torch.device("cpu")
    recipe, checkpoints = RECIPES[network], _Checkpoints(out)
    chosen: dict = {"epochs": epochs, "step_size": step_size, "batch_size": batch_size}
    chosen |= {"weight_decay": weight_decay, "flip": flip}
    coder = coding.Coding(
        neurons=neurons,
        threshold=threshold,
        lca_steps=lca_steps,
        batches=batches,
        method=method,
        dictionary=dictionary,
    )
    given = {**chosen, **asdict(coder), "budget": budget, "views": views, "patch_size": patch_size}
    takes = recipe.options if dictionary is None else recipe.options - LEARNING
    if stray := [name for name, value in given.items() if value is not None and name not in takes]:
        subject = (
            network if dictionary is None or "dictionary" in stray else f"{network} with a stored dictionary"
        )
        raise AdvgeomError(f"The network {subject} has no use for {' or '.join(stray)}. Leave that out.")

    if recipe.schedule is None:
        inputs = coding.unlabelled(data, patch_size, seed)
        model: nn.Module = coder.build(network, inputs, checkpoints, seed, there)
        networks.describe(model).update(coding.quality(model, inputs.x_test))
        return checkpoints.finish(model.eval())

    schedule = replace(recipe.schedule, **{name: v for name, v in chosen.items() if v is not None})
    if network in autoencoding.SCHEDULES:
        inputs = coding.unlabelled(data, patch_size, seed)
        model = autoencoding.learn(network, inputs, neurons, epochs, schedule, checkpoints, seed, there)
        return checkpoints.finish(model)
    data, training, adversary = load_for_training(data), {**asdict(schedule), "seed": seed}, None
    if budget is not None:
        require_positive("budget", budget)
        as_box(bounds, data.x_train)
        pgd = PGD(budget, steps=steps, norm=norm, keep="strongest")
        adversary, training["adversary"] = _adversary(pgd, bounds), {**pgd.describe(), "bounds": repr(bounds)}
    if views is not None:
        require_count("views", views)
        if data.name not in coding.CROPS or adversary is not None:
            raise AdvgeomError("views counts the crops of gray-cifar10 that are coded once. Leave it out.")
        training["views"] = views
    model = _classifier(network, data, coder, checkpoints, seed, there).to(there)
    record = networks.describe(model)
    record.update(data=data.name, classes=list(data.classes), training=training)
    checkpoint = checkpoints({"x": data.x_train, "y": data.y_train, **model.state_dict()}, record)
    once = hasattr(model, "lca") and adversary is None  # a frozen LCA gives the same codes in every epoch
    lesson = model, data.x_train, data.y_train
    fit(
        *(coding.split(*lesson, views or 1, seed) if once else lesson),
        schedule,
        adversary=adversary,
        checkpoint=checkpoint,
        seed=seed,
    )
    with open_classifier(model.eval(), data.x_test) as net:
        record["accuracy"] = float(
            (decide(net.logits(data.x_test)).cpu() == data.y_test.cpu()).double().mean()
        )
    return checkpoints.finish(model)


class _Checkpoints:
    """The files in which a run's stages keep their state until the network is safely in `out`."""

    def __init__(self, out: PathLike | None) -> None:
        self.out = out
        self.files: list[Path] = []

    def __call__(self, tensors: dict[str, Tensor], settings: object) -> Path | None:
        """Named after all that decides the stage's result, so that no other run picks it up."""
        if self.out is None:
            return None
        self.files.append(Path(f"{self.out}.{fingerprint(tensors, repr(settings))[:12]}.checkpoint"))
        self.files[-1].parent.mkdir(parents=True, exist_ok=True)
        return self.files[-1]

    def finish(self, model: nn.Module) -> nn.Module:
        if self.out is not None:
            networks.save(model, self.out)
        for file in self.files:
            file.unlink(missing_ok=True)
        return model.cpu()


def _classifier(
    network: str, data: Data, coder: coding.Coding, checkpoints: _Checkpoints, seed: int, device: torch.device
) -> nn.Module:
    options: dict = {"classes": len(data.classes)}
    if "neurons" in RECIPES[network].options:
        options |= coding.HEADS.get(data.name, {})
    if "dictionary" in RECIPES[network].options:
        return coder.build(network, coding.unlabelled(data), checkpoints, seed, device, **options)
    if "neurons" in RECIPES[network].options:
        options |= {"neurons": coding.NEURONS if coder.neurons is None else coder.neurons}
        options |= {"crop": coding.CROPS.get(data.name)}
        require_count("neurons", options["neurons"])
    return networks.build(network, seed=seed, shape=list(data.shape), **options)


def _adversary(method: PGD, bounds: Bounds) -> Adversary:
    def perturb(model: nn.Module, x: Tensor, y: Tensor, done: float) -> Tensor:
        now = replace(method, budget=method.budget * min(1, done / RAMP))
        return worst_case(model, x, y, now, bounds=bounds, seed=int(done * 2**31))

    return perturb
