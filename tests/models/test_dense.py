import copy

import pytest
import torch
from torch import nn

from advgeom.attacks.smoothing import SmoothedBackward, Smoothing
from advgeom.core import matmul
from advgeom.models.dense import join_dense_layers


@pytest.fixture
def pair(monkeypatch):
    """A network with two stacks of dense layers, and its copy in which they are joined."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matmul, "AVAILABLE", True)
    monkeypatch.setattr(matmul, "WORK", 1)
    relu = nn.ReLU()
    first = nn.Linear(6, 9), relu, nn.Linear(9, 8, bias=False), relu, nn.Linear(8, 7)
    second = nn.Linear(7, 9), nn.ReLU(inplace=True), nn.Linear(9, 4), nn.ReLU(inplace=True)
    model = nn.Sequential(relu, *first, nn.Tanh(), *second).requires_grad_(False)
    joined = copy.deepcopy(model)
    join_dense_layers(joined)
    return joined, model


def test_joined_layers_have_the_same_values_and_two_derivatives(pair):
    x = torch.randn(20, 6).requires_grad_()
    results = []
    for model in pair:
        value = model(x)
        [plain] = torch.autograd.grad(value.square().sum(), x, retain_graph=True)
        [slope] = torch.autograd.grad(value.square().sum(), x, create_graph=True)
        results.append((value, plain, slope, torch.autograd.grad(slope.sum(), x)[0]))
    assert "AtOnce" in results[0][0].grad_fn.next_functions[0][0].name()
    assert all(result.any() for result in results[1])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


def test_smoothing_and_transforms_still_see_each_layer(pair):
    x = torch.randn(20, 6).requires_grad_()
    results = []
    for model in pair:
        with SmoothedBackward(Smoothing(0.5), torch.arange(20)) as smoothed:
            value = model(x)
        results.append((torch.autograd.grad(value.sum(), x)[0], torch.func.jacrev(model)(x[:2])))
        assert smoothed.layers == 5
    torch.testing.assert_close(*results)
