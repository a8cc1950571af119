"""One contract for every method, on models that are composed from random parts.

The judge here is the user's own plain call. In two dimensions, brute force on a grid gives the truth.
"""

import copy
import math
import random
from itertools import cycle

import pytest
import torch
from torch import nn
from toys import METHODS, NORMS, OPENINGS, A, name

import advgeom as ag

pytestmark = [
    pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning"),
    pytest.mark.usefixtures("short_square_searches"),
]

ROWS = 6
GRID = 301  # points along each side of the unit square
CLASSES = 3


def category(x):
    """Read the first feature as a code with three values."""
    flat = x.flatten(1)
    code = (2.999 * flat[:, 0]).long()
    return torch.cat([x.new_tensor([0.9, 0.1, 0.5])[code][:, None], flat[:, 1:]], 1).view_as(x)


PREPROCESSING = {
    "plain": lambda x: x,
    "normalised": lambda x: (x - 0.4) / 0.25,
    "normalised in place": lambda x: x.sub_(0.4).div_(0.25),
    "rounded": lambda x: (15 * x).round() / 15,
    "floored": lambda x: (255 * x).floor() / 255,
    "clipped": lambda x: x.clamp(0.15, 0.85),
    "category": category,
}
CONTINUOUS = ("plain", "normalised", "normalised in place")


class Branches(nn.Module):
    """One layer that feeds two branches, only one of which has a batch norm."""

    def __init__(self, shape, outputs):
        super().__init__()
        image = len(shape) == 3
        self.stem = nn.Conv2d(shape[0], 4, 1) if image else nn.Linear(shape[0], 4)
        self.norm = nn.BatchNorm2d(4) if image else nn.BatchNorm1d(4)
        self.norm.running_var.uniform_(0.2, 2)
        self.head = nn.Linear(4 * math.prod(shape[1:]), outputs)

    def forward(self, x):
        hidden = self.stem(x)
        return self.head((self.norm(hidden).tanh() + (hidden - 0.2).relu()).flatten(1))


def linear(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs))


