import base64
import io
import json
import math
import re
import sys
from dataclasses import replace
from importlib import import_module
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image
from prototypes import prototype_problem

import advgeom as ag
from advgeom import report
from advgeom.core import results
from advgeom.report import images, words
from advgeom.report.pages import json_size
from advgeom.runtime import folder
from advgeom.workflows.audit.explorer.embedding import Explorer
from advgeom.workflows.audit.findings import findings

NAMES = ["<script>x</script>", r"$\frac{$", "猫 & \x01"]


@pytest.fixture(scope="module")
def audit():
    model, data = prototype_problem((3, 4, 5), names=NAMES, layer="<i>$a^$")
    for weights in model.parameters():
        weights /= 20  # Saturated logits would fail the check, and start a long search without gradients.
    return ag.audit(
        model,
        data,
        samples=20,
        attacks="l0,l2",
        rubbish=3,
        effort=0.05,
        certify=0,
        show_training=True,
        name="</title>",
    )


def decode(address):
    return base64.b64decode(address.split(",")[1])


def test_the_page_stands_alone_and_names_stay_text(audit):
    settings = dict(matplotlib.rcParams.items())
    page = report.page(audit)
    assert dict(matplotlib.rcParams.items()) == settings
    assert NAMES[0] not in page + audit._repr_html_() and "<i>$" not in page and page.count("</title>") == 1
    page = re.sub(r"<script>.*?</script>", "", page, flags=re.DOTALL)
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith("data:") or f'id="{link[1:]}"' in page for link in links)
    charts = [ElementTree.fromstring(decode(link)) for link in links if link.startswith("data:image/svg")]
    assert "<i>$a^$" in {text for chart in charts for text in chart.itertext()} and "猫 &amp; ?" in page
    assert "What each layer sees" in page and not re.search(
        r"\b(nan|None(?! of))\b", re.sub(r'"data:[^"]*"', "", page)
    )


def test_one_input_holds_its_row_its_examples_and_their_paths(audit):
    assert json.loads(json.dumps(list(audit))) == audit.rows() and audit[-1] == audit.rows()[-1]
    position = int(audit.attacked.nonzero()[-1])
    one, adv, path = audit[position], audit.attacks["l2"], audit.traces["l2"]
    example = one.examples["l2"]
    assert one.name == audit.names[position] and one.name in repr(one)
    torch.testing.assert_close(one.clean + example.perturbation, adv.examples[-1])
    assert example.distances["l2"] == pytest.approx(float(example.perturbation.norm()))
    assert one.distances["l2"] == min(other.distances["l2"] for other in one.examples.values())
    assert [step.ratio for step in example.path] == path.ratio[-1].tolist()

    data = prototype_problem((3, 4, 5))[1]
    nearest = int((data.x_train - example.adversarial).flatten(1).norm(dim=1).argmin())
    neighbour = example.path[0].neighbours[0]
    assert (neighbour.row, neighbour.label) == (nearest, data.y_train[nearest])
    assert torch.equal(neighbour.content, data.x_train[nearest])

    wrong = audit[int((~audit.attacked).nonzero()[0])]
    assert wrong.examples == {} and set(wrong.distances.values()) == {0} and "misclassified" in repr(wrong)
    with pytest.raises(ag.AdvgeomError, match="no traced example"):
        wrong.plot("l2")


def test_the_pictures_are_those_of_each_example(audit):
    explorer = Explorer.outline(audit).detailed(audit, 10**7)
    position = int(audit.attacked.nonzero()[0])
    strip = Image.open(io.BytesIO(decode(explorer.data["details"][position]["pictures"]["perturbations"])))
    pictures = torch.tensor(np.asarray(strip.convert("RGB"))).split(5, 1)
    for picture, example in zip(pictures, audit[position].examples.values(), strict=True):
        largest = example.perturbation.gather(0, example.perturbation.abs().argmax(0, keepdim=True))[0]
        red_over_blue = picture[..., 0].int() - picture[..., 2].int()
        shows = largest.abs() > 0.15 * largest.abs().max()
        assert torch.equal(red_over_blue.sign()[shows], largest.sign().int()[shows])
        assert (picture[largest == 0] == 255).all()


