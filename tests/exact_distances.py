"""A small, adversarially trained ReLU network, and its exact distances from a MILP.

Running this file trains the network and solves for the distances again, which takes a few minutes.
"""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

import advgeom as ag

FILE = Path(__file__).with_name("stored") / "exact-distances.safetensors"
FEATURES, HIDDEN, CLASSES, INPUTS = 49, 14, 4, 24
NORMS = {"linf": math.inf, "l1": 1}


def network():
    layers = nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(HIDDEN, CLASSES))


def stored():
    """Return the network, the inputs, their labels, and the exact distances by norm."""
    tensors = load_file(FILE)
    x, y = tensors.pop("x"), tensors.pop("y")
    distances = {norm: tensors.pop(name) for name, norm in NORMS.items()}
    model = network()
    model.load_state_dict(tensors)
    return model.eval(), x, y, distances


def exact_distance(model, x, label, norm, at_most):
    """Return the least distance to any wrong class inside the unit box, given that it is below `at_most`."""
    layers = [[p.detach().double().numpy() for p in part.parameters()] for part in model[::2]]
    for other in set(range(CLASSES)) - {label}:
        at_most = min(at_most, _distance_to(layers, x.double().numpy(), label, other, norm, at_most))
    return at_most


def _distance_to(layers, x, label, other, norm, at_most):
    """Solve the big-M formulation of Tjeng, Xiao and Tedrake (2019). Variables are unit rows."""
    blocks = np.cumsum([0, FEATURES, FEATURES if norm == 1 else 1, *[HIDDEN] * 4])
    point, size, *units = (np.eye(blocks[-1])[a:b] for a, b in pairwise(blocks))
    rules = [LinearConstraint(point - size, ub=x), LinearConstraint(point + size, lb=x)]
    rules.append(LinearConstraint(size.sum(0), ub=at_most))
    below, least, most = point, (x - at_most).clip(0, 1), (x + at_most).clip(0, 1)
    for (weight, bias), active, value in zip(layers[:-1], units[:2], units[2:], strict=True):
        centre, radius = weight @ (least + most) / 2 + bias, abs(weight) @ (most - least) / 2
        low, high = centre - radius, centre + radius
        if norm == 1 and below is point:
            centre, radius = weight @ x + bias, at_most * abs(weight).max(1)
            low, high = np.maximum(low, centre - radius), np.minimum(high, centre + radius)
        excess = value - weight @ below
        rules.append(LinearConstraint(excess, lb=bias))
        rules.append(LinearConstraint(excess - low[:, None] * active, ub=bias - low))
        rules.append(LinearConstraint(value - high[:, None] * active, ub=0))
        below, least, most = value, low.clip(min=0), high.clip(min=0)
    weight, bias = layers[-1]
    rules.append(LinearConstraint((weight[other] - weight[label]) @ below, lb=bias[label] - bias[other]))
    binary = units[0].sum(0) + units[1].sum(0)
    upper = np.where(binary + point.sum(0) > 0, 1, np.inf)
    solution = milp(size.sum(0), constraints=rules, integrality=binary, bounds=Bounds(0, upper))
    return solution.fun if solution.success else math.inf


def _train():
    data = ag.data.load("digits")
    chosen = data.y_train < CLASSES
    x, y = nn.functional.avg_pool2d(data.x_train[chosen], 4).flatten(1), data.y_train[chosen]
    torch.manual_seed(0)
    model = network()
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(800):
        rows = torch.randint(len(x), (128,))
        worst = ag.attacks.worst_case(
            model, x[rows], y[rows], ag.attacks.PGD(min(0.08, step / 4000), steps=4)
        )
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(worst), y[rows]).backward()
        optimiser.step()
    right = (model(x).argmax(1) == y).nonzero()[:, 0]
    rows = right[torch.randperm(len(right))[:INPUTS]]
    return model, x[rows], y[rows]


if __name__ == "__main__":
    model, x, y = _train()
    tensors = {"x": x, "y": y, **model.state_dict()}
    for name, norm in NORMS.items():
        limits = 1.02 * ag.attack(model, x, y, ag.attacks.Minimal(norm)).distance
        rows = zip(x, y.tolist(), limits.tolist(), strict=True)
        tensors[name] = torch.tensor([exact_distance(model, *row[:2], norm, row[2]) for row in rows])
    save_file(tensors, FILE)
