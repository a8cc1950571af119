"""Attacks on linear models, against optima from independent solvers."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize
from toys import NORMS, A, name, problem

import advgeom as ag
from advgeom.attacks import crossing
from advgeom.attacks.crossing import cross, cross_by_sections


def solve(normals, gaps, x, norm):
    """The least norm of d with normals @ d >= gaps and 0 <= x + d <= 1."""
    d = len(x)
    if norm == 0:
        gains = np.sort(np.maximum(normals[0] * (1 - x), -normals[0] * x))[::-1].cumsum()
        return np.searchsorted(gains, gaps[0]) + 1 if gains[-1] > gaps[0] else math.inf
    if norm == 2:
        plane = {"type": "ineq", "fun": lambda v: normals @ v - gaps, "jac": lambda v: normals}
        box = list(zip(-x, 1 - x, strict=True))
        fit = minimize(
            lambda v: (v @ v, 2 * v), np.zeros(d), jac=True, bounds=box, constraints=plane, tol=1e-13
        )
        return math.sqrt(fit.fun) if fit.success else math.inf
    sizes = np.eye(d) if norm == 1 else np.ones((d, 1))  # variables: d, then bounds on |d|
    rows = np.block(
        [[-normals, np.zeros((len(gaps), sizes.shape[1]))], [np.eye(d), -sizes], [-np.eye(d), -sizes]]
    )
    box = [*zip(-x, 1 - x, strict=True), *[(0, None)] * sizes.shape[1]]
    fit = linprog(
        np.r_[np.zeros(d), np.ones(sizes.shape[1])], rows, np.r_[-gaps, np.zeros(2 * d)], bounds=box
    )
    return fit.fun if fit.success else math.inf


def optimum(model, x, y, norm, target=None, rivals=None):
    w, z = model[-1].weight.detach().double().numpy(), model(x).detach().double().numpy()
    best = []
    for i, (row, own) in enumerate(zip(x.flatten(1).double().numpy(), y.tolist(), strict=True)):
        if target is None:
            others = [c for c in range(len(w)) if c != own] if rivals is None else [int(rivals[i])]
            best.append(min(solve(w[[c]] - w[own], z[i, own] - z[i, [c]], row, norm) for c in others))
        else:
            others = np.arange(len(w)) != (t := int(target[i]))
            best.append(solve(w[t] - w[others], z[i, others] - z[i, t], row, norm))
    return torch.tensor(best, dtype=torch.float64)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 10])
def test_minimal_finds_the_exact_optimum(norm, classes):
    model, x, y = problem((60,), classes, n=12, hidden=0, dtype=torch.float64)
    with torch.no_grad():
        model[-1].bias[0] += 5  # far boundaries, so that the bounds matter
    y = model(x).argmax(1)
    ratio = ag.attack(model, x, y, A.Minimal(norm)).distance / optimum(model, x, y, norm)
    assert ratio.min() > 1 - 1e-6
    assert ratio.max() < 1.001


@pytest.mark.parametrize("norm", NORMS[1:])
def test_minimal_finds_the_targeted_optimum_where_classes_meet(norm):
    model, x, y = problem((60,), 10, n=12, hidden=0, dtype=torch.float64)
    target = (y + 3) % 10
    ratio = ag.attack(model, x, y, A.Minimal(norm), target=target).distance / optimum(
        model, x, y, norm, target
    )
    assert ratio.min() > 1 - 1e-6
    assert ratio.mean() < 1.001
    assert ratio.max() < 1.006


@pytest.mark.parametrize(("method", "within"), [(A.CarliniWagner(), 1.005), (A.ElasticNet(), 1.03)], ids=name)
def test_penalty_attacks_reach_the_nearest_point_of_the_class_that_they_enter(method, within):
    model, x, y = problem((60,), 10, n=12, hidden=0)
    adv = ag.attack(model, x, y, method)
    ratio = adv.distance / optimum(model, x, y, method.norm, rivals=adv.predicted)
    assert ratio.min() > 1 - 1e-4
    assert ratio.max() < within


def test_greedy_pixel_is_near_the_optimum():
    model, x, y = problem((1, 8, 8), 2, n=12, hidden=0)
    found, best = ag.attack(model, x, y, A.GreedyPixel()).distance, optimum(model, x, y, 0)
    assert (found >= best).all()
    assert found.sum() <= 2.5 * best.sum()


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("kind", [A.PGD, A.APGD, A.Standard])
def test_a_budget_succeeds_exactly_where_the_optimum_fits_in_it(kind, norm, short_square_searches):
    model, x, y = problem((30,), 10 if kind is A.Standard else 2, n=12, hidden=0)
    best = optimum(model, x, y, norm)
    budget = float(best.sort().values[5:7].mean())
    clear = (best / budget - 1).abs() > 0.02
    assert torch.equal(ag.attack(model, x, y, kind(budget, norm=norm)).success[clear], (best < budget)[clear])


@pytest.mark.parametrize(("norm", "room"), [(math.inf, 1.1), (2, 1.6)])
def test_square_needs_no_gradient(norm, room):
    model, x, y = problem((1, 6, 6), 2, n=8, hidden=0)
    best = optimum(model, x, y, norm)
    budget = room * float(best.median())
    adv = ag.attack(lambda v: model(v).detach(), x, y, A.Square(budget, norm=norm, steps=600))
    assert adv.success[best <= budget / room].all()
    assert not adv.success[best > budget].any()


def test_a_sweep_stops_at_the_least_budget_that_works():
    model, x, y = problem((30,), 2, n=12, hidden=0)
    budgets = torch.linspace(0.013, 0.5, 12, dtype=torch.float64)
    adv = ag.attack(model, x, y, A.Sweep(A.PGD(0, keep="strongest"), budgets.tolist()))
    expected = budgets[torch.searchsorted(budgets, optimum(model, x, y, math.inf))]
    torch.testing.assert_close(adv.distance.double(), expected, atol=1e-6, rtol=0)


def test_a_confidence_moves_the_boundary_by_its_log_odds():
    model, x, y = problem((30,), 2, hidden=0)
    adv = ag.attack(model, x, y, A.Minimal(2), confidence=0.9, temperature=2, bounds=None)
    z, w = model(x).detach(), model[-1].weight.detach()
    expected = ((z[:, 0] - z[:, 1]).abs() + 2 * math.log(9)) / (w[0] - w[1]).norm()
    torch.testing.assert_close(adv.distance, expected, rtol=1e-3, atol=0)
    assert (adv.confidence >= 0.9).all()


@given(st.integers(0, 10**6), st.integers(1, 40), st.floats(0, 1), st.sampled_from([0, 1000, 10**6]))
def test_the_crossing_kernel_matches_its_definition(seed, features, threshold, values):
    generator = torch.Generator().manual_seed(seed)
    normal, base = torch.randn(2, 5, features, generator=generator, dtype=torch.float64)
    x = torch.rand(5, features, generator=generator, dtype=torch.float64).round(decimals=1)
    each = torch.ones(5, dtype=torch.float64)
    offset = torch.linspace(-1, 4, 5, dtype=torch.float64)
    arguments = base / 3, normal, threshold * each, normal, offset, (-x, 1 - x), 5 * each
    with mock.patch.object(crossing, "VALUES_PER_ROUND", values):
        torch.testing.assert_close(cross(*arguments), cross_by_sections(*arguments), atol=1e-5, rtol=0)


def test_the_worst_case_of_a_linear_model_is_a_corner_whether_or_not_it_fools():
    model, x, y = problem((30,), 2, hidden=0)
    y[0] = 1 - y[0]
    uphill = (model[-1].weight[1 - y] - model[-1].weight[y]).sign()
    torch.testing.assert_close(A.worst_case(model, x, y, A.PGD(0.01)), (x + 0.01 * uphill).clamp(0, 1))


@pytest.mark.parametrize("norm", [1, 2])
def test_minimal_finds_features_that_have_no_gradient_until_a_threshold(norm):
    x, y = (
        torch.cat([0.9 + 0.1 * torch.rand(12, 20), torch.zeros(12, 40)], 1),
        torch.zeros(12, dtype=torch.long),
    )

    def model(v):  # erasing bright features costs 10 in L1; raising one dark feature to 0.7 is enough
        return 4 * (v[:, 20:] - 0.2).relu().square().sum(1) - 0.1 * (v[:, :20] - x[0, :20]).sum(1) - 1

    visible = ag.attack(
        lambda v: model(torch.cat([v[:, :20], 0 * v[:, 20:]], 1)), x, y, A.Minimal(norm)
    ).distance
    assert (ag.attack(model, x, y, A.Minimal(norm)).distance < 0.5 * visible).all()
