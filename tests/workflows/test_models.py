import sys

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
