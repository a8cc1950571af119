import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.attacks.result import Adversarial
from advgeom.response import Reason, boundary_curvature, classifier_attack, neuron_attack, project_paths

X, Y = torch.eye(2)[:, None]


def cone(s):
    return s[:, 0] - s[:, 1] ** 2


def test_a_pointwise_neuron_is_attacked_parallel_to_its_weights():
    path = neuron_attack(lambda s: s.relu(), [0], torch.tensor([[0.1, 0.15]]), step_size=0.1, steps=5)
    torch.testing.assert_close(path[0, -1], torch.tensor([0.6, 0.15]))


def test_bent_contours_draw_the_attack_onto_the_axis_at_right_angles(tmp_path):
    path = neuron_attack(cone, [0], torch.tensor([[0.0, 1]]), step_size=0.01, steps=200)
    x, y = path[0].T
    torch.testing.assert_close(y, (-2 * x).exp(), atol=5e-3, rtol=0)  # the gradient's flow line
    found = project_paths(cone, [0], X, Y, path)
    assert found.contour_angle.min() > 89.9 and found.coordinates.abs().max() < 2
    torch.testing.assert_close(found.coordinates * found.settings["scale"], path)
    assert ag.load(found.save(tmp_path / "p")).rows() == found.rows()


def test_angles_of_other_paths():
    path = torch.tensor([[[0.0, 0, 0], [0, 1, 0], [1, 1, 1], [0, 0, 1], [0, 0, 1]]])
    found = project_paths(nn.Identity(), [0], *torch.eye(3)[:2, None], path)
    assert found.contour_angle[0].tolist() == pytest.approx([0, 90, -45, math.nan], abs=1e-3, nan_ok=True)
    assert found.surface_angle[0].tolist() == pytest.approx([0, 45, -45, math.nan], abs=1e-3, nan_ok=True)
    with pytest.raises(ag.AdvgeomError, match="two iterates"):
        project_paths(nn.Identity(), [0], *torch.eye(3)[:2, None], path[0])


def test_budget_and_bounds_hold():
    path = neuron_attack(
        lambda s: s.sum(1), [0], torch.tensor([[0.0, 0.9]]), step_size=0.1, budget=0.3, bounds=(0, 1)
    )
    assert path[0, -1].tolist() == pytest.approx([0.3, 1])


def test_classifier_path_stops_at_the_confidence():
    path = classifier_attack(lambda s: 10 * s, torch.tensor([[0.8, 0.2]]), [1], step_size=0.01, steps=60)
    assert path[0, -1].tolist() == pytest.approx([0.39, 0.61], abs=1e-5)  # the first with odds above 9


def found_at(x, examples):
    zeros = torch.zeros(len(x), dtype=torch.long)
    rest = {"targets": None, "confidence": zeros + 0.5, "status": zeros, "queries": zeros, "norm": 2}
    return Adversarial(inputs=x, examples=examples, labels=zeros, predicted=zeros + 1, **rest)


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


def test_boundaries_that_are_flat_or_cannot_be_measured():
    x = torch.rand(4, 5) + torch.eye(5)[0]
    adv = found_at(x, x + 3 * torch.eye(5)[1])
    assert boundary_curvature(nn.Identity(), adv).curvature.abs().max() < 1e-4
    assert (boundary_curvature(lambda s: s.detach(), adv).status == Reason.NO_GRADIENT).all()
    assert boundary_curvature(nn.Identity(), replace(adv, status=adv.status + 2)).summary()["examples"] == 0
    with pytest.raises(ag.AdvgeomError, match="true class"):
        boundary_curvature(nn.Identity(), replace(adv, labels=None))
