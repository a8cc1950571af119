"""Processor time and peak memory of a trace against any number of references that stay on disk.

python benchmarks/references.py mnist-conv.safetensors --examples 200 --references 300000
"""

import time

import torch
from trace_common import load, parser
from trace_scale import resident

import advgeom as ag


def batches(data, n):
    """The training images, shifted by a further pixel each time that they run out."""
    for rows in torch.arange(n).split(1000):
        lap, rows = int(rows[0]) // len(data.y_train), rows % len(data.y_train)
        yield data.x_train[rows].roll(((lap + 1) % 3 - 1, (lap // 3 + 1) % 3 - 1), (2, 3)), data.y_train[rows]


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--references", type=int, default=30_000)
    options = arguments.parse_args()
    model, data, adv = load(options)
    ag.trace(model, adv, reference=batches(data, 2000), layers="input", k=5)  # loads the kernels
    began = time.process_time()
    ag.trace(model, adv, reference=batches(data, options.references), layers=options.layers, k=options.k)
    print(
        f"{options.references:,} references: {time.process_time() - began:.1f} s, {resident('VmHWM'):.2f} GB"
    )
