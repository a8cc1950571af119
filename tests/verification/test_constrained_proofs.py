"""Proofs under constraints, against closed forms and brute force."""

import math

import mixed_tables as tables
import pytest
import torch
from torch import nn

import advgeom as ag

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")


@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (2, 2), (math.inf, 1)])
def test_a_linear_convolution_is_proven_up_to_the_closed_form(norm, dual):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Flatten(), nn.Linear(32, 1)).double()
    x, scale = torch.randn(4, 1, 4, 4).double(), 0.1 + 3 * torch.rand(4, 4).double()
    mask = torch.rand(4, 1, 4, 4) < 0.5
    score = model(x.requires_grad_())[:, 0]
    slope = torch.autograd.grad(score.sum(), x)[0] * scale * mask
    exact = score.detach().abs() / torch.linalg.vector_norm(slope.flatten(1), dual, dim=1)
    proof = ag.certify(model, x, score > 0, norm, None, None, ag.Constraints(mask, scale))
    assert (proof.radius <= exact).all()
    torch.testing.assert_close(proof.radius, exact, rtol=0.01, atol=0)
    assert torch.equal(proof[2].settings["constraints"]["mask"], mask[2:3])


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_a_scale_proves_what_the_same_scale_inside_the_network_does(norm):
    torch.manual_seed(1)
    layers = nn.Conv2d(1, 2, 2, padding=1), nn.ReLU(), nn.Conv2d(2, 2, 2), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(8, 2)).double().requires_grad_(False)
    x, scale = torch.randn(3, 1, 2, 2).double(), torch.tensor([[0.25, 4], [2, 0.5]]).double()
    model[-1].bias[0] += model(x).diff().mean()
    y = model(x).argmax(1)
    proof = ag.certify(model, x, y, norm, bounds=None, constraints=ag.Constraints(scale=scale), effort=0.02)
    inside = ag.certify(lambda v: model(v * scale), x / scale, y, norm, bounds=None, effort=0.02)
    assert (proof.radius <= inside.distance).all()
    torch.testing.assert_close(proof.radius, inside.radius, rtol=0.03, atol=0)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_no_radius_passes_brute_force_over_discrete_columns(norm):
    model, x = tables.linear_model(3, 3), tables.draw_rows(6, 3)
    y, rules = model(x).argmax(1), ag.Constraints(**tables.RULES)
    proof = ag.certify(model, x, y, norm, None, (tables.LOWER, tables.UPPER), rules, 0.001)
    truth = torch.tensor(
        [tables.brute_force(model, row, int(label), norm) for row, label in zip(x, y, strict=True)]
    )
    assert (proof.radius <= truth).all()
    assert (proof.radius / truth).median() > 0.7
    assert tables.is_valid(proof.examples)


@pytest.mark.parametrize(("kind", "true_distance"), [("integer", 3.0), ("categorical", 0.5)])
def test_a_discrete_column_is_proven_up_to_its_first_step_that_fools(kind, true_distance):
    rules = ag.Constraints(scale=2, **{kind: [0]})
    given = lambda v: v - 5.2, torch.zeros(1, 1), [0], 2
    assert ag.certify(*given, 0.99 * true_distance, (0, 9), rules).verified.all()
    assert not ag.certify(*given, true_distance, (0, 9), rules, attack=False).verified.any()
    assert ag.certify(*given, true_distance, (0, 9), rules).falsified.all()
