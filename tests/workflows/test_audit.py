import csv
import json
import math
from dataclasses import replace

import pytest
import torch
from prototypes import exact_distance, prototype_problem
from torch import nn

import advgeom as ag
from advgeom.workflows.evaluation.methods import choose_methods, share_examples

QUICK = {"samples": 20, "attacks": "l2", "rubbish": 0, "effort": 0.5}


def strict_json(path):
    return json.loads(path.read_text(encoding="utf-8"), parse_constant=pytest.fail)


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
    result = ag.audit(lambda x: model((x * 64).round() / 64), data, out=tmp_path, **QUICK)
    adv, page = result.attacks["l2"], (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not strict_json(tmp_path / "summary.json")["reliable"] and "Unreliable" in page
    assert adv.success.all()
    assert (adv.distance / exact_distance(model, adv.inputs, adv.labels, 2)).median() < 1.5
    assert result.traces["l2"].layers == ["input", "output"] and "No layers can be seen" in page


def test_each_norm_gets_the_smallest_example_of_any(finished):
    model, *_, result = finished
    l1, l2 = result.attacks["l1"], result.attacks["l2"]
    failed = replace(l2, examples=l2.inputs, predicted=l2.labels, status=l2.status + ag.Status.NOT_FOUND)
    shared = share_examples({"l1": l1, "l2": failed})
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


def test_a_constant_model_is_neither_robust_nor_accurate(tmp_path):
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
        return {
            name: type(method).__name__
            for name, method in choose_methods(choice, torch.rand(2, 3), 1).items()
        }

    assert kinds("paper") == {"l0": "GreedyPixel", "l1": "ElasticNet", "l2": "CarliniWagner", "linf": "Sweep"}
    assert kinds("l2, cw,l2") == {"l2": "Minimal", "cw": "CarliniWagner"}
    assert kinds([ag.attacks.PGD(0.1, norm=math.inf), "linf"]) == {"linf": "PGD", "minimal_linf": "Minimal"}


def test_a_target_class_is_not_spared_the_attack_within_the_budget():
    from toys import problem

    model, x, y = problem(n=40)
    options = {"attacks": "l2", "effort": 0.1, "rubbish": 0, "references": 0}
    result = ag.audit(model, (x, y, x, y), target=int(y[0]), budget=1, **options)
    assert result.summary()["budget"]["robust_accuracy"] == 0
