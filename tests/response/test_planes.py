import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom import AdvgeomError
from advgeom.response import Reason, fits, population_curvature

GRID = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "curvature_grid.py"))
X, Y = torch.eye(2, dtype=torch.float64)[:, None]


def plane(f, **options):
    """The curvature of f(x, y) in its own coordinates."""
    return ag.curvature(lambda s: f(*s.T), [0], X, Y, **options)


@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), nn.Sigmoid(), nn.Tanh(), nn.Softplus()])
def test_pointwise_neurons_are_flat(activation):
    model = nn.Sequential(nn.Linear(20, 8), activation)
    w = model[0].weight
    found = ag.curvature(model, torch.arange(8), w, w.roll(1, 0), scale=3.0)
    assert found.iso.abs().max() < 1e-5 and found.attenuation.abs().max() < 1e-5
    assert found.summary()["exo_origin"] == 0


@pytest.mark.parametrize("c", [-0.3, 0.02, 0.25, 1.0])
@pytest.mark.parametrize("mirror", [True, False])
def test_parabola_gives_its_coefficient(c, mirror):
    found = plane(lambda x, y: x - c * y**2, mirror=mirror)
    assert float(found.iso) == pytest.approx(c, rel=2e-3)
    assert float(found.attenuation) == pytest.approx(c / float(found.high - found.low))
    assert float(found.iso_error) < 2e-3 and found.reason == [""]


def test_scale_and_vector_lengths():
    found = ag.curvature(lambda s: s[:, 0] - 0.02 * s[:, 1] ** 2, [0], 7 * X, 1e-3 * (Y + 5 * X), scale=10)
    assert float(found.iso) == pytest.approx(0.2, rel=2e-3)
    assert float(found.geometric) == pytest.approx(0.04, rel=2e-3)


def test_sphere_through_a_centre():
    centre, directions = 5 * nn.functional.normalize(torch.randn(3, 9)).double(), torch.randn(3, 9).double()
    options = {"centre": centre, "level": "centre", "mirror": False}
    found = ag.curvature(lambda s: -s.norm(dim=1), [0, 0, 0], -centre, directions, 0.2, **options)
    assert found.geometric.tolist() == pytest.approx([1 / 5] * 3, rel=0.01)


def test_mirror_keeps_the_side_of_the_other_vector():
    def f(x, y):
        return x - torch.where(y > 0, 0.3, -0.1) * y**2

    assert float(plane(f).iso) == pytest.approx(0.3, rel=0.01)
    assert float(plane(f, mirror=False).iso) == pytest.approx(0.1, abs=0.03)


def test_two_atom_lca_matches_its_closed_form():
    angle, threshold = math.radians(50), 0.1
    cos, sin = math.cos(angle), math.sin(angle)
    atoms = torch.tensor([[1, 0], [cos, sin]], dtype=torch.float64)

    def exact(x, y):
        first, second = x - threshold, cos * x + sin * y - threshold
        return torch.where(second > cos * first, (first - cos * second) / sin**2, first).relu()

    lca = ag.LCA.from_weight(atoms, threshold=threshold, steps=None)
    found, expected = ag.curvature(lca, [0], atoms[:1], atoms[1:]), plane(exact, maps=True)
    assert float(expected.iso) > 0.2
    torch.testing.assert_close(found.iso, expected.iso)
    torch.testing.assert_close(found.attenuation, expected.attenuation)


def test_following_equals_the_full_grid_on_an_lca():
    w = nn.functional.normalize(torch.randn(48, 16))
    lca, units, other = GRID["dense_lca"](w, 0.2, 40, 0.1), torch.arange(24), torch.randn(24, 16)
    found = ag.curvature(lca, units, w[:24], other, scale=4.0)
    expected = GRID["grid_curvature"](lca, units, w[:24], other, 4.0)
    np.testing.assert_allclose(torch.stack([found.iso, found.attenuation], 1), expected, atol=1e-4)
    assert found.evaluations.max() < 900 / 6 and found.iso.median() > 0.01


def test_following_agrees_with_the_grid_on_a_rugged_model():
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5))
    shown = []
    model.register_forward_pre_hook(lambda module, args: shown.append(len(args[0])))
    planes = torch.arange(200) % 5, torch.randn(200, 6), torch.randn(200, 6)
    found = ag.curvature(model, *planes, scale=3.0)
    assert sum(shown) == found.evaluations.sum() + 8 < 200 * 900 / 4
    assert 20 < found.iso.isnan().sum() < 180
    assert GRID["agreement"](found, GRID["grid_curvature"](model, *planes, 3.0)) >= 0.98


@pytest.mark.parametrize("maps", [False, True])
@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x, y: 0 * x, Reason.SILENT),
        (lambda x, y: (x + 1e3) - x, Reason.SILENT),
        (lambda x, y: x.sqrt(), Reason.NOT_FINITE),
        (lambda x, y: x.abs(), Reason.SPLIT),
        (lambda x, y: (3 * x).cos(), Reason.SPLIT),
        (lambda x, y: x + 4 * (-8 * ((x + 1.3) ** 2 + (y - 1.2) ** 2)).exp(), Reason.SPLIT),
        (lambda x, y: (-((x - 0.6) ** 2) - y**2).exp(), Reason.NOT_ACROSS),
        (lambda x, y: (-y).relu(), Reason.NO_CONTOUR),
    ],
)
def test_meaningless_planes_are_nan_with_a_reason(f, reason, maps):
    found = plane(f, maps=maps)
    assert found.status.tolist() == [reason] and found.iso.isnan().all() and found.reason[0]
    assert found.attenuation.isnan().all() == (reason in (Reason.SILENT, Reason.NOT_FINITE))


