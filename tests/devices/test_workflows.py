"""Every workflow under CUDA's and MPS's rules, on a linear model whose distances are known."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from prototypes import exact_distance, prototype_problem
from simulated_device import simulated
from torch import nn

import advgeom as ag
from advgeom.attacks.diagnostics import masking

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is in the simulated one's way")

SHAPE = (1, 4, 4)
METHODS = [
    *(ag.attacks.Minimal(norm, effort=0.1) for norm in (0, 1, 2, math.inf)),
    ag.attacks.PGD(0.3, steps=4, restarts=2),
    ag.attacks.APGD(1.0, steps=4, norm=2),
    ag.attacks.Square(0.4, steps=8),
    ag.attacks.Square(1.5, steps=8, norm=2),
    ag.attacks.CarliniWagner(steps=4, searches=2),
    ag.attacks.ElasticNet(steps=4, searches=2),
    ag.attacks.GreedyPixel(steps=4, values=2),
    ag.attacks.SignDescent(step_size=0.1, steps=4),
]


@dataclass
class Setup:
    """What a user passes, beside the same problem on the CPU."""

    kind: str
    model: Any
    train: tuple[torch.Tensor, torch.Tensor]
    x: torch.Tensor
    y: torch.Tensor
    on_cpu: nn.Module

    @property
    def data(self):
        return (*self.train, self.x, self.y)

    def exact_l2(self):
        return exact_distance(self.on_cpu, self.x.cpu(), self.y.cpu(), 2)

    def for_workflow(self, folder):
        """Return the model and options for a workflow, which moves a module to the device itself.

        Reports are slow to draw, so one is written only where device tensors could reach it.
        """
        if not isinstance(self.model, nn.Module):
            return self.model, {}
        options = {"device": "auto" if self.kind == "cuda" else self.kind}
        return self.on_cpu, options if self.x.is_cpu else options | {"out": folder}


# Each rule set and each form once. Data on the device is the hardest form, and MPS has the strictest rules.
@pytest.fixture(params=["cuda", "mps with data", "cuda in a lambda"])
def setup(request):
    kind, _, form = request.param.partition(" ")
    on_cpu, data = prototype_problem(SHAPE, per_class=8)
    with simulated(kind) as device:
        module = copy.deepcopy(on_cpu).to(kind)
        model = (lambda x: module(x)) if form == "in a lambda" else module
        x, y = (tensor.to(kind if form == "with data" else "cpu") for tensor in (data.x_train, data.y_train))
        setup = Setup(kind, model, (x, y), x[::4] + 0.01, y[::4], on_cpu)
        before = device.operations
        yield setup
        assert device.operations > before and on_cpu.head.weight.is_cpu


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    """Every operation is slow on a simulated device, and the check's later steps show no new one."""
    monkeypatch.setattr(masking, "UNBOUNDED_STEPS", 10)


def test_attacks(setup):
    for method in METHODS:
        adv = ag.attack(setup.model, setup.x, setup.y, method)
        fooled = setup.on_cpu(adv.examples.cpu()).argmax(1) != setup.y.cpu()
        assert adv.success.any() and torch.equal(adv.success.cpu(), fooled), method


def test_an_attack_with_every_option(setup, tmp_path):
    x = (255 * setup.x).round() / 255
    options = {"target": (setup.y + 1) % 3, "confidence": 0.6, "levels": 256}
    bounds = torch.zeros_like(x[0]), torch.ones_like(x[0])
    adv = ag.attack(setup.model, x, setup.y, METHODS[2], bounds=bounds, **options)
    assert torch.equal(setup.on_cpu(adv.examples.cpu()).argmax(1), options["target"].cpu())
    assert adv.plot().axes
    adv.save(tmp_path / "adv.safetensors")
    assert torch.equal(ag.load(tmp_path / "adv.safetensors").examples, adv.examples.cpu())


def test_check(setup):
    assert ag.check(setup.model, setup.x, setup.y, samples=3, effort=0.1).reliable


def test_calibrate(setup):
    labels = setup.y.clone()
    labels[0] = 1
    expected = ag.calibrate(setup.on_cpu, setup.x.cpu(), labels.cpu()).temperature
    assert ag.calibrate(setup.model, setup.x, labels).temperature == pytest.approx(expected, rel=1e-3)


