import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from prototypes import prototype_problem
from safetensors.torch import save_file

import advgeom
from advgeom.cli import main

LAYER = "[bold]:smile:\x1b[2J"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a user's model, weights and data."""
    monkeypatch.chdir(tmp_path)
    model, data = prototype_problem(layer=LAYER)
    save_file(model.state_dict(), "w.safetensors")
    np.savez(
        "my data.npz", x_train=data.x_train, y_train=data.y_train, x_test=data.x_test, y_test=data.y_test
    )
    (tmp_path / "m.py").write_text(
        f"from prototypes import *\ndef net():\n    model = prototype_problem(layer={LAYER!r})[0]\n"
        "    model.head.weight.zero_()\n    return model"
    )

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(list(arguments))
        return end.value.code, *capsys.readouterr()

    return run


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "advgeom", "audit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--budget" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


def test_audit_takes_a_new_folder_and_prints_what_it_wrote(run, tmp_path):
    (tmp_path / "advgeom-audit").mkdir()
    options = "--weights w.safetensors --samples 20 --attacks linf --budget 8/255 --rubbish 0 --references 0"
    code, out, err = run("audit", "m.py:net", "--data", "my data.npz", *options.split())
    summary = json.loads((tmp_path / "advgeom-audit-2/summary.json").read_text())
    assert (code, err, summary["budget"]["size"]) == (0, "", 8 / 255)
    assert f"{summary['attacks']['linf']['median_distance']:.3g}" in out and "advgeom-audit-2" in out


def test_demo_leaves_a_network_that_other_commands_take(run, tmp_path, monkeypatch):
    monkeypatch.setattr(advgeom, "demo", partial(advgeom.demo, samples=8), raising=False)
    assert run("demo", "--out", "here")[0] == 0
    summary = json.loads((tmp_path / "here/summary.json").read_text())
    assert summary["accuracy"] >= 0.75 and summary["reliable"]
    assert [found["success_rate"] for found in summary["attacks"].values()] == [1] * 4
    assert "16 x 24 x 24" in run("layers", "here/network.safetensors")[1]
    assert "--overwrite" in run("demo", "--out", "here")[2]


def test_names_stay_text(run):
    out = run("layers", "m.py:net", "--shape", "6")[1]
    assert "[bold]:smile:?[2J" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("audit m.py:net --data digits", "fails on inputs of shape"),
        ("audit m.py:net --data nowhere", "no file, folder or known name"),
        ("audit nothing --data digits", "There is no file nothing"),
        ("train lenet --data digits --out x", "no network 'lenet'"),
    ],
)
def test_bad_input_gives_one_line(run, arguments, message):
    code, out, err = run(*arguments.split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and message in err


@pytest.mark.parametrize("option", ["--budget 8/0", "--bounds 1", "--norm l1"])
def test_bad_syntax_is_a_usage_error(run, option):
    code, _, err = run("audit", "m.py:net", "--data", "digits", *option.split())
    assert code == 2 and option.split()[0] in err
