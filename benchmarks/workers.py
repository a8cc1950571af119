"""An audit by one worker and by two, each with one thread, and whether their results are the same.

python benchmarks/workers.py conv.safetensors --data mnist
python benchmarks/workers.py --runs apart conv.safetensors --data mnist

"apart" is two unrelated processes that each do the whole audit: what the machine allows two workers at best.
Every other argument goes to `advgeom audit`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
LAUNCHES = {"one": [""], "two": [f"{TORCHRUN} --nproc-per-node 2"], "apart": ["", ""]}
THREADS = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def timed(name, arguments, folder):
    """Wall time from the launch to the last exit. No work is reused."""
    environment = os.environ | THREADS | {"ADVGEOM_CACHE_GB": "0", "GLOO_SOCKET_IFNAME": "lo"}
    began, processes = time.perf_counter(), []
    for i, launch in enumerate(LAUNCHES[name]):
        out = ["--overwrite", "--out", folder / f"{name}{i}"]
        command = [sys.executable, *launch.split(), "-m", "advgeom", "audit", *arguments, *out]
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
    if any(process.wait() for process in processes):
        sys.exit(f"The run {name!r} failed.")
    return time.perf_counter() - began


def same(first, second):
    """Every stored tensor, bit for bit."""
    from safetensors.numpy import load_file

    a, b = (load_file(folder / "results.safetensors") for folder in (first, second))
    return a.keys() == b.keys() and all(a[name].tobytes() == b[name].tobytes() for name in a)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", default="one,two", help="some of one, two and apart")
    parser.add_argument("--folder", type=Path, default=Path("advgeom-workers"))
    options, rest = parser.parse_known_args()
    for run in options.runs.split(","):
        seconds = timed(run, rest, options.folder)
        stages = json.loads((options.folder / f"{run}0/summary.json").read_text())["seconds"]
        outside = seconds - sum(stages.values())
        print(f"{run}: {seconds:.1f} s, of which {outside:.1f} s outside the stages {stages}")
    if all((options.folder / name).exists() for name in ("one0", "two0")):
        print("Equal results:", same(options.folder / "one0", options.folder / "two0"))
