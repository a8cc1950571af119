import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from simulated_device import simulated
from torch.nn import functional

import advgeom as ag
from advgeom.sparse import cpu_dispatch, equilibrium


def lasso_by_its_dual(w, x, threshold):
    """The residual is the nearest point to x with W r <= threshold: least distance programming, by NNLS."""
    system = np.vstack([-w.T, w @ x - threshold])
    weights = nnls(system, np.eye(len(system))[-1], maxiter=10_000)[0]
    return weights / (1 - system[-1] @ weights)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("kernels", [True, False])
def test_agrees_with_an_independent_solver(signed, kernels, monkeypatch):
    if not kernels:
        monkeypatch.setattr(cpu_dispatch, "MAX_NEURONS", 0)
    lca = ag.LCA(30, 90, threshold=0.2, steps=None, signed=signed).double().requires_grad_(False)
    x, w = torch.randn(6, 30).double().requires_grad_(), lca.weight.numpy()
    both = np.vstack([w, -w if signed else 0 * w])
    halves = np.array([lasso_by_its_dual(both, row, 0.2) for row in x.detach().numpy()])
    end, slopes = lca.infer(x), torch.randn(6, 90).double()
    assert np.allclose(end.code.detach(), halves[:, :90] - halves[:, 90:], atol=1e-6)
    assert (end.gap < 1e-9 * end.energy).all()
    for code, slope, found in zip(end.code, slopes, torch.autograd.grad(end.code, x, slopes)[0], strict=True):
        assert torch.allclose(found, torch.linalg.pinv(lca.weight[code != 0]) @ slope[code != 0])


@given(
    seed=st.integers(0, 999),
    inputs=st.sampled_from([1, 2, 7, 63, 100]),
    neurons=st.sampled_from([1, 5, 64, 400]),
    threshold=st.sampled_from([0.01, 0.3, 1e6]),
    offset=st.sampled_from([0, 1, 300]),
    signed=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_closes_the_gap_on_awkward_dictionaries(seed, inputs, neurons, threshold, offset, signed, dtype):
    torch.manual_seed(seed)
    w = functional.normalize(torch.randn(neurons, inputs) + offset, dim=1)
    w = torch.cat([w, w[:9], 0 * w[:1], 2 * w[-3:]]).to(dtype)
    x = (torch.randn(4, inputs) * torch.tensor([[1], [0], [5], [0.1]])).to(dtype).requires_grad_()
    end = ag.LCA.from_weight(w, threshold=threshold, steps=None, signed=signed).infer(x)
    assert (end.gap <= (1e-9 if dtype == torch.float64 else 2e-3) * x.square().sum(1)).all()
    assert torch.autograd.grad(end.code.sum(), x)[0].isfinite().all()


def test_many_steps_arrive_there_and_the_gap_bounds_the_rest():
    lca, x = ag.LCA(10, 14, steps=None).double(), torch.randn(5, 10).double()
    rest = lca.infer(x)
    lca.steps = 10
    early = lca.infer(x)
    assert (early.gap >= early.energy - rest.energy).all()
    assert (early.energy > rest.energy).all()
    assert torch.allclose(lca.infer(x, start=rest.potentials).code, rest.code)
    lca.steps = 3000
    assert torch.allclose(lca(x), rest.code, atol=1e-8)


def test_the_convolutional_equilibrium_is_that_of_its_matrix():
    lca, x = ag.ConvLCA(1, 4, 3, stride=2, padding=1, steps=None), torch.randn(3, 1, 6, 6)
    matrix = functional.conv2d(torch.eye(36).view(-1, 1, 6, 6), lca.weight, None, 2, 1).flatten(1).T
    assert torch.allclose(lca(x).flatten(1), ag.LCA.from_weight(matrix, steps=None)(x), atol=1e-3)


def test_an_unfinished_solve_raises(monkeypatch):
    monkeypatch.setattr(equilibrium, "MAX_STEPS", 30)
    with pytest.raises(ag.AdvgeomError, match="not reached"):
        ag.ConvLCA(1, 8, 3, threshold=0.01, steps=None)(torch.randn(1, 1, 9, 9))


def test_the_equilibrium_is_reached_where_convolutions_default_to_tf32(monkeypatch):
    def in_tf32(convolve):
        def rounded(x, *others):
            if torch.backends.cudnn.conv.fp32_precision == "tf32":  # which has ten bits of mantissa
                x = (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)
            return convolve(x, *others)

        return rounded

    lca, x = ag.ConvLCA(1, 4, 3, stride=2, padding=1, steps=None), torch.randn(3, 1, 6, 6)
    expected = lca(x)
    monkeypatch.setattr(equilibrium, "MAX_STEPS", 1000)
    for name in ("conv2d", "conv_transpose2d"):
        monkeypatch.setattr(functional, name, in_tf32(getattr(functional, name)))
    with simulated("cuda"):
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"
        code = lca.to("cuda")(x.to("cuda")).cpu()
    torch.testing.assert_close(code, expected, atol=1e-4, rtol=0)
