"""Commands from launch to exit, beside Python importing torch and making the same passes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import peer_attacks
import peer_trace
import subjects
import torch
import users_files
from harness import Row, case, timed
from safetensors.numpy import load_file

import advgeom as ag

HERE = Path(__file__).parent
RESNET = "resnet20:resnet20"
ON_CIFAR = f"{RESNET} --weights @resnet --data cifar10"
BLOCKS = "input,layer1,layer2,layer3.0,layer3.1,layer3.2,linear"
FEW, FEW_OPTIONS = "64 inputs", "--samples 64 --references 10000"
TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


def launch(*arguments, **environment):
    """The wall time of Python with these arguments, and how many kernels it compiled."""
    path = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONPATH": path} | environment
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start, done.stdout.count("data saved to")


@cache
def importing(module):
    return min(launch("-c", f"import {module}")[0] for _ in range(2))


def words(line, out):
    """`@name` in a line is that model's or that data's file, and OUT is `out`."""
    return [users_files.file(w[1:]) if w[0] == "@" else out if w == "OUT" else w for w in line.split()]


def command(size, line, folder=None, **environment):
    with tempfile.TemporaryDirectory() as spare:
        out, counts = Path(folder or spare, "out"), Path(spare, "passes.json")
        seconds, compiled = launch(HERE / "passes.py", counts, *words(line, out), **environment)
        costs = json.loads(counts.read_text())
        stages = longest_stages(out) if line.startswith("audit") else []
    notes = [costs["passes"], f"{costs['peak']:.1f} GB", *stages]
    notes += [f"{compiled} kernels compiled"] if compiled else []
    bare = importing("torch") + costs["bare"]
    return Row(size, seconds - costs["replaying"], "its passes", bare, ", ".join(notes))


def longest_stages(out):
    seconds = Counter(json.loads((out / "summary.json").read_text())["seconds"])
    return [f"{stage.lower()} {spent:.1f} s" for stage, spent in seconds.most_common(2)]


@case("advgeom --help", {"tiny": []})
def helping(_):
    yield Row(
        "", min(launch("-m", "advgeom", "--help")[0] for _ in range(3)), "importing Typer", importing("typer")
    )


@case("advgeom demo", {"digits": []})
def demo(_):
    with tempfile.TemporaryDirectory() as caches:
        for size in ("empty caches", "second run"):
            yield command(size, "demo --out OUT", NUMBA_CACHE_DIR=caches, MPLCONFIGDIR=caches)


LINES = {
    "layers": {"tiny": ("", "@tiny"), "resnet": ("", f"{RESNET} --shape 3,32,32")},
    "train": {
        "tiny": ("1 epoch", "fc --data digits --epochs 1"),
        "fashion": ("1 epoch", "conv --data fashion-mnist --epochs 1"),
    },
    "audit": {
        "tiny": ("4 inputs", "@tiny --data digits --samples 4 --references 200 --rubbish 4"),
        "fashion": ("default", "@fashion --data fashion-mnist"),
        "resnet20": ("200 inputs", f"{ON_CIFAR} --samples 200"),
        "resnet18": ("8 inputs", "timm:resnet18.a1_in1k --data @photos --samples 8"),
        "time": ("30 s allowed", f"{ON_CIFAR} --time 30s"),
        "csv": ("default", "@table --data @table.csv"),
        "trees": ("20 inputs", "users_files:trees --data @table.csv --samples 20"),
        "spatial": (FEW, f"@fashion --data fashion-mnist {FEW_OPTIONS} --spatial 30,3 --corruptions"),
    },
    "harden": {
        "tiny": ("1 epoch", "@tiny --data digits --budget 0.1 --epochs 1 --samples 4"),
        "fashion": ("1 epoch", "@fashion --data fashion-mnist --budget 0.1 --epochs 1 --samples 64"),
    },
    "compare": {
        "tiny": ("4 inputs", "@tiny @mnist-fc --data digits --samples 4 --references 200"),
        "fashion": (FEW, f"@fashion @fashion --data fashion-mnist {FEW_OPTIONS} --budget 0.03"),
    },
    "neurons": {
        "tiny": ("2 neurons", "@tiny --neurons 2 --planes 1 --samples 100"),
        "scenes-768": ("8 neurons", "@scenes-768 --neurons 8 --planes 2 --samples 2000"),
        "depth": ("8 neurons a layer", "@fashion --data fashion-mnist --depth --neurons 8 --samples 2000"),
    },
    "reproduce": {"proximity": ("smoke", "proximity --size smoke")},
}
LONG = {
    "train": {"mnist-fc": ("default", "fc --data mnist"), "mnist": ("default", "conv --data mnist")},
    "neurons": {
        "scenes-768:all": ("default", "@scenes-768"),
        "scenes-2560": ("8 neurons", "@scenes-2560 --neurons 8 --planes 2 --samples 2000"),
        "resnet": ("default", f"{ON_CIFAR} --layer layer2.1"),
    },
    "reproduce": {"selectivity": ("smoke", "selectivity --size smoke")},
}


def plain(name, _, size, line):
    yield command(size, f"{name} {line}" + " --out OUT" * (name != "layers"))


for name, lines in LINES.items():
    case(f"advgeom {name}", lines, LONG.get(name), name)(plain)


@case("advgeom audit", {"onnx": []})
def exported(_):
    """The audit of an ONNX file, beside that of the same network's own file."""
    times = []
    for model in ("@fashion.onnx", "@fashion"):
        with tempfile.TemporaryDirectory() as out:
            line = f"-m advgeom audit {model} --data fashion-mnist {FEW_OPTIONS} --out OUT"
            times.append(launch(*words(line, out))[0])
    yield Row(FEW, times[0], "PyTorch", times[1])


