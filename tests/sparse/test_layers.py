"""The layers as citizens of PyTorch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import advgeom as ag

KINDS = {
    "steps": lambda: ag.LCA(16, 64, steps=10),
    "equilibrium": lambda: ag.LCA(16, 24, steps=None),
    "convolution": lambda: ag.ConvLCA(1, 3, 2, steps=10),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


@pytest.fixture
def x():
    return torch.randn(5, 1, 4, 4)


def gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x)[0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda lca: lca.weight.data.mul_(0.5),
        lambda lca: lca.weight.detach().numpy().__setitem__(-1, 0.4),
        lambda lca: setattr(lca.weight, "data", lca.weight.data.flip(0)),
        lambda lca: lca.load_state_dict({"weight": 5 * lca.weight}),
        lambda lca: torch.optim.SGD(lca.parameters(), 0.01).step(),
        lambda lca: setattr(lca, "threshold", 0.5),
    ],
)
def test_nothing_goes_stale(make, edit, x):
    lca, fresh = make(), make()
    before = lca(x)
    before.sum().backward()
    edit(lca)
    fresh.load_state_dict(lca.state_dict())
    fresh.threshold = lca.threshold
    assert torch.equal(lca(x), fresh(x))
    assert not torch.equal(lca(x), before)


def test_copies_and_conversions(make, x):
    lca = make()
    size, code = len(pickle.dumps(lca)), lca(x)
    assert len(pickle.dumps(lca)) == size
    assert list(lca.state_dict()) == ["weight"]
    assert not list(lca.children())
    for clone in (copy.deepcopy(lca), pickle.loads(pickle.dumps(lca))):
        assert torch.equal(clone(x), code)
    for dtype, tolerance in ((torch.float64, 1e-5), (torch.float16, 0.02), (torch.bfloat16, 0.1)):
        converted = copy.deepcopy(lca).to(dtype)
        assert converted(x.to(dtype)).dtype == gradient(converted, x.to(dtype)).dtype == dtype
        assert torch.allclose(converted(x.to(dtype)).float(), code, atol=tolerance)
    with torch.autocast("cpu"):
        assert torch.equal(copy.deepcopy(lca)(x), code)


def test_transforms(make, x):
    lca = make()
    expected = gradient(lca, x)
    assert torch.allclose(torch.func.grad(lambda x: lca(x).square().sum())(x), expected, atol=1e-4)
    lca(x).sum().backward()
    by_weight = torch.func.grad(lambda w: torch.func.functional_call(lca, {"weight": w}, x).sum())(lca.weight)
    assert torch.allclose(by_weight, lca.weight.grad, atol=1e-4)
    assert torch.allclose(gradient(torch.compile(nn.Sequential(lca), backend="aot_eager"), x), expected)
    assert torch.allclose(torch.func.vmap(lca)(x[:, None])[:, 0], lca(x), atol=1e-5)
    with pytest.raises(RuntimeError):
        torch.compile(lambda x: lca(x), backend="eager", fullgraph=True)(x)
    with pytest.raises(RuntimeError):
        torch.export.export(lca, (x,))
    direction = torch.randn_like(x)
    if lca.steps is None:
        with pytest.raises(NotImplementedError):
            torch.func.jvp(lca, (x,), (direction,))
    else:
        slope = torch.func.jvp(lambda x: lca(x).square().sum(), (x,), (direction,))[1]
        assert torch.allclose(slope, (expected * direction).sum(), atol=1e-3)


def test_a_first_call_under_inference_mode_spoils_nothing(make, x):
    lca = make()
    expected = gradient(copy.deepcopy(lca), x)
    with torch.inference_mode():
        lca(x)
    assert torch.equal(gradient(lca, x), expected)
    lca.requires_grad_(False)
    slopes = torch.autograd.grad(lca(x.requires_grad_()).square().sum(), x, create_graph=True)[0]
    assert torch.autograd.grad(slopes.square().sum(), x)[0].any()


def test_rows_are_independent_and_untouched(make):
    lca, x = make().double(), torch.randn(7, 1, 4, 4).double().mT
    x[2] *= 50
    before, state, threads = x.clone(), torch.get_rng_state(), torch.get_num_threads()
    for function in (lca, lambda x: gradient(lca, x)):
        whole = function(x)
        assert function(x[:0]).shape == (0, *whole.shape[1:])
        for size in (1, 3):
            assert torch.allclose(torch.cat([function(part) for part in x.split(size)]), whole)
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
    assert lca.weight.grad is None


def test_threads_share_the_rows(make, x, monkeypatch):
    lca = make()
    expected = lca(x), gradient(lca, x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert all(map(torch.equal, (lca(x), gradient(lca, x)), expected))


@pytest.mark.parametrize("kind", ["steps", "convolution"])
def test_trains_inside_a_network(kind, x):
    network = nn.Sequential(parametrizations.weight_norm(KINDS[kind]()), nn.ReLU(inplace=True))
    optimiser, losses = torch.optim.Adam(network.parameters(), 0.03), []
    for _ in range(20):
        optimiser.zero_grad()
        losses.append((network(x) - 0.1).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2


def test_from_weight_copies_and_does_not_normalise():
    weight, state = 3 * torch.eye(4), torch.get_rng_state()
    lca = ag.LCA.from_weight(weight.numpy(), threshold=0.9, steps=None)
    weight.zero_()
    assert torch.allclose(lca(torch.ones(4)), torch.full((4,), (3 - 0.9) / 9))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.LCA(4, 0), "neurons is 0"),
        (lambda: ag.LCA(4, 4, threshold=-1), "threshold is -1"),
        (lambda: ag.LCA(4, 4, threshold=0, steps=None), "above 0"),
        (lambda: ag.LCA(4, 4, steps=2.5), "steps is 2.5"),
        (lambda: ag.LCA(4, 4, step_size=0), "step_size is 0"),
        (lambda: ag.LCA(4, 4, hard=True, steps=None), "many equilibria"),
        (lambda: ag.LCA(4, 4, steps=None).infer(torch.ones(1, 4), record=True), "no time course"),
        (lambda: ag.LCA(4, 4)(torch.ones(2, 5)), r"takes \(n, 4\)"),
        (lambda: ag.LCA(4, 4)(torch.ones(2, 4, dtype=torch.uint8)), "floating-point"),
        (lambda: ag.LCA(4, 4)(torch.full((2, 4), torch.nan)), "NaN"),
        (lambda: ag.LCA(4, 4)(torch.ones(2, 4, device="meta")), "Move one"),
        (lambda: ag.LCA(4, 40, signed=True)(torch.full((2, 4), 1e30)), "overflow"),
        (
            lambda: ag.LCA(4, 4).apply(lambda m: m.weight.data.fill_(torch.nan))(torch.ones(1, 4)),
            "weights have",
        ),
        (lambda: ag.LCA.from_weight(torch.ones(2, 2, 2)), "neurons, inputs"),
        (lambda: ag.ConvLCA(1, 4, 3, stride=0), "stride is 0"),
        (lambda: ag.ConvLCA(1, 4, 3)(torch.ones(1, 1, 2, 9)), "at least 3x3"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ag.AdvgeomError, match=message):
        call()
