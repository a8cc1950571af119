"""Group sparse coding, against closed forms and an independent solver."""

import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.nn import functional

import advgeom as ag


@pytest.mark.parametrize("steps", [200, None])
def test_orthonormal_groups_shrink_by_their_length(steps):
    lca = ag.LCA.from_weight(torch.eye(4).double(), threshold=1, steps=steps, signed=True, group_size=2)
    code = lca(torch.tensor([[3, -4, 0.6, 0.7]]).double())
    torch.testing.assert_close(code, torch.tensor([[2.4, -3.2, 0, 0]], dtype=torch.float64))
    lca.signed = False
    assert lca(torch.tensor([[3, -4, 0.6, 0.7]]).double())[0].tolist() == pytest.approx([2, 0, 0, 0])


@pytest.mark.parametrize("signed", [False, True])
def test_the_steps_descend_to_the_group_lasso_solution(signed):
    w, x = functional.normalize(torch.randn(12, 6).double()), 2 * torch.randn(1, 6).double()
    options = {"threshold": 0.9, "signed": signed, "group_size": 3}
    end = ag.LCA.from_weight(w, steps=1500, **options).requires_grad_(False).infer(x, record=True)

    def energy(a):
        return (
            np.sum((x.numpy() - a @ w.numpy()) ** 2) / 2
            + 0.9 * np.sqrt((a.reshape(4, 3) ** 2).sum(1) + 1e-12).sum()
        )

    limits = None if signed else [(0, None)] * 12
    solved = minimize(
        energy, np.full(12, 0.1), method="SLSQP", bounds=limits, options={"ftol": 1e-12, "maxiter": 500}
    )
    assert end.energy_course.diff(dim=0).max() < 1e-12
    assert float(end.energy) == pytest.approx(solved.fun, abs=1e-4)
    assert float(end.gap) < 1e-6
    torch.testing.assert_close(ag.LCA.from_weight(w, steps=None, **options)(x), end.code, atol=1e-4, rtol=0)


@pytest.mark.parametrize("steps", [6, None])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("convolutional", [False, True])
def test_gradcheck(steps, signed, convolutional):
    options = {"threshold": 0.4, "steps": steps, "signed": signed, "group_size": 2}
    lca = ag.ConvLCA(2, 4, 2, stride=2, **options) if convolutional else ag.LCA(8, 4, **options)
    x = torch.randn((2, 2, 2, 4) if convolutional else (2, 8), dtype=torch.float64, requires_grad=True)

    def code(x, weight):
        return torch.func.functional_call(lca, {"weight": weight}, x)

    arguments = x, lca.double().weight.detach().requires_grad_()
    assert code(*arguments).any()
    assert torch.autograd.gradcheck(code, arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(code, arguments, fast_mode=True)


def test_learning_finds_the_planes_that_made_the_data():
    planes = torch.linalg.qr(torch.randn(8, 8))[0].view(4, 2, 8)
    x = (torch.randn(400, 1, 2) @ planes[torch.arange(400) % 4])[:, 0]
    lca = ag.learn_dictionary(x, 8, threshold=0.1, batches=60, batch_size=64, signed=True, group_size=2)
    overlaps = torch.einsum("aij,bkj->abik", planes, lca.weight.detach().view(4, 2, 8)).square().sum((2, 3))
    assert overlaps.amax(1).min() > 1.98


def test_groups_must_divide_the_neurons_and_older_layers_have_none():
    with pytest.raises(ag.AdvgeomError, match="5 neurons do not divide into groups of 2"):
        ag.LCA(3, 5, group_size=2)
    lca, x = ag.LCA(3, 5), torch.randn(2, 3)
    expected = lca(x)
    del lca.group_size
    assert torch.equal(pickle.loads(pickle.dumps(lca))(x), expected)
