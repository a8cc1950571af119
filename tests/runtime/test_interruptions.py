"""Real processes: killed, out of disk, competing for a folder, and working together over loopback."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass

import numpy as np
import pytest
import torch
from processes import (
    PROCESSES,
    QUICK,
    child,
    cramped,
    finish,
    hold,
    job,
    killed,
    killed_writing,
    slow_worker,
    worker,
)
from prototypes import prototype_problem

import advgeom as ag
from advgeom.core.storage import write_atomically
from advgeom.models.devices import placed
from advgeom.runtime import folder


def content(value):
    if is_dataclass(value):
        return {f.name: content(getattr(value, f.name)) for f in fields(value) if f.name != "seconds"}
    if isinstance(value, dict):
        return {key: content(item) for key, item in value.items()}
    return value.numpy().tobytes() if isinstance(value, torch.Tensor) else repr(value)


def assert_same(out, other):
    result = ag.load(out / folder.RESULTS)
    assert sorted(file.name for file in out.iterdir()) == sorted([*folder.FILES, *result.files()])
    assert content(result) == content(ag.load(other / folder.RESULTS))


def writes(out):
    return out.with_suffix(".log").read_text()


@pytest.fixture(scope="module", params=["audit", "compare", "neurons", "trace"])
def whole(request, tmp_path_factory):
    """A kind of job, and its folder after one undisturbed process."""
    out = tmp_path_factory.mktemp("whole") / "out"
    assert finish((child, request.param, out)) == [0]
    return request.param, out


def test_a_killed_run_resumes_having_lost_one_chunk(whole, tmp_path):
    (kind, expected), out = whole, tmp_path / "out"
    chunks = len(writes(expected)) - len(list(expected.iterdir()))
    # Halfway through the work, and then between results.safetensors and summary.json.
    for write in (chunks // 2 + 1, chunks - chunks // 2 + 2):
        assert finish((killed, kind, out, write)) == [-signal.SIGKILL]
    assert (out / folder.RESULTS).exists() and not folder.finished(out)
    assert finish((child, kind, out)) == [0]
    assert_same(out, expected)
    assert chunks > 4 and len(writes(out)) == len(writes(expected)) + 3


def test_two_workers_share_the_chunks_and_equal_one(whole, tmp_path):
    (kind, expected), out = whole, tmp_path / "out"
    assert finish(*((worker, kind, out, rank, tmp_path / "store") for rank in (0, 1))) == [0, 0]
    assert_same(out, expected)
    assert len(writes(out)) == len(writes(expected)) and writes(out).endswith("0000") and "1" in writes(out)


@pytest.mark.parametrize("whole", ["audit"], indirect=True)
def test_a_run_that_cannot_write_resumes_when_it_can(whole, tmp_path):
    (kind, expected), out = whole, tmp_path / "out"
    assert finish((cramped, kind, out, (expected / folder.RESULTS).stat().st_size - 200)) == [0]
    assert not folder.finished(out) and finish((child, kind, out)) == [0]
    assert_same(out, expected)
    assert len(writes(out)) == len(writes(expected))


@pytest.mark.parametrize("whole", ["audit"], indirect=True)
def test_damaged_results_are_reported(whole, tmp_path):
    *start, last = (whole[1] / folder.RESULTS).read_bytes()
    (tmp_path / folder.RESULTS).write_bytes(bytes([*start, last ^ 1]))
    with pytest.raises(ag.AdvgeomError, match=r"is damaged.*--overwrite"):
        job("audit", tmp_path)


def test_workers_with_different_data_are_refused(tmp_path):
    assert finish(*((worker, "mismatch", None, rank, tmp_path / "store") for rank in (0, 1))) == [0, 0]


def test_workers_outwait_the_timeout_of_the_users_group(tmp_path):
    assert finish(*((slow_worker, rank, tmp_path / "store") for rank in (0, 1))) == [0, 0]


def test_a_killed_write_leaves_nothing_after_the_next(tmp_path):
    assert finish((killed_writing, tmp_path / "file")) == [-signal.SIGKILL]
    assert list(tmp_path.glob("*.partial"))
    write_atomically(tmp_path / "file", "whole")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_a_resumed_run_clears_away_files_that_it_does_not_write_again(tmp_path):
    assert finish((killed_writing, tmp_path / "png/l2/0.png", tmp_path)) == [-signal.SIGKILL]
    assert list(tmp_path.rglob("*.partial"))
    with ag.resumable(tmp_path):
        assert not list(tmp_path.rglob("*.partial"))


def test_writers_of_one_file_do_not_disturb_each_other(tmp_path):
    contents = [str(number) * 1000 for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda content: write_atomically(tmp_path / "file", content), contents))
    assert [file.read_text() in contents for file in tmp_path.iterdir()] == [True]


def test_a_folder_is_locked_until_its_holder_dies(tmp_path):
    holder = PROCESSES.Process(target=hold, args=(tmp_path, holding := PROCESSES.Event()), daemon=True)
    holder.start()
    assert holding.wait(60)
    with pytest.raises(ag.AdvgeomError, match="Another run is using"):
        job("audit", tmp_path)
    holder.kill()
    holder.join()
    with ag.resumable(tmp_path):
        assert (tmp_path / ".work/lock").exists()
    assert not list(tmp_path.iterdir())


FACTORY = """
import os, pathlib, signal, torch

