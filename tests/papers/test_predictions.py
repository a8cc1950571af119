import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import advgeom as ag
from advgeom.papers.paiton2020 import prediction_claims, predictions
from advgeom.papers.paiton2020.lab import CONTROL, LCA, Lab
from advgeom.papers.paiton2020.sizes import SIZES

DISTANCES = torch.linspace(1, 2, 30)


def test_approach_is_the_fall_in_distance_to_the_new_class_per_unit_of_length():
    wall = torch.stack([torch.full((11,), 3.0), torch.linspace(-5, 5, 11)], 1)  # class 1, on the line x = 3
    data = SimpleNamespace(x_train=torch.cat([wall, -wall]), y_train=torch.tensor([1] * 11 + [0] * 11))
    adv = SimpleNamespace(
        inputs=torch.zeros(5, 2),
        examples=torch.tensor([[2.0, 0], [0, 2], [0.6, 0.8], [1, 0], [1, 0]]),
        predicted=torch.tensor([1, 1, 1, 0, 1]),
        success=torch.tensor([True] * 4 + [False]),
    )
    found = predictions.approach(adv, data)
    assert found.tolist() == pytest.approx([1, 0, 0.6, -1, math.nan], abs=1e-6, nan_ok=True)


@pytest.mark.parametrize(
    ("distances", "masking", "holds"),
    [
        (2 * DISTANCES, [], True),
        (DISTANCES / 2, [], False),
        (2 * DISTANCES, ["Random search beats the gradient."], False),
        (2 * DISTANCES, None, False),
        ((2 * DISTANCES).index_fill(0, torch.tensor(0), math.inf), [], False),
    ],
)
def test_larger_distances_count_only_if_every_attack_succeeded_and_the_check_passed(
    distances, masking, holds
):
    pair = {
        LCA: {"distance": distances, "masking": masking, "accuracy": 0.6},
        CONTROL: {"distance": DISTANCES, "masking": [], "accuracy": 0.6},
    }
    (case,) = prediction_claims.cases("convolutional", {"plain training": pair})
    assert case.holds == holds


def test_a_weak_attack_on_one_model_is_made_good_by_the_examples_of_another(monkeypatch):
    models = {"plain": torch.nn.Flatten(), "masked": torch.nn.Flatten()}

    def attack(model, x, y, method, **options):
        weak = ag.attacks.SignDescent(step_size=0.6)
        return ag.attack(model, x, y, weak if model is models["masked"] else method, **options)

    def check(model, *_, **options):
        return SimpleNamespace(reasons=["Masked."] * (model is models["masked"]))

    monkeypatch.setattr(predictions, "attack", attack)
    monkeypatch.setattr(predictions, "check", check)
    x, y = torch.tensor([[0.6, 0.4], [0.4, 0.6]]), torch.tensor([0, 1])
    lab = Lab(None, {}, replace(SIZES["smoke"], checked=2), seed=0)
    found = predictions.nearest_examples(lab, ag.data.Data.from_arrays(x, y, x, y), models, norm=2, count=2)
    assert [one["masking"] for one in found.values()] == [[], ["Masked."]]
    assert found["masked"]["distance"].tolist() == pytest.approx([0.1 * math.sqrt(2)] * 2, rel=0.02)


def test_models_of_another_accuracy_or_with_masked_gradients_are_left_out_of_the_correlation():
    def model(curvature, distance, matched=True, masking=()):
        distances = torch.tensor([float(distance)])
        return {"curvature": curvature, "distance": distances, "matched": matched, "masking": list(masking)}

    found = {f"model {i}": model(i / 10, i) for i in range(6)}
    found |= {"weak": model(9, 0, matched=False), "masked": model(-9, 99, masking=["No gradient."])}
    (case,) = prediction_claims.cases("curvature", found)
    assert case.holds
    assert "over 6 models is 1.00" in case.evidence
    assert "Left out: weak, masked." in case.evidence


@pytest.mark.parametrize("models", [4, 6, 8])
def test_the_interval_of_a_rank_correlation_seldom_finds_one_in_noise(models):
    draws = np.random.default_rng(0).normal(size=(300, 2, models)).tolist()
    assert np.mean([prediction_claims.rank_correlation(*draw).low > 0 for draw in draws]) < 0.045


def test_training_draws_long_and_alike_atoms_apart_and_evaluation_leaves_them_alone():
    lca = ag.networks.build("lca-conv", shape=[3, 9, 9], classes=2).lca
    lca.weight.data = 2 * lca.weight.data + lca.weight.data[0]
    x, before = torch.ones(1, 3, 9, 9), lca.weight.detach().clone()
    step = lca.stable_step()
    lca.eval()(x)
    assert torch.equal(lca.weight, before)
    lca.train()(x)
    assert torch.allclose(lca.weight.flatten(1).norm(dim=1), torch.tensor(1.0))
    assert lca.stable_step() > 10 * step
