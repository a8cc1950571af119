"""`certify` against independent oracles: closed forms, brute force and a MILP."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from simulated_device import SimulatedDevice, simulated
from torch import nn

import advgeom as ag
from advgeom.verification import UnsoundProofError, reduced, search
from advgeom.verification.region import Region
from advgeom.verification.symbols import Symbol

NORMS = [math.inf, 2, 1]


def network(*widths, seed=0, activation=nn.ReLU):
    """A random network whose classes all occur in the unit cube."""
    torch.manual_seed(seed)
    layers = []
    values = torch.rand(200, widths[0])
    for width in widths[1:]:
        layer = nn.Linear(values.shape[1], width).requires_grad_(False)
        layer.weight *= 3
        layer.bias -= layer(values).mean(0) + 0.2 * layer(values).std(0) * torch.randn(width)
        layers += [layer, activation()]
        values = layers[-1](layer(values))
    return nn.Sequential(*layers[:-1])


def labelled(model, n, features):
    x = torch.rand(n, features, generator=torch.Generator().manual_seed(1))
    return x, model(x).argmax(1)


def exact_linf_distance(model, x, label):
    """Solve for the nearest point of each other class, with one binary variable for each ReLU."""
    layers = [(layer.weight.double().numpy(), layer.bias.double().numpy()) for layer in model[::2]]
    features, neurons = len(x), sum(len(bias) for _, bias in layers[:-1])
    variables = np.eye(features + 2 * neurons + 1)
    values, distance = variables[:features], variables[-1]
    constraints = [LinearConstraint(values - distance, ub=x), LinearConstraint(values + distance, lb=x)]
    start, largest = features, np.ones(features)
    for weight, bias in layers[:-1]:
        outputs, active = (variables[first : first + len(bias)] for first in (start, start + neurons))
        largest = np.abs(weight) @ largest + np.abs(bias)
        excess = outputs - weight @ values
        constraints += [
            LinearConstraint(excess, lb=bias),
            LinearConstraint(excess + largest[:, None] * active, ub=bias + largest),
            LinearConstraint(outputs - largest[:, None] * active, ub=0),
        ]
        values, start = outputs, start + len(bias)
    weight, bias = layers[-1]
    binary = np.r_[np.zeros(features + neurons), np.ones(neurons), 0]
    bounds = Bounds(0, np.r_[np.ones(features), np.full(neurons, np.inf), np.ones(neurons), 1])
    least = math.inf
    for other in set(range(len(bias))) - {label}:
        beaten = LinearConstraint((weight[other] - weight[label]) @ values, lb=bias[label] - bias[other])
        found = milp(distance, constraints=[*constraints, beaten], integrality=binary, bounds=bounds)
        least = min(least, found.fun if found.success else math.inf)
    return least


def test_radii_and_verdicts_agree_with_a_milp():
    model = network(6, 8, 8, 3)
    x, y = labelled(model, 3, 6)
    exact = torch.tensor([exact_linf_distance(model, x[row].numpy(), int(y[row])) for row in range(3)])
    methods = "crown", "alpha-crown", "branch-and-bound"
    shares = [ag.certify(model, x, y, method=method, attack=False).radius / exact for method in methods]
    assert all((share < 1).all() for share in shares)
    assert shares[0].mean() < shares[1].mean() < shares[2].mean()
    assert shares[2].min() > 0.95
    for row, distance in enumerate(exact.tolist()):
        arguments = model, x[row, None], y[row, None]
        assert ag.certify(*arguments, budget=0.99 * distance, attack=False).verified.item()
        beyond = ag.certify(*arguments, budget=1.01 * distance, attack=False)
        assert beyond.falsified.item()
        assert not beyond.verified.item()
        assert model(beyond.examples).argmax(1) != y[row]
        assert (beyond.examples - x[row]).abs().max() == beyond.distance


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU])
def test_radii_lie_just_below_those_of_brute_force(norm, activation):
    model = network(2, 12, 12, 3, seed=2, activation=activation)
    x, y = labelled(model, 3, 2)
    x[0, 0] = 0  # on a bound
    y = model(x).argmax(1)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 400)] * 2)
    distances = (x[:, None] - grid).norm(norm, dim=2)
    nearest = distances.where(model(grid).argmax(1) != y[:, None], math.inf).amin(1)
    radius = ag.certify(model, x, y, norm, effort=0.1, attack=False).radius
    assert (radius < nearest).all()
    assert (radius > 0.8 * nearest).all()


def test_sparse_products_prove_the_same(monkeypatch):
    model = network(6, 8, 8, 3)
    x, y = labelled(model, 1, 6)
    dense = ag.certify(model, x, y, attack=False)
    monkeypatch.setattr(reduced, "SPARSE_ENTRIES", 0)
    monkeypatch.setattr(reduced, "SPARSE_DENSITY", 2)
    assert ag.certify(model, x, y, attack=False).radius.item() == pytest.approx(dense.radius.item(), rel=0.02)


@pytest.mark.parametrize(("norm", "dual"), [(math.inf, 1), (2, 2), (1, math.inf)])
def test_a_linear_model_without_bounds_has_its_closed_form(norm, dual):
    model = network(5, 2)
    x, y = labelled(model, 3, 5)
    exact = model(x).diff()[:, 0].abs() / model[0].weight.diff(dim=0).norm(dual)
    proof = ag.certify(model, x, y, norm, bounds=None)
    assert ((0.99 * exact < proof.radius) & (proof.radius < exact) & (proof.radius < proof.distance)).all()


@pytest.mark.parametrize(("norm", "exact"), [(math.inf, 0.5), (2, math.hypot(0.5, 0.1)), (1, 0.6)])
def test_bounds_of_single_features_count(norm, exact):
    x, y = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    bounds = (None, torch.tensor([math.inf, 0.3]))
    assert 0.99 * exact < ag.certify(nn.Identity(), x, y, norm, bounds=bounds).radius < exact
    safe = (torch.tensor([0.6, 0]), torch.tensor([1, 0.5]))
    assert ag.certify(nn.Identity(), x, y, norm, bounds=safe, attack=False).radius == math.inf


OUTPUTS = {
    "softmax": lambda x: x.softmax(1),
    "log-softmax": nn.LogSoftmax(1),
    "logarithm of a softmax": lambda x: x.softmax(-1).log(),
    "sigmoids": torch.sigmoid,
    "one logit": lambda x: x[:, 1] - x[:, 0],
    "one sigmoid": lambda x: (x[:, 1:] - x[:, :1]).sigmoid().squeeze(),
    "one clamped probability": lambda x: (x[:, 1] - x[:, 0] + 0.5).clamp(0, 1),
    "selected": ag.Classifier(lambda x: {"a": -x, "b": x}, output="b"),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_each_form_of_output_has_the_same_boundary(name):
    x, y = torch.tensor([[0.8, 0.2], [0.3, 0.7], [0.3, 0.7]]), torch.tensor([0, 1, 0])
    proof = ag.certify(OUTPUTS[name], x, y, attack=False)
    assert (proof.radius <= torch.tensor([0.3, 0.2, 0])).all()
    assert proof.radius.tolist() == pytest.approx([0.3, 0.2, 0], abs=0.007)


TIES = {
    "sigmoids that round to 1": lambda x: (100 * x).sigmoid(),
    "sigmoids that round to 0": lambda x: (300 * x - 300).sigmoid(),
    "a flat softmax": lambda x: (4e-7 * x).softmax(1),
    "a flat sigmoid": lambda x: (1e-6 * (x[:, 1] - x[:, 0])).sigmoid(),
    "cancellation": lambda x: (x + 1e6) - 1e6,
    "underflow": lambda x: 1e-44 * x,
    "overflow": lambda x: x * 1e30 * 4e9,
    "a tie on a whole region": lambda x: (x - 0.6).relu(),
}


@pytest.mark.parametrize("name", TIES)
def test_no_radius_reaches_a_tie_even_if_only_rounding_causes_it(name):
    x = torch.tensor([[0.05, 0.9]])
    steps = torch.linspace(0, 0.5, 2000)
    wrong = ag.Classifier(TIES[name]).predict(x + steps[:, None] * torch.tensor([1, -1])) != 1
    assert 0 < steps[wrong][0] < 0.424  # the features meet at 0.425
    assert ag.certify(TIES[name], x, [1], attack=False).radius < steps[wrong][0]


def test_the_allowance_covers_a_sum_in_which_every_addition_rounds_the_same_way():
    terms = np.r_[np.float32(1), np.full(500, 0.999 * 2.0**-24, np.float32)]
    assert terms.cumsum()[-1] == 1  # in this order all the small terms are lost, though they add up to 3e-5
    layer = nn.Linear(len(terms), 1)
    layer.weight.data = torch.from_numpy(terms)[None]
    x = torch.ones(1, len(terms))
    for bias, is_proven in ((-1.0, False), (-1 + 4e-5, True)):
        layer.bias.data.fill_(bias)
        assert ag.certify(layer, x, [1], budget=0, attack=False).verified.item() == is_proven


def test_an_l2_radius_holds_where_the_squares_of_the_slopes_underflow():
    x = torch.tensor([[0.8, 0.2]], dtype=torch.float64)
    proof = ag.certify(lambda v: v * 1e-170, x, [0], norm=2, budget=0.5, attack=False, method="crown")
    assert proof.radius < math.hypot(0.3, 0.3)


def test_a_radius_that_follows_from_the_bound_on_a_vast_region_is_not_rounded_up():
    x = torch.linspace(0.2, 0.3, 8)[:, None].repeat(1, 81)
    upper = torch.ones(81).index_fill(0, torch.tensor(0), 1e15)  # of a feature that the model ignores
    options = {"norm": 1, "budget": 1e15, "bounds": (0, upper), "attack": False, "method": "crown"}
    proof = ag.certify(lambda v: v[:, 1:].sum(1) - 10, x, [1] * len(x), **options)
    assert (proof.radius < x[:, 1:].sum(1) - 10).all()


@pytest.mark.parametrize("norm", NORMS)
def test_a_budget_far_beyond_the_bounds_is_decided(norm):
    x = torch.tensor([[0.8, 0.2]], dtype=torch.float64)
    assert ag.certify(lambda v: v + torch.tensor([2, 0]), x, [0], norm, 1e200, attack=False).verified.item()


def test_misclassified_inputs_are_falsified_even_at_a_budget_of_zero():
    proof = ag.certify(nn.Identity(), torch.tensor([[0.8, 0.2]] * 2), [0, 1], budget=0)
    assert proof.verified.tolist() == [True, False]
    assert proof.falsified.tolist() == [False, True]
    assert proof.summary()["unknown"] == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_inputs_may_have_another_type_than_the_model(dtype):
    model = network(5, 2)
    x, y = labelled(model, 2, 5)
    proof = ag.certify(model, x.to(dtype), y)
    assert proof.examples.dtype == dtype
    expected = ag.certify(model, x, y, attack=False, method="crown").radius
    assert proof.radius.tolist() == pytest.approx(expected.tolist(), abs=0.003)


def test_an_earlier_attack_is_judged_again():
    x, y = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    on_another_model = ag.attack(lambda v: v - torch.tensor([0.5, 0]), x, y, ag.attacks.Minimal(math.inf))
    proof = ag.certify(nn.Identity(), x, y, budget=0.2, attack=on_another_model)
    assert proof.verified.item()
    assert proof.distance == math.inf


@pytest.mark.parametrize("budget", [None, 0.4])
def test_a_proof_past_a_confirmed_example_stops_the_run(monkeypatch, budget):
    honest = Region.of
    monkeypatch.setattr(Region, "of", lambda norm, r, low, high, _: honest(norm, r, low / 9, high / 9))
    with pytest.raises(UnsoundProofError, match="input 0"):
        ag.certify(nn.Identity(), torch.tensor([[0.8, 0.2]]), [0], budget=budget)


def test_results_repeat_resume_and_can_be_saved(tmp_path, monkeypatch):
    model = network(6, 8, 8, 3)
    x, y = labelled(model, 2, 6)
    options = {"effort": 0.05, "attack": False}
    with ag.resumable(tmp_path / "run"):
        first = ag.certify(model, x, y, **options)
        assert torch.equal(ag.certify(model, x[1:], y[1:], **options).radius, first.radius[1:])
        monkeypatch.setattr(search.InputSearch, "_crown", None)
        assert torch.equal(ag.certify(model, x, y, **options).radius, first.radius)
    assert ag.load(first.save(tmp_path / "proof.safetensors")).rows() == first.rows()
    assert len(first.plot().axes[0].lines) == 2


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_model_on_a_gpu_is_certified(kind, monkeypatch):
    check = SimulatedDevice.__torch_function__

    def after_symbols(self, func, types, *arguments):
        """Let a symbol answer first. The device then checks what that does with real tensors."""
        return NotImplemented if Symbol in types else check(self, func, types, *arguments)

    monkeypatch.setattr(SimulatedDevice, "__torch_function__", after_symbols)
    model = nn.Sequential(nn.Unflatten(1, (1, 6)), nn.MaxPool1d(2), nn.Flatten(), network(3, 6, 2))
    x, y = labelled(model, 1, 6)
    expected = ag.certify(model, x, y, effort=0.02, attack=False).radius
    with simulated(kind) as device:
        proof = ag.certify(model.to(device.device), x, y, effort=0.02, attack=False)
    assert torch.equal(proof.radius, expected)


def test_no_inputs_give_an_empty_certificate():
    assert len(ag.certify(nn.Identity(), torch.zeros(0, 2), torch.zeros(0))) == 0


@pytest.mark.parametrize(
    "options",
    [{"norm": 0}, {"budget": -1}, {"effort": 0}, {"method": "exact"}, {"attack": 1}, {"bounds": (0, 0.5)}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ag.AdvgeomError, match=next(iter(options))):
        ag.certify(nn.Identity(), torch.tensor([[0.8, 0.2]]), [0], **options)
