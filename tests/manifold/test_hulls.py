import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from advgeom import AdvgeomError
from advgeom.manifold import project


def assert_optimal(points, vertices):
    """Weights on the simplex, and no vertex beyond the supporting plane at the projection."""
    distances, weights = project(points, vertices)
    assert (weights >= 0).all()
    torch.testing.assert_close(weights.sum(1), torch.ones_like(distances))
    offsets = vertices - points[:, None]
    residual = (weights[:, :, None] * offsets).sum(1)
    scale = offsets.norm(dim=2).median(1).values
    assert ((residual.norm(dim=1) - distances).abs() <= 1e-10 * scale).all()
    gap = distances**2 - (offsets * residual[:, None]).sum(2).amin(1)
    assert (gap <= 1e-10 * scale**2).all()
    return distances


@given(k=st.integers(1, 150), d=st.integers(1, 130), away=st.sampled_from([0, 0.3, 1, 30, 1e4]))
def test_projection_is_optimal(k, d, away):
    torch.manual_seed(k)
    assert_optimal(away * torch.randn(6, d).double(), torch.randn(6, k, d).double())


def test_agrees_with_slsqp():
    points, vertices = torch.randn(4, 20), torch.randn(4, 12, 20)
    for x, v, distance, weights in zip(points, vertices, *project(points, vertices), strict=True):
        offsets = (v - x).double().numpy()
        best = minimize(
            lambda w, offsets=offsets: np.sum((w @ offsets) ** 2),
            np.full(12, 1 / 12),
            method="SLSQP",
            bounds=[(0, 1)] * 12,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-12,
        )
        assert distance == pytest.approx(math.sqrt(best.fun), rel=1e-6)
        np.testing.assert_allclose(weights, best.x, atol=1e-4)


def test_every_vertex_of_a_large_simplex_carries_weight():
    distances, weights = project(torch.zeros(1, 150), torch.eye(150)[None])
    assert distances == pytest.approx(150**-0.5)
    torch.testing.assert_close(weights, torch.full((1, 150), 1 / 150))


def test_collinear_vertices_make_a_segment():
    along = torch.randn(50, 30).double()
    vertices = torch.stack([along, 2 * along, torch.zeros_like(along)], 2)
    points = 2 * torch.randn(50, 3).double()
    foot = ((points[:, 0] + 2 * points[:, 1]) / 5).clamp(along.amin(1), along.amax(1))
    expected = (points - foot[:, None] * torch.tensor([1, 2, 0])).norm(dim=1)
    torch.testing.assert_close(assert_optimal(points, vertices), expected)


@pytest.mark.parametrize("jitter", [0, 1e-12, 1e-8, 1e-5])
def test_repeated_vertices(jitter):
    vertices = torch.randn(40, 9, 12).double()[:, torch.randint(9, (60,))]
    points = torch.randn(40, 12).double()
    expected = project(points, vertices)[0]
    moved = project(points, vertices + jitter * torch.randn_like(vertices))[0]
    torch.testing.assert_close(moved, expected, rtol=0, atol=1e-7 + 5 * jitter)
    assert_optimal(points, vertices)


def test_points_in_the_hull_have_no_distance():
    vertices = torch.randn(30, 40, 6).double()
    inside = (torch.rand(30, 40, 1).double().softmax(1) * vertices).sum(1)
    for points in (inside, vertices[:, 0], vertices[:, 33]):
        assert assert_optimal(points, vertices).max() < 1e-9
    assert assert_optimal(vertices[:, 0], vertices[:, :1].expand(-1, 20, -1)).max() == 0


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_offset_scale_and_far_first_vertices(scale):
    points, vertices = torch.randn(9, 30).double(), torch.randn(9, 40, 30).double()
    vertices[:, :10] *= 1e4
    moved = project((points + 1e5) * scale, (vertices + 1e5) * scale)[0]
    torch.testing.assert_close(moved / scale, project(points, vertices.flip(1))[0])


def test_no_points():
    assert project(torch.ones(0, 3), torch.ones(0, 5, 3))[1].shape == (0, 5)


@pytest.mark.parametrize("where", [0, 7, 8, 29])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_vertices_must_be_finite(where, value):
    vertices = torch.randn(3, 30, 5)
    vertices[1, where, 2] = value
    with pytest.raises(AdvgeomError, match="vertices has NaN"):
        project(torch.randn(3, 5), vertices)


@pytest.mark.parametrize("shape", [(2, 3), (2, 4, 5), (3, 4, 3), (2, 0, 3)])
def test_shapes_must_match(shape):
    with pytest.raises(AdvgeomError, match="shape"):
        project(torch.ones(2, 3), torch.ones(shape))
