"""Saved chunks: found again when nothing that matters has changed, and never otherwise."""

import copy
import errno
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import A, Then, problem

import advgeom as ag
from advgeom.models.borrowing import borrowed
from advgeom.models.fingerprint import fingerprint_model
from advgeom.runtime.chunks import ChunkStore
from advgeom.runtime.runner import Job, Runner

STORED = Path(__file__).parents[1] / "stored"
MODEL, SAMPLE = nn.Identity(), torch.ones(2, 3)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVGEOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ADVGEOM_CACHE_GB", "1")
    return tmp_path / "cache"


def run(folder, stop=None):
    """Four random chunks, and which of them were computed."""
    computed = []

    def work(part):
        if part == stop:
            raise KeyboardInterrupt
        computed.append(part)
        return torch.rand(100)

    with ag.resumable(folder), borrowed(MODEL):
        job = Job(title="Drawing", parts=range(4), compute=work, key=tuple)
        return torch.stack([*Runner.current().map(job)]), computed


def test_a_stopped_run_resumes_with_the_same_random_numbers(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "a", stop=2)
    (resumed, computed), (whole, _) = run(tmp_path / "a"), run(tmp_path / "b")
    assert computed == [2, 3] and torch.equal(resumed, whole) and not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("damage", ["cut", "flip", "empty", "swap"])
def test_a_damaged_chunk_is_done_again(tmp_path, damage):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, stop=3)
    file, other, _ = tmp_path.glob(".work/*.chunk")
    whole = file.read_bytes()
    forms = {"cut": whole[:-9], "flip": whole[:-1] + bytes([whole[-1] ^ 1]), "empty": b""}
    file.write_bytes(forms.get(damage, other.read_bytes()))
    resumed, computed = run(tmp_path)
    assert len(computed) == 2 and torch.equal(resumed, run(tmp_path)[0])


def test_a_full_disk_names_its_file_and_loses_one_chunk(tmp_path, monkeypatch):
    left = [None, None]

    def fsync(file):
        if not left:
            raise OSError(errno.ENOSPC, "No space left on device")
        left.pop()

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*\.work"):
        patch.setattr(os, "fsync", fsync)
        run(tmp_path)
    assert len(list(tmp_path.glob(".work/*"))) == 2 and run(tmp_path)[1] == [2, 3]


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    with ag.resumable(tmp_path):
        with pytest.raises(ag.AdvgeomError, match="Another run is using"):
            run(tmp_path)
        assert (tmp_path / ".work/lock").exists()
    assert len(run(tmp_path)[1]) == 4


def test_the_cache_serves_other_folders_and_keeps_to_its_size(tmp_path, cached, monkeypatch):
    first, second = run(tmp_path / "a"), run(tmp_path / "b")
    assert torch.equal(first[0], second[0]) and second[1] == []
    cached /= "advgeom-work"
    (cached / "mine.txt").write_text("x" * 9999)
    monkeypatch.setenv("ADVGEOM_CACHE_GB", str(2.5 * next(cached.glob("*.chunk")).stat().st_size / 1e9))
    run(tmp_path / "c")
    assert len(list(cached.glob("*.chunk"))) == 2 and (cached / "mine.txt").exists()
    monkeypatch.setenv("ADVGEOM_CACHE_GB", "0")
    assert len(run(tmp_path / "d")[1]) == 4
    monkeypatch.setenv("ADVGEOM_CACHE_GB", "lots")
    with pytest.raises(ag.AdvgeomError, match="ADVGEOM_CACHE_GB"):
        run(tmp_path / "e")


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, cached):
    cached.write_text("a file")
    assert len(run(tmp_path / "a")[1]) == 4


def test_a_stored_chunk_still_opens(tmp_path):
    (tmp_path / "one.chunk").write_bytes((STORED / "chunk-1.safetensors").read_bytes())
    assert ChunkStore(tmp_path).find("one")[0].outcome[0].tolist() == [1, 2, 3]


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


@dataclass(frozen=True)
class Mine(A.PGD):
    pass


def test_an_attack_is_reused_only_with_the_same_data_and_settings(tmp_path, cached):
    model, x, y = problem()
    usual = {"model": model, "x": x, "y": y, "method": A.PGD(0.3, steps=2)}
    moved = x.index_put((torch.tensor(6), torch.tensor(0)), torch.tensor(0.5))
    changes = [{}, {"x": moved}, {"seed": 1}, {"method": A.PGD(0.3, steps=3)}, {"method": Mine(0.3, steps=2)}]
    changes += [{"bounds": (0, 2)}, {"levels": 256}, {"target": 1}, {"confidence": 0.5}, {"temperature": 2}]
    changes += [{"output": lambda z: 2 * z}, {"model": Then(model, lambda z: z + 1)}]
    for count, change in [*enumerate(changes, 1), (len(changes), {})]:
        with ag.resumable(tmp_path / "out"):
            adv = ag.attack(**usual | change)
        assert len(list(cached.glob("*/*"))) == count
        assert adv.rows() == ag.attack(**usual | change).rows()


def test_settings_deep_inside_an_attribute_or_outside_a_dataclasss_fields_count():
    from types import SimpleNamespace as Space

    from advgeom.models.fingerprint import digest

    assert len({digest(Space(defence=Space(strengths=[value]))) for value in (0, 5, 5)}) == 2
    methods = [ag.attacks.Minimal(norm=2) for _ in range(2)]
    vars(methods[1])["extra"] = 1
    assert digest(methods[0]) != digest(methods[1])


def test_the_cache_is_private_and_other_files_are_left_alone(tmp_path, cached):
    theirs = [tmp_path / "cache" / f"{'a' * 64}.jpg", tmp_path / "out" / ".work" / ".env"]
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_bytes(bytes(10))
    run(tmp_path / "out")
    assert all(file.exists() for file in theirs)
    assert [folder.stat().st_mode & 0o077 for folder in (tmp_path / "cache").glob("*/")] == [0]


def test_saved_examples_are_confirmed_again(tmp_path, cached):
    network, x, y = problem()

    def model(inputs):
        """Once a file exists, it takes each input for the nearest clean one. No fingerprint shows that."""
        gaps, nearest = (inputs[:, None] - x).flatten(2).norm(dim=2).min(1)
        return network(x[nearest] if gaps.max() > 1e-3 and (tmp_path / "defend").exists() else inputs)

    def attack():
        with ag.resumable(tmp_path / "run"):
            return ag.attack(model, x, y, A.PGD(0.3, steps=5))

    first = attack()
    assert first.success.any() and torch.equal(attack().examples, first.examples)
    (tmp_path / "defend").touch()
    with pytest.raises(ag.AdvgeomError, match="ADVGEOM_CACHE_GB=0"):
        attack()
