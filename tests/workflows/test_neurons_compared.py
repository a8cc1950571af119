"""Comparing populations, and the headlines that their pointwise controls allow."""

import csv
import math
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import advgeom as ag
from advgeom import cli
from advgeom.report.intervals import median_interval
from advgeom.training import sparse_coding
from advgeom.workflows.neurons import populations_page
from advgeom.workflows.neurons.findings import findings
from advgeom.workflows.neurons.measures import difference, per_neuron

SMALL = {"neurons": 2, "planes": 2, "battery": False}
EARNED = re.compile("sharply tuned|more selective|less selective|broadly tuned|bend|suppressed|invariant")


class Pointwise(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def gabors(n=8, phase=0.0):
    y, x = torch.meshgrid(*[torch.arange(8) - 3.5] * 2, indexing="ij")
    angles = (torch.arange(n) * math.pi / n)[:, None, None]
    waves = (1.6 * (x * angles.sin() + y * angles.cos()) + phase).sin() * (-(x**2 + y**2) / 8).exp()
    return nn.functional.normalize(waves.flatten(1))


def first_layer(code):
    filters = nn.Linear(64, 8, bias=False)
    filters.weight.data = gabors()
    return nn.Sequential(filters, code)


def claims(study):
    return " ".join(finding.claim for finding in findings(study))


@pytest.fixture(scope="module")
def patches():
    return 2 * torch.randn(3000, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def compared(patches):
    models = {
        "threshold": first_layer(Pointwise(lambda a: (a - 3).relu())),
        "linear": first_layer(nn.Identity()),
        "<b>$\\frac{$": first_layer(ag.networks.DivisiveNormalisation(2.0)),
    }
    return ag.neurons(models, patches, layer="1", planes=3)


def test_a_threshold_earns_no_headline_but_normalisation_does(compared):
    threshold, linear, divisive = compared.studies.values()
    summary = threshold.summary()["selectivity"]
    assert (
        summary["median_selected"] < summary["median_linear_selected"] / 2
    )  # so there is something to mistake
    assert not EARNED.search(claims(threshold) + claims(linear))
    assert "bend toward" in claims(divisive) and "suppressed by a grating at right angles" in claims(divisive)
    same, different = populations_page.findings(compared)
    assert "does not differ" in same.claim and "higher curvature toward other neurons" in different.claim


@pytest.mark.parametrize("power", [1, 2])
def test_a_threshold_earns_no_headline_when_its_weights_must_be_found(patches, power):
    study = ag.neurons(lambda x: (x @ gabors()[3] - 3).relu() ** power, patches, planes=4)
    assert study.settings["preferred"] == "optimised" and not EARNED.search(claims(study))
    assert claims(study).count("not measurably different") == 2


def test_a_neuron_that_saturates_is_held_against_a_plain_threshold(patches):
    def neuron(x):  # Along its own axis nothing but its own drive divides it.
        drive = x @ gabors()[3]
        return drive.relu() ** 2 / (1e-3 + x.square().sum(1))

    study = ag.neurons(neuron, patches, planes=1, battery=False, scale=8)
    (row,) = study.rows()
    assert (
        row["selected"] < row["control_selected"] / 10
        and row["circular_variance"] < row["control_circular_variance"]
    )
    excess = per_neuron(study)["excess_selected"]
    assert float(excess) == pytest.approx(math.log2(row["selected"] / row["threshold_selected"]))
    assert row["threshold_selected"] == pytest.approx(row["linear_selected"], rel=0.05)


def test_kinds_of_plane_that_disagree_get_a_headline_each():
    def neurons(x):  # only the other neuron's direction bends the contour
        return x[:, :2] - 0.05 * x[:, :2].flip(1).relu() ** 2

    found = findings(ag.neurons(neurons, shape=[3000], scale=1, planes=3))
    assert found[0].claim.startswith("In planes toward other neurons, the contours bend toward")
    assert found[1].claim.startswith("In random planes, the contours are flat")


def test_rows_are_those_of_each_model_alone(compared, patches, tmp_path):
    alone = ag.neurons(first_layer(nn.Identity()), patches, layer="1", planes=3).rows()
    rows = [row for row in ag.load(compared.save(tmp_path / "saved")).rows() if row.pop("model") == "linear"]
    assert rows == [pytest.approx(row, nan_ok=True) for row in alone]
    gap = compared.differences("threshold", "linear")["selected"]
    medians = [
        float(compared[name].selectivity.selected.double().quantile(0.5)) for name in ("threshold", "linear")
    ]
    assert gap.low < gap.value == medians[0] - medians[1] < gap.high < 0
    with pytest.raises(ag.AdvgeomError, match="Choose from: threshold, linear"):
        compared.differences("linear", "lca")


def test_the_page_and_the_figure_keep_names_as_text(compared):
    page = compared.page()
    assert "<b>$" not in page + compared._repr_html_()
    assert not re.search(
        r"\b(nan|None|inf)\b", re.sub(r'"data:[^"]*"|<style>.*</style>', "", page, flags=re.S)
    )
    (axes,) = compared.plot(measures=["selected"]).axes
    assert [line.get_ydata()[0] for line in axes.lines[:3]] == [
        one["selected"].value for one in compared.medians.values()
    ]


def test_the_interval_of_a_difference_holds_its_level():
    random = np.random.default_rng(0)
    gaps = [
        difference(median_interval(random.lognormal(size=12)), median_interval(random.normal(size=40)))
        for _ in range(1000)
    ]
    assert 0.94 < np.mean([gap.low < 1 < gap.high for gap in gaps]) < 0.995


def test_an_energy_model_has_closed_contours_and_shares_the_scale_of_a_first_layer(patches):
    def energy(x):
        return (x @ gabors().T) ** 2 + (x @ gabors(phase=math.pi / 2).T) ** 2

    signed = ag.LCA.from_weight(gabors(), threshold=0.5, steps=5, signed=True, group_size=2)
    result = ag.neurons([energy, signed], patches[:300], **SMALL)
    length = float((patches[:300] - patches[:300].mean(0)).norm(dim=1).mean())
    assert [study.curvature.settings["scale"] for study in result.studies.values()] == pytest.approx(
        [length] * 2
    )
    assert len({study.selectivity.settings["amplitude"] for study in result.studies.values()}) == 1
    assert [row["iso_phase"] for row in result.rows()] == pytest.approx(
        [-0.25] * 2 + [math.nan] * 2, abs=0.01, nan_ok=True
    )
    assert "2 of the 2 neurons are phase-invariant" in claims(result["energy"][:2])
    assert result.notes == ["LCA: The code is signed, and a neuron's response is its positive part."]


def test_curvature_is_followed_through_the_depth():
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 6))
    result = ag.neurons(model, torch.randn(50, 5), depth=True, planes=2, scale=2)
    assert list(result.studies) == ["0", "1", "3"] and result.rows()[-1]["layer"] == "3"
    bends = [float(study.curvature.iso.nan_to_num().abs().max()) for study in result.studies.values()]
    assert bends[0] < 1e-4 and bends[1] < 1e-4 and bends[2] > 0.01
    (finding,) = populations_page.findings(result)
    assert "“3”" in finding.claim and "“0”" in finding.claim


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_coding, "TRAINING_PATCHES", 300)
    folder = tmp_path / "digits"  # which is also the name of a data set
    folder.mkdir()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(160, 80), dtype=np.uint8)).save(
        folder / "a.png"
    )
    return folder


