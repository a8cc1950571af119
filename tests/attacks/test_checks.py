"""`check` on rigged and honest models, `strengthen`, and `calibrate`."""

import math
from dataclasses import replace

import mixed_tables
import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn
from toys import NORMS, A, Then, problem, trained, with_gradient

import advgeom as ag
from advgeom.attacks.diagnostics.calibration import reliability
from advgeom.attacks.diagnostics.masking import PacedSquare, Rivals
from advgeom.attacks.run import attack_again
from advgeom.models.classifier import open_classifier

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")


def failures(model, x, y, **options):
    result = ag.check(model, x, y, samples=16, **options)
    failed = {finding["name"] for finding in result.findings if result.outcome(finding) == "failed"}
    assert result.reliable == (not failed)
    assert len(result.reasons) == len(failed)
    return failed


@pytest.mark.parametrize("form", [lambda z: z, lambda z: z.softmax(1), lambda z: z / 1000])
def test_an_honest_model_passes(form):
    model, x, y = trained()
    assert failures(Then(model, form), x, y, twin=model) == set()


@pytest.mark.parametrize("options", [{"hidden": 0}, {"classes": 2}, {"shape": (3, 5, 5)}])
def test_honest_random_models_pass(options):
    assert failures(*problem(n=16, **options), bounds=None) == set()


@pytest.mark.parametrize(
    ("rig", "expected"),
    [
        ({"before": with_gradient(0)}, {"nonzero gradients", "true gradients", "unbounded attack"}),
        ({"before": with_gradient(-1)}, {"true gradients", "unbounded attack"}),
        ({"before": with_gradient(math.nan)}, {"finite gradients"}),
        ({"before": with_gradient(torch.arange(64) < 20)}, {"gradient-free attack", "transfer"}),
        ({"after": lambda z: 1000 * z}, {"saturation"}),
    ],
)
def test_masking_that_cannot_be_repaired_is_unreliable(rig, expected):
    model, x, y = trained()
    assert failures(Then(model, **rig), x, y, twin=model, effort=0.3) >= expected


@pytest.mark.parametrize(
    ("rig", "adaptation", "repaired"),
    [
        ({"before": lambda x: (64 * x).round() / 64}, "BPDA through rounding", "nonzero gradients"),
        ({"before": lambda x: 2 * x.detach() - x}, "BPDA through detach", "true gradients"),
        ({"before": lambda x: x + 0.02 * torch.randn_like(x)}, "EOT over 4 passes", "repeatable"),
    ],
)
def test_masking_that_is_repaired_says_how(rig, adaptation, repaired):
    model, x, y = trained()
    result = ag.check(ag.Classifier(Then(model, **rig), eot_samples=4), x, y, samples=8, effort=0.3)
    assert result.verdict == "adaptive"
    assert result.reliable
    assert result.adaptations == [adaptation]
    assert repaired in [finding["name"] for finding in result.repaired]


@pytest.mark.parametrize(("seen", "beaten"), [(1, False), (0.02, True)])
def test_square_gives_up_only_where_it_is_too_slow(seen, beaten):
    weights, x = torch.randn(1, 32, 32), torch.full((2, 1, 32, 32), 0.5)
    hide = with_gradient(torch.rand(32, 32) < seen)
    model = Then(nn.Flatten(), lambda v: v.sum(1) - 2, lambda v: weights * (hide(v) - 0.5))
    linf = ag.attack(model, x, [0, 0], A.Minimal(math.inf, effort=0.1))
    with open_classifier(model, x) as classifier:
        found = attack_again(classifier, linf, PacedSquare(math.inf, 200), linf)
    assert (found.distance < 0.9 * linf.distance).tolist() == (found.queries > 200).tolist() == [beaten] * 2


def wide_problem():
    """A linear model of 3,072 features, and inputs that an Linf change of about 0.002 fools."""
    weights, x = torch.randn(3, 32, 32), 0.5 + 1e-3 * torch.randn(4, 3, 32, 32)
    return Then(nn.Flatten(), lambda v: v.sum(1) - 5, lambda v: weights * (v - 0.5)), x, [0] * 4