def die(module, inputs):
    first = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and os.environ["RANK"] == "1"
    if first and (saved := list(pathlib.Path("two/.work").glob("*.chunk"))):
        pathlib.Path("killed").write_text(str(len(saved)))
        os.kill(os.getpid(), signal.SIGKILL)

def build():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(6, 3))
    model[1].load_state_dict(torch.load("head.pt"))
    model.register_forward_pre_hook(die)
    return model
"""


def test_torchrun_restarts_a_lost_worker_and_prints_once(tmp_path, monkeypatch):
    model, data = prototype_problem(per_class=20)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(FACTORY)
    torch.save(model.head.state_dict(), "head.pt")
    np.savez("data.npz", **{name: getattr(data, name) for name in ("x_train", "y_train", "x_test", "y_test")})
    launch = "--nproc-per-node 2 --max-restarts 1 --local-addr 127.0.0.1"
    launch += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = "-m advgeom audit model.py:build --data data.npz --samples 8 --attacks l2 --rubbish 0 --out two"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch.split(), *command.split()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and (tmp_path / "killed").exists(), done.stderr
    assert done.stdout.count("Report:") == 1
    alone = ag.audit("model.py:build", "data.npz", samples=8, attacks="l2", rubbish=0)
    assert content(ag.load("two/results.safetensors")) == content(alone)


def test_a_device_gets_a_copy_of_the_model():
    model, data = prototype_problem()
    twin = placed(model, "meta", data.x_test)
    assert (
        twin.head.weight.is_meta and model.head.weight.is_cpu and placed(model, "cpu", data.x_test) is model
    )
    constant = torch.ones(6)
    model.flat.forward = lambda x: x * constant
    for subject, device, message in [
        (model, "meta", "parameters and buffers"),
        (lambda x: x, "meta", "A function cannot be moved"),
        (model, "gpu", "Device 'gpu' cannot be used"),
        (model, "cuda:99", "cannot be used"),
    ]:
        with pytest.raises(ag.AdvgeomError, match=message):
            ag.audit(subject, data, device=device) if device != "meta" else placed(
                subject, device, data.x_test
            )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_workflows_run_on_a_gpu_and_leave_the_model(tmp_path):
    model, data = prototype_problem()
    there, here = (ag.audit(model, data, out=tmp_path / d, device=d, **QUICK) for d in ("auto", "cpu"))
    torch.testing.assert_close(there.distance("l2"), here.distance("l2"), rtol=0.02, atol=0)
    assert ag.neurons(model, data, layer="head", device="cuda").rows() and model.head.weight.is_cpu
