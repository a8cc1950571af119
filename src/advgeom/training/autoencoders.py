"""The autoencoders' side of `train`."""

import math
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from advgeom import networks
from advgeom.training.loop import Schedule, fit
from advgeom.training.sparse_coding import NEURONS, Checkpoints, Unlabelled

INPUTS = 500_000  # the epochs below are over this many; a smaller set takes as many steps
# Adam stands in for the paper's L-BFGS (linear) and its million steps of SGD (sigmoid).
_LINEAR = Schedule(epochs=3, step_size=0.01, optimiser="adam", batch_size=500)
SCHEDULES = {
    "linear-ae": _LINEAR,
    "divisive-ae": _LINEAR,
    "relu-ae": Schedule(epochs=2, step_size=0.001, batch_size=100),
    "sigmoid-ae": Schedule(epochs=2, step_size=0.005, optimiser="adam", batch_size=100),
}


def learn(
    network: str,
    data: Unlabelled,
    neurons: int | None,
    epochs: int | None,
    schedule: Schedule,
    checkpoints: Checkpoints,
    seed: int,
    device: torch.device,
) -> nn.Module:
    """The trained autoencoder. Its record gains `unexplained`, the share of held-out power that it loses."""
    if epochs is None:
        seen = max(len(data.x_train), schedule.batch_size)
        schedule = replace(schedule, epochs=math.ceil(schedule.epochs * INPUTS / seen))
    shape = list(data.x_train.shape[1:])
    model: Any = networks.build(
        network, seed=seed, shape=shape, neurons=NEURONS if neurons is None else neurons
    )
    record = networks.describe(model)
    record.update(data=data.name, training={**asdict(schedule), "seed": seed})
    checkpoint, rows = (
        checkpoints({"x": data.x_train}, record),
        model.to(device).prepare(data.x_train.to(device, torch.float32)),
    )
    fit(
        model,
        rows,
        rows[:, :0],
        schedule,
        loss=lambda _, x, y: model.loss(x),
        checkpoint=checkpoint,
        seed=seed,
    )
    model.finish()
    model.cpu()
    with torch.no_grad():
        x = data.x_test.float()
        record["unexplained"] = float((model.reconstruct(x) - x).square().sum() / x.square().sum())
    return model
