"""Whether curvature predicts robustness: eight kinds of neuron under one classifier, at one accuracy."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advgeom.core.seeding import seeded
from advgeom.data import Data
from advgeom.papers.inputs import is_correct, outputs
from advgeom.papers.paiton2020.lab import Lab
from advgeom.papers.paiton2020.predictions import nearest_examples
from advgeom.papers.workspace import TrainingOptions
from advgeom.response import population_curvature
from advgeom.response.results import finite_median
from advgeom.training.loop import Schedule, fit

AUTOENCODERS = ("linear-ae", "relu-ae", "sigmoid-ae", "divisive-ae", "learned-divisive-ae", "energy-ae")
# The two sparse codes, by the size of their groups.
SPARSE_CODES = {"lca": 1, "group-lca": 2}
# The filters of each model, for digits of 14x14 pixels: twice overcomplete, at an eighth of the paper's cost.
FILTERS = 384
# The classifier has a hidden layer, since without one the linear model could not reach the common accuracy.
HIDDEN = 128
SCHEDULE = Schedule(epochs=20, step_size=3e-3, optimiser="adam")
# The steps between two looks at the held-out accuracy.
REVIEW_STEPS = 20
# There is one held-out training image for this many that the models learn from.
HELD_OUT_SHRINK = 5
# The neurons of each model whose curvature is measured, and their planes toward other neurons.
CURVED_NEURONS = 24
PLANES = 2


def measure(lab: Lab) -> dict[str, dict[str, Any]]:
    """Return each model's "curvature", its test "accuracy", and what `nearest_examples` finds.

    "matched" says whether its classifier reached the common accuracy.
    """
    data, held_out = _small_digits(lab.sources["mnist"], lab.size.coded)
    encoders = {kind: _encoder(lab, data, kind) for kind in (*AUTOENCODERS, *SPARSE_CODES)}
    models, found = {}, {}
    with lab.stage("curvature"):
        for kind, encoder in encoders.items():
            head, matched = _head(lab, encoder, data, held_out)
            models[kind] = nn.Sequential(OrderedDict(neurons=encoder, head=head)).eval()
            found[kind] = {
                "curvature": _curvature(lab, encoder, data),
                "accuracy": float(is_correct(models[kind], data.x_test, data.y_test).double().mean()),
                "matched": matched,
            }
        nearest = nearest_examples(lab, data, models, norm=2, count=lab.size.predicted["mnist"])
    return {kind: found[kind] | nearest[kind] for kind in found}


def _small_digits(mnist: Data, count: int) -> tuple[Data, tuple[Tensor, Tensor]]:
    """Halve the sides of `count` training images and of the test set, and of some more to hold out."""
    used = count + count // HELD_OUT_SHRINK
    x, y = nn.functional.avg_pool2d(mnist.x_train[:used], 2), mnist.y_train[:used]
    x_test = nn.functional.avg_pool2d(mnist.x_test, 2)
    data = Data.from_arrays(x[:count], y[:count], x_test, mnist.y_test, name="small digits")
    return data, (x[count:], y[count:])


def _encoder(lab: Lab, data: Data, kind: str) -> nn.Module:
    """Train one model without labels, or load it."""
    filters = FILTERS // lab.size.shrink
    options: TrainingOptions
    if kind in SPARSE_CODES:
        architecture, options = "dictionary", lab.options("learning", "small/dictionary")
        options["group_size"] = SPARSE_CODES[kind]
    else:
        architecture, options = kind, lab.options("fitting", "small/ae")
    options["neurons"] = filters // 2 if kind == "energy-ae" else filters
    return lab.workspace.network(f"small-{kind}-seed{lab.seed}", architecture, data, **options)


def _curvature(lab: Lab, encoder: Any, data: Data) -> float:
    """Return the median curvature of the iso-response contours, in planes toward other neurons."""
    filters = (encoder.lca if hasattr(encoder, "lca") else encoder.encoder).weight.detach().cpu()
    neurons = outputs(encoder, data.x_train[:1]).shape[1]
    preferred = filters[:: len(filters) // neurons].view(neurons, *data.shape)  # an energy neuron's first
    units = torch.arange(min(CURVED_NEURONS, neurons))
    found = population_curvature(
        nn.Sequential(encoder, nn.ReLU()),  # The middle contour of a signed code would be only its zero.
        units,
        preferred[units],
        float(data.x_train.flatten(1).norm(dim=1).mean()),
        others=preferred,
        planes=PLANES,
        outermost=True,
        seed=lab.seed,
    )
    return finite_median(found.iso[found.kinds()["comparison"]])


class _Reached(Exception):
    """Ends the training of a classifier."""


@dataclass(frozen=True)
class _StopAt:
    """The supervisor that ends training once the held-out accuracy is high enough. It has no state."""

    accuracy: float
    head: nn.Module
    codes: Tensor
    labels: Tensor

    def reached(self) -> bool:
        return float(is_correct(self.head, self.codes, self.labels).double().mean()) >= self.accuracy

    def is_due(self, step: int, steps: int) -> bool:
        return step % REVIEW_STEPS == 0

    def review(self, done: float, optimiser: torch.optim.Optimizer) -> None:
        if self.reached():
            raise _Reached

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        return


def _head(
    lab: Lab, encoder: nn.Module, data: Data, held_out: tuple[Tensor, Tensor]
) -> tuple[nn.Module, bool]:
    """Train a classifier of a model's codes up to the common accuracy, and say whether it got there."""
    codes = outputs(encoder, data.x_train)
    # All neurons share one scale, since a scale of its own would make a rarely active neuron a weak point.
    standardise = nn.BatchNorm1d(codes.shape[1], affine=False, momentum=0, eps=1e-12)
    standardise.running_mean = codes.mean(0)
    standardise.running_var = codes.var(0).mean().repeat(codes.shape[1])
    standardise.eval()
    with seeded(lab.seed):
        head = nn.Sequential(
            nn.Linear(codes.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, len(data.classes))
        ).to(lab.workspace.device)
    stop = _StopAt(lab.size.common_accuracy, head, standardise(outputs(encoder, held_out[0])), held_out[1])
    with suppress(_Reached):
        fit(head, standardise(codes), data.y_train, SCHEDULE, supervisor=stop, seed=lab.seed)
    return nn.Sequential(standardise.to(lab.workspace.device), head), stop.reached()
