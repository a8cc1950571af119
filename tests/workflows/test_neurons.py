import csv
import json
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from prototypes import prototype_problem
from simulated_device import simulated
from torch import nn

import advgeom as ag
from advgeom import cli, report
from advgeom.data import Data
from advgeom.data.dataset import with_notes
from advgeom.models.fingerprint import weights_hash

SMALL = {"neurons": 2, "planes": 2}


def text(page):
    return re.sub(r'"data:[^"]*"|<style>.*</style>', "", page, flags=re.DOTALL)


def test_the_command_on_a_dictionary_without_its_data(tmp_path, capsys):
    lca = {"threshold": 0.1, "steps": None, "step_size": None}
    ag.networks.save(
        model := ag.networks.build("dictionary", shape=[1, 4, 4], neurons=32, lca=lca), tmp_path / "d"
    )
    with pytest.raises(SystemExit, match="0"):
        cli.main(["neurons", str(tmp_path / "d"), "--units", "7,3", "--planes", "4", "--out", str(tmp_path)])
    assert "Give --data" in capsys.readouterr().out
    result, summary = (
        ag.load(tmp_path / "results.safetensors"),
        json.loads((tmp_path / "summary.json").read_text()),
    )
    torch.testing.assert_close(result.preferred.flatten(1), model.lca.weight[[7, 3]])
    assert summary["layer"] == "lca" and summary["planes"]["random"]["median_iso"] > 0.01
    rows = list(csv.DictReader((tmp_path / "samples.csv").read_text().splitlines()))
    assert [(row["unit"], row["planes"]) for row in rows] == [("7", "8"), ("3", "8")]
    assert float(rows[1]["iso_random"]) == pytest.approx(float(result.curvature.iso[12:].quantile(0.5)))
    for kind in ("comparison", "random"):
        assert (
            f"the median is {summary['planes'][kind]['median_iso']:z.3f}"
            in (tmp_path / "report.html").read_text()
        )
    with pytest.raises(ag.AdvgeomError, match="already holds"):
        ag.neurons(tmp_path / "d", out=tmp_path)


def test_a_classifier_is_attacked_and_names_stay_text():
    model, data = prototype_problem((1, 4, 4), names=["<script>", r"$\frac{$", "c"])
    result = ag.neurons(model, data, layer="head", name="</title>", **SMALL)
    assert result.settings["preferred"] == "weights" and len(result.classifier_moves) == 4
    page = report.page(result)
    assert "<script" not in page + result._repr_html_() and page.count("</title>") == 1
    assert "Attacks on the whole classifier" in page and not re.search(r"\b(nan|None)\b", text(page))


def test_a_deep_layer_is_optimised_and_the_model_left_alone():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout(), nn.Conv2d(3, 4, 3), nn.Flatten()
    model, x = nn.Sequential(*layers), torch.rand(50, 1, 9, 9)
    state, names = torch.get_rng_state(), set(vars(model))
    result = ag.neurons(model, x, layer="4", around=3, **SMALL)
    assert model[3].training and model[1].num_batches_tracked == 0 and set(vars(model)) == names
    assert torch.equal(state, torch.get_rng_state())
    assert result.settings["preferred"] == "optimised" and result.width == 4
    assert result.preferred[:, :, 2:7, 2:7].flatten(1).norm(dim=1).min() > 0.99
    assert result.paths.responses.diff().min() > 0
    for part in (result, result.curvature, result.selectivity, result.paths, result.paths.planes):
        assert part.plot().axes[0].has_data()


def test_weights_are_not_used_behind_a_normalisation():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(3, 2, bias=False)

        def forward(self, x):
            return self.fc(x * torch.tensor([1, -5, 2]))

    result = ag.neurons(model := Model(), torch.randn(40, 3), **SMALL)
    assert torch.cosine_similarity(result.preferred, model.fc.weight * torch.tensor([1, -5, 2])).min() > 0.999
    assert "The contours are flat" in report.page(result)


def test_a_bare_layer_in_double_precision():
    result = ag.neurons(nn.Linear(5, 3).double(), torch.randn(30, 5), **SMALL)
    assert result.settings["preferred"] == "weights" and result.curvature.iso.abs().max() < 1e-9


