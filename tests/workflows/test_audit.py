import csv
import json
import math
from dataclasses import replace

import pytest
import torch
from prototypes import exact_distance, prototype_problem
from short_audits import no_check
from simulated_device import simulated
from torch import nn
from toys import Then, problem, with_gradient

import advgeom as ag
from advgeom.attacks import PGD, Minimal
from advgeom.runtime.runner import Runner
from advgeom.workflows.audit import findings
from advgeom.workflows.evaluation.evaluator import Evaluator, share_examples
from advgeom.workflows.evaluation.methods import Catalogue
from advgeom.workflows.evaluation.plan import Plan

QUICK = {"samples": 20, "attacks": "l2", "rubbish": 0, "effort": 0.5}
UNTRACED = QUICK | {"references": 0}


def halves(x):
    """Logits whose boundary is at x0 = 0.5."""
    return torch.stack([0 * x[:, 1], 10 * (x[:, 0] - 0.5)], 1)


def two_points(n=40):
    """Both splits, with class 0 at x0 = 0.2 and class 1 at x0 = 0.8, so that every distance is 0.3."""
    x, y = torch.rand(n, 2), torch.arange(n) % 2
    x[:, 0] = 0.2 + 0.6 * y
    return x, y, x, y


def without_examples(adv, rows, status=ag.Status.NOT_FOUND):
    return replace(adv, status=adv.status.index_fill(0, torch.tensor(rows), status))


def strict_json(path):
    return json.loads(path.read_text(encoding="utf-8"), parse_constant=pytest.fail)


@pytest.fixture(autouse=True)
def short_check(monkeypatch, short_square_searches):
    """Only `finished` runs the check at its full length."""
    monkeypatch.setattr(Plan, "of", lambda *_: Plan(check_effort=0.3, gradient_free_steps=500))


@pytest.fixture
def short_search(monkeypatch, short_check):
    """For tests in which the search without gradients must run, but need not come near."""
    monkeypatch.setattr(Plan, "of", lambda *_: Plan(check_effort=0.1, gradient_free_steps=50))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    model, data = prototype_problem()
    out = tmp_path_factory.mktemp("audit")
    return model, data, out, ag.audit(model, data, out=out, samples=60, rubbish=6, budget=0.08)


def test_distances_and_robust_accuracy_are_the_exact_ones(finished):
    model, data, out, result = finished
    x, y = data.x_test[result.indices], data.y_test[result.indices]
    correct, summary = model(x).argmax(1) == y, strict_json(out / "summary.json")
    assert 0.7 < summary["accuracy"] == float(correct.double().mean()) < 1
    assert summary["reliable"] and list(summary["attacks"]) == ["l0", "l1", "l2", "linf"]
    for name, dual in (("l2", 2), ("linf", 1)):
        exact = exact_distance(model, x, y, dual).clamp_min(0)
        torch.testing.assert_close(result.distance(name), exact, rtol=0.01, atol=0)
        assert summary["attacks"][name]["success_rate"] == 1
        assert summary["attacks"][name]["median_distance"] == pytest.approx(
            float(exact[correct].quantile(0.5)), rel=0.01
        )
    assert torch.equal(result.robust, exact > 0.08)
    assert (
        0
        < summary["budget"]["robust_accuracy"]
        == float((exact > 0.08).double().mean())
        < summary["accuracy"]
    )


def test_the_folder_holds_the_whole_run(finished):
    _, _, out, result = finished
    assert {f.name for f in out.iterdir()} == {
        "report.html",
        "summary.json",
        "samples.csv",
        "results.safetensors",
    }
    loaded = ag.load(out / "results.safetensors")
    assert (loaded.rows(), repr(loaded)) == (result.rows(), repr(result))
    rows = list(csv.DictReader((out / "samples.csv").read_text().splitlines()))
    assert [float(row["l2_distance"]) for row in rows] == result.distance("l2").tolist()
    assert all((row["l2_predicted"] == "") == (row["label"] != row["predicted"]) for row in rows)


def test_samples_span_a_sorted_test_set_and_are_not_calibrated_on(finished):
    _, data, _, result = finished
    assert result.labels.bincount().min() > 10
    assert result.settings["calibration_inputs"] == len(data.x_test) - 60
    assert set(result.traces) == {"l0", "l1", "l2", "linf", "confident", "uniform", "pixels"}
    assert (result.confident.confidence >= 0.95).all()


