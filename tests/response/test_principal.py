import numpy as np
import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.response import Reason, principal_curvatures


@pytest.mark.parametrize("radius", [None, 0.3])
def test_spheres_give_one_over_their_radius(radius):
    x = torch.randn(3, 2, 4, dtype=torch.float64)
    found = principal_curvatures(lambda s: -s.square().sum((1, 2)), [0] * 3, x, radius=radius, batch_size=3)
    torch.testing.assert_close(found.curvatures, 1 / x.flatten(1).norm(dim=1, keepdim=True).expand(3, 7))


def test_saddle_and_its_directions(tmp_path):
    found = principal_curvatures(
        lambda s: s[:, 0] - 0.3 * s[:, 1] ** 2 + s[:, 3] ** 2, [0], torch.zeros(1, 4)
    )
    assert found.curvatures[0].tolist() == pytest.approx([0.6, 0, -2], abs=1e-6)
    torch.testing.assert_close(found.directions[0].abs(), torch.eye(4)[[1, 3]])
    assert found.plot().axes[0].has_data()
    assert ag.load(found.save(tmp_path / "p")).summary() == found.summary()


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid(), nn.ReLU()])
def test_pointwise_neurons_are_flat(activation):
    model = nn.Sequential(nn.Linear(5, 2), activation)
    found = principal_curvatures(model, [0], 3 * model[0].weight[:1])
    assert found.reason == [""] and found.curvatures.abs().max() < 1e-5


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_piecewise_linear_is_never_called_flat(last):
    model, x = nn.Sequential(nn.Linear(5, 40), nn.ReLU(), nn.Linear(40, 1), last), torch.randn(4, 5)
    found = principal_curvatures(model, [0] * 4, x)
    assert found.status.tolist() == [Reason.NOT_SMOOTH] * 4 and found.curvatures.isnan().all()
    assert principal_curvatures(model, [0] * 4, x, radius=1.0).curvatures.abs().amax(1).min() > 0.05


def test_lca_needs_a_radius():
    lca = ag.LCA(6, 18, threshold=0.1, steps=30)
    x = 3 * lca.weight[:1]
    assert principal_curvatures(lca, [0], x).status.tolist() == [Reason.NOT_SMOOTH]
    assert principal_curvatures(lca, [0], x, radius=2.0).curvatures.mean() > 0


def test_numpy_model_by_differences():
    found = principal_curvatures(lambda s: -np.square(s).sum(1), [0], np.array([[0.0, 3, 4]]), radius=0.1)
    assert found.curvatures[0].tolist() == pytest.approx([0.2, 0.2], rel=1e-4)


def test_reasons_and_limits():
    found = principal_curvatures(lambda s: s[:, 0].relu() + 0 / s[:, 1], [0, 0], -torch.ones(2, 2).triu().T)
    assert found.status.tolist() == [Reason.NOT_FINITE, Reason.NO_GRADIENT]
    with pytest.raises(ag.AdvgeomError, match="2 to 4096"):
        principal_curvatures(nn.Identity(), [0], torch.ones(1, 5000))
