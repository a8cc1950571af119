import math

import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.response import classifier_attack, neuron_attack, project_paths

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


@pytest.mark.parametrize("confidence", [0.3, 0.8, 1])
def test_classifier_paths_follow_their_equation(confidence):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 4)).double()
    model[3].weight.data *= 5
    x, targets = torch.rand(8, 2, 2, 3).double(), torch.arange(8) % 4
    found = classifier_attack(model, x, targets, step_size=0.05, steps=12, confidence=confidence)
    for step in range(13):
        torch.testing.assert_close(found[:, step], x)
        probability = model(x.requires_grad_()).softmax(1)[range(8), targets]
        (gradient,) = torch.autograd.grad(probability.log().sum(), x)
        x = (x.detach() + 0.05 * gradient.sign() * (probability < confidence).view(8, 1, 1, 1)).clamp(0, 1)


def test_a_classifier_without_a_gradient_gets_finite_differences():
    x = torch.tensor([[0.8, 0.2]])
    path = classifier_attack(lambda s: 10 * s.numpy(), x, [1], step_size=0.1, steps=9)
    assert path[0, -1].tolist() == pytest.approx([0.3, 0.7], abs=1e-5)
    assert classifier_attack(nn.Identity(), x[:0], torch.zeros(0).long(), steps=9).shape == (0, 10, 2)