@case("advgeom audit", {"mnist": [16]})
def assembled(name, every):
    """The default audit beside the same job from adv-lib, FAISS and SciPy.

    Their attacks and searches take time in proportion to the inputs, so they run on one in `every`, and
    are scaled up. Left out on their side: start-up, calibration, the boundary, the report, and making the
    confident and rubbish examples. Their check is an unbounded attack and the passes of a random search.
    """
    with tempfile.TemporaryDirectory() as folder:
        yield (ours := command("default", f"audit @{name} --data mnist --out OUT", folder))
        audit = ag.load(Path(folder, "out", "results.safetensors"))
    model, data, parts, near = subjects.model(name), subjects.data(name), {}, []
    x, y = (t[::every] for t in (audit.attacks["l2"].inputs, audit.attacks["l2"].labels))
    for key, adv in audit.attacks.items():
        spent, found = timed(partial(next(iter(peer_attacks.MINIMAL[key].values())), model, x, y, 1000))
        parts[key] = spent * len(adv.inputs) / len(x)
        near.append(adv.distance[::every].mean() / (found - x).flatten(1).norm(p=adv.norm, dim=1).mean())
    unbounded = partial(peer_attacks.pgd_linf, model, x[:32], y[:32], 1.0, steps=100)
    parts["check"] = timed(lambda: [unbounded(), *(model(x[:32]) for _ in range(420))])[0]

    paths = audit.traces.values()
    traced = sum(int(t.traced.sum()) for path in paths for t in (path, *path.controls.values()))
    sets, names = audit.attacks.values(), peer_trace.distinct(next(iter(paths)))
    queries = torch.cat([adv.examples for adv in sets])
    pairs = torch.cat([torch.stack([adv.labels, adv.predicted], 1) for adv in sets]).numpy()
    rows = np.linspace(0, len(queries) - 1, traced // every).astype(int)
    parts["hooks"], references = timed(partial(peer_trace.hooked, model, data.x_train, names))
    search = references, pairs[rows], data.y_train.numpy(), audit.settings["k"]
    parts["trace"] = (
        every * timed(lambda: peer_trace.measures(peer_trace.hooked(model, queries[rows], names), *search))[0]
    )
    note = ", ".join(f"{key} {spent:.0f} s" for key, spent in parts.items())
    note += f"; distances {min(near):.2f} to {max(near):.2f}"
    yield Row("default, against peers", ours.ours, "adv-lib, FAISS, SciPy", sum(parts.values()), note)


@case(
    "workers",
    long={
        "resnet": [f"{ON_CIFAR} --samples 100 --references 5000 --layers {BLOCKS}"],
        "resnet:200": [f"{ON_CIFAR} --samples 200 --layers {BLOCKS}"],
        "mnist": ["@mnist --data mnist"],
    },
)
def workers(_, line):
    """An audit by two workers beside one by a single worker, each with one thread."""
    single = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    times, stored = [], []
    for launcher in (f"{TORCHRUN} --nproc-per-node 2", ""):
        with tempfile.TemporaryDirectory() as out:
            arguments = words(f"{launcher} -m advgeom audit {line} --out OUT", out)
            times.append(launch(*arguments, **single, GLOO_SOCKET_IFNAME="lo")[0])
            stored.append({k: v.tobytes() for k, v in load_file(Path(out, "results.safetensors")).items()})
    yield Row("two workers", times[0], "one", times[1], "equal" if stored[0] == stored[1] else "different")


@case("reuse", long={"resnet": [8, 10_000]})
def reuse(name, n, references):
    """Audits that find the work of earlier ones, beside one that saves nothing."""
    data = subjects.data(name)
    data = replace(data, x_train=data.x_train[:references], y_train=data.y_train[:references])
    options = {"samples": n, "attacks": "l2", "rubbish": 0, "layers": BLOCKS.split(",")}
    audit = partial(ag.audit, subjects.model(name), data, **options)
    spent = timed(audit)[0]
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, ADVGEOM_CACHE=f"{folder}/cache", ADVGEOM_CACHE_GB="8"),
    ):
        for size, seed in (("first", 0), ("the same again", 0), ("other inputs", 1)):
            seconds = timed(partial(audit, out=Path(folder, size), seed=seed), 1e-9)[0]
            held = sum(file.stat().st_size for file in Path(folder, "cache").glob("*"))
            yield Row(size, seconds, "without out", spent, f"the cache holds {held / 1e9:.2f} GB")
