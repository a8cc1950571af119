"""The shortcuts of the attack loop, against the plain computations that they stand for."""

import math

import pytest
import torch
from toys import A, Then, problem

import advgeom as ag
from advgeom.attacks import task
from advgeom.attacks.goal import Goal
from advgeom.attacks.method import iterate

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("classes", [2, 10])
def test_the_cross_entropy_in_closed_form_is_that_of_autograd(targeted, classes):
    logits = torch.randn(8, classes, dtype=torch.float64) * torch.logspace(-2, 4, 8)[:, None]
    logits[0, 1], logits[1, 1] = -math.inf, math.inf
    label = torch.tensor([0, 0, 0, 1, 0, 1, 0, 1])
    goal, target = Goal(targeted), label if targeted else None
    found = goal.assess(Goal.cross_entropy, logits.requires_grad_(), label, target)
    value = goal.cross_entropy(logits, label, target)
    torch.testing.assert_close(found.value, value)
    assert torch.equal(found.margin, goal.margin(logits, label, target))
    got, want = (torch.autograd.grad(terms.sum(), logits)[0] for terms in (found.objective, value))
    torch.testing.assert_close(got[value.isfinite()], want[value.isfinite()])


class StepByStep(A.PGD):
    def run(self, task):
        for restart in range(self.restarts):
            iterate(self, task.fork(restart))


@pytest.mark.parametrize(("held", "noise", "levels"), [(1, 0, None), (1000, 0, 256), (1000, 0.01, None)])
@pytest.mark.parametrize(("budget", "norm"), [(0.03, math.inf), (0.15, 2)])
def test_recording_several_steps_at_once_changes_nothing(budget, norm, held, noise, levels, monkeypatch):
    network, x, y = problem(n=12)
    model = ag.Classifier(Then(network, lambda z: z + noise * torch.randn_like(z)), eot_samples=2)
    monkeypatch.setattr(task, "HELD_VALUES", held)
    options = {"norm": norm, "steps": 7, "step_size": budget, "restarts": 2, "keep": "strongest"}
    got, want = (
        ag.attack(model, x, y, kind(budget, **options), levels=levels) for kind in (A.PGD, StepByStep)
    )
    assert 0 < want.success.sum() < len(x)
    assert torch.equal(got.examples, want.examples)
    assert torch.equal(got.queries, want.queries) and torch.equal(got.status, want.status)