def test_the_outermost_piece_on_request():
    found = plane(lambda x, y: (x.abs() - torch.where(x > 0, 0.1, 0.2) * y**2).relu(), outermost=True)
    assert float(found.iso) == pytest.approx(0.1, rel=0.01)
    assert plane(lambda x, y: -x.abs(), outermost=True).status.tolist() == [Reason.SPLIT]


def test_bad_planes_leave_the_others_alone():
    first, second = torch.cat([X, X, 0 * X, X]), torch.cat([-3 * X, 0 * Y, Y, Y])
    found = ag.curvature(lambda s: s[:, 0] - 0.1 * s[:, 1] ** 2, [0] * 4, first, second)
    assert found.status.tolist() == [Reason.PARALLEL] * 3 + [Reason.MEASURED]
    assert float(found.iso[3]) == pytest.approx(0.1, rel=0.01)


def test_maps_are_indexed_y_then_x():
    found = plane(lambda x, y: x + 10 * y, maps=True, scale=2.0, points=6)
    assert found.maps[0, [0, 0, -1], [0, -1, 0]].tolist() == [-44, -36, 36]


def test_numpy_models_get_arrays():
    def model(s):
        return (s[:, 0] - 0.2 * s[:, 1] ** 2).astype(np.float64)[:, None]

    assert float(ag.curvature(model, np.array([0]), X.numpy(), Y.numpy()).iso) == pytest.approx(0.2, rel=0.01)


def test_batches_and_chunks_change_nothing(monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 3)).double()
    planes = torch.arange(5) % 3, torch.randn(5, 4, 3).mT, torch.randn(5, 3, 4)
    expected = ag.curvature(model, *planes)
    monkeypatch.setattr(fits, "CHUNK_POINTS", 1800)
    for size in (1, 7):
        torch.testing.assert_close(
            ag.curvature(model, *planes, batch_size=size).iso, expected.iso, equal_nan=True
        )
    assert ag.curvature(model, *(part[:0] for part in planes)).summary()["planes"] == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    model = nn.Linear(8, 2, dtype=dtype)
    assert ag.curvature(model, [0], model.weight[:1], model.weight[1:]).iso.abs() < 0.01


def test_model_and_random_state_are_left_alone():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.ReLU(inplace=True))
    w, state = model[0].weight, torch.get_rng_state()
    with torch.inference_mode():
        found = population_curvature(model, range(6), w, planes=2)
    assert found.iso.abs().max() < 1e-5 and model[2].training and w.requires_grad
    assert model[1].num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())


def test_population_draws_distinct_partners_apart_from_the_target(tmp_path):
    w = torch.randn(6, 30)
    w[1], w[2] = w[0] + 0.01, 0
    found = population_curvature(lambda s: s @ w.T, [0], w[:1], others=w, planes=4)
    assert sorted(found.partners.tolist()) == [-1] * 4 + [3, 4, 5]
    assert ag.load(found.save(tmp_path / "c")).rows() == found.rows()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"units": [2]}, "neurons 0 to 1"),
        ({"units": [-1]}, "neurons 0 to 1"),
        ({"units": [0.5]}, "integers"),
        ({"other": torch.ones(2, 2)}, r"needs \(1, 2\)"),
        ({"other": Y * math.nan}, "NaN"),
        ({"centre": torch.ones(3, 2)}, "centre"),
        ({"scale": 0}, "above 0"),
        ({"level": 1}, "between 0 and 1"),
        ({"points": 31}, "even"),
        ({"response": nn.Linear(3, 2)}, "fails on"),
        ({"response": lambda s: (s, s)}, "tuple"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(AdvgeomError, match=message):
        ag.curvature(**{"response": nn.Identity(), "units": [0], "preferred": X, "other": Y} | change)


def test_too_many_maps_are_refused():
    with pytest.raises(AdvgeomError, match="fewer planes"):
        ag.curvature(nn.Identity(), [0] * 200, X.expand(200, 2), Y.expand(200, 2), points=1024, maps=True)


@pytest.mark.parametrize("options", [{}, {"maps": True}, {"mirror": False}, {"outermost": True}])
@pytest.mark.parametrize(("squash", "power"), [(1, 1), (1, 0.5), (0.6, 0.5), (1.5, 0.5)])
def test_a_closed_contour_has_the_curvature_of_its_ellipse(squash, power, options):
    found = plane(lambda x, y: (x**2 + squash * y**2) ** power, **options)
    crossing = float(found.level) ** (0.5 / power)
    assert found.contour[0].tolist() == pytest.approx([crossing, 0, -squash / (2 * crossing)], abs=0.004)
    assert float(found.iso_error) < 0.002


def test_a_map_has_a_colour_bar_in_the_units_of_the_response():
    (axes,) = plane(lambda x, y: 3 * x + 10, maps=True).plot().axes
    assert [label.get_text() for label in axes.child_axes[0].get_yticklabels()] == ["4", "10", "16"]
