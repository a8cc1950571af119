"""What the neighbour, hull and trace benchmarks share: their inputs and their clock."""

import argparse
import time

import numpy as np
import torch
from resnet20 import resnet20

import advgeom as ag
from advgeom.core.layers import capture, list_layers


def parser(description):
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("model", help="a file written by `advgeom train`, or with --resnet20 its weights")
    options.add_argument("--resnet20", action="store_true")
    options.add_argument("--data", default="mnist")
    options.add_argument("--examples", type=int, default=1000)
    options.add_argument(
        "--budget", type=float, default=0.2, help="of the Linf attack that makes the examples"
    )
    options.add_argument("--steps", type=int, default=20, help="of that attack")
    options.add_argument("--repeats", type=int, default=2, help="the best time of these counts")
    options.add_argument("--layers", nargs="+")
    options.add_argument("-k", type=int, default=100)
    return options


def load(options):
    """The model, its data, and PGD's examples from the first test images."""
    model = resnet20(options.model) if options.resnet20 else ag.networks.load(options.model)
    data = ag.data.load(options.data)
    x, y = data.x_test[: options.examples].clone(), data.y_test[: options.examples]
    return model, data, ag.attack(model, x, y, ag.attacks.PGD(budget=options.budget, steps=options.steps))


@torch.no_grad()
def activations(model, x, name):
    """One layer's activations as an (n, features) array, filled by a forward hook."""
    layers = list_layers(model, x[:2], name)
    out = np.empty((len(x), np.prod(layers[0].shape)), np.float32)
    for start in range(0, len(x), 256):
        out[start : start + 256] = capture(model, x[start : start + 256], layers)[0].flatten(1)
    return out


def best_times(functions, repeats):
    """Each function's least time and its result. They take turns, so that they meet the same conditions."""
    times, results = [np.inf] * len(functions), [None] * len(functions)
    for _ in range(repeats):
        for i, function in enumerate(functions):
            time.sleep(0.2)  # lets the last library's threads stop spinning
            start = time.perf_counter()
            results[i] = function()
            times[i] = min(times[i], time.perf_counter() - start)
    return times, results
