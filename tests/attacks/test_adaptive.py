"""Defences that mask gradients or draw random numbers, attacked with no code from their author."""

import io
import itertools
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import norm as gaussian
from torch import nn
from toys import A, Then, problem, trained, with_gradient

import advgeom as ag


def through_jpeg(x):
    images = []
    for row in (255 * x.detach().numpy()).round().astype(np.uint8):
        Image.fromarray(row.reshape(8, 8)).save(file := io.BytesIO(), "jpeg", quality=98)
        images.append(torch.from_numpy(np.array(Image.open(file))).flatten() / 255)
    return torch.stack(images)


@pytest.mark.parametrize(
    ("defence", "cut"),
    [
        (lambda x: (255 * x).to(torch.uint8) / 255, "an integer cast"),
        (lambda x: torch.from_numpy(np.round(x.detach().numpy() * 200) / 200), "NumPy or Pillow"),
        (torch.no_grad()(lambda x: x + 0), "no_grad"),
        (through_jpeg, "NumPy or Pillow"),
    ],
)
def test_a_defence_that_changes_little_buys_little(defence, cut):
    model, x, y = trained()
    x, y, method = x[:6], y[:6], A.Minimal(2, effort=0.3)
    adv = ag.attack(Then(model, before=defence), x, y, method)
    assert f"BPDA through {cut}" in adv.adaptations
    assert (model(defence(adv.examples)).argmax(1) != y).all()
    assert adv.distance.mean() < 1.03 * ag.attack(model, x, y, method).distance.mean()


def test_numpy_before_a_gray_convolution_is_bridged():
    """The optimised copy has its own form of that layer, which must not hide the way back from NumPy."""
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Flatten(), nn.Linear(128, 2))
    defended = Then(model, before=lambda x: torch.from_numpy(x.detach().numpy().round(2)))
    x = torch.rand(2, 1, 8, 8)
    assert ag.attack(defended, x, defended(x).argmax(1), A.PGD(0.1, steps=2)).adaptations


def test_a_cut_that_acts_only_far_from_the_clean_inputs_is_found():
    def model(x):
        x = x.round(decimals=2) if (x[:, 0] > 0.3).any() else x
        return x.sum(1) - 1.5

    x, y = torch.full((3, 2), 0.1), torch.zeros(3, dtype=torch.long)
    adv = ag.attack(model, x, y, A.PGD(0.7, steps=30, step_size=0.1))
    assert adv.adaptations == ["BPDA through rounding"]
    assert adv.success.all()


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_behind_a_threshold_the_cheapest_set_of_pixels_is_flipped(norm):
    model, x, _ = problem((10,), classes=3, n=8)
    defended = Then(model, before=lambda v: (v > 0.5).float())
    y = defended(x).argmax(1)
    patterns = torch.tensor(list(itertools.product([False, True], repeat=10)))
    costs = ((x[:, None] - 0.5) * (patterns != (x[:, None] > 0.5))).norm(p=norm, dim=2)
    exact = costs.where(model(patterns.float()).argmax(1) != y[:, None], math.inf).amin(1)
    adv = ag.attack(defended, x, y, A.Minimal(norm, effort=0.3))
    assert (adv.distance >= exact - 1e-6).all()
    assert adv.distance.mean() < 1.05 * exact.mean()


def test_a_surrogate_gives_the_gradient_and_the_model_the_verdict():
    model, x, y = problem(hidden=0, classes=2)
    masked = Then(model, before=with_gradient(0))
    biased = Then(model, lambda z: z + torch.tensor([50.0, 0]))
    adv = ag.attack(ag.Classifier(masked, surrogate=biased), x, y, A.Minimal(2))
    assert adv.adaptations == ["BPDA through the given surrogate"]
    torch.testing.assert_close(adv.distance, ag.attack(model, x, y, A.Minimal(2)).distance, rtol=2e-3, atol=0)


def test_an_example_for_a_noisy_model_fools_most_passes_and_no_more_than_it_must():
    """A linear score under Gaussian noise is fooled with probability Phi(overshoot / sigma)."""
    sigma, x, y = 0.05, torch.full((12, 4), 0.2) + 0.01 * torch.rand(12, 4), torch.zeros(12, dtype=torch.long)

    def model(v):
        return 5 * ((v + sigma * torch.randn_like(v))[:, 0] - 0.6)

    adv = ag.attack(ag.Classifier(model, eot_samples=8), x, y, A.Minimal(2, effort=0.3))
    fooled = gaussian.cdf((adv.examples[:, 0] - 0.6) / sigma)
    assert adv.adaptations == ["EOT over 8 passes"]
    assert adv.success.all()
    assert fooled.min() > 0.5
    assert adv.distance.mean() < 1.1 * 0.395


@pytest.mark.parametrize("norm", [0, 1])
def test_standard_records_a_missing_gradient_in_the_sparse_norms_too(norm):
    x, y = torch.tensor([[0.8, 0.2], [0.7, 0.1]]), torch.tensor([0, 0])
    method = ag.attacks.Standard(1, norm=norm)
    assert ag.attack(with_gradient(0), x, y, method).no_gradient.all()
    assert not ag.attack(torch.Tensor.detach, x, y, method).no_gradient.any()