def test_a_silent_layer_still_gets_a_report():
    model = nn.Sequential(OrderedDict(fc=nn.Linear(5, 3), hidden=nn.Linear(3, 3), off=nn.Threshold(99, 0)))
    page = report.page(ag.neurons(model, torch.rand(20, 5), layer="off", **SMALL))
    assert "2 of the 2 neurons have no preferred" in page and "No contour could be fitted" in page
    assert not re.search(r"\b(nan|None)\b", text(page))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--data, or --shape"),
        ({"shape": [4]}, "fails on"),
        ({"shape": [3], "layer": "fcc"}, "Did you mean 'fc'"),
        ({"shape": [3], "units": [2]}, "neurons 0 to 1"),
        ({"shape": [3], "units": [1, 1]}, "repeats"),
        ({"shape": [3], "around": 0}, "no data"),
        ({"shape": [3], "position": "left"}, "centre, mean, all"),
        ({"shape": [3], "planes": 0}, "planes"),
        ({"data": torch.ones(0, 3)}, "empty"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ag.AdvgeomError, match=message):
        ag.neurons(nn.Sequential(OrderedDict(fc=nn.Linear(3, 2))), **options)


def test_the_audit_finds_a_linear_boundary_flat():
    model, data = prototype_problem()
    audit = ag.audit(model, data, samples=10, attacks="linf", rubbish=0, references=0, effort=0.3)
    boundary = audit.boundaries["linf"]
    assert boundary.summary()["measured"] > 5 and boundary.curvature.nan_to_num().abs().max() < 0.01
    assert "How curved is the decision boundary" in report.page(audit) and boundary.plot().axes[0].has_data()


def test_a_classifier_object_with_its_notes_weights_and_normalisation():
    model, data = prototype_problem()
    model.register_forward_hook(lambda module, args, output: {"scores": output, "negated": -output})
    classifier = ag.Classifier(model, output="scores")
    result = ag.neurons(classifier, with_notes(data, "A guess."), layer="head", mean=0.0, std=1.0, **SMALL)
    assert len(result.classifier_moves) == 4 and result.notes == ["A guess."]
    assert result.settings["weights"] == {"source": None, "sha256": weights_hash(model)}
    assert result.settings["normalisation"] == {"mean": (0.0,), "std": (1.0,)}

    one = result[1]
    assert one.rows() == result.rows()[1:] and torch.equal(one.strongest, result.strongest[1:])
    assert one.paths.planes.units.tolist() == one.units.tolist() == result.units[1:].tolist()


def test_work_from_another_run_is_noted(tmp_path, monkeypatch):
    monkeypatch.setattr(ag.Neurons, "page", lambda result: "a page")
    monkeypatch.setenv("ADVGEOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ADVGEOM_CACHE_GB", "1")
    model, x = nn.Linear(5, 3), torch.randn(30, 5)
    assert not ag.neurons(model, x, out=tmp_path / "first", **SMALL).notes
    (note,) = ag.neurons(model, x, out=tmp_path / "second", **SMALL).notes
    assert "ADVGEOM_CACHE" in note


@pytest.mark.parametrize(("kind", "layer"), [("cuda", "head"), ("mps", "head"), ("mps", "output")])
def test_data_that_is_on_the_device_already(kind, layer):
    model, data = prototype_problem((1, 4, 4), per_class=5)
    with simulated(kind):
        model.to(kind)
        splits = (part.to(kind) for part in (data.x_train, data.y_train, data.x_test, data.y_test))
        subject = model if layer == "head" else lambda x: model(x)
        result = ag.neurons(subject, Data.from_arrays(*splits), layer=layer, scale=1, around=0, **SMALL)
        assert result.strongest.device.type == "cpu" and len(result.classifier_moves) == 4
        assert result.summary()["curvature"]["median_iso"] == pytest.approx(0, abs=0.1)


def test_a_model_that_checks_its_input_range_ends_in_a_message():
    def check(module, args):
        if args[0].min() < 0:
            raise AssertionError("negative pixels")

    model, data = prototype_problem()
    model.register_forward_pre_hook(check)
    with pytest.raises(ag.AdvgeomError, match=r"\(negative pixels\).*without that check"):
        ag.neurons(model, data, layer="head", **SMALL)


def test_a_function_may_compute_in_numpy():
    def neuron(x):
        x = np.asarray(x)
        return np.maximum(x[:, :1] - 0.3 * (x[:, 1:] ** 2).sum(1, keepdims=True), 0)

    result = ag.neurons(neuron, shape=[5], planes=2, scale=1)
    assert result.preferred[0, 0] > 0.999
    assert result.summary()["curvature"]["median_iso"] == pytest.approx(0.3, abs=0.01)
