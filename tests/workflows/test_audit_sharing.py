"""What the stages of an audit take from each other, in place of finding it again."""

import math

import pytest
import torch
from prototypes import prototype_problem
from toys import with_gradient

import advgeom as ag
from advgeom.attacks import Minimal
from advgeom.attacks.confident import Confident
from advgeom.attacks.diagnostics.check import Checked
from advgeom.attacks.diagnostics.findings import finding
from advgeom.attacks.diagnostics.masking import Rivals
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.models.classifier import open_classifier
from advgeom.workflows.audit.attacking import Attacker
from advgeom.workflows.evaluation.evaluator import Evaluator
from advgeom.workflows.evaluation.plan import Plan

BARE = {"references": 0, "rubbish": 0, "boundary": False, "certify": 0}


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    monkeypatch.setattr(Plan, "of", lambda *_: Plan(checked=3, check_effort=0.3))


def mean_above_half(x):
    margin = 20 * (x.flatten(1).mean(1) - 0.5)
    return torch.stack([0 * margin, margin], 1)


@pytest.mark.parametrize(("effort", "own_attacks"), [(0.3, []), (0.1, [2, math.inf])])
def test_the_check_attacks_only_if_the_audits_attacks_are_too_short(effort, own_attacks, monkeypatch):
    run, norms = Rivals.run, []
    monkeypatch.setattr(Rivals, "run", lambda *given: norms.append(given[3].norm) or run(*given))
    model, data = prototype_problem()
    result = ag.audit(model, data, samples=4, attacks="l2,linf", effort=effort, **BARE)
    assert result.check.verdict == "sound" and norms == own_attacks
    held_out = torch.ones(len(data.y_test), dtype=torch.bool).index_fill(0, result.indices, False)
    alone = ag.calibrate(model, data.x_test[held_out], data.y_test[held_out])
    assert result.calibration.temperature == pytest.approx(alone.temperature)


def test_the_audit_takes_the_nearer_examples_that_its_check_finds(monkeypatch):
    def model(x):  # a quarter of the gradient shows, so following it takes four times the true Linf of 0.1
        return mean_above_half(with_gradient(torch.arange(4) == 0)(x))

    monkeypatch.setattr(Evaluator, "_strengthen", lambda _, adv, twin: adv)
    x, y = torch.full((6, 1, 4, 4), 0.4), torch.zeros(6).long()
    result = ag.audit(model, (x, y, x, y), attacks="linf", effort=0.3, **BARE)
    found = result.attacks["linf"]
    assert not result.check.reliable
    assert (found.distance < 0.2).sum() == 3 and (found.distance > 0.39).sum() == 3
    assert (found.distance >= 0.1).all() and (model(found.examples).argmax(1) == 1).all()


@pytest.mark.parametrize(
    ("effort", "failed", "searches"), [(0.3, "convergence", 0), (1, "convergence", 1), (0.3, "noise", 1)]
)
def test_attacks_that_were_only_cut_short_get_no_search_without_gradients(
    effort, failed, searches, monkeypatch
):
    searched, check = [], ag.Check(findings=[finding(failed, 1, 0, "It failed.")])
    monkeypatch.setattr(Evaluator, "check", lambda *_: Checked(check, rows=torch.arange(0)))
    monkeypatch.setattr(Evaluator, "_strengthen", lambda _, adv, twin: searched.append(adv) or adv)
    result = ag.audit(*prototype_problem(), samples=2, attacks="l2", effort=effort, **BARE)
    assert len(searched) == searches and not result.check.reliable


def test_the_l2_examples_guide_the_other_norms(monkeypatch):
    run, guides = Minimal.run, {}
    monkeypatch.setattr(
        Minimal, "run", lambda one, task: guides.update({one.norm: task.guides}) or run(one, task)
    )
    monkeypatch.setattr(Attacker, "strengthen", lambda _, found, *__: found)
    result = ag.audit(*prototype_problem(), samples=4, attacks="linf,l2", effort=0.3, **BARE)
    assert list(result.attacks) == ["linf", "l2"] and guides[2] is None
    assert torch.equal(guides[math.inf], result.attacks["l2"].examples)


@pytest.mark.parametrize("target", [None, 1])
def test_confident_examples_are_the_nearest_with_a_guide_or_without(target):
    x, y = 0.3 + 0.1 * torch.rand(4, 16), torch.zeros(4).long()
    guide = torch.cat([x[:1], x[1:] + 0.2 * torch.rand(3, 16)])
    options = AttackOptions(confidence=0.95, target=target)
    with open_classifier(mean_above_half, x) as classifier:
        found = PlannedAttack(classifier, x, y, Confident(hasty=True), options, guide=guide).run()
    torch.testing.assert_close(found.distance, 4 * (0.5 + math.log(19) / 20 - x.mean(1)), rtol=0.005, atol=0)
    assert (found.confidence >= 0.95).all()


def test_a_confident_example_leaves_a_guide_whose_class_levels_off():
    def model(x):  # class 1 is the nearer, but it takes 0.49 to be sure of it, and under 0.4 for class 2
        first, second = x[:, :8].sum(1) / 8**0.5, x[:, 8:].sum(1) / 8**0.5
        slow = torch.minimum(40 * (first - 0.1), 2 + 2.8 * (first - 0.15))
        return torch.stack([0 * first, slow, 40 * (second - 0.25)], 1)

    x, y = torch.zeros(2, 16), torch.zeros(2).long()
    guide = ag.attack(model, x, y, Minimal(2, effort=0.3))
    with open_classifier(model, x) as classifier:
        options = AttackOptions(confidence=0.95)
        found = PlannedAttack(classifier, x, y, Confident(), options, guide=guide.examples).run()
    assert guide.predicted.tolist() == [1, 1] and found.predicted.tolist() == [2, 2]
    assert found.distance.tolist() == pytest.approx(
        [0.25 + math.log(19 * (1 + math.exp(-4))) / 40] * 2, rel=0.01
    )


def test_long_strides_grow_the_same_rubbish_on_a_linear_model_in_fewer_passes():
    short, long = (ag.rubbish(mean_above_half, torch.rand(2, 64), n=4, stride=stride) for stride in (1, 16))
    torch.testing.assert_close(long.examples, short.examples, rtol=0, atol=1.01 / 255)
    assert long.success.all() and long.queries.sum() < short.queries.sum() / 2
