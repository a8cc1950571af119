"""What the attack benchmarks share: a model with test images that it gets right, and a timed run."""

import argparse
import math
import time
from typing import NamedTuple

import torch
from resnet20 import resnet20

import advgeom as ag


class Run(NamedTuple):
    seconds: float
    distance: torch.Tensor  # inf where the model is not fooled


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("model", help="a file from `advgeom train`, or the ResNet-20's weights")
    options.add_argument("--data", default="mnist")
    options.add_argument("--samples", type=int, default=128)
    return options


def load(arguments):
    model = resnet20(arguments.model) if "resnet20" in arguments.model else ag.networks.load(arguments.model)
    model.requires_grad_(False)
    data = ag.data.load(arguments.data)
    x, y = data.x_test[: 2 * arguments.samples], data.y_test[: 2 * arguments.samples]
    right = model(x).argmax(1) == y
    return model, x[right][: arguments.samples], y[right][: arguments.samples]


def run(attack, model, x, y, norm):
    """The fastest of up to five calls within a second. One judge serves both sides; L0 counts features."""
    times = []
    while len(times) < 5 and sum(times) < 1:
        torch.manual_seed(0)
        start = time.perf_counter()
        examples = attack()
        times.append(time.perf_counter() - start)
    examples = torch.as_tensor(examples).detach()
    fooled = (model(examples).argmax(1) != y) & ((examples >= 0) & (examples <= 1)).flatten(1).all(1)
    return Run(min(times), (examples - x).flatten(1).norm(p=norm, dim=1).where(fooled, math.inf))


def relative(ours, theirs):
    """Our mean distance over theirs, on the inputs that they solved."""
    solved = theirs.distance.isfinite()
    return float(ours.distance[solved].mean() / theirs.distance[solved].mean())


def describe(result):
    solved = result.distance.isfinite()
    mean = float(result.distance[solved].mean())
    return {
        "seconds": round(result.seconds, 4),
        "success": round(float(solved.float().mean()), 4),
        "mean": float(f"{mean:.5g}"),
    }
