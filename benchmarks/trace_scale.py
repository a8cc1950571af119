"""The time and the whole process's peak memory for one trace of every layer.

python benchmarks/trace_scale.py cifar-vgg.safetensors --data cifar10 --budget 0.03
python benchmarks/trace_scale.py mnist-conv.safetensors --audit
"""

import re
import time
from pathlib import Path

from trace_common import load, parser

import advgeom as ag


def resident(field):
    """Gigabytes, as Linux counts them."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument(
        "--audit", action="store_true", help="add minimal attacks in three norms, and rubbish"
    )
    options = arguments.parse_args()
    model, data, adv = load(options)
    sets = {"pgd": adv}
    if options.audit:
        sets |= {p: ag.attack(model, adv.inputs, adv.labels, ag.attacks.Minimal(norm=p)) for p in (0, 1, 2)}
        sets["rubbish"] = ag.rubbish(model, like=data.x_train, n=options.examples)
    reference = data.x_train, data.y_train
    del data  # the other test images are no part of the job
    before, start = resident("VmRSS"), time.perf_counter()
    paths = ag.trace(model, sets, reference=reference, layers=options.layers, k=options.k)
    seconds = time.perf_counter() - start
    traced = sum(int(t.traced.sum()) for path in paths.values() for t in (path, *path.controls.values()))
    print(
        f"{traced} examples and controls, {len(paths['pgd'].layers)} layers, {len(reference[0])} references: "
        f"{seconds:.1f} s; peak memory {resident('VmHWM'):.2f} GB, of which {before:.2f} GB before the trace"
    )
