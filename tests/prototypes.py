"""A small classifier with known distances, and data that it classifies."""

from collections import OrderedDict

import torch
from torch import nn

from advgeom.data import Data


def prototype_problem(shape=(6,), classes=3, per_class=60, names=None, layer="hidden"):
    """A linear nearest-centre model and its data. Every tenth test label is wrong; the test set is sorted."""
    generator = torch.Generator().manual_seed(0)
    centres = 0.3 + 0.4 * torch.rand(classes, torch.Size(shape).numel(), generator=generator)
    head = nn.Linear(centres.shape[1], classes).requires_grad_(False)
    head.weight.copy_(200 * centres)
    head.bias.copy_(-100 * centres.square().sum(1))
    model = nn.Sequential(OrderedDict([("flat", nn.Flatten()), (layer, nn.ReLU()), ("head", head)]))
    y = torch.arange(classes).repeat_interleave(per_class)
    x_train, x_test = centres[y] + 0.02 * torch.randn(2, *centres[y].shape, generator=generator)
    y_test = torch.where(torch.arange(len(y)) % 10 == 0, (y + 1) % classes, y)
    return model, Data.from_arrays(
        x_train.view(-1, *shape), y, x_test.view(-1, *shape), y_test, classes=names
    )


def exact_distance(model, x, y, dual):
    """To the nearest decision plane, in the norm whose dual is given."""
    logits, weight = model(x), model.head.weight
    gaps = (logits.gather(1, y[:, None]) - logits) / (weight[y][:, None] - weight).norm(dual, dim=2)
    return gaps.nan_to_num(torch.inf).amin(1)
