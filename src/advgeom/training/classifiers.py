"""Training the classifiers, plainly or against an adversary."""

from dataclasses import asdict

import torch
from torch import nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count
from advgeom.data import Data
from advgeom.models.borrowing import borrowed, placement
from advgeom.training.adversary import PGDAdversary
from advgeom.training.loop import Schedule, channels_last, fit
from advgeom.training.run import Trained, TrainingRun
from advgeom.training.sparse_coding import CROPS, NEURONS, Coding, encode_once, unlabelled

WITH_LCA = ("lca2", "lca3")
# The control networks, which have the same layers with leaky ReLUs in place of the LCA.
CONTROLS = ("mlp2", "mlp3")
# The layers after the first, where the code of Paiton et al. departs from the architecture's defaults.
HEADS = {"gray-cifar10": {"hidden": 1024, "dropout": 0.2}}
# The test inputs in one pass: enough to run at full speed, and little memory beside a training step's.
TEST_BATCH = 256


def train_classifier(
    run: TrainingRun,
    data: Data,
    schedule: Schedule,
    coding: Coding,
    adversary: PGDAdversary | None,
    views: int | None,
) -> Trained:
    """Train a classifier. Its measure is `accuracy` on the test set. See `train` for the options."""
    settings = {**asdict(schedule), "seed": run.seed}
    if adversary is not None:
        settings["adversary"] = adversary.describe()
    if views is not None:
        require_count("views", views)
        if data.name not in CROPS or adversary is not None:
            raise AdvgeomError("views counts the crops of gray-cifar10 that are coded once. Leave it out.")
        settings["views"] = views

    network = _build(run, data, coding).to(run.device)
    record = networks.describe(network)
    record.update(data=data.name, classes=list(data.classes), training=settings)
    checkpoint = run.checkpoint({"x": data.x_train, "y": data.y_train, **network.state_dict()}, record)

    if run.architecture in WITH_LCA and adversary is None:  # A frozen LCA gives the same codes in each epoch.
        head, codes, labels = encode_once(network, data.x_train, data.y_train, views or 1, run.seed)
        fit(head, codes, labels, schedule, checkpoint=checkpoint, seed=run.seed)
    else:
        x, y = data.x_train, data.y_train
        with channels_last(network):
            fit(network, x, y, schedule, adversary=adversary, checkpoint=checkpoint, seed=run.seed)
    return Trained(network.eval(), lambda: {"accuracy": _accuracy(network, data)})


def _build(run: TrainingRun, data: Data, coding: Coding) -> nn.Module:
    """Build the untrained classifier. If it has an LCA, that is learned here and frozen."""
    classes = len(data.classes)
    shape = list(data.shape)
    head = HEADS.get(data.name, {})
    if run.architecture in WITH_LCA:
        return coding.build(run, unlabelled(data), classes=classes, **head)
    if run.architecture in CONTROLS:
        neurons = NEURONS if coding.neurons is None else coding.neurons
        require_count("neurons", neurons)
        crop = CROPS.get(data.name)
        return networks.build(
            run.architecture, seed=run.seed, shape=shape, classes=classes, **head, neurons=neurons, crop=crop
        )
    return networks.build(run.architecture, seed=run.seed, shape=shape, classes=classes)


def _accuracy(network: nn.Module, data: Data) -> float:
    device, dtype = placement(network, data.x_test)
    with borrowed(network):
        classes = [network(x.to(device, dtype)).argmax(1).cpu() for x in data.x_test.split(TEST_BATCH)]
    return float((torch.cat(classes) == data.y_test.cpu()).double().mean())
