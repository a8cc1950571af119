import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from advgeom import AdvgeomError, networks
from advgeom.workflows import layers, load_model

FACTORY = """
from dataclasses import dataclass
from torch import nn
from neighbouring_sizes import WIDTH

@dataclass
class Sizes:
    classes: "int" = 3

def net():
    return nn.Sequential(nn.Linear(4, WIDTH), nn.ReLU(), nn.Linear(WIDTH, Sizes().classes))

def broken():
    return 1 / 0

def pair():
    return net(), 1
"""


class Loud:
    def __reduce__(self):
        return pytest.fail, ("the weights file ran code",)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "users_model.py").write_text(FACTORY)
    (tmp_path / "neighbouring_sizes.py").write_text("WIDTH = 5")
    monkeypatch.chdir(tmp_path)
    state = load_model("users_model.py:net").state_dict()
    save_file(state, "w.safetensors")
    torch.save(state, "w.pt")
    torch.save({"0.weight": state["0.weight"]}, "part.pt")
    torch.save({"0.weight": Loud()}, "code.pt")
    (tmp_path / "junk.safetensors").write_text("junk")
    yield state
    sys.modules.pop("users_model", None)


@pytest.mark.parametrize(
    ("name", "weights"), [("users_model.py:net", "w.safetensors"), ("users_model:net", "w.pt")]
)
def test_factories_get_their_weights(project, name, weights):
    before = list(sys.path)
    torch.testing.assert_close(load_model(name, weights=weights).state_dict(), project)
    assert sys.path == before


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("missing.safetensors", None, "no file missing.safetensors"),
        ("missing.py:net", None, "no file missing.py"),
        ("no_such_module:net", None, "No module named"),
        ("users_model.py:nett", None, "nett"),
        ("users_model.py:broken", None, r"users_model.py:\d+ \(ZeroDivisionError"),
        ("users_model.py:pair", None, "returns a tuple"),
        ("users_model.py", "w.pt", "file.py:factory"),
        ("w.pt", None, "not a whole model"),
        ("w.safetensors", None, "not written by advgeom"),
        ("users_model.py:net", "gone.pt", "no file gone.pt"),
        ("users_model.py:net", "part.pt", "Missing key"),
        ("users_model.py:net", "code.pt", "could run code"),
        ("users_model.py:net", "junk.safetensors", "damaged"),
    ],
)
def test_refusals(project, name, weights, message):
    with pytest.raises(AdvgeomError, match=message):
        load_model(name, weights=weights)


def test_layers(project):
    assert layers("users_model.py:net", shape=[4])[:2] == [("input", "Input", (4,)), ("0", "Linear", (5,))]
    assert layers("users_model.py:net")[1] == ("1", "ReLU", None)
    with pytest.raises(AdvgeomError, match="fails on inputs of shape"):
        layers("users_model.py:net", data="digits")
    networks.save(networks.build("conv", shape=[1, 28, 28], classes=10), "conv.safetensors")
    assert ("pool2", "MaxPool2d", (16, 4, 4)) in layers("conv.safetensors")


def test_listing_layers_leaves_the_model_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    before = set(vars(model))
    assert layers(model) == [("0", "Linear", None)]
    assert set(vars(model)) == before


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


EXTRAS = {"epoch": 3, "best": np.float64(0.9), "curve": np.ones(3), "args": Namespace(out=Path("runs"))}
CHECKPOINTS = {
    "nested": lambda state: {"state_dict": state, **EXTRAS},
    "parallel": lambda state: {"model": prefixed("module.", state), "loss": torch.tensor(0.1)},
    "compiled": lambda state: prefixed("_orig_mod.module.", state),
    "compiled parts": lambda state: {key.replace(".", "._orig_mod."): value for key, value in state.items()},
    "lightning": lambda state: {"state_dict": prefixed("model._orig_mod.", state)},
    "any key": lambda state: {"optimiser": {"state": {0: {"step": torch.ones(1)}}}, "mine": state},
    "with an average": lambda state: {"ema": {k: v + 1 for k, v in state.items()}, "model": state},
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints_as_people_save_them(project, form, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(CHECKPOINTS[form](project), "saved.ckpt")
    torch.testing.assert_close(load_model("users_model.py:net", weights="saved.ckpt").state_dict(), project)


def test_doubtful_checkpoints(project):
    for content, message in (
        ({"model": prefixed("module.", project | {"more": torch.ones(1)})}, 'Unexpected key.*"more"'),
        ({"student": project, "teacher": project}, "several sets .* student and teacher"),
        ({"epoch": 3}, "no state dict"),
        (torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
    ):
        torch.save(content, "saved.pt")
        with pytest.raises(AdvgeomError, match=message):
            load_model("users_model.py:net", weights="saved.pt")


def test_normalisation_is_folded_in_and_layers_keep_their_names(project):
    x, plain = torch.rand(3, 4), load_model("users_model.py:net", weights="w.pt")
    model = load_model("users_model.py:net", weights="w.pt", mean=[1, 2, 3, 4], std=0.5)
    torch.testing.assert_close(model(x), plain((x - torch.tensor([1, 2, 3, 4])) * 2))
    assert layers(model, shape=[4]) == layers(plain, shape=[4])
    with pytest.raises(AdvgeomError, match="normalised for 4"):
        layers(model, shape=[3])
    for options in ({"std": 0}, {"mean": [1, 2], "std": [1, 2, 3]}):
        with pytest.raises(AdvgeomError, match="std above 0"):
            load_model(plain, **options)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)), torch.nn.ReLU())

    def forward(self, x):
        return x + self.branch(x)


def test_deep_models_show_their_blocks_and_patterns_select_others():
    nn = torch.nn
    stages = (nn.Sequential(*(Block() for _ in range(4))) for _ in range(2))
    model = nn.Sequential(
        nn.Linear(2, 4), nn.BatchNorm1d(4), nn.ReLU(), *stages, nn.Dropout(), nn.Linear(4, 3)
    )

    def names(model, wanted=None):
        return [row[0] for row in layers(model, shape=[2], layers=wanted)]

    assert names(model) == ["input", "2", *(f"{i}.{j}" for i in (3, 4) for j in range(4)), "6"]
    assert names(model, ["4.[01]", "3.?.branch.3"]) == [*(f"3.{j}.branch.3" for j in range(4)), "4.0", "4.1"]
    assert len(names(model, "leaves")) == 38 and len(names(model, "*")) == 38 + 16 + 2 + 1
    with pytest.raises(AdvgeomError, match="not in the model"):
        names(model, "9*")
    chain = names(nn.Sequential(*(nn.Linear(2, 2) for _ in range(100))))
    assert (len(chain), chain[0], chain[-1]) == (32, "input", "99")


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_module_learns_the_version_that_its_weights_were_saved_with(prefix, tmp_path):
    from advgeom.loading.checkpoints import fill, read_checkpoint, state_for

    class Versioned(torch.nn.Linear):
        _version, seen = 7, None

        def _load_from_state_dict(self, state, name, metadata, *rest):
            self.seen = metadata.get("version")
            super()._load_from_state_dict(state, name, metadata, *rest)

    model, path = torch.nn.Sequential(Versioned(2, 2)), tmp_path / "w.pt"
    torch.save((torch.nn.ModuleDict({"module": model}) if prefix else model).state_dict(), path)
    fill(model, state_for(model, read_checkpoint(path), path), path)
    assert model[0].seen == 7
