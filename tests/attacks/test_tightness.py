"""How near `Minimal` and `Standard` come to the true distances."""

import itertools
import math

import pytest
import torch
from exact_distances import exact_distance, stored
from torch import nn
from toys import NORMS, A, problem

import advgeom as ag
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.attacks.smoothing import SmoothedBackward, Smoothing
from advgeom.models.classifier import open_classifier


def test_the_stored_distances_are_the_solvers():
    model, x, y, exact = stored()
    row = exact[math.inf].argmin()
    known = float(exact[math.inf][row])
    assert exact_distance(model, x[row], int(y[row]), math.inf, 1.5 * known) == pytest.approx(known, rel=1e-3)


@pytest.mark.parametrize("norm", [1, math.inf])
def test_minimal_reaches_the_exact_distances_of_a_robust_network(norm):
    model, x, y, exact = stored()
    ratio = ag.attack(model, x, y, A.Minimal(norm)).distance / exact[norm]
    assert ratio.min() > 1 - 1e-3
    assert ratio.mean() < 1.005
    assert ratio.max() < 1.05


@pytest.mark.parametrize("norm", [1, math.inf])
def test_standard_gives_the_exact_robust_accuracy_at_several_budgets(norm, short_square_searches):
    model, x, y, exact = stored()
    ranked = exact[norm].sort().values
    widest_gaps = (ranked[1:] / ranked[:-1])[2:-2].topk(2).indices + 2
    budgets = ((ranked[widest_gaps] + ranked[widest_gaps + 1]) / 2).tolist()
    adv = ag.attack(model, x, y, A.Standard(budgets, norm=norm))
    assert torch.equal(adv.fooled_within(budgets), exact[norm] < torch.tensor(budgets)[:, None])
    assert [name is not None for name in adv.broken_by] == adv.success.tolist()
    assert set(adv.broken_by) - {None} <= set(adv.settings["attacks"])


def test_standard_in_l0_agrees_with_brute_force(short_square_searches):
    model, x, y = problem((6,), classes=2, hidden=0, n=12)
    with torch.no_grad():
        model[-1].bias[0] += 4
    y = model(x).argmax(1)
    corners = torch.tensor(list(itertools.product([0.0, 1.0], range(6))))
    moved = x[:, None].repeat(1, len(corners), 1)
    moved[:, range(len(corners)), corners[:, 1].long()] = corners[:, 0]
    fooled = (model(moved.flatten(0, 1)).argmax(1).view(len(x), -1) != y[:, None]).any(1)
    assert 0 < fooled.sum() < len(x)
    assert torch.equal(ag.attack(model, x, y, A.Standard(1, norm=0)).success, fooled)


@pytest.mark.parametrize("norm", NORMS)
def test_more_effort_never_gives_a_larger_distance(norm):
    model, x, y, _ = stored()
    distances = [
        ag.attack(model, x[:8], y[:8], A.Minimal(norm, effort=e)).distance for e in (0.1, 0.3, 0.6, 1.5)
    ]
    assert (torch.stack(distances).diff(dim=0) <= 0).all()


def test_only_inputs_whose_starts_disagree_get_more_passes():
    model, x, y = problem(hidden=0)
    easy = ag.attack(model, x, y, A.Minimal(2))
    assert easy.queries.max() < 100
    assert easy.possible_fall < 0.005
    model, x, y, _ = stored()
    mixed = ag.attack(model, x, y, A.Minimal(1)).queries
    assert mixed.min() < 100 and mixed.max() > 150
    assert math.isnan(ag.attack(model, x, y, A.Minimal(1, effort=0.1)).possible_fall)


