"""What the processes of the fault tests do."""

import math
import multiprocessing
import os
import resource
import signal
import threading
import time
from contextlib import nullcontext
from datetime import timedelta
from itertools import count

import pytest
import torch
from prototypes import prototype_problem
from torch import distributed, nn

import advgeom as ag
from advgeom.attacks import run
from advgeom.core.storage import write_atomically
from advgeom.manifold import Trace, neighbourhoods
from advgeom.response import fits
from advgeom.runtime import folder
from advgeom.runtime.runner import Job, Runner
from advgeom.runtime.workers import from_leader
from advgeom.workflows import Audit, Comparison, Neurons
from advgeom.workflows.audit import partial
from advgeom.workflows.evaluation.plan import Plan

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["advgeom.workflows", "advgeom.report", "pytest", "scipy.optimize"])
QUICK = {"samples": 12, "effort": 0.1, "batch_size": 4, "k": 3}


def job(kind, out):
    """Small, but in several chunks of each sort."""
    model, data = prototype_problem(per_class=20)
    if kind == "audit":
        return ag.audit(model, data, out=out, attacks="l2,linf", rubbish=2, **QUICK | {"batch_size": 6})
    if kind == "compare":
        models = [model, nn.Sequential(nn.Tanh(), nn.Hardtanh(), model)]
        return ag.compare(models, data, out=out, references=0, **QUICK | {"samples": 3})
    if kind == "neurons":
        return ag.neurons(model, data, out=out, layer="head", planes=4)
    neighbourhoods.LEAST_SHARE = 8  # Only child processes get here.
    with folder.running(out, False):  # so little memory that the references come in blocks
        x, y = data.x_test[1::10], (data.y_test[1::10] + 1) % 3
        path = ag.trace(model, x, labels=y, reference=(data.x_train, data.y_train), k=3, memory=600)
        folder.write(out, path)
    return path


def child(kind, out, at_write=lambda number: None):
    """Does the job, and adds a byte to OUT.log for each file that it starts to write."""
    torch.set_num_threads(1)
    run.CHUNK_VALUES, fits.SHARED_PLANES = 1, 8
    partial.LONG = math.inf  # The tests count the files that are written.
    Plan.of = lambda *_: Plan(checked=2, check_effort=0.1)
    for result_class in (Audit, Comparison, Neurons, Trace):
        result_class.page = lambda result: "a page"
    numbers, fsync = count(1), os.fsync

    def watched(file):
        with out.with_suffix(".log").open("a") as log:
            log.write(os.environ.get("RANK", "."))
        at_write(next(numbers))
        fsync(file)

    os.fsync = watched
    job(kind, out)


def killed(kind, out, write):
    child(kind, out, lambda number: number == write and os.kill(os.getpid(), signal.SIGKILL))


def cramped(kind, out, size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    with pytest.raises(OSError, match=out.name):
        child(kind, out)


def worker(kind, out, rank, store):
    os.environ |= {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(store), 2), rank=rank, world_size=2
    )
    with ag.workers() as leads:
        assert leads == (rank == 0)
        if kind != "mismatch":
            return child(kind, out)
        assert from_leader(lambda: (rank, "plan")) == (0, "plan")
        model, data = prototype_problem()
        with pytest.raises(ag.AdvgeomError, match="The workers differ"):
            ag.attack(model, data.x_test + rank / 1000, data.y_test, ag.attacks.PGD(0.1, steps=1))


def slow_worker(rank, store):
    """One chunk takes longer than the user's own group would wait, and runs a job of its own."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(store), 2), rank=rank, world_size=2
    )
    distributed.group.WORLD.set_timeout(timedelta(seconds=0.1))
    with ag.workers():
        runner = Runner.current()
        inner = Job(title="inner", parts=[1, 2], compute=abs, key=tuple, seed=0)

        def compute(seconds):
            time.sleep(seconds)
            return sum(runner.map(inner))

        slow = Job(title="slow", parts=[0.5], compute=compute, key=tuple, seed=0)
        seen = []
        assert runner.map_together([slow, inner], lambda *chunk: seen.append(chunk)) == [[3], [1, 2]]
        assert sorted(seen) == [(0, 0.5, 3), (1, 1, 1), (1, 2, 2)]
    assert distributed.is_initialized()


def killed_writing(path, held=None):
    """Dies while it writes `path`, inside `resumable(held)` if that is given."""
    os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
    with ag.resumable(held) if held else nullcontext():
        write_atomically(path, "lost")


def finish(*calls):
    """Runs each (function, *arguments) in a process of its own, and returns the exit codes."""
    processes = [PROCESSES.Process(target=call[0], args=call[1:], daemon=True) for call in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
    return [process.exitcode for process in processes]


def hold(out, holding):
    with ag.resumable(out):
        holding.set()
        threading.Event().wait()
