import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from prototypes import exact_distance, prototype_problem
from toys import Then, with_gradient

import advgeom as ag
from advgeom.cli import main
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.plan import Plan

QUICK = {"samples": 30, "effort": 0.1, "references": 0}


@pytest.fixture(scope="module", autouse=True)
def short_checks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "of", lambda *_: Plan(checked=8, check_effort=0.1, gradient_free_steps=100))
        yield


@pytest.fixture(scope="module")
def rescaled():
    model, data = prototype_problem()
    return ag.compare([model, Then(model, lambda z: z / 5)], data, **QUICK)


def test_a_rescaled_copy_is_no_different(rescaled):
    result = rescaled
    assert result.summary()["verdicts"] == {"Then": "no measurable difference"}
    assert result.shortfalls() == []
    first, second = result.calibrations.values()
    assert second.temperature == pytest.approx(first.temperature / 5, rel=1e-3)
    assert result.differences["Then"]["confident"].value == pytest.approx(1, abs=0.01)


def test_ratios_match_the_exact_distances(tmp_path):
    model, data = prototype_problem(classes=2)
    tilted = prototype_problem(classes=2)[0]
    line = model.head.weight[0] - model.head.weight[1]
    sideways = torch.linalg.svd(line[None]).Vh[-1] * line.norm()
    tilted.head.weight[0] += sideways
    tilted.head.bias[0] -= sideways @ model.head.weight.mean(0) / 200
    models = {"<b>tilted</b>": tilted, "square": model}
    result = ag.compare(models, data, samples=30, effort=0.1, bounds=None, out=tmp_path)
    x, y = data.x_test[result.indices[result.attacked]], result.labels[result.attacked]
    expected = (exact_distance(model, x, y, 2) / exact_distance(tilted, x, y, 2)).log().mean().exp()
    assert result.differences["square"]["l2"].value == pytest.approx(float(expected), rel=1e-3)
    assert "l2" in result.norms("square")[0]
    assert torch.equal(*(found["confident"].targets for found in result.attacks.values()))
    assert set(result.traces) == set(models)
    assert "<b>tilted" not in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["baseline"] == "<b>tilted</b>"
    back = ag.load(tmp_path / "results.safetensors")
    assert back.rows() == result.rows()
    assert back.differences == result.differences
    assert len(back.plot().axes) == 5


def test_hiding_the_gradient_wins_nothing():
    model, data = prototype_problem()
    result = ag.compare({"plain": model, "hidden": Then(model, with_gradient(0))}, data, **QUICK)
    assert result.verdict("hidden") == "unreliable"
    assert result.differences["hidden"]["l2"].value == pytest.approx(1, abs=0.01)


def test_models_that_cannot_be_compared_are_refused():
    model, data = prototype_problem()
    for models, message in [
        ([model], "two or more"),
        (model, "two or more"),
        ([model, Then(model, lambda z: z.repeat(1, 2))], "different numbers of classes"),
        ([model, Then(model, torch.neg)], "by every model"),
        ([model, ag.Classifier(model, dropout=True)], "keeps its dropout on"),
    ]:
        with pytest.raises(ag.AdvgeomError, match=message):
            ag.compare(models, data, **QUICK)


def test_the_command_prints_the_verdict(tmp_path, capsys):
    _, data = prototype_problem()
    torch.save(prototype_problem()[0].state_dict(), weights := tmp_path / "w.pt")
    np.savez(
        tmp_path / "d.npz",
        **{part: getattr(data, part) for part in ("x_train", "y_train", "x_test", "y_test")},
    )
    (tmp_path / "m.py").write_text("from prototypes import *\ndef net():\n    return prototype_problem()[0]")
    both = [f"{tmp_path / 'm.py'}:net", "--weights", str(weights)] * 2
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "compare",
                *both,
                "--data",
                str(tmp_path / "d.npz"),
                "--samples",
                "12",
                "--effort",
                "0.1",
                "--out",
                str(tmp_path / "o"),
            ]
        )
    assert (
        "“w.pt (2)” shows no measurable difference in robustness from “w.pt (1)”" in capsys.readouterr().out
    )


def test_a_model_that_gives_up_accuracy_is_not_called_more_robust():
    model, data = prototype_problem()
    result = ag.compare(
        [model, Then(model, lambda z: z + torch.tensor([40.0, 0, 0]))], data, **QUICK | {"samples": 60}
    )
    assert result.norms("Then")[0]
    assert result.verdict("Then") == "trade-off"
    assert "less accurate" in result._repr_html_()


def test_lost_accuracy_fails_the_gate_and_lowers_the_curve():
    model, data = prototype_problem(classes=4, per_class=40)
    broken = ag.Classifier(lambda x: {"scores": model(x)[:, [1, 0, 2, 3]]}, output="scores")
    result = ag.compare({"old": model, "new": broken}, data, **QUICK)
    assert result.verdict("new") == "less accurate"
    assert result.shortfalls() == ["The accuracy of new is 42.5 points below that of old."]
    x = data.x_test[result.indices]
    exact = exact_distance(model, x, result.labels, 2).clamp_min(0)
    torch.testing.assert_close(result.distance("old", "l2"), exact, rtol=0.02, atol=0)
    starts = [line.get_ydata()[0] for line in result.plot().axes[1].lines]
    assert starts == pytest.approx([row["accuracy"] for row in result.summary()["models"].values()])
    assert starts[1] < starts[0] - 0.2
    assert result[3]["models"]["old"]["l2_distance"] == result.distance("old", "l2")[3]


def test_accuracy_is_compared_on_every_input_that_was_run(rescaled):
    labels = torch.zeros(5000).long()

    def with_errors(rows, **more):
        return Accuracy(labels=labels, predicted=labels.index_fill(0, torch.arange(rows), 1), **more)

    slightly_worse = replace(rescaled, tested={"Sequential": with_errors(80), "Then": with_errors(165)})
    assert slightly_worse.shortfalls() == ["The accuracy of Then is 1.7 points below that of Sequential."]
    assert "On 5,000 test inputs, its accuracy is 1.7 points lower" in slightly_worse._repr_html_()
    noisy = with_errors(80, passes=with_errors(1000).predicted[None])
    same_by_vote = replace(rescaled, tested={"Sequential": with_errors(80), "Then": noisy})
    assert "accuracy in a single pass of Then is 18.4 points below" in same_by_vote.shortfalls()[0]


def test_the_verdict_covers_each_models_attacks(rescaled):
    for check in rescaled.checks.values():
        assert "failed attacks" in [finding["name"] for finding in check.findings]