def wide_linear_problem(gaps):
    """Return inputs of 1,200 features that lead by about these gaps, with every wrong class's plane."""
    model, x = nn.Linear(1200, 12).requires_grad_(False), torch.full((len(gaps), 1200), 0.5)
    model.weight[1:] *= torch.linspace(1, 2, 11)[:, None]
    model.bias.copy_(-model(x[0]) + model.bias - torch.linspace(1, 1.2, 12) * (torch.arange(12) > 0))
    normals = model.weight[1:] - model.weight[0]
    x += torch.linalg.pinv(normals) @ torch.ones(11) * (1 - torch.tensor(gaps))[:, None]
    gaps = model(x)[:, :1] - model(x)[:, 1:]
    return (
        nn.Sequential(nn.Flatten(), model),
        x.view(-1, 3, 20, 20),
        torch.zeros(len(x)).long(),
        gaps,
        normals,
    )


@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (2, 2), (math.inf, 1)])
def test_only_a_faint_example_of_a_large_input_gets_the_short_start(norm, dual):
    model, x, y, gaps, normals = wide_linear_problem([0.02, 0.05, 2])
    adv = ag.attack(model, x, y, A.Minimal(norm), bounds=None)
    torch.testing.assert_close(adv.distance, (gaps / normals.norm(dual, 1)).amin(1), rtol=2e-3, atol=0)
    assert adv.spread.isnan().tolist() == [True, True, False]
    assert not ag.attack(model, x, y, A.Minimal(norm, effort=1.1), bounds=None).spread.isnan().any()


@pytest.mark.parametrize(("effort", "excess"), [(0.3, 1), (1, 0)])
def test_the_short_start_and_its_second_try_come_to_the_fewest_pixels(effort, excess):
    model, x, y, gaps, normals = wide_linear_problem([0.2])
    gains = normals.abs().view(11, 3, -1).sum(1).sort(descending=True).values / 2
    exact = (gains.cumsum(1) < gaps.T).sum(1).min() + 1
    adv = ag.attack(model, x, y, A.Minimal(0, effort=effort))
    assert 3 <= exact <= adv.distance <= exact + excess and adv.spread.isnan().all()


def test_a_gradient_that_falsely_promises_a_faint_example_costs_no_round():
    linear, x, y, gaps, normals = wide_linear_problem([3])

    def model(v):  # steep only at the clean input
        return linear(v) + 0.001 * (1e5 * (linear(v) - linear(x))).tanh()

    adv = ag.attack(model, x, y, A.Minimal(2, effort=0.3), bounds=None)
    torch.testing.assert_close(adv.distance, (gaps / normals.norm(2, 1)).amin(1), rtol=5e-3, atol=0)
    assert not adv.spread.isnan().any()


@pytest.mark.parametrize(("norm", "dual", "slope"), [(2, 2, 0.2), (math.inf, 1, 0.01)])
def test_the_short_start_finds_a_class_with_a_low_logit_wherever_its_guide_leads(norm, dual, slope):
    weight = torch.eye(14, 1200)
    weight[0], weight[-1] = 0, slope  # one class reads every pixel, and each other reads one
    gaps = torch.linspace(0.05, 0.1, 14)
    gaps[0] = 0
    x, y = torch.full((1, 3, 20, 20), 0.5), torch.tensor([0])

    def model(v):
        return (v.flatten(1) - 0.5) @ weight.T - gaps

    guide = None if norm == 2 else ag.attack(model, x, y, A.Minimal(2)).examples
    with open_classifier(model, x) as classifier:
        adv = PlannedAttack(classifier, x, y, A.Minimal(norm), AttackOptions(), guide=guide).run()
    assert adv.predicted == 13 and adv.spread.isnan().all()
    torch.testing.assert_close(adv.distance[0], gaps[-1] / weight[-1].norm(dual), rtol=5e-3, atol=0)


