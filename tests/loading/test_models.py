import sys
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from advgeom import AdvgeomError, networks
from advgeom.loading.checkpoints import read_checkpoint
from advgeom.loading.models import load_with_notes
from advgeom.loading.state_dicts import choose_weights, load_weights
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

def classifier():
    from advgeom.models.classifier import Classifier
    return Classifier(net(), surrogate=net(), eot_samples=3)

def broken():
    return 1 / 0

def pair():
    return net(), 1
"""


class Loud:
    @classmethod
    def rebuild(cls):
        pytest.fail("the weights file ran code")

    def __reduce__(self):
        return self.rebuild, ()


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


class Mode(Enum):
    FAST = 1


class Options(dict):
    """A dict with attributes, as Lightning's hyperparameters and EasyDict are."""


@dataclass(slots=True)
class Slotted:
    rate: float


class Config:
    """Pickles as a tree of OmegaConf does: with types, a cache and a parent, and through `__setstate__`."""

    def __init__(self, parent=None):
        self.metadata = {"types": (Any, dict, list, int), "cache": defaultdict(dict, now={"a": 1})}
        self.parent = parent
        self.content = None if parent else {"child": Config(self)}

    def __setstate__(self, state):
        pytest.fail("an object in the weights file was built")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
def test_objects_beside_the_weights_are_never_built(project, zipped):
    extras = {
        "torch": torch.__version__,
        "config": Config(),
        "hyper_parameters": Options(mode=Mode.FAST, schedule=Slotted(0.1)),
        "classes": {np.int64(0): "cat", Mode.FAST: "dog"},
        "losses": deque([0.3, 0.2], maxlen=5),
        "random": np.random.default_rng(0),
        "call": Loud(),
    }
    torch.save(Options(extras | EXTRAS, model=project), "w.ckpt", _use_new_zipfile_serialization=zipped)
    before = torch.serialization.get_safe_globals()
    torch.testing.assert_close(load_model("users_model.py:net", weights="w.ckpt").state_dict(), project)
    assert set(torch.serialization.get_safe_globals()) == set(before)


@pytest.mark.parametrize(
    ("prefix", "extra"),
    [
        ("model.", "criterion.weight"),
        ("model.", "bce.pos_weight"),
        ("backbone.", "val_acc.total"),
        ("module.net.", "module.loss_fn.centres"),
        ("", "criterion.weight"),
        ("", "aux_head.weight"),
        ("module.", "n_averaged"),
    ],
)
def test_entries_that_only_training_needs_are_skipped_and_named(project, prefix, extra):
    torch.save({"state_dict": prefixed(prefix, project) | {extra: torch.ones(3)}}, "w.ckpt")
    loaded = load_with_notes("users_model.py:net", weights="w.ckpt")
    torch.testing.assert_close(loaded.model.state_dict(), project)
    assert loaded.notes[-1].endswith(f"skipped: {extra}.")


def test_the_notes_say_which_weights_were_used(project):
    average = {key: value + 1 for key, value in project.items()}
    for content, used, unused in (
        ({"state_dict_ema": average, "weights": project}, "weights", "state_dict_ema"),
        ({"ema": {"state_dict": average}, "model": project}, "model", "ema/state_dict"),
        ({"ema": {"shadow_params": list(average.values())}, "model": project}, "model", "ema"),
        (prefixed("ema.module.", average) | prefixed("net.", project), "net", "ema/module"),
        ({"model_ema": project}, "model_ema", None),
    ):
        torch.save(content, "w.ckpt")
        loaded = load_with_notes("users_model.py:net", weights="w.ckpt")
        torch.testing.assert_close(loaded.model.state_dict(), project)
        assert loaded.weights == f"w.ckpt, under {used}"
        assert loaded.notes[0].startswith(f"The weights are those under {used} ")
        assert f"under {unused or used} (a moving average, EMA)" in " ".join(loaded.notes)
    plain = load_with_notes("users_model.py:net", weights="w.pt", std=0.5)
    assert (plain.name, plain.weights, plain.notes) == ("users_model.py:net", "w.pt", ())
    assert (plain.mean, plain.std) == ((0,), (0.5,))


def test_a_saved_normalisation_is_skipped_only_if_one_is_given(project):
    torch.save(prefixed("model.", project) | {"normalizer.new_mean": torch.ones(4)}, "w.ckpt")
    with pytest.raises(AdvgeomError, match=r"normalizer\.new_mean.*--mean"):
        load_model("users_model.py:net", weights="w.ckpt")
    assert "new_mean" in load_with_notes("users_model.py:net", weights="w.ckpt", mean=1).notes[-1]


def test_doubtful_checkpoints(project):
    for content, message in (
        ({"model": prefixed("module.", project | {"more": torch.ones(1)})}, 'Unexpected key.*"more"'),
        ({"student": project, "teacher": project}, "several sets .* student and teacher"),
        ({"epoch": 3}, "no state dict"),
        (prefixed("body.", project) | {"head.weight": torch.ones(2, 3)}, "further layers: head.weight"),
        (prefixed("model.", project) | {"norm.bias": torch.ones(3)}, "further layers: norm.bias"),
        (prefixed("0.", project) | {"1.weight": torch.ones(1)}, "further layers: 1.weight"),
        (project | {"4.weight": torch.ones(3, 3)}, 'Unexpected key.*"4.weight"'),
        (project | {"2.loss_scale": torch.ones(1)}, 'Unexpected key.*"2.loss_scale"'),
        (project | {"2.weight": torch.ones(7, 5)}, "size mismatch for 2.weight"),
        (project | {"2._extra_state": {"mode": Mode.FAST}}, r"not only tensors.*Mode"),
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


def test_a_classifier_keeps_its_options_and_its_surrogate_takes_the_same_inputs(project):
    loaded = load_with_notes("users_model.py:classifier", weights="w.pt", mean=0.5)
    classifier, x = loaded.model, torch.rand(3, 4)
    plain = load_model("users_model.py:net", weights="w.pt")
    torch.testing.assert_close(classifier.model(x), plain(x - 0.5))
    torch.testing.assert_close(classifier.surrogate(x), classifier.surrogate.network(x - 0.5))
    assert (classifier.eot_samples, loaded.mean) == (3, (0.5,))
    assert load_with_notes(classifier).name == "Sequential"
    assert layers(classifier, shape=[4]) == layers(plain, shape=[4])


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
    class Versioned(torch.nn.Linear):
        _version, seen = 7, None

        def _load_from_state_dict(self, state, name, metadata, *rest):
            self.seen = metadata.get("version")
            super()._load_from_state_dict(state, name, metadata, *rest)

    model, path = torch.nn.Sequential(Versioned(2, 2)), tmp_path / "w.pt"
    torch.save((torch.nn.ModuleDict({"module": model}) if prefix else model).state_dict(), path)
    load_weights(model, choose_weights(model, read_checkpoint(path), path).state, path)
    assert model[0].seen == 7
