"""A small table with every kind of column, and the true distances of a model on it by brute force."""

import itertools
import math
from functools import cache

import torch

import advgeom as ag

# Three continuous columns, two whole numbers, a one-hot group of three, and two dummies of which a row may
# have none.
LOWER = torch.tensor([-3, 0, 100, 0, 18, 0, 0, 0, 0, 0.0])
UPPER = torch.tensor([3, 0.01, 900, 5, 40, 1, 1, 1, 1, 1.0])
SCALE = torch.tensor([1, 0.004, 200, 2, 7, 3, 2, 4, 2.5, 3.0])
RULES = {"scale": SCALE, "integer": [3, 4], "one_hot": [[5, 6, 7]], "at_most_one": [[8, 9]]}
CONTINUOUS = 3


def draw_rows(n, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    x = LOWER.lerp(UPPER, torch.rand(n, 10, generator=generator))
    x[:, 3:5] = x[:, 3:5].round()
    x[:, 5:8] = torch.eye(3)[torch.randint(3, (n,), generator=generator)]
    x[:, 8:] = torch.eye(3)[torch.randint(3, (n,), generator=generator), 1:]
    return x.to(dtype)


def linear_model(seed, classes=2, dtype=torch.float64):
    """Weights are drawn per unit, so that discrete and continuous columns compete."""
    generator = torch.Generator().manual_seed(seed)
    model = torch.nn.Linear(10, classes).to(dtype).requires_grad_(False)
    model.weight.copy_(torch.randn(classes, 10, generator=generator) / SCALE)
    model.bias.copy_(-model.weight @ ((LOWER + UPPER) / 2).to(dtype))
    return model


@cache
def discrete_values():
    numbers = itertools.product(range(6), range(18, 41), torch.eye(3).tolist(), torch.eye(3)[:, 1:].tolist())
    return torch.tensor([[a, b, *group, *dummies] for a, b, group, dummies in numbers], dtype=torch.float64)


def brute_force(model, row, label, norm, low=LOWER, high=UPPER):
    """Try every discrete part between the limits, and complete each with the least continuous one."""
    row, low, high, scale = (one.double() for one in (row, low, high, SCALE))
    points = torch.cat([row[:CONTINUOUS].expand(len(discrete_values()), -1), discrete_values()], 1)
    points = points[((points >= low) & (points <= high)).all(1)]
    weight, bias = model.weight.double(), model.bias.double()
    best = math.inf
    for other in set(range(len(weight))) - {label}:
        slope = weight[other] - weight[label]
        needed = -(points @ slope + bias[other] - bias[label])
        room = ((high.where(slope > 0, low) - row) / scale).abs()[:CONTINUOUS]
        moves = _least_moves((slope * scale).abs()[:CONTINUOUS], room, needed, norm)
        whole = torch.cat([moves, ((points - row) / scale)[:, CONTINUOUS:]], 1)
        sizes = torch.linalg.vector_norm(whole, norm, dim=1)
        best = min(
            best, float(sizes.where(needed < (slope * scale).abs()[:CONTINUOUS] @ room, math.inf).min())
        )
    return best


def _least_moves(slope, room, needed, norm):
    if norm <= 1:
        order = (slope * room if norm == 0 else slope).argsort(descending=True)
        earlier = (slope * room)[order].cumsum(0) - (slope * room)[order]
        return ((needed[:, None] - earlier) / slope[order]).clamp_min(0).minimum(room[order])
    speed = slope if norm == 2 else torch.ones_like(slope)
    near, far = torch.zeros_like(needed), torch.full_like(needed, 1e4)
    for _ in range(50):
        middle = (near + far) / 2
        enough = (middle[:, None] * speed).minimum(room) @ slope >= needed
        near, far = near.where(enough, middle), middle.where(enough, far)
    return (near[:, None] * speed).minimum(room)


def attack(model, x, method, **rules):
    constraints = ag.Constraints(**RULES, **rules)
    return ag.attack(model, x, model(x).argmax(1), method, bounds=(LOWER, UPPER), constraints=constraints)


def is_valid(examples):
    within = ((examples >= LOWER) & (examples <= UPPER)).all()
    whole = (examples[:, CONTINUOUS:] == examples[:, CONTINUOUS:].round()).all()
    return bool(
        within and whole and (examples[:, 5:8].sum(1) == 1).all() and (examples[:, 8:].sum(1) <= 1).all()
    )
