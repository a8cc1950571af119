"""Each way in which a model could be called more robust than it is, on a model with known distances."""

import itertools
import math
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from toys import A, Then, problem

import advgeom as ag

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")

L2 = A.Minimal(2, effort=0.1)
LINF = A.Minimal(math.inf, effort=0.1)


def two_points(n=8):
    """Return class 0 at a first feature of 0.2, and class 1 at 0.8. The second feature is noise."""
    x, y = torch.rand(n, 2), torch.arange(n) % 2
    x[:, 0] = 0.2 + 0.6 * y
    return x, y


def halves(x):
    """Return logits whose boundary lies where the first feature is 0.5."""
    return torch.stack([0 * x[:, 1], 10 * (x[:, 0] - 0.5)], 1)


def assert_distances(result, expected, tolerance=1e-3):
    """Compare with one distance for all inputs, one for each class, or one for each input."""
    expected = torch.as_tensor(expected).flatten()
    expected = expected.repeat(len(result) // len(expected))
    torch.testing.assert_close(result.distance, expected.float(), atol=tolerance, rtol=0)


# Logic after the softmax


def reject(x):
    p = halves(x).softmax(1)
    return p.where(p.amax(1, keepdim=True) >= 0.9, torch.tensor([1.0, 0]))


def two_exits(x):
    early, late = halves(x).softmax(1), halves(x + 0.1).softmax(1)
    return early.where(early.amax(1, keepdim=True) >= 0.9, late)


def prior_correction(x):
    p = halves(x).softmax(1) * torch.tensor([0.2, 0.8])
    return p / p.sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("model", "boundary"),
    [
        (reject, 0.5 + math.log(9) / 10),
        (two_exits, 0.4),
        (prior_correction, 0.5 - math.log(4) / 10),
        (lambda x: halves(x)[:, 1].sigmoid() ** 2, 0.5 - math.log(math.sqrt(2) - 1) / 10),
    ],
    ids=["reject", "two exits", "prior", "squared sigmoid"],
)
def test_a_rule_after_the_softmax_moves_the_boundary(model, boundary):
    assert_distances(ag.attack(model, *two_points(), L2), [boundary - 0.2, 0.8 - boundary])


def test_a_rejected_input_is_moved_to_the_nearest_class_and_not_to_the_steepest():
    def model(x):
        p = torch.stack([0 * x[:, 0], 10 * (x[:, 0] - 0.3), 40 * (x[:, 1] - 0.8)], 1).softmax(1)
        return p.where(p.amax(1, keepdim=True) >= 0.9, torch.tensor([1.0, 0, 0]))

    assert_distances(ag.attack(model, torch.tensor([[0.45, 0.1]]), [0], L2), math.log(9) / 10 - 0.15)


# Steps in the model


def test_a_truncated_category_is_not_taken_for_noise():
    def model(x):
        return torch.stack([0 * x[:, 1], x[:, 1] + 0.1 * x[:, 0].long() - 0.3], 1)

    x = torch.stack([torch.full((8,), 3.0), torch.linspace(0.1, 1, 8)], 1)
    bounds = torch.tensor([3.0, -5]), torch.tensor([3.0, 5])
    result = ag.attack(model, x, torch.ones(8).long(), L2, bounds=bounds)
    assert_distances(result, x[:, 1])
    assert not result.notes


def test_rows_on_a_step_do_not_affect_the_rows_after_them():
    def model(x):
        return halves(x + 0.1 * (4 * x[:, 1:]).floor())

    x, y = two_points()
    x[:, 1] = torch.tensor([0.25] * 4 + [0.1] * 4)
    bounds = torch.tensor([0, 0.1]), torch.tensor([1, 0.25])
    together, apart = (ag.attack(model, x[first:], y[first:], L2, bounds=bounds) for first in (0, 4))
    assert torch.equal(together.examples[4:], apart.examples)


# Nothing found


def needle(x):
    """Answer 1 or 2 only within 0.01 of two points, which no gradient, noise or corner leads to."""
    near = [((x - centre).abs().amax(1) < 0.01).float() for centre in (0.4, 0.7)]
    return torch.stack([0.5 + 0 * near[0], *near], 1)


def needle_points(*centres):
    return torch.tensor(centres)[:, None].repeat(1, 6)


@pytest.mark.parametrize(("target", "distance"), [(None, 0.29), (2, 0.59)])
def test_the_fallback_starts_from_a_reference_that_meets_the_goal(target, distance):
    reference = needle_points(0.2, 0.7, 0.4), torch.tensor([0, 2, 1])
    result = ag.attack(needle, needle_points(0.1), [0], LINF, target=target, reference=reference)
    assert result.fell_back.all()
    assert_distances(result, distance, 0.002)


def test_the_fallback_never_starts_from_another_row():
    result = ag.attack(needle, needle_points(0.1, 0.4), [0, 1], LINF)
    assert result.failed.tolist() == [True, False]
    assert "No input that meets the goal could be found for 1 of 2" in result.doubts[-1]


