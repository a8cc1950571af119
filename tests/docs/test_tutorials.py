"""Each tutorial runs as it is written, with shorter attacks, and every conclusion in its text must hold."""

import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import advgeom as ag

DOCS = Path(__file__).parents[2] / "docs"
TRANSCRIPTS = runpy.run_path(str(DOCS / "transcripts.py"))
OUTPUT = re.compile(r"^```text\n(.*?)^```", re.M | re.S)
SHORTER = {
    "training.hardening.FEWEST_UPDATES": 200,
    "attacks.minimal.staircase.STEPS": 5,
}


@pytest.fixture
def follow(tmp_path, monkeypatch, briefly):
    """Give a function that runs a page, and returns the names that its code defined."""
    for result in (ag.Audit, ag.Comparison, ag.Populations):
        monkeypatch.setattr(result, "page", lambda result: "")  # The reports have tests of their own.
    for constant, value in SHORTER.items():
        monkeypatch.setattr(f"advgeom.{constant}", value)

    def run(page, quoted=()):
        """`quoted` lists the phrases of the output that the text explains."""
        fresh, names = TRANSCRIPTS["run_page"](DOCS / page, tmp_path)
        for text in (fresh, (DOCS / page).read_text("utf-8")):
            printed = " ".join(" ".join(OUTPUT.findall(text)).split())
            assert [phrase for phrase in quoted if phrase not in printed] == []
        assert {file.name for file in tmp_path.glob("*.png")} == set(re.findall(r"images/(.+\.png)", fresh))
        return names

    yield run
    sys.modules.pop("model", None)  # A tutorial imports its model.py, and other tests have their own.


def robust_accuracies(comparison):
    return {(row["model"], row["budget"]): row["robust_accuracy"] for row in comparison.table()}


def test_audit_and_harden(follow):
    quoted = ["within L∞ 0.1:", "Certified accuracy", "Check: passed", "Confident L2", "weakest input"]
    names = follow("tutorials/audit-and-harden.md", [*quoted, "advgeom harden", "is more robust than"])
    summary, comparison = names["audit"].summary(), names["comparison"]

    assert summary["test_accuracy"] > 0.9
    assert summary["budget"]["certified_accuracy"] <= summary["budget"]["robust_accuracy"] < 0.15
    assert summary["attacks"]["l0"]["median_distance"] < 10
    assert summary["attacks"]["linf"]["median_distance"] < 0.07
    assert all(attack["trace"]["crossed"] < 0.5 for attack in summary["attacks"].values())
    assert summary["confident"]["trace"]["crossed"] > 0.5

    gains = {key: gain.value for key, gain in comparison.differences["after"].items()}
    assert comparison.verdict("after") == "more robust" and gains["accuracy"] >= 0
    assert gains["linf"] > max(gains["l0"], gains["l1"], gains["l2"])
    assert robust_accuracies(comparison)["after", 0.1] > 0.6
    assert comparison.distance("after", "linf").nanmedian() < 0.2
    inputs = names["audit"].attacks["linf"].inputs
    assert len(names["model"](inputs).argmax(1).unique()) == 10


def test_evaluate_a_defence(follow, tmp_path, monkeypatch):
    monkeypatch.setattr(ag, "check", partial(ag.check, samples=3, effort=0.1))
    monkeypatch.setattr(ag, "compare", partial(ag.compare, certify=0))
    quoted = ["gradient is zero", "adaptive ['BPDA", "three bits: mixed", "PGD training: more robust"]
    names = follow("tutorials/evaluate-a-defence.md", quoted)
    pgd, defended, x, y = (names[name] for name in ("accuracy_under_pgd", "defended", "x", "y"))

    assert pgd(names["plain"], x, y) < 0.5
    assert pgd(defended, x, y) == (defended(x).argmax(1) == y).float().mean() > 0.9

    robust = robust_accuracies(names["result"])
    assert robust["three bits", 0.1] < robust["plain", 0.1] < robust["PGD training", 0.1]
    assert robust["plain", 0.05] < min(robust["three bits", 0.05], robust["PGD training", 0.05])
    distances = names["result"].distance("three bits", "linf")
    assert ((distances - 1 / 14).abs() < 0.01).float().mean() > 0.5
    assert {"table.tex", "methods.tex"} <= {file.name for file in (tmp_path / "paper").iterdir()}


def test_compare_neurons(follow):
    quoted = ["higher curvature toward other neurons", "more selectivity relative to its controls"]
    both = follow("tutorials/compare-neurons.md", quoted)["both"]
    relu, lca = both.medians["relu"], both.medians["lca"]

    assert both["relu"].curvature.iso.nan_to_num().abs().max() < 1e-3
    assert both["lca"].paths.planes.iso[0] > 0.02  # the neuron in the picture
    assert lca["iso_comparison"].value > lca["iso_random"].value > 0
    assert relu["selected"].value == relu["control_selected"].value
    assert relu["selected"].value > lca["control_selected"].value > lca["selected"].value


def test_the_picture_of_curvature(follow):
    curvature = follow("glossary.md")["curvature"]
    assert torch.allclose(curvature.iso.float(), torch.tensor([0, 0.3, -0.3]), atol=0.005)
