"""Training the autoencoders that sparse coding is compared with."""

import math
from dataclasses import asdict, replace
from typing import cast

import torch
from torch import Tensor

from advgeom import networks
from advgeom.networks.autoencoders import Autoencoder
from advgeom.training.loop import Schedule, fit
from advgeom.training.run import Trained, TrainingRun
from advgeom.training.sparse_coding import NEURONS, Unlabelled

# The epochs below are meant for this many inputs. A smaller set gets more, for the same number of steps.
INPUTS = 500_000
# Adam replaces the paper's L-BFGS for the linear model, and its million steps of SGD for the sigmoid one.
_LINEAR = Schedule(epochs=3, step_size=0.01, optimiser="adam", batch_size=500)
SCHEDULES = {
    "linear-ae": _LINEAR,
    "divisive-ae": _LINEAR,
    "learned-divisive-ae": _LINEAR,
    "energy-ae": _LINEAR,
    "relu-ae": Schedule(epochs=2, step_size=0.001, batch_size=100),
    "sigmoid-ae": Schedule(epochs=2, step_size=0.005, optimiser="adam", batch_size=100),
}


def scaled_to_data(schedule: Schedule, data: Unlabelled) -> Schedule:
    """Change a default schedule's epochs so that it takes about as many steps on a set of any size."""
    per_epoch = max(len(data.x_train), schedule.batch_size)
    return replace(schedule, epochs=math.ceil(schedule.epochs * INPUTS / per_epoch))


def train_autoencoder(run: TrainingRun, data: Unlabelled, schedule: Schedule, neurons: int | None) -> Trained:
    """Train an autoencoder. Its measure is `unexplained`, the share of held-out power that it loses."""
    shape = list(data.x_train.shape[1:])
    width = NEURONS if neurons is None else neurons
    network = cast(Autoencoder, networks.build(run.architecture, seed=run.seed, shape=shape, neurons=width))
    record = networks.describe(network)
    record.update(data=data.name, training={**asdict(schedule), "seed": run.seed})
    checkpoint = run.checkpoint({"x": data.x_train}, record)
    record.update(data.origin())

    rows = network.to(run.device).prepare(data.x_train.float().to(run.device))
    no_labels = rows[:, :0]
    fit(
        network,
        rows,
        no_labels,
        schedule,
        loss=lambda _network, batch: network.loss(batch.x),
        checkpoint=checkpoint,
        seed=run.seed,
    )
    network.finish()
    network.cpu()
    return Trained(network, lambda: {"unexplained": _unexplained(network, data.x_test.cpu().float())})


def _unexplained(network: Autoencoder, x: Tensor) -> float:
    with torch.no_grad():
        return float((network.reconstruct(x) - x).square().sum() / x.square().sum())
