import io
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
from advgeom.models.fingerprint import weights_hash
from advgeom.workflows.evaluation.plan import Plan

LAYER = "[bold]:smile:\x1b[2J"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, short_square_searches):
    """Runs a command in a folder that holds a user's model, weights and data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("advgeom.workflows.Audit.page", lambda result: "")  # slow, and tested on its own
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


def test_audit_takes_a_new_folder_and_prints_what_it_wrote(run, tmp_path, short_side_stages):
    (tmp_path / "advgeom-audit").mkdir()
    (tmp_path / "advgeom-audit/summary.json").touch()
    options = "--weights w.safetensors --samples 20 --attacks linf --budget 8/255 --rubbish 0 --references 0"
    code, out, err = run("audit", "m.py:net", "--data", "my data.npz", "--device", "cpu", *options.split())
    summary = json.loads((tmp_path / "advgeom-audit-2/summary.json").read_text())
    assert (code, err, summary["budget"]["size"]) == (0, "", 8 / 255)
    assert summary["settings"]["effort"] == 1 and "w.safetensors" in summary["settings"]["weights"]["source"]
    assert summary["settings"]["weights"]["sha256"] == weights_hash(prototype_problem(layer=LAYER)[0])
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
        ("audit m.py:net --data digits", "inputs of shape (2, 1, 28, 28)"),
        ("audit m.py:net --data nowhere", "no file, folder or known name"),
        ("audit nothing --data digits", "There is no file nothing"),
        ("train lenet --data digits --out x", "no network 'lenet'"),
    ],
)
def test_bad_input_gives_one_line(run, arguments, message):
    code, out, err = run(*arguments.split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and message in err


@pytest.mark.parametrize(
    "option",
    [
        "--budget 8/0",
        "--bounds 1",
        "--norm l3",
        "--time soon",
        "--fail-under 0.5",
        "--fail-under l3=1",
        "--fail-under accuracy=80",
    ],
)
def test_bad_syntax_is_a_usage_error(run, option):
    code, _, err = run("audit", "m.py:net", "--data", "digits", *option.split())
    assert code == 2 and option.split()[0] in err


MASKED = """
from toys import with_gradient

def masked(cut=with_gradient(0)):
    model = prototype_problem()[0]
    return lambda x: model(cut(x))

def detached():
    return masked(lambda x: x.detach())
"""
CONFIG = """
data = "my data.npz"
samples = 20
references = 0
effort = 0.5

[audit]
model = "m.py:net"
weights = "w.safetensors"
attacks = ["l2", "linf"]
budget = "1/255"
rubbish = 0
json = true
fail_under = { robust_accuracy = 0.5, l2 = 0.01 }

[compare]
weights = ["w.safetensors", "w.safetensors"]
"""


def test_a_config_file_json_and_thresholds(run, tmp_path, monkeypatch, short_side_stages):
    monkeypatch.setattr("advgeom.workflows.Comparison.page", lambda result: "")
    (tmp_path / "c.toml").write_text(CONFIG)
    with (tmp_path / "m.py").open("a") as file:
        file.write("\nprint('chatter')")
    code, out, err = run("audit", "--config", "c.toml", "--samples", "15", "--out", "a")
    summary = json.loads(out)
    assert (code, err, summary["samples"], list(summary["attacks"])) == (0, "chatter\n", 15, ["l2", "linf"])
    code, out, err = run("audit", "--config", "c.toml", "--fail-under", "0.5", "--fail-under", "linf=200/255")
    assert (
        code == 3
        and json.loads(out)["reliable"]
        and err.count("failed: ") == err.count("failed: linf is") == 1
    )
    code, out, _ = run("compare", "m.py:net", "m.py:net", "--config", "c.toml", "--json", "--fail-if-worse")
    assert code == 0 and list(json.loads(out)["verdicts"].values()) == ["no measurable difference"]
    listed = json.loads(run("layers", "m.py:net", "--shape", "6", "--layers", "h*", "--json")[1])
    assert listed == [{"name": "head", "kind": "Linear", "shape": [3]}]


def test_masked_gradients_fail_any_threshold_unless_they_are_repaired(run, tmp_path, monkeypatch):
    with (tmp_path / "m.py").open("a") as file:
        file.write(MASKED)
    monkeypatch.setattr(Plan, "of", lambda *_: Plan(check_effort=0.2, gradient_free_steps=100))
    options = "--samples 5 --attacks linf --rubbish 0 --references 0 --effort 0.2 --fail-under accuracy=0"
    code, _, err = run("audit", "m.py:masked", "--data", "my data.npz", *options.split())
    assert code == 3 and "failed: The check is unreliable" in err
    options += " --budget 0.01,0.9 --norm l1"
    code, out, _ = run("audit", "m.py:detached", "--data", "my data.npz", *options.split())
    assert code == 0 and "Check: adaptive" in out and "BPDA through detach" in out
    assert "Robust accuracy within L1 0.9" in out and "within 0.01" in out


@pytest.mark.parametrize("content", ["sampels = 3", "samples = 'many'", "samples = "])
def test_a_bad_config_file_is_a_usage_error(run, tmp_path, content):
    (tmp_path / "c.toml").write_text(content)
    assert run("audit", "m.py:net", "--data", "digits", "--config", "c.toml")[0] == 2


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("", "--time 1.5m --no-boundary"),
        ("time = '90s'\nboundary = false", ""),
        ("time = 90\nno_boundary = true", ""),
    ],
)
def test_the_time_and_the_boundary_switch_reach_the_audit(run, tmp_path, monkeypatch, config, options):
    given = {}

    def audit(*arguments, **keywords):
        given.update(keywords)
        raise KeyboardInterrupt

    monkeypatch.setattr(advgeom, "audit", audit)
    (tmp_path / "c.toml").write_text(config)
    assert run(*f"audit m --data d --config c.toml {options}".split())[0] == 130
    assert (given["time"], given["boundary"], given.get("effort")) == (90, False, None)


def test_the_gate_is_judged_in_a_legacy_code_page(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    options = (
        "--weights w.safetensors --samples 4 --attacks pgd --rubbish 0 --references 0 --fail-under linf=0.9"
    )
    code, _, err = run("audit", "m.py:net", "--data", "my data.npz", *options.split())
    assert code == 3 and "failed: linf is 0." in err
    assert rb"Minimal L\u221e" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("command", "own"), [("audit a --surrogate b", {"surrogate": "b"}), ("compare a b", {})]
)
def test_the_options_of_a_classifier_reach_the_workflow(run, monkeypatch, command, own):
    given = {}

    def workflow(*arguments, **keywords):
        given.update(keywords)
        raise advgeom.AdvgeomError("Seen.")

    monkeypatch.setattr(advgeom, command.split()[0], workflow)
    run(*f"{command} --data d --eot-samples 5 --dropout --mean 0.5 --output 1".split())
    assert given.items() >= ({"eot_samples": 5, "dropout": True, "mean": [0.5], "output": 1} | own).items()
