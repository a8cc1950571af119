"""Time advgeom's functions and commands beside their peers, and print the tables of docs/benchmarks.md.

OPENBLAS_CORETYPE=SkylakeX python benchmarks                    everything but the long cases
OPENBLAS_CORETYPE=SkylakeX python benchmarks 'neighbours/*' '*/tiny'
OPENBLAS_CORETYPE=SkylakeX python benchmarks --long 'LCA*'
"""

import argparse
import os
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import subjects
import torch
from harness import CASES
from threadpoolctl import threadpool_info

TOPICS = sorted(file.stem.removeprefix("time_") for file in Path(__file__).parent.glob("time_*.py"))


def spoken(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument(
    "names", nargs="*", default=["*"], help="patterns for cases, or topics: " + ", ".join(TOPICS)
)
parser.add_argument("--long", action="store_true", help="also match the long cases, which take hours in all")
parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
parser.add_argument("--models", type=Path, default=subjects.FOLDER, help="missing ones are trained into it")
options = parser.parse_args()
subjects.FOLDER, os.environ["ADVGEOM_CACHE_GB"] = options.models.absolute(), "0"

for topic in TOPICS:
    import_module(f"time_{topic}")
chosen = {
    name: case
    for name, case in CASES.items()
    if (options.long or not case.long)
    and any(fnmatchcase(name, pattern) or pattern == case.topic for pattern in options.names)
}
if options.list or not chosen:
    parser.exit(0 if chosen else 1, "\n".join(chosen or ["No case matches. Try --list, or --long."]) + "\n")

kernels = {pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}
print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, OpenBLAS kernels {sorted(kernels)}")
topic = None
for name, case in chosen.items():
    if case.topic != topic:
        print(
            "\n| case | size | time | against | its time | ratio | quality |\n|---|---|--:|---|--:|--:|---|"
        )
    topic = case.topic
    torch.manual_seed(0)
    for row in case.run():
        theirs = (
            [spoken(row.theirs), f"{row.theirs / row.ours:.{1 + (row.theirs < row.ours)}f}"]
            if row.theirs
            else 2 * [""]
        )
        print(
            "|",
            " | ".join([name, row.size, spoken(row.ours), row.against, *theirs, row.note]),
            "|",
            flush=True,
        )