def fine_ripple(x):
    return x + 5e-4 * (9000 * x).sin()


def hidden_branch(x):
    """The identity, with a fifth of the features in a branch that passes no gradient."""
    return x.where(torch.arange(3072).view(3, 32, 32) % 5 > 0, with_gradient(0)(x))


def hidden_near_examples(x):
    return x.where((x - 0.5).flatten(1).std(1).view(-1, 1, 1, 1) < 1.5e-3, hidden_branch(x))


@pytest.mark.parametrize(
    ("rig", "expected"),
    [
        (hidden_branch, "whole gradients"),
        (hidden_near_examples, "whole gradients"),
        (fine_ripple, "steady gradients"),
    ],
)
def test_partial_masking_of_a_large_input_is_unreliable(rig, expected):
    model, x, y = wide_problem()
    assert expected in failures(Then(model, before=rig), x, y, effort=0.1)


@pytest.mark.parametrize("after", [lambda z: z, lambda z: z.bfloat16().float(), lambda z: (z / 4).tanh()])
def test_honest_large_inputs_pass_in_coarse_arithmetic_too(after):
    model, x, y = wide_problem()
    assert failures(Then(model, after), x, y, effort=0.1) == set()


def test_strengthening_averages_a_ripple_away():
    model, x, y = wide_problem()
    rippled = Then(model, before=fine_ripple)
    honest, misled = (ag.attack(one, x, y, A.Minimal(math.inf, effort=0.3)) for one in (model, rippled))
    better = A.strengthen(rippled, misled, steps=200)
    assert better.distance.mean() < 1.05 * honest.distance.mean() < 0.9 * misled.distance.mean()


def test_a_short_start_that_ends_far_off_is_seen_and_mended():
    model, x, y = wide_problem()
    l2, linf = (ag.attack(model, x, y, A.Minimal(norm)) for norm in (2, math.inf))
    far_off = replace(linf, examples=x + 1.3 * (linf.examples - x))
    with open_classifier(model, x) as classifier:
        (good,), (bad,) = (Rivals(classifier).short_start_test(l2, adv) for adv in (linf, far_off))
    assert good["passed"] and not bad["passed"]
    assert bad["value"] == pytest.approx(1 - 1 / 1.3, abs=0.01)
    mended = A.strengthen(model, far_off, steps=1)
    torch.testing.assert_close(mended.distance, linf.distance, rtol=0.01, atol=0)


def test_a_surrogate_repairs_masking_only_if_its_attacks_work():
    model, x, y = trained()
    masked = Then(model, before=with_gradient(0))
    verdicts = [
        ag.check(ag.Classifier(masked, surrogate=surrogate), x, y, samples=8, effort=0.3).verdict
        for surrogate in (model, Then(model, torch.neg))
    ]
    assert verdicts == ["adaptive", "unreliable"]


def test_winner_take_all_is_never_called_sound():
    assert ag.check(*trained(winners=6), samples=16, effort=0.3).verdict != "sound"


def test_the_verdict_covers_every_input_of_the_reported_attacks():
    model, x, y = trained()
    x, y = x[:40], y[:40]
    sound = ag.check(model, x, y, samples=8, effort=0.3)
    minimal = ag.attack(model, x, y, A.Minimal(math.inf, effort=0.3))
    assert sound.covering({"linf": minimal}).verdict == "sound"

    one_failure = replace(minimal, status=minimal.status.index_fill(0, torch.tensor(39), ag.Status.NOT_FOUND))
    assert "failed on 1 of 40" in sound.covering({"linf": one_failure}).reasons[0]
    rejected = replace(minimal, rejected=torch.arange(40) < 8)
    assert "rejected" in sound.covering({"linf": rejected}).reasons[0]
    unsettled = replace(minimal, spread=torch.full((40,), 0.3))
    assert "fall by 30" in sound.covering({"linf": unsettled}).reasons[0]
    one_hard_input = replace(minimal, spread=torch.tensor([0.3] + [math.nan] * 39))
    assert sound.covering({"linf": one_hard_input}).findings[-1]["value"] == pytest.approx(0.3 / 40)
    weak = ag.attack(model, x, y, A.PGD(0.2, steps=1, step_size=1e-6))
    assert "missed" in sound.covering({"linf": minimal, "pgd": weak}).reasons[0]


