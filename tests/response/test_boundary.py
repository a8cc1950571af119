from dataclasses import replace

import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.response import Reason, boundary_curvature


def found_at(x, examples, **settings):
    """The result of an attack that has moved each of `x` from class 0 to class 1."""
    zeros = torch.zeros(len(x), dtype=torch.long)
    rest = {"targets": None, "confidence": zeros + 0.5, "status": zeros, "queries": zeros, "norm": 2}
    return ag.Adversarial(
        inputs=x, examples=examples, labels=zeros, predicted=zeros + 1, settings=settings, **rest
    )


def refusing_outside(lower, upper, logit):
    """A model with the logits 0 and `logit(x)`, which asserts its input range."""

    def model(x):
        assert ((x >= lower) & (x <= upper)).all(), "an input left the bounds"
        return torch.stack([0 * logit(x), logit(x)], 1)

    return model


def test_a_cylinder_bends_only_in_the_adversarial_plane(tmp_path):
    def model(s):  # class 1 is inside a cylinder of radius 10 around the origin of the first two features
        return 100 - s[:, :2].square().sum(1, keepdim=True)

    x, examples = torch.zeros(2, 3, 400, dtype=torch.float64)
    x[:, :2], examples[:, 0] = torch.tensor([12.0, 1.5]), 10
    found = boundary_curvature(model, found_at(x, x + 1.7 * (examples - x)), samples=2)
    assert found.distance.tolist() == pytest.approx([2.5] * 2, rel=0.01)
    assert found.curvature[:, 0].tolist() == pytest.approx([2.5 / 10] * 2, rel=0.02)
    assert found.curvature[:, 1].abs().max() < 0.01 and found.summary()["more_curved"] == 1
    assert ag.load(found.save(tmp_path / "b")).rows() == found.rows()
    assert found[1].rows() == found.rows()[1:]


def test_boundaries_that_are_flat_or_cannot_be_measured():
    x = torch.rand(4, 5) + torch.eye(5)[0]
    adv = found_at(x, x + 3 * torch.eye(5)[1])
    assert boundary_curvature(nn.Identity(), adv).curvature.abs().max() < 1e-4
    assert (boundary_curvature(lambda s: s.detach(), adv).status == Reason.NO_GRADIENT).all()
    assert boundary_curvature(nn.Identity(), replace(adv, status=adv.status + 2)).summary()["examples"] == 0
    with pytest.raises(ag.AdvgeomError, match="true class"):
        boundary_curvature(nn.Identity(), replace(adv, labels=None))


def test_a_surrogate_supplies_the_normal():
    x = torch.rand(4, 5) + torch.eye(5)[0]
    classifier = ag.Classifier(lambda s: {"z": s.detach(), "x": s}, output="z", surrogate=nn.Identity())
    assert boundary_curvature(classifier, found_at(x, x + 3 * torch.eye(5)[1])).curvature.abs().max() < 1e-4


@pytest.mark.parametrize("shape", [(108,), (6, 6, 3)])
def test_a_linear_model_is_flat_where_most_features_sit_on_their_own_bounds(shape):
    weights = torch.randn(shape)
    upper = 1 + torch.rand(shape)
    x = upper * (torch.rand(shape) > 0.8)
    example = (x + 0.1 * weights.sign()).clamp(torch.zeros(shape), upper)
    threshold = (weights * (0.1 * x + 0.9 * example)).sum()
    model = refusing_outside(0, upper, lambda s: (s * weights).flatten(1).sum(1) - threshold)
    found = boundary_curvature(model, found_at(x[None], example[None], bounds=(0, upper)), seed=1)
    assert found.curvature.abs().max() < 1e-3


def test_a_sphere_keeps_its_curvature_in_a_plane_that_the_bounds_have_tilted():
    x = torch.full((1, 40), 0.5, dtype=torch.float64)
    x[0, :10], x[0, 10:20] = 0, 0.98
    perturbation = torch.tensor([0, 0.0199, 0.05, -0.05], dtype=torch.float64).repeat_interleave(10)
    radius = 0.95 * perturbation.norm()
    model = refusing_outside(0, 1, lambda s: (s - x).square().sum(1) - radius**2)
    found = boundary_curvature(model, found_at(x, x + perturbation, bounds=(0, 1)))
    assert float(found.curvature[0, 1]) == pytest.approx(-1, abs=0.1)


def test_a_plane_is_made_smaller_until_there_is_no_room():
    def measured(gap):
        x = torch.tensor([[0.1, gap]], dtype=torch.float64)
        model = refusing_outside(0, 1, lambda s: (s - x).square().sum(1) - 0.16)
        return boundary_curvature(model, found_at(x, x + torch.tensor([0.5, 0]), bounds=(0, 1)))

    assert float(measured(0.05).curvature[0, 1]) == pytest.approx(-1, abs=0.02)
    assert measured(0.001).status[0, 1] == Reason.NO_ROOM and measured(0.001).curvature.isnan().all()


def test_an_ellipsoid_is_a_sphere_in_its_own_units_and_only_valid_inputs_are_run():
    scale = torch.tensor([100, 1, 0.01, 1, 1], dtype=torch.float64)
    seen = []

    def outside(x):
        seen.append(x.detach())
        return (x[:, :3] / scale[:3]).square().sum(1) - 1

    x = torch.tensor([[10, 0.2, 0, 3, 0.5], [0, 0.1, 0.002, 4, 0.7]], dtype=torch.float64)
    mask = torch.tensor([[1, 1, 1, 1, 0], [1, 1, 1, 0, 0]])
    rules = ag.Constraints(mask, scale, integer=[3])
    found = ag.attack(outside, x, [0, 0], ag.attacks.Minimal(norm=2), bounds=None, constraints=rules)
    seen.clear()
    boundary = boundary_curvature(outside, found)
    distance = 1 - 0.05**0.5
    assert boundary.distance.tolist() == pytest.approx([distance] * 2, rel=0.01)
    assert boundary.curvature[:, 1].tolist() == pytest.approx([-distance] * 2, rel=0.1)
    assert set(map(tuple, torch.cat(seen)[:, 3:].tolist())) == {(3, 0.5), (4, 0.7)}