@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize(
    ("height", "distance"),
    [(lambda x: x.amin(1) - 0.99, 0.89), (lambda x: 0.1 - (x[:, 0] - 0.6).abs(), 0.4)],
    ids=["in a corner", "inside"],
)
def test_without_references_the_fallback_tries_corners_and_noise(height, distance, target):
    def model(x):
        return torch.stack([0 * x[:, 0], height(x).clamp_min(-0.005)], 1)

    assert not ag.attack(model, needle_points(0.1), [0], A.SignDescent(steps=3), fallback=False).success
    result = ag.attack(model, needle_points(0.1), [0], A.Minimal(math.inf, effort=0.4), target=target)
    assert_distances(result, distance, 0.002)


# The optimised copy


class Convolved(nn.Module):
    """A convolution that changes nothing, and a function of its output that gives one logit."""

    def __init__(self, logit):
        super().__init__()
        self.conv, self.norm, self.logit = nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2), logit
        nn.init.dirac_(self.conv.weight)
        self.norm.running_var.fill_(100)

    def forward(self, x):
        logit = self.logit(self.conv(x), self.norm)
        return torch.stack([-logit, logit], 1)


def second_branch(h, norm):
    return (10 * norm(h) + 8 * (h - 0.45).relu()).mean((1, 2, 3)) - 0.9


def differs_in_the_copy(h, norm):
    return h.mean((1, 2, 3)) - (0.5 if h.is_contiguous() or h.max() < 0.41 else 0.7)


def raises_in_the_copy(h, norm):
    return (h.view(len(h), -1) if h.max() > 0.41 else h.flatten(1)).mean(1) - 0.5


class NeedsContiguousMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (torch.ones_like(*ctx.saved_tensors).view(-1) * gradient.flatten()).view_as(gradient)


def backward_raises_in_the_copy(h, norm):
    return NeedsContiguousMemory.apply(h).mean((1, 2, 3)) - 0.5


@pytest.mark.parametrize(
    "logit", [second_branch, differs_in_the_copy, raises_in_the_copy, backward_raises_in_the_copy]
)
def test_the_distance_is_that_of_the_model_and_not_of_its_copy(logit):
    model, x, y = Convolved(logit), torch.full((3, 2, 4, 4), 0.4), [0] * 3
    assert_distances(ag.attack(model, x, y, LINF), 0.1)
    assert ag.attack(model, x, y, A.PGD(0.11, steps=10)).success.all()


def test_an_error_of_the_model_itself_is_raised():
    def logit(h, norm):
        if h.max() > 0.41:
            raise LookupError("the model's own")
        return h.mean((1, 2, 3)) - 0.5

    with pytest.raises(LookupError, match="the model's own"):
        ag.attack(Convolved(logit), torch.full((3, 2, 4, 4), 0.4), [0] * 3, LINF)


# Batch statistics


def test_batch_statistics_are_refused_by_name():
    model = Then(nn.BatchNorm1d(2, track_running_stats=False), lambda z: halves(z + 0.5))
    with pytest.raises(ag.AdvgeomError, match="depends on the other inputs in its batch"):
        ag.attack(model, *two_points(), L2)


@pytest.mark.parametrize("rows", [4, 20])
def test_dependence_on_the_batch_near_the_boundary_is_named_and_examples_hold_alone(rows):
    def model(x):
        doubtful = (x[:, :1] - 0.5).abs() < 0.25
        return halves(x + doubtful * (x[:, 1:] - x[:, 1:].mean()).detach() / 4)

    x, y = two_points(rows)
    result = ag.attack(model, x, y, L2)
    assert any("depend on the other inputs in their batch" in note for note in result.notes)
    assert torch.equal(torch.cat([model(row[None]) for row in result.examples]).argmax(1), 1 - y)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.skipif(torch.backends.quantized.engine == "none", reason="needs a quantisation engine")
def test_a_dynamically_quantised_model_is_attacked():
    model, x, y = problem((6,), classes=2, hidden=0)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    result = ag.attack(quantised, x, y, A.Minimal(2, effort=0.4))
    assert result.success.all()
    assert (result.distance <= 1.2 * ag.attack(model, x, y, L2).distance + 0.01).all()


# Rare randomness


def sources():
    """Return ways to get a number in [0, 1) that changes from pass to pass."""
    private, counter = torch.Generator().manual_seed(0), itertools.count()
    return {
        "torch": lambda: torch.rand(()).item(),
        "numpy": np.random.rand,
        "python": random.random,
        "private torch": lambda: torch.rand((), generator=private).item(),
        "private numpy": np.random.default_rng(0).random,
        "counter": lambda: next(counter) % 5 / 5,
    }


@pytest.mark.parametrize("source", sources())
def test_a_shift_in_one_pass_of_five_is_seen(source):
    draw = sources()[source]
    model = ag.Classifier(lambda x: halves(x + 0.25 * (draw() < 0.2)), eot_samples=4)
    result = ag.attack(model, *two_points(2), A.PGD(0.35, steps=3))
    assert "stochastic" in result.notes[0]
    assert result.adaptations == ["EOT over 4 passes"]
    assert result.success.all()