def test_gray_patches_go_into_the_middle_of_a_colour_image(photos):
    shown = []
    colour = nn.Sequential(nn.Conv2d(3, 2, 4))
    colour.register_forward_pre_hook(lambda module, args: shown.append(args[0]))
    gray = ag.networks.build("linear-ae", shape=[1, 4, 4], neurons=3)
    result = ag.neurons(
        {"colour": colour, "gray": gray}, photos, patch_size=4, shape=(3, 8, 8), samples=50, **SMALL
    )
    patches = ag.data.natural_patches(photos, n=50, size=4, held_out=True)
    real = next(x for x in shown if len(x) == 50)
    torch.testing.assert_close(
        real[:, :, 2:6, 2:6], (0.5 + 0.1007 * patches).expand(-1, 3, -1, -1), atol=1e-3, rtol=0
    )
    assert (real[:, :, :2] == 0.5).all() and "all three channels" in result.notes[0]
    summed = colour[0].weight.sum(1).flatten(1)  # the centre of its 5 x 5 positions sees just the patch
    assert torch.cosine_similarity(result["colour"].preferred.flatten(1), summed).min() > 0.999


def test_a_dictionary_remembers_its_photographs_and_their_scale(photos, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(photos.parent))
    files = [str(tmp_path / name) for name in ("lca", "linear")]
    ag.train("dictionary", photos, out=files[0], patch_size=5, neurons=6, batches=2, lca_steps=5, threshold=2)
    ag.train("linear-ae", photos, out=files[1], patch_size=5, neurons=6, epochs=1)
    options = [
        "--neurons",
        "2",
        "--planes",
        "1",
        "--samples",
        "40",
        "--no-battery",
        "--layer",
        "linear=encoder",
    ]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["neurons", *files, *options, "--out", str(tmp_path / "out")])
    assert f"~/{photos.name}, which training read" in " ".join(capsys.readouterr().out.split())
    rows = list(csv.DictReader((tmp_path / "out" / "samples.csv").read_text().splitlines()))
    assert [row["model"] for row in rows] == ["lca"] * 2 + ["linear"] * 2 and "selected" in rows[0]
    result = ag.load(tmp_path / "out" / "results.safetensors")
    assert result["linear"].layer == "encoder" and result["lca"].preferred.shape == (2, 1, 5, 5)

    moved = shutil.move(photos, tmp_path / "moved")
    assert (
        ag.neurons(files[0], moved, samples=40, **SMALL).curvature.settings["scale"]
        == result.settings["scale"]
    )
    without = ag.neurons(files[0], **SMALL)
    assert without.curvature.settings["scale"] == pytest.approx(result.settings["scale"], rel=1e-4)
    assert "not there any more" in without.notes[0]


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({}, {}, "no models"),
        ({"a": nn.Linear(3, 2)}, {"layer": {"b": "output"}}, "Choose from: a"),
        (nn.Linear(3, 2), {"layer": ["output", "output"]}, "different names"),
        ([nn.Linear(3, 2)] * 2, {"weights": "one.pt"}, "each of the 2"),
        ([nn.Linear(3, 2), nn.Linear(4, 2)], {}, "fails on"),
    ],
)
def test_bad_input(models, options, message):
    with pytest.raises(ag.AdvgeomError, match=message):
        ag.neurons(models, torch.randn(9, 3), **options)
