"""Training a named network on a data set."""

import math
import warnings
from dataclasses import asdict, replace
from pathlib import Path

from torch import Tensor, nn

from advgeom import networks
from advgeom.attacks import PGD, attack
from advgeom.core.classifier import classifier, decide
from advgeom.core.errors import AdvgeomError, AdvgeomWarning
from advgeom.core.inputs import Bounds, as_box, require_count, require_positive
from advgeom.core.storage import PathLike, fingerprint
from advgeom.data import Source, load
from advgeom.training import Adversary, Schedule, fit

RECIPES = {
    "fc": Schedule(epochs=12, step_size=0.15, weight_decay=1e-4),
    "conv": Schedule(epochs=6, step_size=0.08, weight_decay=2e-4),
    "vgg": Schedule(epochs=30, step_size=2e-3, optimiser="adam", weight_decay=0.05),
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
    budget: float | None = None,
    norm: float = math.inf,
    steps: int = 7,
    bounds: Bounds = (0, 1),
    seed: int = 0,
    overwrite: bool = False,
) -> nn.Module:
    """Train the network of that name, and save it to `out`. Options left at None are the recipe's.

    With a `budget`, training is adversarial: each input that `steps` of PGD can fool within that
    budget, in `norm` and inside `bounds`, is replaced by the strongest example found. Madry et al. (2018)
    also replace the inputs that resist.

    An interrupted run with an `out` continues when it is called again with the same data and options.
    `networks.describe` gives the settings and the test accuracy of the returned network.
    """
    if network not in RECIPES:
        raise AdvgeomError(f"There is no network {network!r}. Choose from: {', '.join(RECIPES)}.")
    require_count("seed", seed, 0)
    if out is not None and (Path(out).is_dir() or (Path(out).exists() and not overwrite)):
        raise AdvgeomError(f"{out} exists. Name a new file, or replace a file with --overwrite.")
    chosen: dict = {"epochs": epochs, "step_size": step_size, "batch_size": batch_size}
    schedule = replace(RECIPES[network], **{name: v for name, v in chosen.items() if v is not None})
    data = load(data)
    model = networks.build(network, seed=seed, shape=list(data.shape), classes=len(data.classes))
    record = networks.describe(model)
    record.update(data=data.name, classes=list(data.classes), training={**asdict(schedule), "seed": seed})
    adversary = None
    if budget is not None:
        require_positive("budget", budget)
        as_box(bounds, data.x_train)
        method = PGD(budget, steps=steps, norm=norm, keep="strongest")
        adversary = _adversary(method, bounds)
        record["training"]["adversary"] = {**method.describe(), "bounds": repr(bounds)}

    checkpoint = None
    if out is not None:  # named after all that decides the result, so that no other run picks it up
        run = fingerprint({"x": data.x_train, "y": data.y_train}, repr(record))
        checkpoint = Path(f"{out}.{run[:12]}.checkpoint")
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
    fit(model, data.x_train, data.y_train, schedule, adversary=adversary, checkpoint=checkpoint, seed=seed)

    with classifier(model, data.x_test) as net:
        record["accuracy"] = float((decide(net.logits(data.x_test)) == data.y_test).double().mean())
    if out is not None and checkpoint is not None:
        networks.save(model, out)
        checkpoint.unlink(missing_ok=True)
    return model


def _adversary(method: PGD, bounds: Bounds) -> Adversary:
    def perturb(model: nn.Module, x: Tensor, y: Tensor, done: float) -> Tensor:
        now = replace(method, budget=method.budget * min(1, done / RAMP))
        with warnings.catch_warnings(action="ignore", category=AdvgeomWarning):  # it starts at chance
            return attack(model, x, y, now, bounds=bounds, seed=int(done * 2**31)).examples

    return perturb
