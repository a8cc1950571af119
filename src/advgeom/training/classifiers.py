"""Training the classifiers, plainly or against an adversary."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.attacks import PGD, worst_case
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import Bounds, as_box, require_count
from advgeom.data import Data
from advgeom.models.borrowing import borrowed, placement
from advgeom.training.loop import Schedule, fit
from advgeom.training.run import Trained, TrainingRun
from advgeom.training.sparse_coding import CROPS, NEURONS, Coding, encode_once, unlabelled

WITH_LCA = ("lca2", "lca3")
# The control networks, which have the same layers with leaky ReLUs in place of the LCA.
CONTROLS = ("mlp2", "mlp3")
# The layers after the first, where the code of Paiton et al. departs from the architecture's defaults.
HEADS = {"gray-cifar10": {"hidden": 1024, "dropout": 0.2}}
# The share of an adversarial run over which the budget grows. A full budget from the start stalls learning.
BUDGET_RAMP = 0.4
# The test inputs in one pass: enough to run at full speed, and little memory beside a training step's.
TEST_BATCH = 256


@dataclass(frozen=True)
class PGDAdversary:
    """Adversarial training as in Madry et al. (2018): each input is replaced by the point where PGD ends."""

    method: PGD
    bounds: Bounds

    def __call__(self, network: nn.Module, x: Tensor, y: Tensor, done: float) -> Tensor:
        ramped = replace(self.method, budget=self.method.budget * min(1, done / BUDGET_RAMP))
        return worst_case(network, x, y, ramped, bounds=self.bounds, seed=int(done * 2**31))

    def describe(self) -> dict[str, Any]:
        """Return the settings that are saved with the network."""
        return {**self.method.describe(), "bounds": repr(self.bounds)}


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
        as_box(adversary.bounds, data.x_train)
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
