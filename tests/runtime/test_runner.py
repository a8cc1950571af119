"""Saved chunks: found again when nothing that matters has changed, and never otherwise."""

import csv
import errno
import io
import math
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import A, Then, problem

import advgeom as ag
from advgeom.models.borrowing import borrowed
from advgeom.runtime.chunks import ChunkStore
from advgeom.runtime.folder import csv_text
from advgeom.runtime.runner import Job, Runner

STORED = Path(__file__).parents[1] / "stored"
MODEL = nn.Identity()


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


def test_the_cache_serves_other_folders_and_keeps_to_its_size(tmp_path, cached, monkeypatch, capsys):
    first, second = run(tmp_path / "a"), run(tmp_path / "b")
    assert torch.equal(first[0], second[0]) and second[1] == []
    assert capsys.readouterr().err.count("earlier run") == 1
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
    for count, change in enumerate(changes, 1):
        with ag.resumable(tmp_path / "out"):
            adv = ag.attack(**usual | change)
        assert len(list(cached.glob("*/*"))) == count
        assert adv.rows() == ag.attack(**usual | change).rows()
    with ag.resumable(tmp_path / "out"):
        ag.attack(**usual)
        assert "started from examples of an earlier run" in Runner.current().notes[0]
    assert len(list(cached.glob("*/*"))) == len(changes)


def test_a_resumed_attack_sees_a_change_that_no_hash_shows(tmp_path):
    network, x, y = problem()

    def model(inputs):
        """While a file exists, it takes each input for the nearest clean one, so that attacks fail."""
        gaps, nearest = (inputs.detach()[:, None] - x).flatten(2).norm(dim=2).min(1)
        defends = gaps.max() > 1e-3 and (tmp_path / "defend").exists()
        return network(inputs + (x[nearest] - inputs).detach() if defends else inputs)

    def attack():
        return ag.attack(model, x, y, A.PGD(0.05, steps=5))

    (tmp_path / "defend").touch()
    with suppress(KeyboardInterrupt), ag.resumable(tmp_path / "out"):
        defended = attack()
        raise KeyboardInterrupt
    (tmp_path / "defend").unlink()
    with ag.resumable(tmp_path / "out"):
        resumed = attack()
    assert resumed.rows() == attack().rows()
    assert resumed.success.sum() > defended.success.sum()


def test_the_cache_is_private_and_other_files_are_left_alone(tmp_path, cached):
    theirs = [tmp_path / "cache" / f"{'a' * 64}.jpg", tmp_path / "out" / ".work" / ".env"]
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_bytes(bytes(10))
    run(tmp_path / "out")
    assert all(file.exists() for file in theirs)
    assert [folder.stat().st_mode & 0o077 for folder in (tmp_path / "cache").glob("*/")] == [0]


def test_by_default_nothing_outlives_a_run(tmp_path, monkeypatch):
    for name in ("ADVGEOM_CACHE", "ADVGEOM_CACHE_GB"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    with ag.resumable(tmp_path / "out"):
        assert not Runner.current().activation_files({"a" * 64: 100})
    assert len(run(tmp_path / "out")[1]) == len(run(tmp_path / "out")[1]) == 4
    assert not list(tmp_path.iterdir())


class Study:
    """Jobs on a model whose outputs can be changed behind the key's back."""

    def __init__(self):
        self.outputs = torch.tensor([1.0, math.nan, -1e9, 2.0])
        self.computed = []

    def job(self, title, **options):
        def compute(part):
            self.computed.append((title, part))
            return part

        return Job(title=title, parts=range(3), compute=compute, key=tuple, seed=0, **options)

    def replay(self, part, outcome):
        return (self.outputs if part == 2 else torch.ones(4)) + torch.rand(4)

    def run(self, folder, *jobs, finish=False):
        """Return the chunks that had to be computed."""
        self.computed = []
        with suppress(KeyboardInterrupt), ag.resumable(folder):
            self.outcomes = [list(Runner.current().map(job)) for job in jobs]
            self.notes = Runner.current().notes
            if not finish:
                raise KeyboardInterrupt
        return self.computed


@pytest.mark.parametrize("from_cache", [False, True])
def test_one_replay_that_disagrees_discards_all_saved_work(tmp_path, cached, from_cache):
    study = Study()
    checked, unchecked = study.job("checked", replay=study.replay), study.job("unchecked")
    assert len(study.run(tmp_path / "out", checked, unchecked, finish=from_cache)) == 6
    study.outputs *= 1 + 2e-7
    assert study.run(tmp_path / "out", checked, unchecked) == []
    study.outputs[3] += 0.001
    assert len(study.run(tmp_path / "out", checked)) == 3
    assert study.run(tmp_path / "out", checked, unchecked) == [("unchecked", part) for part in range(3)]


def test_a_change_that_shows_after_saved_work_was_used_is_noted(tmp_path):
    study = Study()
    jobs = study.job("unchecked"), study.job("checked", replay=study.replay)
    study.run(tmp_path, *jobs)
    study.run(tmp_path, *jobs)
    assert study.notes == []
    study.outputs[0] = math.nan
    study.run(tmp_path, *jobs)
    assert "turned out to have changed" in study.notes[0]


@pytest.mark.parametrize("nested", [False, True])
def test_a_search_of_another_run_is_only_a_warm_start(tmp_path, cached, nested):
    study = Study()
    search = study.job("search", warm_start=lambda part, outcome: outcome + 10)
    outer = Job(
        title="outer", parts=[0], compute=lambda _: sum(Runner.current().map(search)), key=tuple, seed=0
    )
    job = outer if nested else search
    for finish in (False, True):  # The run's own chunks are taken as they are.
        study.run(tmp_path / "a", job, finish=finish)
        assert sum(study.outcomes[0]) == 3 and study.notes == []
    assert study.run(tmp_path / "b", job) == []
    assert sum(study.outcomes[0]) == 33 and "started from examples of an earlier run" in study.notes[0]


def test_a_chunk_inside_another_cannot_escape_its_replay(tmp_path):
    study = Study()
    inner = study.job("inner", replay=study.replay)
    outer = Job(
        title="outer", parts=[0], compute=lambda _: sum(Runner.current().map(inner)), key=tuple, seed=0
    )
    study.run(tmp_path, outer)
    assert study.run(tmp_path, outer) == []
    study.outputs[0] += 1
    assert len(study.run(tmp_path, outer)) == 3


def test_text_never_becomes_a_formula_and_numbers_stay_numbers():
    formulas = ["=1+1", "+x", "-x", "@x", "\t=1", " =1", "-1+1"]
    harmless = [-1, -0.5, -math.inf, "-1", "a=b", "a,b"]
    header, *cells = csv.reader(io.StringIO(csv_text([{"=name": value} for value in formulas + harmless])))
    assert header == ["'=name"]
    assert [cell for (cell,) in cells] == [f"'{text}" for text in formulas] + list(map(str, harmless))


WITHOUT_DISTRIBUTED = """
import os, pytest
from torch import distributed
for name in [name for name in vars(distributed) if not name.startswith("__")]:
    delattr(distributed, name)
distributed.is_available = lambda: False
import advgeom as ag
with ag.workers() as leads, ag.resumable("out"):
    assert leads
os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
with pytest.raises(ag.AdvgeomError, match="without torchrun"), ag.workers():
    pass
"""


def test_torch_distributed_is_needed_only_for_several_workers(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_DISTRIBUTED], cwd=tmp_path, check=True)
