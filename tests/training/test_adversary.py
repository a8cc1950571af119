import itertools
import math

import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.training import Batch, adversary
from advgeom.training.adversary import PGDAdversary, Trades


def linear(features):
    """Return a model of two classes, and the direction in which class 1 gains."""
    network = nn.Linear(features, 2).requires_grad_(False)
    return network, network.weight[1] - network.weight[0]


def batch_of(x, done=1.0):
    return Batch(x, torch.zeros(len(x), dtype=torch.long), torch.arange(len(x)), done, x)


@pytest.mark.parametrize(("norm", "dual", "steps"), [(math.inf, 1, 3), (2, 2, 3), (1, math.inf, 10)])
@pytest.mark.parametrize("done", [0.15, 1.0])
def test_the_attack_reaches_a_linear_models_worst_case_within_the_ramped_budget(norm, dual, steps, done):
    (network, slope), x, scale = linear(10), torch.randn(8, 10), torch.rand(10) + 0.5
    rules = ag.Constraints(scale=scale, fixed=[3])
    threat = ag.ThreatModel.of(x, norm=norm, budget=0.4, bounds=None, constraints=rules)
    change = PGDAdversary(threat, steps).perturb(network, batch_of(x, done)) - x
    budget = 0.4 * min(1, done / adversary.BUDGET_RAMP)
    assert not change[:, 3].any()
    assert ((change / scale).norm(norm, dim=1) <= budget * 1.0001).all()
    assert (change @ slope > 0.97 * budget * (slope * scale * (torch.arange(10) != 3)).norm(dual)).all()


def test_a_perturbation_is_carried_to_the_next_epoch_if_memory_allows(monkeypatch):
    (network, slope), x = linear(50), torch.zeros(4, 50)
    threat = ag.ThreatModel.of(x, norm=math.inf, budget=1, bounds=None)

    def at_the_corner_in_the_second_epoch():
        attack = PGDAdversary(threat, 1, carried_rows=4)
        attack.perturb(network, batch_of(x))
        return (attack.perturb(network, batch_of(x)) == slope.sign()).all()

    assert at_the_corner_in_the_second_epoch()
    monkeypatch.setattr(adversary, "MEMORY_BYTES", 100)
    assert not at_the_corner_in_the_second_epoch()


@pytest.mark.parametrize(("norm", "budget"), [(math.inf, 1), (2, 1.5), (1, 2.5)])
def test_discrete_columns_stay_valid_and_come_near_the_worst_case_by_enumeration(norm, budget):
    effect, slope = torch.tensor([0.0, -1, 3, -2]), torch.tensor([0.5, 1, -1, 2])

    def gain(x):  # The code in column 0 has no gradient.
        return effect[x[:, 0].long()] + x[:, 1:] @ slope

    network = nn.Module()
    network.forward = lambda x: torch.stack([0 * gain(x), gain(x)], 1)
    x = torch.tensor([[0.0, 0.5, 1, 0, 0]]).repeat(32, 1)
    rules = ag.Constraints(categorical=[0], one_hot=[[2, 3, 4]])
    bounds = (0, torch.tensor([3.0, 1, 1, 1, 1]))
    threat = ag.ThreatModel.of(x, norm=norm, budget=budget, bounds=bounds, constraints=rules)
    grid = itertools.product(range(4), torch.linspace(0, 1, 101).tolist(), torch.eye(3).tolist())
    points = torch.tensor([[code, value, *group] for code, value, group in grid])
    worst = gain(points[threat.contains(x[:1].expand_as(points), points)]).max()
    found = PGDAdversary(threat, 10).perturb(network, batch_of(x))
    assert threat.contains(x, found).all()
    assert gain(found).median() > worst - 0.05


def test_trades_is_the_papers_loss():
    network, x, moved = nn.Linear(5, 3), torch.rand(6, 5), torch.rand(6, 5)
    y = torch.arange(6) % 3
    divergence = nn.functional.kl_div(
        network(moved).log_softmax(1), network(x).softmax(1), reduction="batchmean"
    )
    expected = nn.functional.cross_entropy(network(x), y) + 4 * divergence
    torch.testing.assert_close(Trades(4)(network, Batch(x, y, y, 1, moved)), expected)
