"""Fixtures that leave out the slow stages of an audit, for tests that are about the others."""

import pytest
import torch

import advgeom as ag
from advgeom.attacks.diagnostics.check import Checked
from advgeom.workflows.evaluation.evaluator import Evaluator
from advgeom.workflows.evaluation.plan import Plan


@pytest.fixture(autouse=True)
def short_audit(monkeypatch, request):
    """Write no page, and run the check, briefly, only in tests that also ask for `checked`."""
    monkeypatch.setattr(ag.Audit, "page", lambda result: "")
    monkeypatch.setattr(Plan, "of", lambda *_: Plan(checked=2, check_effort=0.1, gradient_free_steps=30))
    if "checked" not in request.fixturenames:
        monkeypatch.setattr(Evaluator, "check", no_check)


def no_check(evaluator, *_):
    return Checked(ag.Check(findings=[], access=evaluator.classifier.access), rows=torch.arange(0))


@pytest.fixture
def checked():
    """Mark a test whose audit runs its check."""
