import functools
import gc
import random
import weakref
from collections.abc import Reversible

import pytest
import torch
from torch import nn

from advgeom.attacks.search import SearchModel
from advgeom.core import matmul
from advgeom.models import convolution
from advgeom.models.classifier import open_classifier
from advgeom.models.convolution import FixedConvolution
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


class Wired(nn.Module):
    """A convolution, a batch norm and a head, which `wire` joins."""

    def __init__(self, wire):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Linear(2, 3)
        for values in (self.norm.running_mean, self.norm.running_var, self.norm.weight, self.norm.bias):
            nn.init.uniform_(values, 0.5, 2)
        self.wire = wire

    def forward(self, x):
        return self.head(self.wire(self, x).mean((2, 3)))


def written_under_another_name(net, x):
    h = same = net.norm(net.conv(x))
    h += (x - 2).relu()  # nothing on the sample
    return same


def without_gradient(net, x):
    with torch.no_grad():
        gate = (x - 2).relu()
    return net.norm(net.conv(x)) + gate


def remembering(net, x):
    net.last = net.norm(net.conv(x))
    return net.last


@pytest.mark.parametrize(
    ("wire", "folded"),
    [
        (lambda net, x: net.norm(net.conv(x)).relu() + x, True),
        (written_under_another_name, True),
        (lambda net, x: net.norm(h := net.conv(x)) + (h - 5).relu(), False),
        (lambda net, x: net.norm(net.conv(x)) * (2 if x.max() > 2 else 1), False),
        (lambda net, x: net.norm(net.conv(x)) * (2 if random.random() > 2 else 1), False),
        (without_gradient, False),
        (remembering, False),
    ],
)
def test_a_batch_norm_is_folded_only_where_that_is_exact_beyond_the_sample(wire, folded):
    model, x = Wired(wire), torch.rand(4, 2, 3, 3)
    with open_classifier(model, x) as original:
        fast, calls = optimised_copy(original), []
        assert fast is not original
        fast.model.norm.register_forward_hook(lambda *_: calls.append(1))
        results = [SearchModel(net).gradient(30 * x, lambda z: z[:, 0]) for net in (fast, original)]
    torch.testing.assert_close(*results)
    assert folded != bool(calls)


@functools.singledispatch
def is_dispatched(value):
    return False


is_dispatched.register(torch.Tensor, lambda value: True)


@pytest.mark.parametrize(
    "is_real",
    [
        torch.is_tensor,
        is_dispatched,
        lambda h: isinstance(h, torch.Tensor),
        lambda h: isinstance(h, Reversible),
        lambda h: isinstance(h.shape[1], int),
        lambda h: isinstance(h.shape, tuple),
    ],
)
def test_a_branch_that_only_real_tensors_take_is_kept(is_real):
    def wire(net, x):
        h = net.norm(net.conv(x))
        return h.clamp(-50, 50) if is_real(h) else h

    x = torch.rand(4, 2, 3, 3)
    with open_classifier(Wired(wire), x) as original:
        torch.testing.assert_close(optimised_copy(original)(1000 * x), original(1000 * x))


@pytest.mark.parametrize(("names", "folded"), [("head", True), ("conv", False), ("norm", False)])
def test_a_copy_for_layers_folds_the_others(names, folded):
    model, x = Wired(lambda net, x: net.norm(net.conv(x))), torch.rand(4, 2, 3, 3)
    with open_classifier(model, x) as original:
        layers = list_layers(model, x, [names, "output"])
        fast, calls = optimised_copy(original, layers).model, []
        fast.norm.register_forward_hook(lambda *_: calls.append(1))
        torch.testing.assert_close(capture(fast, x, layers), capture(model, x, layers))
    assert folded != bool(calls)


@pytest.mark.parametrize("coarse", [False, True])
@pytest.mark.parametrize("sides", [(12, 16), (9, 11)])
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (1, {"kernel_size": 4, "stride": 2, "padding": 1}),
        (1, {"kernel_size": (3, 5), "stride": (1, 4)}),
        (2, {"kernel_size": 1, "stride": 2}),
        (3, {"kernel_size": 3, "padding": 1}),
        (3, {"kernel_size": 7, "stride": 2, "padding": 3}),
        (3, {"kernel_size": 2, "padding": 2}),
        (3, {"kernel_size": 3, "padding": "same"}),
        (8, {"kernel_size": 3, "stride": 2, "dilation": 2, "groups": 2}),
    ],
)
def test_a_fixed_convolution_has_torchs_gradient(channels, options, sides, coarse, monkeypatch):
    monkeypatch.setattr(convolution, "has_bfloat16", lambda device: True)
    conv = nn.Conv2d(channels, 32, **options).requires_grad_(False)
    x = torch.randn(2, channels, *sides, requires_grad=True)
    weights = torch.randn_like(conv(x))
    got, want = (
        torch.autograd.grad((layer(x) * weights).sum(), x)[0]
        for layer in (FixedConvolution(conv, coarse=coarse), conv)
    )
    assert (got - want).norm() < (0.01 if coarse else 1e-5) * want.norm()


def test_a_gradient_that_bfloat16_would_lose_is_computed_in_float32(monkeypatch):
    monkeypatch.setattr(convolution, "has_bfloat16", lambda device: True)
    first, second = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 2, 1, bias=False)
    with torch.no_grad():  # the logits are small differences between filters
        first.weight[8:] = first.weight[:8] + 0.001 * torch.randn(8, 1, 3, 3)
        second.weight[:, 8:] = -second.weight[:, :8]
    model, x = nn.Sequential(first, second, nn.Flatten()), torch.rand(4, 1, 3, 3)
    with open_classifier(model, x) as original:
        got, want = (
            SearchModel(net).gradient(x, lambda z: z[:, 0])[2] for net in (optimised_copy(original), original)
        )
    assert (got - want).norm() < 0.001 * want.norm()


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
        assert optimised_copy(original) is not original
        results = [
            SearchModel(net).gradient(x, lambda z: z[:, 0]) for net in (optimised_copy(original), original)
        ]
    assert any("_linear_pointwise" in event.name for event in run.events())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"batch_first": False}])
def test_attention_has_the_same_logits_and_gradients(options, masked):
    class Encoder(nn.TransformerEncoderLayer):
        def forward(self, x):
            mask = torch.ones(3, 3).triu(1).bool() if masked else None
            x = x if self.self_attn.batch_first else x.transpose(0, 1)
            return super().forward(x, mask).mean(int(self.self_attn.batch_first))

    model, x = Encoder(8, 2, 16, **{"batch_first": True} | options), torch.rand(5, 3, 8)
    with open_classifier(model, x) as original:
        fast = optimised_copy(original)
        assert (fast is not original) == model.self_attn.batch_first
        results = [SearchModel(net).gradient(x, lambda z: z[:, 0]) for net in (fast, original)]
    torch.testing.assert_close(*results)


def test_a_copy_is_freed_without_the_collector():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 300)
    model = nn.Sequential(*layers)
    gc.disable()
    try:
        with open_classifier(model, torch.rand(4, 3, 8, 8)) as net:
            parts = [weakref.ref(part) for part in optimised_copy(net).model.modules()]
        del net
        assert not any(part() for part in parts)
    finally:
        gc.enable()