def perceptron(shape, outputs):
    return nn.Sequential(
        *linear(shape, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(), nn.Linear(12, outputs)
    )


BODIES = {"linear": linear, "perceptron": perceptron, "branches": Branches}


def reject_to_first_class(logits, x):
    p = logits.softmax(1)
    return p.where(p.amax(1, keepdim=True) >= 0.7, p.new_tensor([1, 0, 0]))


def reject_to_extra_class(logits, x):
    p = logits.softmax(1)
    return torch.cat([p, (p.amax(1, keepdim=True) < 0.6).to(p)], 1)


def two_exits(logits, x):
    early, late = logits.softmax(1), (logits.roll(1, 1) / 2 + logits).softmax(1)
    return early.where(early.amax(1, keepdim=True) > 0.8, late)


def prior_correction(logits, x):
    p = logits.softmax(1) * logits.new_tensor([0.1, 0.2, 0.7])
    return p / p.sum(1, keepdim=True)


def veto_in_place(logits, x):
    p = logits.softmax(1).clone()
    p[x.flatten(1)[:, 1] > 0.7, 0] = 0
    return p


# Each rule takes the logits and the raw input.
RULES = {
    "logits": lambda z, x: z,
    "softmax": lambda z, x: z.softmax(1),
    "log softmax": lambda z, x: z.log_softmax(1),
    "sigmoids": lambda z, x: z.sigmoid(),
    "reject": reject_to_first_class,
    "reject class": reject_to_extra_class,
    "two exits": two_exits,
    "prior": prior_correction,
    "log prior": lambda z, x: z.softmax(1).log() + z.new_tensor([-2, 0, -1]),
    "costs": lambda z, x: -z.softmax(1) @ z.new_tensor([[0, 1, 1], [4, 0, 1], [2, 3, 0]]),
    "permutation": lambda z, x: z.softmax(1)[:, [2, 0, 1]],
    "merged classes": lambda z, x: z.softmax(1) @ z.new_tensor([[1, 0], [0, 1], [0, 1]]),
    "ties": lambda z, x: (4 * z.softmax(1)).round() / 4,
    "tied logits": lambda z, x: z.relu(),
    "one hot": lambda z, x: nn.functional.one_hot(z.softmax(1).argmax(1), CLASSES).float(),
    "veto": veto_in_place,
}
SINGLE_LOGITS = {
    "one logit": lambda z, x: z[:, 0],
    "one logit with a dead zone": lambda z, x: z * (z.abs() > 1),
}
SINGLE_PROBABILITIES = {
    "sigmoid": lambda z, x: z.sigmoid(),
    "flipped sigmoid": lambda z, x: 1 - z.sigmoid(),
    "squared sigmoid": lambda z, x: z.sigmoid()[:, 0] ** 2,
    "sigmoid with a reject rule": lambda z, x: z.sigmoid() * (z.sigmoid() > 0.8),
    "sigmoid with a veto": lambda z, x: z.sigmoid() * (x.flatten(1)[:, 1:2] < 0.7),
}
ALL_RULES = RULES | SINGLE_LOGITS | SINGLE_PROBABILITIES


class Observer(nn.Module):
    """Writes to a buffer in evaluation mode too, and lets that buffer bend later passes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, logits):
        scaled = logits * (1 - self.passes)
        self.passes += 1
        return scaled


class OverriddenTrain(nn.Module):
    """Knows its mode only from the calls to `train`."""

    sign = -1

    def train(self, mode=True):
        self.sign = -1 if mode else 1
        return super().train(mode)

    def forward(self, logits):
        return self.sign * logits


STATES = {"stateless": nn.Identity, "observer": Observer, "overridden train": OverriddenTrain}


class Composed(nn.Module):
    """A model from one part of each kind, left in training mode. The seed decides all but the rule."""

    def __init__(self, seed, shape, rule, preprocessing=PREPROCESSING):
        super().__init__()
        torch.manual_seed(seed)
        choose = random.Random(seed).choice
        self.parts = [choose(list(kind)) for kind in (preprocessing, BODIES, STATES)]
        self.rule = rule
        self.hidden = choose([False, False, True])  # whether the attack gets a lambda around it
        self.body = BODIES[self.parts[1]](shape, CLASSES if rule in RULES else 1)
        self.state = STATES[self.parts[2]]()
        with torch.no_grad():  # so that several classes occur in the unit box
            raw = self.eval().body(PREPROCESSING[self.parts[0]](torch.rand(256, *shape)))
        self.register_buffer("centre", raw.mean(0))
        self.register_buffer("gain", 3 / raw.std(0))
        self.train()

    def forward(self, x):
        logits = (self.body(PREPROCESSING[self.parts[0]](x.clone())) - self.centre) * self.gain
        return ALL_RULES[self.rule](self.state(logits), x)

    def answer(self, x):
        """Classify as the user would, with a fresh copy in evaluation mode."""
        with torch.no_grad():
            scores = copy.deepcopy(self).eval()(x)
        if self.rule in RULES:
            return scores.argmax(1)
        return (scores.flatten() > (0 if self.rule in SINGLE_LOGITS else 0.5)).long()

    def snapshot(self):
        tensors = {key: value.tolist() for key, value in self.state_dict().items()}
        modes = [(part.training, getattr(part, "sign", None)) for part in self.modules()]
        return tensors, modes, [(weight.requires_grad, weight.grad) for weight in self.parameters()]


def size(perturbation, norm):
    if norm == 0 and perturbation.ndim == 4:
        return perturbation.ne(0).any(1).sum((1, 2)).double()
    return torch.linalg.vector_norm(perturbation.flatten(1).double(), norm, dim=1)


def attack_under_contract(model, x, method, target=None, levels=None):
    """Run an attack, check all that it promises, and return its result."""
    y, before = model.answer(x), model.snapshot()
    given = (lambda inputs: model(inputs)) if model.hidden else model
    result = ag.attack(given, x, y, method, target=target, levels=levels)
    assert model.snapshot() == before

    together = model.answer(result.examples)
    alone = torch.cat([model.answer(row[None]) for row in result.examples])
    assert torch.equal(result.predicted, together)
    assert torch.equal(result.predicted, alone)
    assert torch.equal(result.success, together != y if target is None else together == result.targets)

    distance = size(result.examples - x, method.measure)
    torch.testing.assert_close(result.distance, distance.where(result.success, math.inf).float())
    assert (distance <= method.limit + (1e-6 if levels else 1e-7)).all()
    assert ((result.examples >= 0) & (result.examples <= 1)).all()
    if levels:
        assert torch.equal((result.examples * (levels - 1)).round() / (levels - 1), result.examples)
    return result


def brute_force(model, x, norm):
    """Return the distance to the nearest grid point of another class, which the truth cannot exceed."""
    side = torch.linspace(0, 1, GRID)
    grid = torch.cartesian_prod(side, side)
    answers = model.answer(grid)
    distances = []
    for point, label in zip(x, model.answer(x), strict=True):
        # The lines through the input hold the points that differ from it in one feature.
        lines = torch.cat([torch.cartesian_prod(side, point[1:]), torch.cartesian_prod(point[:1], side)])
        points = torch.cat([grid, lines, point[None]])
        classes = torch.cat([answers, model.answer(points[len(grid) :])])
        distances.append(size(points - point, norm).where(classes != label, math.inf).min())
    return torch.stack(distances).float()


EVERY_METHOD = [
    *OPENINGS,
    *(method for method in METHODS if not isinstance(method, A.Minimal)),
    *(A.Standard(budget, norm=norm) for norm, budget in zip(NORMS, (2, 1.5, 0.8, 0.4), strict=True)),
]


@pytest.mark.parametrize(
    ("seed", "rule", "method"), list(zip(range(len(ALL_RULES)), ALL_RULES, cycle(EVERY_METHOD))), ids=name
)
def test_the_users_own_call_confirms_every_result(seed, rule, method):
    choose = random.Random(f"options {seed}").choice
    shape, levels, target = (
        choose([(2,), (6,), (3, 2, 2)]),
        choose([None, 256]),
        choose([None, None, "random"]),
    )
    model = Composed(seed, shape, rule)
    x = torch.randint(256, (ROWS, *shape)) / 255
    assert attack_under_contract(model, x, method, target, levels).success.any()


def test_an_example_just_past_a_jump_holds_in_any_batch():
    """One of these inputs lies so near a jump that a share of its distance is lost in rounding."""
    model = Composed(150, (6,), "ties")
    assert attack_under_contract(model, torch.rand(16, 6), A.CarliniWagner()).distance.min() < 0.002


@pytest.mark.parametrize(
    ("seed", "rule", "norm"),
    [
        (0, "softmax", 0),
        (1, "reject", 1),
        (2, "two exits", 2),
        (3, "prior", math.inf),
        (4, "permutation", 1),
        (5, "merged classes", 2),
        (6, "squared sigmoid", math.inf),
    ],
)
def test_minimal_finds_what_brute_force_finds(seed, rule, norm):
    model, x = Composed(seed, (2,), rule, CONTINUOUS), torch.rand(ROWS, 2)
    result = attack_under_contract(model, x, A.Minimal(norm))
    assert result.success.all()
    assert (result.distance <= 1.02 * brute_force(model, x, norm)).all()


@pytest.mark.parametrize(("seed", "rule", "norm"), [(7, "reject", math.inf), (8, "two exits", math.inf)])
def test_standard_fools_the_inputs_that_brute_force_fools(seed, rule, norm):
    model, x = Composed(seed, (2,), rule), torch.rand(2 * ROWS, 2)
    nearest = brute_force(model, x, norm)
    budget = 1.02 * nearest.median().item()
    assert attack_under_contract(model, x, A.Standard(budget, norm=norm)).success[nearest <= budget].all()
