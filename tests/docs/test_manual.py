import re
import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advgeom as ag
from advgeom.attacks.diagnostics import masking
from advgeom.cli import app
from advgeom.data.published import Published
from advgeom.papers.inputs import smoke_data
from advgeom.sparse import learning

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
TUTORIALS = runpy.run_path(str(ROOT / "docs" / "transcripts.py"))["PAGES"]  # test_tutorials.py runs these
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
SHELL = re.compile(r"^```sh\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(r"^ *advgeom (?!--)(.*)", re.M)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")


def pages(pattern, without=()):
    chosen = sorted(page for page in {*PAGES} - {*without} if pattern.search(page.read_text("utf-8")))
    return pytest.mark.parametrize("page", chosen, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def readers_things(tmp_path_factory):
    """What the examples take the reader to have: small models, data, and a few files."""
    folder, whole = tmp_path_factory.mktemp("manual"), smoke_data()["mnist"]
    data = ag.data.Data.from_arrays(whole.x_train, whole.y_train, whole.x_test[:24], whole.y_test[:24])
    model, other = (ag.train("fc", data, epochs=4, seed=seed) for seed in (0, 1))
    x, y, w = data.x_test, data.y_test, nn.functional.normalize(torch.randn(24, 256))
    train_set = TensorDataset(data.x_train, data.y_train)
    for name in ("photos", "vanhateren"):
        (folder / name).mkdir()
        Image.fromarray(np.random.default_rng(0).integers(256, size=(160, 80), dtype=np.uint8)).save(
            folder / name / "a.png"
        )
    scenes = ag.networks.build(
        "dictionary", shape=[1, 16, 16], neurons=24, lca={"threshold": 0.72, "steps": 5}
    )
    ag.networks.save(scenes, folder / "scenes.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ag.Audit, "page", lambda result: "")  # An example draws it.
        patch.setattr(masking, "UNBOUNDED_STEPS", 10)
        ag.audit(model, data, out=folder / "advgeom-audit", attacks="l2", effort=0.1, rubbish=0)
    return folder, {
        "ag": ag,
        "data": data,
        "x": x,
        "y": y,
        "w": w,
        "images": x,
        "model": model,
        "old_model": model,
        "new_model": other,
        "held_out_x": x,
        "held_out_y": y,
        **{name: getattr(data, name) for name in ("x_train", "y_train", "x_test", "y_test")},
        "train_x": data.x_train,
        "train_y": data.y_train,
        "train_set": train_set,
        "train_loader": DataLoader(train_set, 64),
        "test_loader": DataLoader(TensorDataset(x, y), 8),
        "dataset": TensorDataset(data.x_train[:150], data.y_train[:150]),
        "adv": ag.attack(model, x, y, ag.attacks.Minimal(norm=2, effort=0.1)),
        "queries": w,
        "reference": w,
        "k": 3,
        "points": w,
        "vertices": w[:, None].expand(-1, 3, -1),
    }


def thinned(data):
    """Keep a third of the bundled digits, and all of a smaller set."""
    parts = {name: getattr(data, name)[::3] for name in ("x_train", "y_train", "x_test", "y_test")}
    return replace(data, **parts) if len(data.x_test) > 100 else data


@pytest.fixture
def less_data(monkeypatch):
    load = ag.data.load
    monkeypatch.setattr(ag.data, "load", lambda *given, **named: thinned(load(*given, **named)))
    monkeypatch.setitem(learning.BATCHES, "fast", 2)


@pages(BLOCK, without=TUTORIALS)
def test_the_python_examples_run(page, readers_things, monkeypatch, briefly, less_data):
    folder, names = readers_things[0], dict(readers_things[1])
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ADVGEOM_DATA", str(folder))
    monkeypatch.setattr(Published, "load", lambda *_: names["data"])
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), names)


@pages(SHELL)
def test_the_commands_parse(page):
    commands = typer.main.get_command(app).commands
    script = "".join(SHELL.findall(page.read_text("utf-8"))).replace("\\\n", " ")
    for line in COMMAND.findall(script):
        name, *arguments = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
        known = {option for one in commands[name].params for option in one.opts + one.secondary_opts}
        assert {word.split("=")[0] for word in arguments if word.startswith("--")} <= known | {"--help"}


@pages(LINK)
def test_the_links_lead_somewhere(page):
    for file, anchor in LINK.findall(page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_is_up_to_date():
    writer = runpy.run_path(str(ROOT / "docs" / "api.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["page"](), "Run `make api`."
