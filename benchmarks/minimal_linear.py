"""`Minimal` on a linear MNIST classifier, against each input's exact optimum (the nearest of nine planes)."""

import math

import torch
from torch import nn

import advgeom as ag


def exact(normal, gap, x, norm):
    """The least norm of a change in [0, 1] that gains `gap` along `normal`, for each row's plane."""
    room, slope = torch.where(normal > 0, 1 - x, x), normal.abs()
    if norm == 0:
        return ((slope * room).sort(descending=True).values.cumsum(1) < gap[:, None]).sum(1) + 1.0
    if norm == 1:  # fill the steepest features first
        slope, order = slope.sort(descending=True)
        gains = slope * room.gather(1, order)
        return ((gap[:, None] - gains.cumsum(1) + gains).clamp(min=0).minimum(gains) / slope).nansum(1)
    direction, low, high = slope if norm == 2 else slope.sign(), 0 * gap, 0 * gap + 1e6
    for _ in range(80):
        change = ((middle := (low + high) / 2)[:, None] * direction).minimum(room)
        enough = (slope * change).sum(1) >= gap
        low, high = low.where(enough, middle), middle.where(enough, high)
    return change.norm(p=norm, dim=1)


torch.manual_seed(0)
data, model = ag.data.load("mnist"), nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
optimiser = torch.optim.Adam(model.parameters(), 0.003)
for x, y in zip(data.x_train.split(100), data.y_train.split(100), strict=True):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimiser.step()
model.requires_grad_(False)
x = data.x_test[:500]
y, weight = model(x).argmax(1), model[1].weight.double()
logits, rivals = x.flatten(1).double() @ weight.T + model[1].bias, (y[:, None] + torch.arange(1, 10)) % 10
normals = (weight[rivals] - weight[y, None]).flatten(0, 1)
gaps = (logits.gather(1, y[:, None]) - logits.gather(1, rivals)).flatten()
for norm in (0, 1, 2, math.inf):
    best = exact(normals, gaps, x.flatten(1).double().repeat_interleave(9, 0), norm).view(-1, 9).amin(1)
    excess = ag.attack(model, x, y, ag.attacks.Minimal(norm)).distance / best - 1
    within = int((excess <= 0.001).sum())
    print(f"L{norm}: excess from {excess.min():.4%} to {excess.max():.4%}; {within} within 0.1%")