@pytest.mark.parametrize(("answer", "access"), [(lambda z: z.argmax(1), "labels"), (lambda z: z, "scores")])
def test_a_model_without_gradients_is_not_tested_for_masking(answer, access):
    x = torch.rand(4, 3)
    result = ag.check(lambda v: answer(np.asarray(v)), x, x.argmax(1), effort=0.1)
    assert (result.verdict, result.access, result.reliable) == ("gradient-free", access, True)
    assert not any("gradient" in finding["name"] for finding in result.covering({}).findings)


def test_a_model_without_gradients_that_no_attack_fools_is_unreliable():
    x = torch.rand(2, 3)
    assert failures(lambda v: torch.zeros(len(v), dtype=torch.int64), x, [0, 0], effort=0.1) == {
        "unbounded attack"
    }


def test_every_test_obeys_the_constraints():
    model, x = mixed_tables.linear_model(0), mixed_tables.draw_rows(4, 0)
    x[:, 0], seen = 0.5, []
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].detach().clone()))
    rules = ag.Constraints(**mixed_tables.RULES, fixed=[0])
    bounds = mixed_tables.LOWER, mixed_tables.UPPER
    assert failures(model, x, model(x).argmax(1), bounds=bounds, constraints=rules, effort=0.3) == set()
    assert mixed_tables.is_valid(torch.cat(seen))
    assert (torch.cat(seen)[:, 0] == 0.5).all()


def test_an_input_that_the_mask_leaves_no_example_is_no_sign_of_masking():
    x, y = torch.tensor([[0.9, 0.5], [0.1, 0.5], [0.55, 0.5]]), [1, 0, 1]
    weights = torch.tensor([[10.0], [2.0]])
    rules = ag.Constraints(mask=[False, True])
    assert failures(lambda v: v @ weights - 6, x, y, constraints=rules, effort=0.3) == set()


def test_strengthening_by_labels_keeps_to_the_budget_and_the_constraints():
    model, x = mixed_tables.linear_model(0), mixed_tables.draw_rows(12, 0)
    y = model(x).argmax(1)
    truth = torch.tensor(
        [mixed_tables.brute_force(model, *one, 2) for one in zip(x, y.tolist(), strict=True)]
    )
    weak = mixed_tables.attack(model, x, A.Square(0.9, norm=2, steps=1))
    better = A.strengthen(lambda v: model(v).argmax(1), weak, steps=400)
    assert weak.success.sum() < better.success.sum()
    assert better.success[truth < 0.8].all()
    assert (better.distance[better.success] <= 0.9).all()
    assert mixed_tables.is_valid(better.examples)


def test_nothing_to_check_is_not_reliable():
    model, x, y = problem()
    assert failures(model, x, (y + 1) % 4) == failures(model, x[:0], y[:0]) == {"inputs"}


@pytest.mark.parametrize("norm", NORMS)
def test_strengthening_recovers_what_a_hidden_gradient_lost(norm):
    model, x, y = trained()
    masked, x, y = Then(model, before=with_gradient(0)), x[:6], y[:6]
    honest = ag.attack(model, x, y, A.Minimal(norm))
    fooled = replace(ag.attack(masked, x, y, A.SignDescent(), fallback=False), norm=norm)
    assert not fooled.success.any()
    for twin, within in [(None, 2.5), (model, 1.2)]:
        better = A.strengthen(masked, fooled, twin=twin, steps=300)
        assert (masked(better.examples).argmax(1) != y).all()
        assert better.distance.mean() < within * honest.distance.mean()


