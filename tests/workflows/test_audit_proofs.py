"""The audit's proofs, on a model whose distances are known exactly."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import advgeom as ag
from advgeom.cli import app
from advgeom.workflows.audit import findings
from advgeom.workflows.evaluation import proofs

QUICK = {"attacks": "linf", "rubbish": 0, "references": 0, "effort": 0.3}
X = torch.tensor([[0.9, 0.1], [0.3, 0.7], [0.6, 0.4], [0.8, 0.2]])  # at Linf distances 0.4, 0.2, 0.1 and 0.3
Y = torch.tensor([0, 1, 0, 1])  # the last is misclassified
DATA = X, Y, X, Y


def test_a_default_audit_proves_radii_and_gates_on_them(tmp_path):
    result = ag.audit(nn.ReLU(), DATA, budget=0.15, out=tmp_path, **QUICK)
    assert [row["certified_radius"] for row in result.rows()] == pytest.approx([0.4, 0.2, 0.1, 0], rel=0.01)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["budget"]["certified_accuracy"] == summary["budget"]["robust_accuracy"] == 0.5
    assert summary["certified"]["median_radius"] == pytest.approx(0.2, rel=0.01)
    assert result.shortfalls(certified_accuracy=0.5) == []
    assert result.shortfalls(certified_accuracy=0.6) == ["certified_accuracy is 0.5, below 0.6."]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "is proven safe within" in page
    assert "dashed line" in page
    assert "proven" in [line.get_label() for line in result.plot().axes[0].lines]
    assert torch.equal(
        ag.load(tmp_path / "results.safetensors").certificate.radius, result.certificate.radius
    )


def test_the_page_says_when_the_proofs_are_too_loose():
    result = ag.audit(nn.ReLU(), DATA, **QUICK)
    result = replace(result, certificate=replace(result.certificate, radius=result.certificate.radius / 5))
    assert "The proven lower bounds are too loose to help." in [f.claim for f in findings.findings(result)]


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (nn.Softplus(), {}, "softplus"),
        (nn.ReLU(), {"certify": 0}, "switched off"),
    ],
)
def test_an_audit_without_proofs_says_why_and_fails_their_gate(model, options, reason):
    result = ag.audit(model, DATA, budget=0.5, **QUICK | options)
    assert result.certificate is None
    assert result.summary()["budget"]["certified_accuracy"] is None
    assert reason in result.shortfalls(certified_accuracy=0.1)[-1]


def test_costly_proofs_run_only_on_request(monkeypatch):
    monkeypatch.setattr(proofs, "estimated_work", lambda graph: 1e12)
    assert "--certify" in ag.audit(nn.ReLU(), DATA, **QUICK).why_uncertified
    assert ag.audit(nn.ReLU(), DATA, certify=0.05, **QUICK).certified_accuracy(0.15) == 0.5


def test_a_single_trial_begins_where_a_few_inputs_show_that_proofs_end(monkeypatch):
    monkeypatch.setattr(proofs, "LEAST_WORK", 0)
    result = ag.audit(nn.ReLU(), DATA, **QUICK)
    assert result.certificate.settings["crown_trials"] == 1
    assert result.certificate.tightness() > 0.98


def test_the_command_gates_on_certified_accuracy(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=X.numpy(), y_train=Y.numpy(), x_test=X.numpy(), y_test=Y.numpy())
    arguments = [
        "audit",
        "torch.nn:ReLU",
        "--data",
        str(tmp_path / "data.npz"),
        "--out",
        str(tmp_path / "out"),
    ]
    arguments += [
        "--attacks",
        "linf",
        "--rubbish",
        "0",
        "--references",
        "0",
        "--fail-under",
        "certified_accuracy=0.6",
    ]
    assert CliRunner().invoke(app, arguments).exit_code == 2  # it needs a budget
    run = CliRunner().invoke(app, [*arguments, "--budget", "0.25"])
    assert run.exit_code == 3
    assert "Certified accuracy: 25" in run.output
