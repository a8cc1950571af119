"""Audits of data as it comes."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from prototypes import exact_distance, prototype_problem
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advgeom as ag
from advgeom.loading.data_matching import match_data, settle_bounds
from advgeom.workflows.evaluation import plan

QUICK = {"samples": 12, "attacks": "l2", "rubbish": 0, "effort": 0.5}


def test_a_table_of_unbounded_features_needs_no_options(tmp_path):
    model, data = prototype_problem()
    names, columns = ["z", "<b>$x$", "m"], [f"<i>f{i}" for i in range(6)]
    rows = [[names[y], *(x * 50 - 20).tolist()] for x, y in zip(data.x_train, data.y_train, strict=True)]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["label", *columns], *rows])
    options = QUICK | {"mean": -20, "std": 50, "classes": names, "rubbish": 3}
    result = ag.audit(model, tmp_path / "t.csv", out=tmp_path / "out", **options)
    adv, page = result.attacks["l2"], (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert result.accuracy == 1 and result.settings["bounds"] is None and result.check.reliable
    exact = 50 * exact_distance(model, (adv.inputs + 20) / 50, adv.labels, 2)
    torch.testing.assert_close(adv.distance, exact, rtol=0.01, atol=0)
    assert "&lt;i&gt;f" in page and "<i>f" not in page and "<b>$x$" not in page


def test_images_outside_the_unit_range_stay_an_error():
    y = torch.zeros(2)
    for x in (torch.randn(2, 3, 4, 4), torch.tensor([[0.0, 255], [3, 4]])):
        with pytest.raises(ag.AdvgeomError, match="outside the bounds"):
            settle_bounds("auto", ag.data.load((x, y, x, y)))


def test_loaders_give_the_audit_that_tensors_give():
    model, data = prototype_problem()
    splits = (data.x_train, data.y_train), (data.x_test, data.y_test)
    loaders = [DataLoader(TensorDataset(*split), 7, shuffle=True) for split in splits]
    ours, theirs = (ag.audit(model, source, **QUICK) for source in (loaders, data))
    assert ours.rows() == theirs.rows()
    torch.testing.assert_close(ours.traces["l2"].distance_original, theirs.traces["l2"].distance_original)


@pytest.mark.parametrize("stored", [lambda x: x.permute(0, 2, 3, 1), lambda x: x[:, :1]])
def test_channels_are_arranged_as_the_model_takes_them(stored):
    x, y = torch.rand(4, 1, 5, 6).repeat(1, 3, 1, 1), torch.arange(4) % 2
    model = nn.Sequential(nn.Conv2d(3, 2, (5, 6)), nn.Flatten())
    data = match_data([model], (stored(x), y, stored(x), y)).data
    assert torch.equal(data.x_test, x) and torch.equal(data.x_train, x)


def test_a_subset_of_the_classes_is_traced_among_its_own():
    model, data = prototype_problem(classes=8, per_class=20)
    kept = (data.y_train == 2) | (data.y_train == 5)
    x, y = data.x_train[kept], data.y_train[kept]
    result = ag.audit(model, (x, y, x, y), **QUICK)
    assert result.traces["confident"].traced.all()
    assert torch.equal(result.confident.predicted, 7 - result.confident.labels)
    alone = ag.audit(model, (x[y == 2], y[y == 2]), **QUICK)
    assert alone.attacks["l2"].success.all() and not alone.traces and "one class" in " ".join(alone.notes)


def test_a_large_model_gets_small_side_stages_and_an_estimate(monkeypatch, capsys):
    monkeypatch.setattr(plan, "LARGE_VALUES", 6)
    monkeypatch.setattr(plan, "WORTH_TELLING", 0)
    result = ag.audit(*prototype_problem(), attacks="l1,l2", samples=4)
    assert (result.check.settings["samples"], len(result.rubbish["uniform"].examples)) == (1, 1)
    assert [len(boundary.examples) for boundary in result.boundaries.values()] == [1]
    assert "expect roughly" in capsys.readouterr().err


@pytest.mark.parametrize("channels", [1, 3])
def test_png_files_still_fool_the_model(tmp_path, channels, monkeypatch):
    monkeypatch.setattr("advgeom.workflows.Audit.page", lambda result: "")
    model, data = prototype_problem(shape=(channels, 4, 5))
    data = replace(data, x_test=(data.x_test * 255).round() / 255)
    options = QUICK | {"attacks": "linf,l0", "references": 0, "out": tmp_path}
    result = ag.audit(model, data, png=True, **options)
    rows = list(csv.DictReader((tmp_path / "png/examples.csv").read_text().splitlines()))
    assert len(rows) == 2 * result.attacked.sum() == len(list(tmp_path.rglob("*.png")))
    for row in rows:
        x = torch.tensor(np.atleast_3d(Image.open(tmp_path / "png" / row["file"]))).permute(2, 0, 1) / 255
        assert model(x[None]).argmax() == int(row["predicted"]) != data.y_test[int(row["index"])]
        if row["attack"] == "linf":
            assert float(row["distance"]) == pytest.approx((x - data.x_test[int(row["index"])]).abs().max())
    (mine := tmp_path / "png/mine.png").touch()
    ag.audit(model, data, overwrite=True, **options | {"attacks": "l2"})
    assert list(tmp_path.rglob("*.png")) == [mine]


def test_png_is_refused_where_it_would_change_the_examples(tmp_path):
    for shape, options in (((6,), {}), ((1, 4, 4), {"levels": 16}), ((1, 4, 4), {"bounds": (-1, 1)})):
        with pytest.raises(ag.AdvgeomError, match="PNG files need"):
            ag.audit(*prototype_problem(shape=shape), png=True, out=tmp_path, **options)


def test_neurons_of_a_normalised_model_on_a_data_set():
    model, data = prototype_problem()
    options = {"layer": "head", "planes": 1, "scale": 0.1, "around": 1, "mean": 0, "std": 1}
    result = ag.neurons(model, TensorDataset(data.x_train, data.y_train), **options)
    torch.testing.assert_close(result.preferred, nn.functional.normalize(model.head.weight))