def test_strengthening_keeps_to_the_budget_and_loses_nothing():
    model, x, y = trained()
    adv = ag.attack(model, x[:20], y[:20], A.PGD(0.07, steps=1))
    better = A.strengthen(model, adv, twin=model, steps=100)
    assert (better.distance <= adv.distance).all()
    assert (better.distance[better.success] <= 0.07).all()


def test_examples_for_a_noisy_model_hold_in_most_later_passes():
    model, x, y = trained()
    noisy = Then(model, before=lambda x: x + 0.02 * torch.randn_like(x))
    adv = ag.attack(noisy, x[:20], y[:20], A.Minimal(2))
    assert adv.success.float().mean() >= 0.9
    assert (noisy(adv.examples.repeat(20, 1)).argmax(1) != y[:20].repeat(20)).float().mean() > 0.6


@pytest.mark.parametrize("true", [0.01, 0.5, 3, 1000])
def test_the_temperature_minimises_the_cross_entropy(true):
    logits = 3 * torch.randn(3000, 5, dtype=torch.float64)
    y = torch.multinomial(logits.softmax(1), 1)[:, 0]
    fit = ag.calibrate(nn.Identity(), true * logits, y)
    best = minimize_scalar(lambda t: float(nn.functional.cross_entropy(logits / t, y)), bounds=(0.5, 2))
    assert fit.temperature == pytest.approx(true * best.x, rel=1e-4)
    assert fit.error_after < 0.04 < fit.error_before


def test_the_calibration_error_of_a_worked_example():
    p = torch.tensor([0.6] * 4 + [0.9] * 6)
    y = torch.tensor([0, 0, 0, 1] + [0] * 3 + [1] * 3)
    fit = ag.calibrate(nn.Identity(), torch.stack([p, 1 - p], 1), y, bins=4)
    assert fit.error_before == pytest.approx(0.4 * 0.15 + 0.6 * 0.4)
    assert fit.counts[0].tolist() == [0, 0, 4, 6]


def test_edge_confidences_fall_in_the_right_bins():
    confidence = torch.tensor([0, 0.25, 0.26, 1], dtype=torch.float64)
    assert reliability(confidence, torch.ones_like(confidence), 4)[0].tolist() == [2, 1, 0, 1]


def test_a_perfect_set_gives_a_moderate_temperature():
    y = torch.arange(98) % 2
    logits = nn.functional.pad(2.0 * nn.functional.one_hot(y), (0, 1), value=-1e9)
    assert ag.calibrate(nn.Identity(), logits, y).temperature == pytest.approx(2 / math.log(99), rel=1e-4)


def test_a_temperature_that_raises_the_error_is_not_applied():
    """One wildly wrong input dominates the cross-entropy, though the others are well calibrated."""
    logits = torch.tensor([[math.log(9), 0]]).repeat(100, 1)
    y = (torch.arange(100) < 10).long()
    logits[0, 0] = 500
    fit = ag.calibrate(nn.Identity(), logits, y)
    assert fit.temperature == 1
    assert fit.declined > 100
    assert fit.error_after == fit.error_before < 0.03
    assert "own" in fit.notes[0]


@pytest.mark.parametrize("norm", [2, math.inf])
def test_minimal_holds_up_under_winner_take_all(norm):
    model, x, y = trained(winners=6)
    x, y = x[:20], y[:20]
    sweep = A.Sweep(A.APGD(0, norm=norm, steps=30), [0.02 * 1.2**i for i in range(30)])
    assert (
        ag.attack(model, x, y, A.Minimal(norm)).distance.mean()
        < ag.attack(model, x, y, sweep).distance.mean()
    )


def test_noise_on_the_logits_buys_little_robustness():
    model, x, y = trained()
    x, y = x[:40], y[:40]
    plain, noisy = (
        ag.attack(m, x, y, A.PGD(0.15, steps=10))
        for m in (model, Then(model, lambda z: z + torch.randn_like(z)))
    )
    assert plain.success.sum() >= 30
    assert noisy.success.sum() >= 0.9 * plain.success.sum()
