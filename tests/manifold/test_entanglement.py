import math
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.manifold import entanglement, entangling, maps, soft_nearest_neighbour_loss
from advgeom.manifold.entanglement_result import PAIR_WIDENING
from advgeom.manifold.result import mean_curve
from advgeom.manifold.soft_neighbours import point_losses


def spelt_out(points, labels, temperature):
    points, terms = points.flatten(1).double().numpy(), []
    for i, point in enumerate(points):
        others = np.arange(len(points)) != i
        exponents = -((points - point) ** 2).sum(1) / temperature
        alike = others & (np.asarray(labels) == int(labels[i]))
        if alike.any():
            terms.append(np.logaddexp.reduce(exponents[others]) - np.logaddexp.reduce(exponents[alike]))
    return np.mean(terms)


def least(points, labels):
    return min(spelt_out(points, labels, temperature) for temperature in np.geomspace(1e-4, 1e4, 100))


@pytest.fixture
def case():
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)).eval()
    x = torch.randn(52, 3)
    with torch.no_grad():
        model[3].bias -= model(x).mean(0)
        y = model(x).argmax(1)
    adv = ag.attack(model, x[40:], y[40:], ag.attacks.Minimal(effort=0.1), bounds=None)
    return model, (x[:40], y[:40]), adv


@pytest.mark.parametrize("temperature", [1e-3, 0.7, 50])
def test_the_loss_is_the_formula(temperature):
    points = torch.randn(20, 2, 3) + 1000
    labels = torch.cat([torch.arange(19) % 3, torch.tensor([7])])
    expected = spelt_out(points, labels, temperature)
    assert soft_nearest_neighbour_loss(points, labels, temperature) == pytest.approx(expected, rel=1e-8)


def test_the_default_temperature_gives_the_least_loss_at_any_scale():
    labels = torch.arange(30) % 2
    points = torch.randn(30, 4) + labels[:, None]
    for scale in (1e-6, 1, 1e6):
        loss = soft_nearest_neighbour_loss(scale * points, labels)
        assert loss == pytest.approx(least(points, labels), abs=1e-3)
    assert soft_nearest_neighbour_loss(torch.ones(30, 4), labels) == pytest.approx(math.log(29 / 14))
    assert math.isnan(soft_nearest_neighbour_loss(points[:2], [0, 1]))


def test_the_interval_covers_the_mean_loss_of_fresh_samples():
    labels = torch.arange(80) % 2
    samples = torch.randn(100, 80, 5) + 0.8 * labels[:, None]
    terms = torch.stack([point_losses(torch.cdist(x, x) ** 2, labels) for x in samples], 1)
    _, low, high, _ = mean_curve(terms, 0.95, 0, math.inf, PAIR_WIDENING)
    assert ((low <= terms.mean()) & (terms.mean() <= high)).sum() >= 92


@pytest.mark.parametrize("held", [entangling.HELD_VALUES, 150])
def test_losses_and_maps_follow_from_each_layers_activations(case, held, monkeypatch, tmp_path):
    model, (x, y), adv = case
    given = []
    monkeypatch.setattr(entangling, "HELD_VALUES", held)
    monkeypatch.setattr(entangling, "require_umap", lambda: None)
    monkeypatch.setattr(entangling, "lay_out", lambda squares, _: given.append(squares) or squares[:, :2])
    found = entanglement(model, {"l2": adv}, reference=(x, y), references=30, limit=9, maps=True)
    found = ag.load(found.save(tmp_path / "found.safetensors"))
    assert found.sets == ["references", "l2", "clean"] and found.member.bincount().tolist() == [30, 9, 9]
    rows = [found.rows_in_set[found.points(name)] for name in found.sets]
    inputs = torch.cat([x[rows[0]], adv.examples[rows[1]], adv.inputs[rows[2]]])
    assert torch.equal(found.predicted, model(inputs).argmax(1))
    assert torch.equal(found.labels, torch.cat([y[rows[0]], adv.labels[rows[1]], adv.labels[rows[2]]]))
    for column, squares in zip((0, 1, 2, 4), reversed(given), strict=True):
        points = model[:column](inputs).detach()
        torch.testing.assert_close(squares, (points[:, None] - points).square().sum(2))
        assert torch.equal(found.coordinates[:, column], squares[:, :2])
    expected = least(torch.cat([points[30:39], points[:9]]), torch.arange(18) < 9)
    assert float(found.curve("l2").mean[-1]) == pytest.approx(expected, abs=2e-3)
    assert float(found.curve("references").mean[0]) == pytest.approx(least(inputs[:30], y[rows[0]]), abs=2e-3)
    assert torch.equal(found.coordinates[:, 3], found.coordinates[:, 2])
    assert torch.equal(
        found.renumbered(torch.arange(40) + 5).rows_in_set, torch.cat([rows[0] + 5, *rows[1:]])
    )
    assert len(found.rows()) == 15 and len(found.plot(layers="1", classes=["a", "b"]).axes) == 3


def test_rubbish_lies_apart_and_a_set_of_one_has_no_score(case):
    model, (x, y), _ = case
    found = entanglement(model, {"far": x + 50, "one": x[:1]}, rubbish=True, reference=(x, y), layers="input")
    assert float(found.curve("far").mean) < 0.01 and found.curve("one").mean.isnan().all()
    assert (found.labels[~found.points("references")] == -1).all() and found.coordinates is None
    assert len(found.plot().axes) == 2
    with pytest.raises(ag.AdvgeomError, match="maps=True"):
        found.plot(layers="input")


def test_bad_requests_name_their_cure(case, monkeypatch):
    model, reference, adv = case
    with pytest.raises(ag.AdvgeomError, match="are taken"):
        entanglement(model, {"clean": adv}, reference=reference)
    with pytest.raises(ag.AdvgeomError, match="limit is 10,000"):
        soft_nearest_neighbour_loss(torch.zeros(10_001, 1), torch.zeros(10_001, dtype=torch.int64))
    monkeypatch.setattr(maps, "find_spec", lambda name: None)
    with pytest.raises(ag.AdvgeomError, match=r"advgeom\[maps\]"):
        entanglement(model, adv, reference=reference, maps=True)


# Compiling umap-learn takes far longer than running it on a few points, so a fresh process interprets it.
REAL_MAP = """
import numba, torch
from advgeom.manifold import maps
numba.config.DISABLE_JIT = True
maps.EPOCHS = 60
group = torch.arange(24) % 2
points = torch.randn(24, 5, generator=torch.Generator().manual_seed(0)) + 20 * group[:, None]
places = maps.lay_out(torch.cdist(points, points) ** 2, 0)
closest = torch.cdist(places, places).topk(4, largest=False).indices
assert places.shape == (24, 2) and (group[closest] == group[:, None]).all()
"""


@pytest.mark.skipif(find_spec("umap") is None, reason="needs the extra maps")
def test_umap_groups_the_points_by_their_distances_alone():
    subprocess.run([sys.executable, "-c", REAL_MAP], check=True)
