"""Projections against independent solvers, and what counts as inside a threat model."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import advgeom as ag


def perturbations(shape, norm, budget, **options):
    """Return a threat model, flat clean rows, perturbations mostly far outside it, and their projections."""
    x = torch.rand(8, *shape, dtype=torch.float64)
    threat = ag.ThreatModel.of(x, norm=norm, budget=budget, **options)
    clean = threat.flatten(x)
    wanted = torch.randn_like(clean)
    wanted[0] = 0
    return threat, clean, wanted, threat.project(wanted, threat.box(clean))


def nearest_in_l1_ball(wanted, clean, radius):
    """Solve the quadratic programme in the sizes of the entries, whose signs stay."""
    room = np.where(wanted > 0, 1 - clean, clean)
    solution = minimize(
        lambda sizes: ((sizes - abs(wanted)) ** 2).sum(),
        0 * wanted,
        bounds=[(0, most) for most in room],
        constraints={"type": "ineq", "fun": lambda sizes: radius - sizes.sum()},
        tol=1e-12,
    )
    return solution.x * np.sign(wanted)


@pytest.mark.parametrize("budget", [0.3, 1.5, 100])
def test_the_l1_projection_solves_the_quadratic_programme(budget):
    threat, clean, wanted, projected = perturbations((6,), 1, budget)
    expected = [nearest_in_l1_ball(*row, budget) for row in zip(wanted.numpy(), clean.numpy(), strict=True)]
    np.testing.assert_allclose(projected, expected, atol=1e-4)
    assert threat.contains(clean, threat.apply(clean, projected)).all()


@pytest.mark.parametrize("pixels", [0, 1, 2, 9])
@pytest.mark.parametrize(("shape", "axis"), [((2, 4), 0), ((4, 2), 1)])
def test_the_l0_projection_is_the_best_of_all_sets_of_pixels(pixels, shape, axis):
    threat, clean, wanted, projected = perturbations(shape, 0, pixels, channel_axis=axis)
    clean, wanted, projected = map(threat.unflatten, (clean, wanted, projected))
    clipped = (clean + wanted).clamp(0, 1) - clean
    errors = []
    for chosen in combinations(range(4), min(pixels, 4)):
        mask = torch.tensor([pixel in chosen for pixel in range(4)]).unsqueeze(axis)
        errors.append((clipped * mask - wanted).norm(dim=(1, 2)))
    torch.testing.assert_close((projected - wanted).norm(dim=(1, 2)), torch.stack(errors).amin(0))
    assert (projected.ne(0).any(axis + 1).sum(1) <= pixels).all()


def test_the_l2_projection_is_the_nearest_point_where_no_bound_is_met():
    _, _, wanted, projected = perturbations((6,), 2, 0.5, bounds=None)
    for row, got in zip(wanted.numpy(), projected.numpy(), strict=True):
        inside = {"type": "ineq", "fun": lambda point: 0.25 - point @ point}
        solution = minimize(
            lambda point, row=row: ((point - row) ** 2).sum(), 0 * row, constraints=inside, tol=1e-12
        )
        np.testing.assert_allclose(got, solution.x, atol=1e-4)


def test_the_l2_projection_spends_the_whole_budget_inside_the_bounds():
    threat, clean, _, projected = perturbations((20,), 2, 0.5)
    assert threat.contains(clean, clean + projected).all()
    assert projected.norm(dim=1).tolist() == pytest.approx([0] + [0.5] * 7, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "point", "inside"),
    [
        ({"norm": math.inf, "budget": 0.25}, [0.75, 0.25], True),
        ({"norm": math.inf, "budget": 0.25}, [0.7501, 0], False),
        ({"norm": math.inf, "budget": 0.25}, [0.5, -0.01], False),
        ({"norm": 2, "budget": 0.51}, [0.8, 0.4], True),
        ({"norm": 1, "budget": 0.51}, [0.8, 0.4], False),
        ({"norm": 0, "budget": 1}, [0.5, 1], True),
        ({"norm": 0, "budget": 1}, [0.5001, 1], False),
        ({"levels": 5}, [0.75, 1], True),
        ({"levels": 5}, [0.7, 1], False),
        ({"bounds": None}, [-9, 9], True),
        ({"bounds": None}, [math.nan, 0], False),
    ],
)
def test_contains_applies_the_budget_the_bounds_and_the_levels(options, point, inside):
    clean = torch.tensor([[0.5, 0]])
    assert ag.ThreatModel.of(clean, **options).contains(clean, torch.tensor([point]).float()).item() == inside


@pytest.mark.parametrize("steps", [1, 8, 12, 16])
def test_a_budget_of_whole_levels_holds_exactly_that_many_from_every_level(steps):
    clean, within, beyond = ((torch.arange(255 - steps)[:, None] + k) / 255 for k in (0, steps, steps + 1))
    threat = ag.ThreatModel.of(clean, norm=math.inf, budget=steps / 255, levels=256)
    assert threat.contains(clean, within).all()
    assert not threat.contains(clean, beyond).any()
    assert torch.equal(threat.apply(clean, threat.project(torch.ones_like(clean), threat.box(clean))), within)
