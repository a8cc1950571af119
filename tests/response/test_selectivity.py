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
    assert math.isnan(row["control_circular_variance"])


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


def unit(image):
    return image.flatten() / image.norm()


@pytest.mark.parametrize("degrees", [30, 50.6])
def test_bandwidth_does_not_depend_on_the_sampling(degrees):
    """Only gratings within a few degrees of the best pass the threshold."""
    w = unit(gabor(degrees, 0.3))

    def neuron(s):
        return (s @ w - 4.4).relu()

    widths = [
        float(ag.selectivity(neuron, [0], w[None], orientations=n, phases=phases).bandwidth)
        for n, phases in ((4, 4), (16, 8), (64, 8))
    ]
    dense = ag.selectivity(neuron, [0], w[None], orientations=720, phases=64).tuning
    assert widths == pytest.approx([widths[0]] * 3, rel=0.005)
    assert widths[0] == pytest.approx(float(gratings.bandwidth(dense)), rel=0.05)


POINTWISE = {
    "threshold": lambda a: (a - 3).relu(),
    "linear": lambda a: a + 0.3,
    "power": lambda a: a.relu() ** 3,
    "sigmoid": lambda a: (4 * a - 8).sigmoid(),
    "signed": lambda a: nn.functional.softshrink(a, 2),
    "square": lambda a: a**2,
    "bump": lambda a: (1 - (a - 3).abs()).relu(),
}


@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_neuron_is_its_own_control(name):
    w, x = unit(gabor(30)), 2 * torch.randn(2000, 256)
    (row,) = ag.selectivity(lambda s: POINTWISE[name](s @ w), [0], w[None], x, battery=True).rows()
    for measure in ("circular_variance", "active", "surround_suppression", "cross_suppression"):
        assert row[f"control_{measure}"] == pytest.approx(row[measure], abs=0.005)
    for measure in ("bandwidth", "selected", "angle", "f1_f0", "half_contrast"):
        assert row[f"control_{measure}"] == pytest.approx(row[measure], rel=0.03, abs=0.005)
    assert not row["phase_invariant"]


@pytest.mark.parametrize("gain", [-1.0, 1.0])
def test_the_control_is_as_often_active_as_a_neuron_with_a_second_input(gain):
    x = torch.randn(3000, 2)

    def neuron(s):
        return (s[:, 0] - 1 + gain * s[:, 1].abs()).relu()

    found = ag.selectivity(neuron, [0], torch.eye(2)[:1], x)
    share = float((neuron(x) > 0).double().mean())
    assert [float(found.active), float(found.control_active)] == pytest.approx([share] * 2, abs=1e-3)
    control = (x[:, 0] - x[:, 0].quantile(1 - share)).relu()
    assert abs(int(found.control_selected) - int((control > control.max() / 2).sum())) <= 1


def test_angles_allow_for_the_sign_and_phase_that_a_neuron_ignores():
    x = torch.randn(2000, 6).double()

    def neurons(s):
        return torch.stack([s[:, 0] ** 2 + s[:, 1] ** 2, s[:, 0].abs(), s[:, 0].relu()], 1)

    found = ag.selectivity(neurons, range(3), torch.eye(6).double()[[0, 0, 0]], x)
    assert found.phase_invariant.tolist() == [True, False, False]
    assert found.quadrature[0, 1].abs() == pytest.approx(1)
    along = torch.stack([x[:, :2].norm(dim=1), x[:, 0].abs(), x[:, 0]], 1)
    angles, chosen = (
        (along / x.norm(dim=1, keepdim=True)).acos().rad2deg(),
        neurons(x) > neurons(x).amax(0) / 2,
    )
    torch.testing.assert_close(found.angle, (angles * chosen).sum(0) / chosen.sum(0))
