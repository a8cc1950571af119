import gc
import weakref

import pytest
import torch
from torch import nn

from advgeom.attacks.search import SearchModel
from advgeom.core import matmul
from advgeom.models.classifier import open_classifier
from advgeom.models.layers import capture, list_layers
from advgeom.models.optimised_copy import optimised_copy


class Net(nn.Module):
    """A convolution and a batch norm, wired by `join`, and flattened as much user code does it."""

    def __init__(self, join, channels, **options):
        super().__init__()
        self.conv, self.norm, self.join = nn.Conv2d(channels, 6, **options), nn.BatchNorm2d(6), join
        self.head = nn.LazyLinear(3)

    def forward(self, x):
        return self.head(self.join(self.norm, self.conv(x)).view(len(x), -1))


@pytest.mark.parametrize(
    "join",
    [
        lambda norm, h: norm(h).relu(),
        lambda norm, h: norm(h) + h,
        lambda norm, h: norm(h.relu_()),
        lambda norm, h: norm(norm(h)),
    ],
)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 8, 12), {"kernel_size": (3, 5), "padding": (1, 0)}),
        ((1, 7, 8), {"kernel_size": 3}),
        ((3, 8, 8), {"kernel_size": 3, "stride": 2, "bias": False}),
    ],
)
def test_the_copy_has_the_same_logits_and_gradients(join, shape, options):
    model, x = Net(join, shape[0], **options), torch.rand(9, *shape)
    model(x)
    with open_classifier(model, x) as original:
        fast = optimised_copy(original)
        assert fast is not original
        results = [SearchModel(net).gradient(x, lambda z: z[:, 0]) for net in (fast, original)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("side", [8, 9])
def test_a_copy_for_layers_keeps_each_of_them_and_is_built_once(side):
    model = nn.Sequential(
        nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.MaxPool2d(2), Net(lambda n, h: n(h), 3, kernel_size=3)
    )
    model(x := torch.rand(9, 3, side, side))
    with open_classifier(model, x) as original:
        layers = list_layers(model, x)
        fast = optimised_copy(original, layers)
        assert (
            model
            is not fast.model
            is optimised_copy(original, layers).model
            is not optimised_copy(original).model
        )
        torch.testing.assert_close(capture(fast.model, x, layers), capture(model, x, layers))


class Force(nn.Module):
    """Takes a gradient in its own pass."""

    def __init__(self, energy):
        super().__init__()
        self.energy = energy

    def forward(self, x):
        with torch.enable_grad():
            x = x if x.requires_grad else x.requires_grad_()
            return torch.autograd.grad(self.energy(x).tanh().sum(), x, create_graph=True)[0]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("wrap", [lambda model: model, Force], ids=["plain", "twice differentiated"])
@pytest.mark.parametrize("shape", [(100,), (3, 100)])
def test_wide_linear_layers_have_the_same_logits_and_gradients(wrap, shape, monkeypatch):
    monkeypatch.setattr(matmul, "AVAILABLE", True)
    monkeypatch.setattr(matmul, "WORK", 0)
    layers = nn.Sequential(nn.Linear(100, 90), nn.ReLU(inplace=True), nn.Linear(90, 100, bias=False))
    model, x = nn.Sequential(wrap(layers), nn.Flatten()), torch.rand(9, *shape)
    with open_classifier(model, x) as original, torch.profiler.profile() as run:
        results = [
            SearchModel(net).gradient(x, lambda z: z[:, 0]) for net in (optimised_copy(original), original)
        ]
    assert any("_linear_pointwise" in event.name for event in run.events())
    torch.testing.assert_close(*results)


def test_a_copy_is_freed_without_the_collector():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 300))
    gc.disable()
    try:
        with open_classifier(model, torch.rand(4, 3, 8, 8)) as net:
            parts = [weakref.ref(part) for part in optimised_copy(net).model.modules()]
        del net
        assert not any(part() for part in parts)
    finally:
        gc.enable()
