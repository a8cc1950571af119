"""The recommendations: that they follow from the numbers, and that their commands run."""

import inspect
import math
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import advgeom
from advgeom.cli import app
from advgeom.data import ColumnRules
from advgeom.workflows.audit.call import Call
from advgeom.workflows.evaluation.plan import Plan

MODEL = """
import torch

def build():
    model = torch.nn.Linear(3, 2, bias=False)
    model.weight.data = torch.tensor([[-4.0, -0.1, 0], [4, 0.1, 0]])
    return model
"""
QUICK = {"samples": 12, "attacks": "linf", "effort": 0.05, "references": 0, "rubbish": 0, "certify": 0}
TINY = {"budget": 1e-6, "budgets": (1e-6,)}
BRIEFLY = "--epochs 1 --effort 0.02 --samples 4 --references 0"
COLUMN = "it's $HOME, net"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    x = torch.randn(150, 3, generator=torch.Generator().manual_seed(0))
    table = pd.DataFrame(x.numpy(), columns=[COLUMN, "b", "c"]).assign(label=(x[:, 0] > 0).int().numpy())
    table.to_csv(folder / "my table.csv", index=False)
    (folder / "net.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(Plan, "of", lambda *_: Plan(checked=4, check_effort=0.1, gradient_free_steps=100))
        for search in ("SHORT_SQUARE", "LONG_SQUARE", "CONTENDER_SQUARE"):
            patch.setattr(f"advgeom.attacks.standard.method.{search}", 20)
        yield folder


@pytest.fixture(scope="module")
def audit(folder):
    return advgeom.audit(
        f"{folder / 'net.py'}:build", folder / "my table.csv", budget=0.5, units="std", **QUICK
    )


def advised(audit, words):
    return next((item for item in audit.recommendations if words in item.action), None)


def called(*arguments, **options):
    given = inspect.signature(advgeom.audit).bind(*arguments, **options)
    given.apply_defaults()
    return Call.of(advgeom.audit, given.arguments)


def test_fixing_the_exploited_feature_helps(audit, folder, blank_panels):
    advice = advised(audit, COLUMN)
    assert str(folder) not in audit.page() and f"{audit.exploited[0].share:.1%}" in advice.reason
    assert CliRunner().invoke(app, shlex.split(advice.command)[1:]).exit_code == 0
    fixed = advgeom.load("advgeom-audit/results.safetensors")
    assert COLUMN not in [use.feature for use in fixed.exploited] and fixed.robust.sum() > audit.robust.sum()


@pytest.mark.filterwarnings("ignore:Robust accuracy on the held-out")
def test_the_command_for_hardening_runs(audit, blank_panels, short_side_stages):
    command = [*shlex.split(advised(audit, "Train").command)[1:], *BRIEFLY.split()]
    assert command[:1] == ["harden"] and "--budget 0.5" in shlex.join(command)
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 0, done.output


def test_the_advice_follows_the_audit(audit):
    assert advised(replace(audit, settings=audit.settings | {"trainable": False}), "Train") is None
    assert "--effort 0.25" in advised(replace(audit, access="labels"), "queries").command
    unbudgeted = replace(audit, standard=None, call=audit.call.only(["units"]))
    budget = float(advised(unbudgeted, "budget").command.split("--budget ")[1].split()[0])
    assert budget == pytest.approx(audit.summary()["median_nearest"]["linf"], rel=0.5)
    assert advised(audit, "budget") is None and advised(unbudgeted, "getting worse") is None

    tiny = replace(audit, standard=replace(audit.standard, settings=audit.standard.settings | TINY))
    assert advised(tiny, "Train") is None
    least = float(advised(tiny, "getting worse").command.split("robust_accuracy=")[1])
    assert least > 0.5 and tiny.shortfalls(robust_accuracy=least) == []


def test_objects_get_a_python_call(audit):
    for call in (called(torch.nn.Identity(), "digits"), None):  # None is what version 0.1.0 stored
        advice = advised(replace(audit, call=call), "Train")
        assert advice.command == advice.python and advice.command.startswith("advgeom.harden(model, ")


def test_a_call_survives_the_shell_and_python(monkeypatch, folder):
    rules = ColumnRules(
        fixed=[COLUMN],
        one_hot=[["a", "b"], "c_*"],
        bounds={"age": (-18, None)},
        scale={"x=y": 0.5},
        defaults=False,
    )
    options = {"budget": [4 / 255, 0.1], "norm": 2, "mean": [-0.5], "png": True, "spatial": [30, 3]}
    call = called("a b.py:f", "é.csv", constraints=rules, fail_under={"l2": 0.25}, **options)
    assert not call.changed(classes=["a, b", "c"]).fits_a_shell and call.fits_a_shell
    seen = []

    def audit(*arguments, **options):
        seen.append((arguments, options))
        raise advgeom.AdvgeomError("That is enough.")

    with monkeypatch.context() as patch:
        patch.setattr(advgeom, "audit", audit)
        CliRunner().invoke(app, shlex.split(call.in_shell("audit"))[1:])
        with pytest.raises(advgeom.AdvgeomError):
            eval(call.in_python("audit"))
    again = [called(*arguments, **options) for arguments, options in seen]
    assert [(one.values, one.rules) for one in again] == [(call.values, call.rules)] * 2


def test_no_command_names_the_home_folder(monkeypatch, folder, tmp_path):
    monkeypatch.setenv("HOME", str(home := tmp_path / "alice"))
    command = called(home / "my net.onnx", folder / "x.csv", norm=math.inf).in_shell("audit")
    words = subprocess.run(["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True).stdout
    assert "alice" not in command and Path(words.splitlines()[2]) == home / "my net.onnx"


@pytest.mark.parametrize(
    ("here", "given", "written"),
    [
        ("{top}/alice/work", "{top}/alice/work/data/x.csv", "data/x.csv"),
        ("{top}/alice/work", "{top}/alice/data/x.csv", "~/data/x.csv"),
        ("{top}", "{top}/alice/x.csv", "~/x.csv"),
        ("{top}", "{top}/data/x.csv", "data/x.csv"),
        ("{top}/alice/work", "{top}/bob/study/x.csv", "path/to/x.csv"),
        ("/", "{top}/bob/study/x.csv", "path/to/x.csv"),
        ("{top}/alice/work", "../x.csv", "../x.csv"),
    ],
)
def test_no_command_spells_out_an_absolute_path(monkeypatch, tmp_path, here, given, written):
    (tmp_path / "alice" / "work").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    monkeypatch.chdir(here.format(top=tmp_path))
    assert called("net.onnx", given.format(top=tmp_path)).values["data"] == written
