"""Time advgeom's functions and commands beside their peers.

python benchmarks                               everything but the long cases
python benchmarks 'neighbours/*' '*/tiny'       the cases that match
python benchmarks --long --no-avx512 'LCA*'     long ones too, as on a processor without AVX-512
python benchmarks --publish                     writes results.csv, and the tables of docs/benchmarks.md
"""

import argparse
import os
import subprocess
import sys
import traceback
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import record
import subjects
import torch
from harness import CASES

HERE = Path(__file__).parent
TOPICS = sorted(file.stem.removeprefix("time_") for file in HERE.glob("time_*.py"))
# Each library reads its variable when it is loaded, so these need a new process.
WITHOUT_AVX512 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "FAISS_OPT_LEVEL": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+popcnt",
}
# `--publish` repeats these cases without AVX-512. They are those whose kernels differ by processor.
REPEATED = [
    "PGD/[ft]*",
    "Minimal-l2/mnist",
    "neighbours/fashion:relu1",
    "trace/fashion",
    "LCA/*-768",
    "ConvLCA/fashion",
    "advgeom demo/*",
    "advgeom audit/resnet*",
]


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("names", nargs="*", help="patterns for cases, or topics: " + ", ".join(TOPICS))
    parser.add_argument("--long", action="store_true", help="also match the long cases, which take hours")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--no-avx512", action="store_true", help="hold every library to AVX2")
    parser.add_argument("--out", type=Path, help="also add the rows to this CSV file")
    parser.add_argument("--publish", action="store_true", help="run both ways, and renew the manual's tables")
    parser.add_argument(
        "--models", type=Path, default=subjects.FOLDER, help="missing ones are trained into it"
    )
    return parser.parse_args()


def choose(patterns, long):
    for topic in TOPICS:
        import_module(f"time_{topic}")
    return {
        name: case
        for name, case in CASES.items()
        if (long or not case.long)
        and any(fnmatchcase(name, pattern) or pattern == case.topic for pattern in patterns or ["*"])
    }


def run(cases, out):
    """Print and keep the rows of every case, and return the names of those that failed."""
    machine, failed = record.machine(), []
    print(", ".join(f"{key} {value}" for key, value in machine.items()), record.HEADER, sep="\n\n")
    for name, case in cases.items():
        torch.manual_seed(0)
        try:
            for row in case.run():
                entry = record.entry(name, row) | machine
                print(record.markdown(entry), flush=True)
                if out:
                    record.append(out, entry)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    return failed


def again(arguments, **environment):
    return subprocess.call([sys.executable, HERE, *arguments], env=os.environ | environment)


def publish(models):
    record.RESULTS.unlink(missing_ok=True)
    common = ["--models", models, "--out", record.RESULTS]
    failures = again(common), again([*common, *REPEATED], **WITHOUT_AVX512)
    record.renew_page()
    return max(failures)


def main():
    options = parse_options()
    if options.publish:
        return publish(options.models)
    if options.no_avx512:
        return again([word for word in sys.argv[1:] if word != "--no-avx512"], **WITHOUT_AVX512)
    subjects.FOLDER, os.environ["ADVGEOM_CACHE_GB"] = options.models.absolute(), "0"
    if not (cases := choose(options.names, options.long)):
        return "No case matches. Try --list, or --long."
    if options.list:
        return print("\n".join(cases))
    failed = run(cases, options.out)
    return f"These cases failed: {', '.join(failed)}" if failed else 0


sys.exit(main())