def test_details_stay_within_their_room_and_the_page_says_what_is_missing(audit):
    outline = Explorer.outline(audit)
    whole = outline.detailed(audit, 10**7)
    needed = json_size(whole.data) - json_size(outline.data)
    assert whole.notes == [] and whole.data["contents"].keys() == whole.data["neighbours"].keys()
    for room, note in (needed // 4, "weakest have room"), (needed - 100, "have room for their contents"):
        cut = outline.detailed(audit, room)
        assert json_size(cut.data) - json_size(outline.data) <= room and note in cut.notes[0]
        assert list(cut.data["details"]) == list(whole.data["details"])[: len(cut.data["details"])]


def test_rotations_and_corruptions_get_a_section(audit):
    model, _ = prototype_problem((3, 4, 5))
    spatial = ag.attack(model, audit.inputs, audit.labels, ag.attacks.Spatial(90, 1, angles=3, shifts=2))
    corruptions = ag.attacks.corruptions(model, audit.inputs, audit.labels, kinds="blur")
    wider = replace(
        audit, spatial=spatial, corruptions=corruptions, traces={}, boundaries={}, entanglement=None
    )
    page = wider.page()
    assert f"leave an accuracy of {words.percent(float(spatial.accuracy()))}" in page
    assert "".join(f"<td>{words.percent(one.value)}</td>" for one in corruptions.accuracy("blur")[1:]) in page
    fooled = ["spatial" in one.examples for one in wider]
    assert any(fooled) and fooled == (spatial.success & audit.attacked).tolist()


def test_channels_may_come_last():
    x = torch.rand(2, 3, 5, 8)
    assert images.is_image(x.movedim(1, -1)) and images.aspect(x.movedim(1, -1)) == 8 / 5
    assert images.picture(x[0].movedim(0, -1), 0, 1) == images.picture(x[0], 0, 1)


def test_layers_that_have_only_a_number_say_their_kind(audit):
    path = replace(audit.traces["l2"], layers=["input", "0.1", "relu", "2"])
    assert path.layer_titles == ["input", "0.1 (Flatten)", "relu", "2 (Linear)"]
    assert replace(path, settings={}).layer_titles == path.layers


def test_many_classes_without_images():
    model, data = prototype_problem((2, 20), classes=40, per_class=6)
    page = report.page(ag.audit(model, data, samples=10, attacks="l2", rubbish=0, effort=0.05, certify=0))
    assert '"contents":{}' in page and "by name and class only" in page
    assert "the commonest pairs" in page and re.search(r"x\[\d, \d+\]: ", page) and "image/png" not in page


@pytest.mark.parametrize(
    ("ratios", "claim"),
    [
        ([1, 1, 1, 1], "None of"),
        ([1, 0, 0, 0], "“flat”, layer 2 of the 4"),
        ([0, 1, 1, 0], "until the last layer"),
    ],
)
def test_the_words_follow_the_measurements(audit, ratios, claim):
    path = audit.traces["confident"]
    path = replace(path, ratio=torch.tensor(ratios).float().expand_as(path.ratio))
    found = findings(replace(audit, traces={"confident": path}))
    assert claim in next(finding.claim for finding in found if finding.section == "layers")
    assert (
        f"changing {math.ceil(audit.attacks['l0'].distance.quantile(0.5))} of its 20 pixels" in found[0].claim
    )


@pytest.mark.filterwarnings("ignore:Glyph")
def test_every_result_plots(audit):
    adv = audit.attacks["l2"]
    budgets, standing = adv.plot().axes[0].lines[0].get_data()
    np.testing.assert_allclose(standing, adv.accuracy(budgets))
    one = audit[int(audit.attacked.nonzero()[0])]
    for result in (audit, one, audit.traces["l2"], audit.traces["uniform"], audit.check, audit.calibration):
        result.plot().savefig(io.BytesIO(), dpi=30)
    with pytest.raises(ag.AdvgeomError, match="no page"):
        report.page(adv)


def test_large_pictures_shrink_but_one_changed_pixel_shows():
    change = torch.zeros(3, 224, 224)
    change[1, 100, 100] = -1e-3
    assert np.asarray(Image.open(io.BytesIO(decode(images.difference(change)))).convert("L")).min() < 200
    assert len(images.picture(torch.rand(3, 224, 224), 0, 1)) < 10_000


def test_rounding_never_hides_an_exception():
    assert [words.percent(share) for share in (0, 1e-5, 0.99999, 1)] == ["0%", "0.1%", "99.9%", "100%"]
    assert [words.size_below(radius) for radius in (0.02369, 1299.0, math.inf)] == ["0.0236", "1,290", "∞"]


NEW_RESULT = """
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from advgeom import Result
from advgeom.report.pages import render


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Margins(Result):
    margins: Tensor

    def columns(self):
        return {"margin": self.margins}

    def summary(self):
        return {"least": float(self.margins.min())}

    def page(self):
        return render(Path(__file__).with_name("margins.html"), summary=self.summary())
"""


def test_a_new_result_type_needs_only_its_own_folder(tmp_path, monkeypatch):
    package = tmp_path / "margins"
    package.mkdir()
    (package / "__init__.py").write_text(NEW_RESULT)
    (package / "margins.html").write_text(
        '{% extends "base.html" %}{% block content %}Least: {{ summary.least | size }}{% endblock %}'
    )
    monkeypatch.setattr(ag.workflows, "__path__", [*ag.workflows.__path__, str(tmp_path)])
    name = "advgeom.workflows.margins"
    folder.write(tmp_path / "out", import_module(name).Margins(margins=torch.tensor([0.25, 2])))

    del sys.modules[name], results._kinds["Margins"]  # as in a process that never imported the folder
    loaded = ag.load(tmp_path / "out/results.safetensors")
    del sys.modules[name], results._kinds["Margins"]
    assert loaded.rows() == [{"margin": 0.25}, {"margin": 2}]
    assert "Least: 0.25" in report.page(loaded) == (tmp_path / "out/report.html").read_text("utf-8")
