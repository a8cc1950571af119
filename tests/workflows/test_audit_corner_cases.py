"""Inputs that narrow rules leave no example, rejected inputs under rotation, and suggested commands."""

import math
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from short_audits import checked, short_audit  # noqa: F401
from torch import nn

import advgeom as ag
from advgeom.attacks import fallback
from advgeom.attacks.run import PlannedAttack
from advgeom.cli import main
from advgeom.workflows.audit.call import Call
from advgeom.workflows.audit.findings import findings
from advgeom.workflows.evaluation.evaluator import Evaluator

QUICK = {"attacks": "l2", "effort": 0.1, "rubbish": 0, "references": 0}
# The class is whether the sum is above 1.2. With the first column fixed, the last row cannot get there.
X, Y = torch.tensor([[0.9, 0.8], [0.6, 0.2], [0.1, 0.5]]), torch.tensor([1, 0, 0])
SECOND_COLUMN = ag.Constraints(mask=torch.tensor([False, True]))


def summing():
    model = nn.Linear(2, 1).requires_grad_(False)
    model.weight.fill_(1)
    model.bias.fill_(-1.2)
    return model


def labels(x):
    return (x.sum(1) > 1.2).long()


@pytest.mark.parametrize("model", [summing(), labels], ids=["gradients", "labels"])
def test_an_input_without_an_example_is_explained_and_alone_searched_again(model, monkeypatch):
    searched = []
    monkeypatch.setattr(Evaluator, "_strengthen", lambda _, adv, twin: searched.append(adv.inputs) or adv)
    result = ag.audit(model, (X, Y, X, Y), constraints=SECOND_COLUMN, certify=0, **QUICK)
    assert result.distance("l2").tolist() == pytest.approx([0.5, 0.4, math.inf], rel=0.02)
    assert torch.equal(torch.cat(searched), X[2:])
    (reason,) = result.check.reasons
    assert "1 of 3 inputs" in reason and "no example at all" in reason


def test_a_comparison_counts_no_failure_on_an_input_that_is_proven_safe(monkeypatch):
    monkeypatch.setattr(fallback, "CLIMBS", 0)  # They take long to find nothing.
    monkeypatch.setattr(fallback, "NOISE_ROUNDS", 0)
    monkeypatch.setattr(Evaluator, "minimal_methods", lambda _: {"l2": ag.attacks.Minimal(2, effort=0.1)})
    monkeypatch.setattr(Evaluator, "budget_method", lambda *_: ag.attacks.PGD(0.45, norm=2, steps=5))
    monkeypatch.setattr(Evaluator, "_strengthen", lambda _, adv, twin: adv)
    models = {"old": summing(), "new": summing()}
    options = {"constraints": SECOND_COLUMN, "effort": 0.1, "references": 0}
    result = ag.compare(models, (X, Y, X, Y), budget=0.45, norm=2, **options)
    assert [(row["check"], row["robust_accuracy"]) for row in result.table()] == [("passed", 2 / 3)] * 2


def test_the_methods_paragraph_lists_no_class_names_and_gives_no_advice():
    class Estimator:
        classes_ = ("fair", "poor")

        def predict(self, frame):
            return np.where(frame["age"] > 40, "fair", "poor")

    frame = pd.DataFrame({"age": range(20, 60)})
    data = frame, Estimator().predict(frame)
    methods = ag.compare([Estimator(), Estimator()], data, samples=2, effort=0.1).methods()
    assert "Kept as whole numbers" in methods and "DecisionBased (norm L2; queries" in methods
    assert "fair" not in methods and "`" not in methods


def test_the_check_does_not_repeat_an_audits_searches(checked, monkeypatch):  # noqa: F811
    runs, plan = [], PlannedAttack.__init__

    def record(attack, classifier, x, y, method, *others):
        runs.append(method)
        plan(attack, classifier, x, y, method, *others)

    monkeypatch.setattr(PlannedAttack, "__init__", record)
    result = ag.audit(labels, (X, Y, X, Y), effort=0.5)
    searches = [method.norm for method in runs if isinstance(method, ag.attacks.DecisionBased)]
    assert searches == [2, math.inf, 2]  # The last goes on from the first, to test its convergence.
    assert result.check.verdict == "gradient-free"


def test_an_input_that_is_rejected_when_clean_is_not_accurate_under_rotation():
    def model(images):  # It rejects dark images, and gives all others class 0 unless they are white.
        brightest = images.amax((1, 2, 3))
        return torch.stack([0 * brightest, brightest - 0.9, 0.2 - brightest], 1)

    x, y = torch.tensor([0.5, 0.1]).view(2, 1, 1, 1).repeat(1, 1, 4, 4), torch.tensor([0, 0])
    spatial = ag.attacks.Spatial(degrees=0, pixels=1, shifts=2)
    result = ag.audit(ag.Classifier(model, reject=2), (x, y, x, y), spatial=spatial, **QUICK)
    assert result.accuracy == result.summary()["spatial"]["accuracy"] == 0.5
    assert result.gated("spatial_accuracy") == (0.5, 0)
    assert "The worst rotation and shift leave an accuracy of 50.0%." in [
        one.claim for one in findings(result)
    ]


def test_a_function_may_reject_with_a_label_above_the_datas_classes():
    def cautious(x):
        return labels(x).where((x.sum(1) - 1.2).abs() > 0.1, 7)

    result = ag.audit(cautious, (X, Y, X, Y), reject=7, **QUICK | {"attacks": "linf", "effort": 0.3})
    assert result.distance("linf").tolist() == pytest.approx([0.3, 0.25, 0.35], rel=0.05)


def test_a_suggested_command_passes_on_default_rotations_and_open_bounds(monkeypatch, tmp_path):
    def audit(model, data, spatial=None, bounds="auto", **others):
        raise SystemExit((spatial, bounds))

    call = Call.of(
        audit, {"model": "m", "data": "d", "spatial": True, "bounds": (0, math.inf), "others": None}
    )
    monkeypatch.setattr(ag, "audit", audit)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(call.only(["spatial", "bounds"]).in_shell("audit"))[1:])
    assert stop.value.code == ([30, 3], (0, math.inf))


def test_a_suggested_call_keeps_the_levels_of_png_files_and_needs_no_folder(tmp_path):
    x = X[:2].view(2, 1, 1, 2).mul(255).round() / 255
    model = nn.Sequential(nn.Flatten(), summing())
    call = ag.audit(model, (x, Y[:2], x, Y[:2]), out=tmp_path, png=True, certify=0, **QUICK).call
    assert call.values["levels"] == 256 and "png" not in call.values


def test_the_suggested_gate_adds_to_those_of_the_audit():
    options = {"budget": 0.01, "certify": 0, "fail_under": {"l2": 0.1}, **QUICK}
    result = ag.audit(summing(), (X, Y, X, Y), **options)
    assert "fail_under={'l2': 0.1, 'robust_accuracy': 0.29}" in result.recommendations[-1].python
    gated = replace(result, settings=result.settings | {"fail_under": {"robust_accuracy": 0.9}})
    assert "0.29" not in "".join(one.python for one in gated.recommendations)
