import math

import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.response import gratings


def gabor(degrees, frequency=0.2, side=16):
    y, x = torch.meshgrid(*[torch.arange(side) - (side - 1) / 2] * 2, indexing="ij")
    across = x * math.sin(math.radians(degrees)) + y * math.cos(math.radians(degrees))
    return ((2 * math.pi * frequency * across).sin() * (-(x**2 + y**2) / 18).exp())[None]


def linear(w):
    return lambda s: s.flatten(1) @ w.flatten(1).T


def test_gabors_prefer_their_own_gratings():
    w = torch.stack([gabor(0), gabor(45, 0.3), gabor(112.5)])
    found = ag.selectivity(linear(w), range(3), w)
    assert found.orientation.tolist() == [0, 45, 112.5]
    assert found.frequency.tolist() == pytest.approx([0.2, 0.3, 0.2], abs=0.01)
    # A Gaussian envelope of width 3 halves the response 1.177 / (2 pi 3) cycles away from the peak.
    expected = [4 * math.degrees(math.asin(1.1774 / (6 * math.pi) / (2 * f))) for f in (0.2, 0.3, 0.2)]
    assert found.bandwidth.tolist() == pytest.approx(expected, rel=0.06)
    flat = ag.selectivity(linear(w), range(3), w.flatten(1))
    torch.testing.assert_close(flat.tuning, found.tuning)


def test_circular_variance_and_bandwidth_of_known_curves():
    theta = torch.arange(16) * math.pi / 16
    curves = torch.stack([torch.eye(16)[15], torch.ones(16), torch.zeros(16), theta.cos() ** 2])
    assert gratings.circular_variance(curves).tolist() == pytest.approx([0, 1, 1, 0.5], abs=1e-6)
    assert gratings.bandwidth(curves).tolist() == pytest.approx([11.25, math.nan, math.nan, 90], nan_ok=True)


def test_centre_is_a_change_of_origin():
    w, x = gabor(30)[None], torch.randn(200, 1, 16, 16)
    plain = ag.selectivity(linear(w), [0], w, x)
    moved = ag.selectivity(lambda s: linear(w)(s - 0.5), [0], w, x + 0.5, centre=torch.full((1, 16, 16), 0.5))
    assert moved.rows()[0] == pytest.approx(plain.rows()[0], rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_natural_selectivity_equals_the_whole_table(batch_size, tmp_path):
    w, x = torch.randn(5, 7).double(), torch.randn(300, 7).double()

    def model(s):
        return (s @ w.T - 1).relu() ** 2

    found = ag.selectivity(model, [3, 1], w[[3, 1]], x, batch_size=batch_size)
    angles = torch.cosine_similarity(x[:, None], w[[3, 1]], dim=2).acos().rad2deg()
    for prefix, table in (("", model(x)[:, [3, 1]]), ("linear_", x @ w[[3, 1]].T)):
        chosen = table > table.amax(0) / 2
        assert torch.equal(getattr(found, f"{prefix}selected"), chosen.sum(0))
        torch.testing.assert_close(getattr(found, f"{prefix}angle"), (angles * chosen).sum(0) / chosen.sum(0))
    assert torch.equal(found.strongest, model(x)[:, [3, 1]].topk(4, dim=0).indices.T)
    assert found.tuning is None and ag.load(found.save(tmp_path / "s")).rows() == found.rows()


def test_mask_ignores_pixels_far_from_the_receptive_field():
    w = gabor(0)[None]
    x = w.clone()
    x[..., 0, 0] = 3
    assert ag.selectivity(linear(w), [0], w, x).angle < 0.1
    assert ag.selectivity(linear(w), [0], w, x, masked=False).angle > 30


def test_silent_neuron():
    (row,) = ag.selectivity(
        lambda s: 0 * s.sum((1, 2, 3)), [0], gabor(0)[None], torch.randn(9, 1, 16, 16)
    ).rows()
    assert row["circular_variance"] == 1 and row["selected"] == 0
    assert all(math.isnan(row[name]) for name in ("angle", "bandwidth", "orientation"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "not images"),
        ({"stimuli": torch.ones(0, 3)}, "empty"),
        ({"stimuli": torch.ones(2, 4)}, "needs"),
        ({"stimuli": torch.ones(2, 3), "share": 1}, "between"),
        ({"stimuli": torch.ones(2, 3), "response": lambda s: s / 0}, "infinite"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ag.AdvgeomError, match=message):
        ag.selectivity(**{"response": nn.Identity(), "units": [0], "preferred": torch.ones(1, 3)} | options)