@pytest.mark.parametrize("phase", range(5))
def test_a_point_that_fools_most_passes_is_judged_although_one_pass_is_far_off(phase):
    calls = itertools.count(phase)
    model = ag.Classifier(lambda x: halves(x + 0.25 * (next(calls) % 5 == 0)), eot_samples=4)
    assert ag.attack(model, *two_points(2), A.PGD(0.35, steps=3)).success.all()


@pytest.mark.parametrize("source", ["torch", "private numpy"])
def test_randomness_only_near_the_boundary_is_seen(source):
    draw = sources()[source]

    def model(x):
        near = (x[:, :1] - 0.5).abs() < 0.1
        return halves(x + near * 0.02 * (draw() - 0.5)) if near.any() else halves(x)

    result = ag.attack(ag.Classifier(model, eot_samples=2), *two_points(2), A.SignDescent(step_size=0.04))
    assert "stochastic" in result.notes[0]
    assert result.success.all()


def test_monte_carlo_dropout_is_noted_and_can_stay_on():
    model = Then(nn.Dropout(0.1), halves).eval()
    model.model.train()
    off = ag.attack(model, *two_points(2), L2)
    assert "dropout=True" in off.notes[0]
    assert_distances(off, 0.3)
    on = ag.attack(ag.Classifier(model, eot_samples=4, dropout=True), *two_points(2), A.PGD(0.35, steps=3))
    assert "stochastic" in on.notes[0]
    assert (model.training, model.model.training) == (False, True)


# Evaluation mode and buffers


class Stateful(nn.Module):
    """Moves its boundary in training mode, and with every input that it observes."""

    shift = 0.2

    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))
        self.register_buffer("passes", torch.zeros(()))

    def train(self, mode=True):
        self.shift = 0.2 if mode else 0
        return super().train(mode)

    def forward(self, x):
        logits = halves(x + self.shift + self.largest + self.passes)
        self.largest.copy_(x.detach().max())
        self.passes = self.passes + 1
        return logits


@pytest.mark.parametrize(
    "wrap",
    [lambda model: model, Then, lambda model: lambda x: model(x), lambda model: model.forward],
    ids=["module", "nested", "lambda", "bound method"],
)
def test_a_model_runs_in_its_own_evaluation_mode_with_its_own_buffers(wrap):
    model = Stateful()
    assert_distances(ag.attack(wrap(model), *two_points(), L2), 0.3)
    assert (model.training, model.shift, model.largest, model.passes) == (True, 0.2, 0, 0)


# Budgets, pixels, effort and compilers


def test_accuracy_on_levels_counts_examples_that_use_the_whole_budget():
    x = torch.stack([torch.arange(100, 128) / 255, torch.zeros(28)], 1)
    for method in (A.PGD(12 / 255, steps=10, keep="strongest"), LINF):
        result = ag.attack(halves, x, [0] * 28, method, levels=256)
        assert result.fooled_within(12 / 255).tolist() == [False] * 16 + [True] * 12
        assert result.accuracy(12 / 255) == pytest.approx(16 / 28)


@pytest.mark.parametrize(
    ("shape", "axis", "pixels"),
    [
        ((3, 5, 5), "auto", 4),
        ((5, 5, 3), "auto", 4),
        ((5, 3, 5), 1, 4),
        ((5, 5, 3), None, 11),
        ((7, 6), -1, 2),
    ],
)
def test_l0_counts_pixels_along_the_channel_axis(shape, axis, pixels):
    x, method = torch.zeros(1, *shape), A.Minimal(0, effort=0.3)
    result = ag.attack(lambda v: v.flatten(1).sum(1) - 10.5, x, [0], method, channel_axis=axis)
    assert result.distance.tolist() == [pixels]
    assert result.examples.sum() > 10.5


def test_a_high_effort_does_not_overflow():
    assert_distances(ag.attack(halves, *two_points(2), A.Minimal(math.inf, effort=10)), 0.3)


def test_a_compiled_model_is_attacked():
    assert_distances(ag.attack(torch.compile(Then(halves), backend="eager"), *two_points(), L2), 0.3)


# Results of other runs


def test_examples_from_the_cache_only_start_a_new_search(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVGEOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ADVGEOM_CACHE_GB", "1")
    x, y = needle_points(0.1), [0]
    reference = needle_points(0.7), torch.tensor([2])
    # No fingerprint sees this setting, and it changes neither the clean output nor that at the old example.
    model = ag.Classifier(needle_unless_edited)
    results = []
    for edited in ("", "yes"):
        monkeypatch.setenv("EDITED", edited)
        with ag.resumable(tmp_path / f"run{edited}"):
            results.append(ag.attack(model, x, y, LINF, reference=reference))
    first, second = results
    assert not second.fell_back.any()
    assert second.distance < 0.21 < first.distance


def needle_unless_edited(x):
    scores = needle(x)
    if os.environ["EDITED"]:
        scores[:, 2] += ((x.amin(1) > 0.3) & (x.amax(1) < 0.95)) & (scores[:, 2] == 0)
    return scores
