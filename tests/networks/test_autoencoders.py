import math

import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.networks import DivisiveNormalisation, autoencoders


def mixtures(mixing, n=2000):
    x = torch.distributions.Laplace(0, 1).sample((n, len(mixing))) ** 3 @ mixing
    return x, torch.zeros(n), x[:200], torch.zeros(200)


def test_the_linear_model_unmixes_sparse_sources_and_ignores_dead_features():
    mixing = nn.functional.pad(torch.linalg.qr(torch.randn(4, 4)).Q, (0, 2))
    model = ag.train("linear-ae", mixtures(mixing), neurons=4, epochs=60, step_size=0.02)
    assert (model.encoder.weight @ mixing.T).abs().amax(0).min() > 0.97
    assert model.encoder.weight[:, 4:].abs().max() < 1e-5


def test_the_linear_loss_is_that_of_the_paper_on_sphered_inputs():
    model = autoencoders.LinearAutoencoder([5], 9)
    rows, w = (
        model.prepare(torch.randn(300, 5) @ torch.randn(5, 5).add(3 * torch.eye(5))),
        model.encoder.weight,
    )
    w = nn.functional.normalize(w)
    expected = 0.8 * (rows @ w.T @ w - rows).square().sum(1) + (rows @ w.T).cosh().log().sum(1)
    torch.testing.assert_close(model.loss(rows), expected.mean(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["relu-ae", "sigmoid-ae", "divisive-ae"])
def test_training_suits_any_scale_and_survives_its_file(name, tmp_path):
    x, y = torch.randn(500, 1, 2, 3), torch.zeros(500)
    small = ag.train(name, (x, y, x, y), neurons=40, epochs=20, step_size=0.02)
    ag.train(name, (64 * x, y, 64 * x, y), neurons=40, epochs=20, step_size=0.02, out=tmp_path / "n")
    large = ag.networks.load(tmp_path / "n")
    torch.testing.assert_close(large(64 * x), small(x))
    assert ag.networks.describe(large)["unexplained"] < (0.99 if name == "sigmoid-ae" else 0.5)
    if name == "sigmoid-ae":
        assert 0.005 < small(x).mean() < 0.03
    with pytest.raises(ag.AdvgeomError, match="all zero"):
        ag.train(name, (0 * x, y, x, y))


def test_divisive_normalisation_has_hyperbolic_contours():
    found = ag.curvature(DivisiveNormalisation(3.0), [0], *torch.eye(2)[:, None], points=60)
    level = float(found.level)  # x^2 = level (9 + (x^2 + y^2) / 2) bends by 1 / (2 x) times d(x^2)/d(y^2)
    at_axis = level / (2 - level) / (2 * math.sqrt(18 * level / (2 - level)))
    assert float(found.iso) == pytest.approx(at_axis, rel=0.06)