def test_goals_use_the_calibrated_model_and_the_levels():
    model, data = prototype_problem()
    data = replace(data, x_test=(data.x_test * 255).round() / 255)
    result = ag.audit(model, data, target=2, confidence=0.7, levels=256, references=0, **QUICK)
    adv, temperature = result.attacks["l2"], result.calibration.temperature
    assert adv.success.all() and 2 not in adv.labels and not result.traces and temperature > 1.5
    reached = (model(adv.examples) / temperature).softmax(1)[:, 2]
    assert reached.min() >= 0.7 and reached.max() < 0.8
    torch.testing.assert_close(adv.examples * 255, (adv.examples * 255).round())


def test_hidden_gradients_are_called_out_and_worked_around(tmp_path):
    model, data = prototype_problem()
    result = ag.audit(lambda x: model(with_gradient(0)(x)), data, out=tmp_path, **QUICK)
    adv, page = result.attacks["l2"], (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not strict_json(tmp_path / "summary.json")["reliable"] and "Unreliable" in page
    assert adv.success.all()
    assert (adv.distance / exact_distance(model, adv.inputs, adv.labels, 2)).median() < 1.5
    assert result.traces["l2"].layers == ["input", "output"] and "No layers can be seen" in page


def test_a_repaired_gradient_is_named_and_passes_the_gates(tmp_path):
    model, data = prototype_problem()
    options = QUICK | {"budget": [1, 2], "norm": 0, "references": 0}
    result = ag.audit(lambda x: model(x.detach()), data, out=tmp_path, **options)
    summary, page = strict_json(tmp_path / "summary.json"), (tmp_path / "report.html").read_text("utf-8")
    assert (summary["verdict"], summary["adaptations"]) == ("adaptive", ["BPDA through detach"])
    assert not result.shortfalls(accuracy=0)
    assert "attacked adaptively: BPDA through detach" in page and "may still fall" in page
    assert [entry["size"] for entry in summary["budget"]["all"]] == [1, 2]
    assert sum(summary["budget"]["broken_by"].values()) == result.standard.success.sum() > 0


def test_each_norm_gets_the_smallest_example_of_any(finished):
    model, *_, result = finished
    l1, l2 = result.attacks["l1"], result.attacks["l2"]
    failed = replace(l2, examples=l2.inputs, predicted=l2.labels, status=l2.status + ag.Status.NOT_FOUND)
    shared = share_examples({"l1": l1, "l2": failed}, {"l1": Minimal(1), "l2": Minimal(2)})
    assert torch.equal(shared["l2"].distance, l1.distances["l2"]) and shared["l1"].rows() == l1.rows()
    assert torch.equal(shared["l2"].predicted, model(shared["l2"].examples).argmax(1))


def test_the_model_and_the_random_stream_are_left_alone():
    model, data = prototype_problem()
    noisy = nn.Sequential(nn.Dropout(0.9), model).train().requires_grad_()
    before = torch.get_rng_state()
    with torch.inference_mode():
        result = ag.audit(noisy, data, **QUICK)
    assert result.accuracy > 0.7 and result.check.reliable
    assert torch.equal(torch.get_rng_state(), before)
    assert noisy[0].training and all(p.requires_grad and p.grad is None for p in noisy.parameters())


def test_classes_with_too_few_references_are_left_out_of_the_trace():
    model, data = prototype_problem(classes=5, per_class=20)
    data = replace(data, x_train=data.x_train[:81], y_train=data.y_train[:81])
    result = ag.audit(model, data, **QUICK)
    adv, path = result.attacks["l2"], result.traces["l2"]
    assert torch.equal(path.traced, (adv.labels != 4) & (adv.predicted != 4)) and not path.traced.all()
    assert any("not traced" in note for note in result.notes)
    assert any("calibrated on the audited" in note for note in result.notes)


def test_a_constant_model_is_neither_robust_nor_accurate(tmp_path, short_search):
    model, data = prototype_problem()
    model.head.weight.zero_()
    with pytest.warns(ag.AdvgeomWarning, match="near chance"):
        ag.audit(model, data, out=tmp_path, **QUICK)
    summary = strict_json(tmp_path / "summary.json")
    assert (summary["attacks"]["l2"]["success_rate"], summary["attacks"]["l2"]["median_distance"]) == (
        0,
        None,
    )
    assert not summary["reliable"] and "near chance" in summary["notes"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "samples is 0"),
        ({"attacks": "l3"}, "no attack 'l3'"),
        ({"attacks": []}, "empty"),
        ({"layers": ["haed"]}, "Did you mean 'head'"),
        ({"bounds": (0, 0.1)}, "outside the bounds"),
        ({"budget": -1}, "budget is -1"),
        ({"target": "cat"}, "target"),
        ({"target": 3}, "classes 0 to 2"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"k": 61}, "Lower --k"),
        ({"weights": "w.safetensors"}, "its own weights"),
    ],
)
def test_bad_options_leave_nothing_behind(options, message, tmp_path):
    with pytest.raises(ag.AdvgeomError, match=message):
        ag.audit(*prototype_problem(), out=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_another_run_is_never_overwritten_unasked(finished):
    model, data, out, _ = finished
    for place, message in ((out, "--overwrite"), (out / "summary.json" / "below", "Cannot write")):
        with pytest.raises(ag.AdvgeomError, match=message):
            ag.audit(model, data, out=place)


def test_the_first_attack_in_a_norm_takes_its_name():
    def kinds(choice):
        return {name: type(method).__name__ for name, method in Catalogue().choose(choice).items()}

    assert kinds("paper") == {"l0": "GreedyPixel", "l1": "ElasticNet", "l2": "CarliniWagner", "linf": "Sweep"}
    assert kinds("l2, cw,l2") == {"l2": "Minimal", "cw": "CarliniWagner"}
    assert kinds([ag.attacks.PGD(0.1, norm=math.inf), "linf"]) == {"linf": "PGD", "minimal_linf": "Minimal"}


def test_a_target_class_is_not_spared_the_attack_within_the_budget():
    model, x, y = problem(n=40)
    options = {"attacks": "l2", "effort": 0.1, "rubbish": 0, "references": 0}
    result = ag.audit(model, (x, y, x, y), target=int(y[0]), budget=1, **options)
    assert result.summary()["budget"]["robust_accuracy"] == 0


def test_accuracy_rests_on_every_input_that_was_run(finished):
    _, data, out, result = finished
    summary = strict_json(out / "summary.json")
    assert (summary["test_accuracy"], summary["test_inputs"]) == (0.9, len(data.y_test))
    assert summary["accuracy"] != 0.9 == result.test_accuracy
    assert "right on 90.0% of 180 test inputs" in (out / "report.html").read_text(encoding="utf-8")
    assert not result.shortfalls(accuracy=0.9) and result.shortfalls(accuracy=0.901)


def test_an_audit_is_indexed_by_input(finished):
    *_, result = finished
    assert list(result) == result.rows() and result[-1]["index"] == result.indices[-1]


@pytest.mark.parametrize(("budget", "tone"), [(0, "good"), (0.5, "bad"), (None, "plain")])
def test_the_banners_colour_follows_the_result(budget, tone):
    result = ag.audit(halves, two_points(4), budget=budget, **UNTRACED)
    assert result.check.reliable and findings.tone(result) == tone


@pytest.mark.parametrize("attacks", [[PGD(0.01)], "pgd", [PGD(0.5, keep="strongest")]])
def test_a_weak_attack_cannot_pass_a_distance_gate(attacks, short_search):
    result = ag.audit(halves, two_points(4), **UNTRACED | {"attacks": attacks})
    assert list(result.attacks) == ["linf"] and list(result.evidence) == ["minimal_linf"]
    assert result.shortfalls(linf=0.29) == []
    assert result.shortfalls(linf=0.31)[0].startswith("linf is 0.3")
    assert "by at most 0.3" in findings.findings(result)[0].claim


def test_a_failure_counts_as_no_distance_and_no_robustness(finished):
    *_, result = finished
    rows = list(range(int(result.attacked.sum())))
    failed = {name: without_examples(adv, rows) for name, adv in result.attacks.items()}
    standard = without_examples(result.standard, rows, ag.Status.NO_GRADIENT)
    nothing = replace(result, attacks=failed, confident=None, standard=standard, certificate=None)
    assert nothing.shortfalls(l2=1e-6, robust_accuracy=0.01) == [
        f"{name} is 0, below {limit}. The attacks failed on {len(rows)} inputs, which count as 0."
        for name, limit in (("l2", "1e-06"), ("robust_accuracy", "0.01"))
    ]


def test_a_gate_takes_the_examples_of_any_attack_that_meet_the_goal(finished):
    *_, result = finished
    rows = list(range(int(result.attacked.sum())))
    failed = without_examples(result.attacks["l2"], rows)
    alone = replace(result, attacks={"l2": failed}, confident=None)
    assert torch.equal(alone.nearest("l2"), result.standard.distances["l2"])
    targeted = replace(alone, attacks={"l2": replace(failed, targets=torch.ones_like(failed.labels))})
    reached = result.standard.success & (result.standard.predicted == 1)
    assert torch.equal(targeted.nearest("l2").isfinite(), reached) and reached.any()
    assert replace(alone, settings={"confidence": 1.1}).nearest("l2").isinf().all()


def test_the_verdict_covers_the_attacks_even_if_the_check_sees_nothing(monkeypatch, short_search):
    x, y, *_ = two_points(6)
    monkeypatch.setattr(Evaluator, "check", no_check)
    result = ag.audit(lambda v: halves(with_gradient(0)(v)), (x, y, x, y), **UNTRACED)
    assert "no gradient at all on 100%" in result.shortfalls()[0]
    assert result.attacks["l2"].settings["strengthened"]


def test_a_stochastic_model_is_also_judged_in_single_passes(monkeypatch):
    def model(x):  # wrong in one pass of five
        return halves(x) * torch.where(torch.rand(len(x), 1) < 0.2, -1, 1)

    monkeypatch.setattr(Evaluator, "check", no_check)  # slow with so many passes
    options = UNTRACED | {"effort": 0.1, "samples": 4, "eot_samples": 15}
    result = ag.audit(model, two_points(200), budget=0, **options)
    summary = result.summary()
    assert summary["test_accuracy"] > 0.97 and result.tested.passes.shape == (15, 200)
    for measured in (summary["single_pass_accuracy"], summary["budget"]["single_pass_accuracy"]):
        assert measured["low"] < 0.8 < measured["high"] and measured["value"] == pytest.approx(0.8, abs=0.12)
    assert sum("stochastic" in note for note in result.notes) == 1
    assert any(reason.startswith("accuracy is 0.") for reason in result.shortfalls(accuracy=0.9))


def test_a_surrogate_and_a_twin_take_the_same_normalisation():
    seen = {"surrogate": [], "twin": []}

    def watched(role):
        return Then(nn.Identity(), lambda x: halves(x / 10 - 1), lambda x: seen[role].append(x.min()) or x)

    model = ag.Classifier(Then(nn.Identity(), lambda x: {"scores": halves(x / 10 - 1)}), output="scores")
    helpers = {"surrogate": watched("surrogate"), "twin": ag.Classifier(watched("twin"))}
    result = ag.audit(model, two_points(4), mean=-1, std=0.1, **helpers, **UNTRACED)
    assert all(values and min(values) >= 9.99 for values in seen.values())
    torch.testing.assert_close(result.distance("l2"), torch.full((4,), 0.3), atol=0.003, rtol=0)
    assert result.settings["normalisation"] == {"mean": (-1,), "std": pytest.approx((0.1,))}


def test_notes_from_every_stage_are_reported_once(monkeypatch):
    monkeypatch.setattr(Runner, "notes", ["Work was reused."])
    monkeypatch.setattr(ag.Calibration, "notes", ["The temperature was declined."])
    model = nn.Sequential(nn.Dropout(), Then(nn.Identity(), halves)).eval()
    model[0].train()
    result = ag.audit(model, two_points(4), levels=256, **UNTRACED | {"attacks": "l2,linf"})
    for words in ("reused", "declined", "dropout was in training mode", "not on the 256 levels", "left over"):
        assert sum(words in note for note in result.notes) == 1, words


def test_a_model_that_depends_on_its_batch_is_refused():
    model = nn.Sequential(nn.BatchNorm1d(2, track_running_stats=False), Then(nn.Identity(), halves))
    with pytest.raises(ag.AdvgeomError, match="other inputs in its batch"):
        ag.audit(model, two_points(), **UNTRACED)


def test_a_class_name_stays_text_in_the_list_of_png_files(tmp_path, monkeypatch):
    monkeypatch.setattr(ag.Audit, "page", lambda result: "")
    x, y, *_ = two_points(4)
    x = x[:, :1, None, None].expand(-1, 1, 4, 4)
    options = UNTRACED | {"classes": ["=1+1", "b"], "png": True, "out": tmp_path}
    ag.audit(lambda v: halves(v.flatten(1)), (x, y, x, y), **options)
    rows = csv.DictReader((tmp_path / "png/examples.csv").read_text().splitlines())
    assert {row["predicted_name"] for row in rows} == {"'=1+1", "b"}


def test_data_that_is_on_the_device_already(short_search):
    model, data = prototype_problem(per_class=4)
    with simulated("mps") as simulation:
        device = simulation.device
        parts = [part.to(device) for part in (data.x_train, data.y_train, data.x_test, data.y_test)]
        result = ag.audit(model.to(device), parts, **UNTRACED | {"samples": 3, "effort": 0.1, "budget": 0.5})
        assert result.summary()["budget"]["robust_accuracy"] == 0 and len(result.rows()) == 3
