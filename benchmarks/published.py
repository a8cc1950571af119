"""Published MNIST networks whose answers are known. Each is a state dict in `subjects.FOLDER`.

NAME.safetensors fits the `nn.Sequential` below. mlp-256x2 comes with proven brackets in mlp-256x2.csv (Bosman
et al. 2025), lpd-0.1 and lpd-0.3 with exact robust errors (Salman et al. 2019), trades is that of Zhang et
al. (2019), and cnn-a-adv is from the repository of alpha-beta-CROWN.
"""

import csv

import subjects
import torch
from safetensors.torch import load_file
from torch import nn

NAMES = "mlp-256x2", "lpd-0.1", "lpd-0.3", "trades", "cnn-a-adv"
EXACT_ERRORS = {"lpd-0.1": (0.1, 0.1445), "lpd-0.3": (0.3, 0.5985)}  # the Linf budget, and the error there
# Test images on which a MILP solver fooled cnn-a-adv within Linf 0.3, and gradient attacks did not (Zhang et
# al. 2022).
HARD_INPUTS = [273, 1729, 2113, 2318, 2745, 2769, 3343, 3468, 4311, 4547]
HARD_INPUTS += [4868, 7071, 7799, 8049, 8258, 8374, 8578, 8702, 9697, 9711]


def network(name):
    if name == "trades":
        layers = [*_conv_block(1, 32), *_conv_block(32, 64), *_perceptron(1024, 200, 200)]
    elif name == "cnn-a-adv":
        layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
        layers += _perceptron(1568, 100)
    else:
        layers = _perceptron(784, 256, 256) if name == "mlp-256x2" else _perceptron(784, 100, 100)
    model = nn.Sequential(*layers)
    model.load_state_dict(load_file(subjects.FOLDER / f"{name}.safetensors"))
    return model.eval().requires_grad_(False)


def on_test_images(name, rows):
    """Return the network, with some test images and their labels."""
    data = subjects.load_data("mnist")
    return network(name), data.x_test[rows], data.y_test[rows]


def brackets():
    """Return the test rows of mlp-256x2's brackets, and for each an Linf radius that is proven broken."""
    with (subjects.FOLDER / "mlp-256x2.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [int(row["index"]) for row in rows], torch.tensor([float(row["broken"]) for row in rows])


def _conv_block(inputs, width):
    return nn.Conv2d(inputs, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU(), nn.MaxPool2d(2)


def _perceptron(inputs, *widths):
    layers = [nn.Flatten()]
    for width in widths:
        layers += [nn.Linear(inputs, width), nn.ReLU()]
        inputs = width
    return [*layers, nn.Linear(inputs, 10)]