def test_rubbish(setup):
    found = ag.rubbish(setup.model, setup.x, n=3, steps=30)
    assert (setup.on_cpu(found.examples.cpu()).softmax(1).amax(1) >= 0.95).all()


def test_trace(setup):
    def distances(model, x, y, reference):
        adv = ag.attack(setup.on_cpu, x, y, ag.attacks.PGD(0.3, steps=2, keep="strongest"))
        path = ag.trace(model, adv, reference=reference, layers=["input", "output"], k=3, controls=3)
        return path.distance_hull.cpu()

    expected = distances(setup.on_cpu, setup.x.cpu(), setup.y.cpu(), tuple(t.cpu() for t in setup.train))
    torch.testing.assert_close(
        distances(setup.model, setup.x, setup.y, setup.train), expected, equal_nan=True
    )


def test_curvature(setup):
    response, units = setup.model, torch.arange(3, device=setup.x.device)
    preferred = ag.response.preferred_stimuli(response, units, setup.x, steps=5)
    weights = setup.on_cpu.head.weight
    assert torch.cosine_similarity(preferred.cpu().flatten(1), weights).min() > 0.99
    adv = ag.attack(setup.model, setup.x, setup.y, METHODS[2])
    boundary = ag.response.boundary_curvature(setup.model, adv)
    torch.testing.assert_close(boundary.distance.cpu().float(), setup.exact_l2(), rtol=0.01, atol=0)
    principal = ag.response.principal_curvatures(response, units, preferred)
    assert not principal.curvatures.cpu().nan_to_num(0).any()


def test_audit(setup, tmp_path, short_side_stages):
    model, options = setup.for_workflow(tmp_path)
    quick = {"attacks": "l2", "effort": 0.1, "rubbish": 2, "k": 3}
    result = ag.audit(model, setup.data, **quick, **options)
    distances = result.distance("l2").sort().values.float()
    torch.testing.assert_close(distances, setup.exact_l2().sort().values, rtol=0.01, atol=0)
    assert (tmp_path / "report.html").is_file() == ("out" in options)


# A lambda is left to the audit, whose evaluation this shares.
@pytest.mark.parametrize("setup", ["cuda", "mps with data"], indirect=True)
def test_compare(setup, tmp_path, short_side_stages, blank_panels):
    model, options = setup.for_workflow(tmp_path)
    result = ag.compare({"one": model, "same": model}, setup.data, effort=0.1, k=3, **options)
    assert result.rows() and (tmp_path / "report.html").is_file() == ("out" in options)


def test_neurons(setup, tmp_path, blank_panels):
    model, options = setup.for_workflow(tmp_path)
    result = ag.neurons(model, setup.data, neurons=2, planes=2, **options)
    assert len(result.rows()) == 2


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize(
    ("network", "options"),
    [
        ("fc", {"epochs": 2, "flip": True, "budget": 0.01, "steps": 1}),
        ("lca2", {"epochs": 2, "neurons": 8, "batches": 2, "lca_steps": 5}),
    ],
)
def test_train(kind, network, options, tmp_path):
    _, data = prototype_problem(SHAPE, per_class=8)
    with simulated(kind) as device:
        arrays = tuple(tensor.to(kind) for tensor in (data.x_train, data.y_train, data.x_test, data.y_test))
        trained = ag.train(network, arrays, out=tmp_path / "net.safetensors", device=kind, **options)
        saved = ag.networks.load(tmp_path / "net.safetensors")
        torch.testing.assert_close(saved.state_dict(), trained.cpu().state_dict())
        assert device.operations > 100


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("steps", [5, None])
@pytest.mark.parametrize("convolutional", [False, True])
def test_sparse_coding_layers(kind, steps, convolutional):
    def code_and_gradients(layer, x):
        code = layer(x.requires_grad_())
        return [one.cpu() for one in (code, *torch.autograd.grad(code.square().sum(), [x, layer.weight]))]

    layer = ag.ConvLCA(1, 2, 3, steps=steps) if convolutional else ag.LCA(16, 6, steps=steps)
    x = torch.randn(2, *SHAPE)
    x = x if convolutional else x.flatten(1)
    expected = code_and_gradients(layer, x.clone())
    with simulated(kind):
        found = code_and_gradients(layer.to(kind), x.to(kind))
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)
