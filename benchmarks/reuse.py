"""What a second audit saves, in processor time: ResNet-20 against the first CIFAR-10 training images.

python benchmarks/reuse.py resnet20.safetensors
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from resnet20 import resnet20

import advgeom as ag

LAYERS = ["input", "layer1", "layer2", "layer3.0", "layer3.1", "layer3.2", "linear"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--references", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=8)
    options = parser.parse_args()
    model, data, n = resnet20(options.weights), ag.data.load("cifar10"), options.references
    data = replace(data, x_train=data.x_train[:n], y_train=data.y_train[:n])
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"ADVGEOM_CACHE": str(cache := Path(folder, "cache")), "ADVGEOM_CACHE_GB": "8"}
        for name, seed in (("without out", 0), ("first", 0), ("the same again", 0), ("other inputs", 1)):
            out, began = None if name == "without out" else Path(folder, name), time.process_time()
            ag.audit(
                model,
                data,
                out=out,
                samples=options.samples,
                attacks="l2",
                rubbish=0,
                layers=LAYERS,
                seed=seed,
            )
            size = sum(file.stat().st_size for file in cache.glob("*/*"))
            print(
                f"{name}: {time.process_time() - began:.1f} s; the cache holds {size / 1e9:.2f} GB",
                flush=True,
            )