def test_a_guide_saves_passes_and_a_row_without_one_is_searched_as_usual():
    model, x, y, _, _ = wide_linear_problem([0.02, 0.05])
    guide = torch.stack([ag.attack(model, x, y, A.Minimal(2)).examples[0], x[1]])
    with open_classifier(model, x) as classifier:
        plain, guided = (
            PlannedAttack(classifier, x, y, A.Minimal(math.inf), AttackOptions(), guide=one).run()
            for one in (None, guide)
        )
    torch.testing.assert_close(guided.distance, plain.distance, rtol=1e-3, atol=0)
    assert guided.queries[0] < plain.queries[0] and guided.queries[1] == plain.queries[1]


def test_many_faint_pixels_are_pruned_where_strong_ones_have_no_effect():
    weights = torch.rand(1600).pow(8).sort(descending=True).values

    def model(v):
        change = 10 * (v.flatten(1) - 0.5)  # a pixel's effect is greatest where this is 1
        return (weights * change * (0.5 - change**2 / 2).exp()).sum(1) - weights[:40].sum() + 0.1

    adv = ag.attack(model, torch.full((1, 1, 40, 40), 0.5), [0], A.Minimal(0, effort=0.3))
    assert 40 <= adv.distance <= 50


@pytest.mark.parametrize("classes", [100, 1000])
@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (2, 2), (math.inf, 1)])
def test_a_near_class_with_the_lowest_logit_is_found(classes, norm, dual):
    model = nn.Linear(50, classes).requires_grad_(False)
    model.weight[7] *= 200
    model.bias.copy_(-0.5 * model.weight.sum(1))
    model.bias[0] += 5
    model.bias[7] -= 60
    x, y = 0.45 + 0.1 * torch.rand(4, 50), torch.zeros(4, dtype=torch.long)
    logits = model(x)
    assert (logits.argmin(1) == 7).all()
    exact = (logits[:, 0] - logits[:, 7]) / (model.weight[7] - model.weight[0]).norm(p=dual)
    torch.testing.assert_close(
        ag.attack(model, x, y, A.Minimal(norm), bounds=None).distance, exact, rtol=1e-3, atol=0
    )


@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (2, 2), (math.inf, 1)])
def test_features_whose_scales_differ_a_millionfold(norm, dual):
    model, units, y = problem((12,), classes=2, hidden=0)
    scale = torch.logspace(-3, 3, 12)
    slope = model[-1].weight.detach().diff(dim=0) / scale
    exact = model(units).detach().diff().abs()[:, 0] / slope.norm(p=dual)
    adv = ag.attack(lambda v: model(v / scale), units * scale, y, A.Minimal(norm), bounds=None)
    torch.testing.assert_close(adv.distance, exact, rtol=5e-3, atol=0)


@pytest.mark.parametrize("features", [2, 20])
@pytest.mark.parametrize("norm", NORMS[1:])
def test_a_neighbouring_category_is_tried(features, norm):
    """The first feature is a code with no gradient. The next category is 0.05 away, and the boundary 0.2."""

    def model(v):
        return v[:, 1] - 0.5 + torch.tensor([0.0, 0.0, 1.0, 0.0])[(4 * v[:, 0]).long().clamp_max(3)]

    x = torch.full((2, features), 0.3)
    x[:, 0] = 0.45
    distance = ag.attack(model, x, torch.zeros(2).long(), A.Minimal(norm, effort=0.3)).distance
    torch.testing.assert_close(distance, torch.full((2,), 0.05), rtol=0.01, atol=0)


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), torch.relu, torch.Tensor.relu_])
def test_a_smoothed_relu_keeps_its_value_and_has_the_slope_of_a_softplus(relu):
    z = torch.randn(3, 8, requires_grad=True)
    with SmoothedBackward(Smoothing(0.5), torch.arange(3)):
        value = relu(z.clone())
    temperature = 0.5 * z.detach().std(1, correction=0, keepdim=True)
    softplus = temperature * nn.functional.softplus(z / temperature)
    assert torch.equal(value, z.relu())
    torch.testing.assert_close(*(torch.autograd.grad(one.sum(), z) for one in (value, softplus)))
