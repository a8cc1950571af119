"""A model's fingerprint changes with all that could change a result, and with nothing else."""

import copy
import importlib
import random
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from toys import Then

import advgeom as ag
from advgeom.core.rows import Rows
from advgeom.models.fingerprint import fingerprint_model, weights_hash
from advgeom.runtime.hashing import digest

MODEL = nn.Identity()
SAMPLE = torch.ones(2, 3)


class Rare(nn.Module):
    """Nothing shows on ordinary inputs."""

    def __init__(self, limit=5.0):
        super().__init__()
        self.limit, self.calls, self.spare = limit, 0, nn.Linear(3, 3)

    def forward(self, x):
        self.calls += 1
        return self.spare(x) if float(x.max()) > self.limit else x


class Rarer(Rare):
    def forward(self, x):
        return -x if float(x.max()) > self.limit else super().forward(x)


def straight_through(factor):
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: factor * gradient)

    return Then(Round.apply)


def test_a_model_is_told_by_all_that_could_change_a_result():
    rare, weights = Rare(), [torch.ones(3), torch.tensor([1, 1, 1 + 1e-7])]
    rarer, retrained, looser = Rarer(), copy.deepcopy(rare), copy.deepcopy(rare)
    rarer.spare, looser.limit = rare.spare, 6.0
    retrained.spare.bias.data[0] += 1e-6
    models = [rare, rarer, retrained, looser, *map(straight_through, (1, 2)), nn.ReLU(), nn.ReLU6()]
    models += [nn.LeakyReLU(0.1), nn.LeakyReLU(0.2), lambda x: rare(x), lambda x: retrained(x)]
    models += [Then(MODEL, lambda z, w=w: 0 * (z @ w)) for w in weights]
    models += [lambda x, top=top: torch.from_numpy(np.minimum(x.numpy(), top)) for top in (0.3, 0.4)]
    names = [fingerprint_model(model, SAMPLE) for model in models]
    assert len(set(names)) == len(models)
    assert [fingerprint_model(copy.deepcopy(model), SAMPLE) for model in models] == names


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_and_sparse_coding_models_are_told_too():
    lca = ag.LCA(3, 8, threshold=0.01, steps=5)
    before = fingerprint_model(lca, SAMPLE), fingerprint_model(torch.jit.script(nn.Linear(3, 2)), SAMPLE)
    assert fingerprint_model(lca, SAMPLE) == before[0] == fingerprint_model(copy.deepcopy(lca), SAMPLE)
    lca.weight.data[0, 0] += 1e-3
    assert (
        fingerprint_model(lca, SAMPLE) != before[0]
        and fingerprint_model(torch.jit.script(nn.Linear(3, 2)), SAMPLE) != before[1]
    )


def test_settings_deep_inside_an_attribute_or_outside_a_dataclasss_fields_count():
    assert (
        len({digest(SimpleNamespace(defence=SimpleNamespace(strengths=[value]))) for value in (0, 5, 5)}) == 2
    )
    methods = [ag.attacks.Minimal(norm=2) for _ in range(2)]
    vars(methods[1])["extra"] = 1
    assert digest(methods[0]) != digest(methods[1])


def test_inputs_on_disk_are_hashed_by_their_values():
    def on_disk(x):
        return Rows(lambda rows: x[rows], torch.arange(len(x)), x[:0])

    x = torch.rand(5, 3)
    assert digest(on_disk(x)) == digest(on_disk(x.clone())) != digest(on_disk(x.flip(0)))


def test_hooks_partial_functions_and_repeated_layers_count():
    def hooked(limit):
        layer = nn.Identity()
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(max=limit))
        return layer

    relu, cap = nn.ReLU(), nn.ReLU6()
    models = [hooked(5), hooked(6), partial(torch.clamp, max=5), partial(torch.clamp, max=6)]
    models += [nn.Sequential(relu, cap, relu), nn.Sequential(relu, cap, cap)]
    assert len({fingerprint_model(model, SAMPLE) for model in models}) == len(models)
    assert fingerprint_model(hooked(5), SAMPLE) == fingerprint_model(models[0], SAMPLE)


def test_a_compiled_model_keeps_its_fingerprint():
    network = nn.Linear(3, 2)
    one, other = (torch.compile(network, backend="eager") for _ in range(2))
    assert fingerprint_model(one, SAMPLE) == fingerprint_model(other, SAMPLE)


def test_a_random_model_keeps_its_fingerprint():
    def model(x):
        return x + torch.rand(3) + random.random() + np.random.rand()

    assert fingerprint_model(model, SAMPLE) == fingerprint_model(model, SAMPLE)


USERS_MODEL = """
import torch
import own_settings
from own_helpers import squash

SPARE = torch.nn.Linear(3, 3)

def model(x):
    return squash(SPARE(x)) if x.max() > own_settings.LIMIT else x
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A model in four modules, none of whose details show on the sample."""
    files = {
        "own_model": USERS_MODEL,
        "own_settings": "LIMIT = 5",
        "own_helpers": "from own_deep import UNUSED\ndef squash(x): return x.tanh()",
        "own_deep": "UNUSED = 1",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_model")
    for name in files:
        del sys.modules[name]


def test_the_users_other_modules_count_and_unrelated_files_do_not(project, tmp_path):
    def name():
        return fingerprint_model(project.model, SAMPLE)

    names = [name()]
    (tmp_path / "own_notes.py").write_text("unrelated = True")
    assert name() == names[0]
    project.own_settings.LIMIT = 6
    names.append(name())
    project.SPARE.bias.data += 1
    names.append(name())
    for file in ("own_model", "own_settings", "own_helpers", "own_deep"):
        (tmp_path / f"{file}.py").write_text((tmp_path / f"{file}.py").read_text() + "\nEDITED = 1")
        names.append(name())
    assert len(set(names)) == 7


def test_the_weights_hash_covers_parameters_and_buffers_and_nothing_else():
    network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.1))
    first = weights_hash(network)
    network[2].p = 0.2
    assert weights_hash(lambda x: network(x)) == weights_hash(copy.deepcopy(network)) == first
    network[1].running_mean += 1
    second = weights_hash(network)
    network[0].bias.data += 1
    assert len({first, second, weights_hash(network)}) == 3
    assert len({weights_hash(lambda x, w=w: x @ w) for w in torch.eye(3)}) == 3
