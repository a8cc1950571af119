"""The bare cost of a job: count its passes through models, then time as many on the plain models.

python benchmarks/passes.py FILE ARGUMENTS...    runs `advgeom ARGUMENTS...`, and writes its costs there
"""

import json
import math
import random
import re
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

CALL = nn.Module.__call__


def resident(field="VmHWM"):
    """This process's peak memory in GB, or with "VmRSS" its present memory, as Linux counts them."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


class Stop(BaseException):
    """Ends a pass at the layer where the job ended it."""


class Passes:
    """A pass is an outermost call of a module. One of a faster stand-in counts as one of its original."""

    def __init__(self):
        self.calls, self.models, self.batches = Counter(), {}, {}

    def __str__(self):
        return f"{sum(rows * count for (_, rows, *_), count in self.calls.items()):,} passes"

    @contextmanager
    def counting(self, limit=math.inf):
        self.calls, depth, entered, kinds = Counter(), 0, 0, {}

        def call(module, *arguments, **options):
            nonlocal depth, entered
            depth, entered = depth + 1, entered + 1 if depth else 1
            try:
                if entered > limit:
                    raise Stop
                return CALL(module, *arguments, **options)
            finally:
                depth -= 1
                if not depth and arguments and torch.is_tensor(x := arguments[0]):
                    if module not in kinds:  # an original is always called before its stand-in
                        kinds[module] = type(module), *(w.shape for w in module.parameters() if w.ndim > 1)
                    self.models.setdefault(key := (kinds[module], x.shape[1:]), module)
                    if len(x) > len(self.batches.get(key, ())):
                        self.batches[key] = x.detach().clone(memory_format=torch.contiguous_format)
                    by = torch.is_grad_enabled() and ("input" if x.requires_grad else "weights")
                    self.calls[key, len(x), by, entered] += 1

        with patch.object(nn.Module, "__call__", call):
            yield

    def replay(self, patience=0.4):
        """The time of those passes. Beyond `patience` seconds, it is scaled up from a random draw."""
        calls, spent, drawn = list(self.calls.elements()), Counter(), Counter()
        random.Random(0).shuffle(calls)
        for call in calls:
            kind = call[0], call[1].bit_length(), *call[2:]  # passes of about one cost
            if kind not in drawn or spent.total() < patience:
                if kind not in drawn:
                    self._time(*call)
                spent[kind] += self._time(*call)
                drawn[kind] += call[1]
        kinds = (((key, rows.bit_length(), *rest), rows) for key, rows, *rest in calls if rows)
        return sum(rows * spent[kind] / drawn[kind] for kind, rows in kinds)

    def _time(self, key, rows, by, modules):
        model, x = self.models[key], self.batches[key][:rows].clone().requires_grad_(by == "input")
        model.requires_grad_(by == "weights").eval()
        with Passes().counting(modules), torch.set_grad_enabled(bool(by)):
            start = time.perf_counter()
            with suppress(Stop):
                if (output := tree_leaves(model(x))[0]).requires_grad:
                    output.sum().backward()
            return time.perf_counter() - start


if __name__ == "__main__":
    from advgeom.cli import main

    passes = Passes()
    try:
        with passes.counting():
            main(sys.argv[2:])
    finally:
        ended, peak = time.perf_counter(), resident()
        facts = {"passes": str(passes), "peak": peak, "bare": passes.replay()}
        Path(sys.argv[1]).write_text(json.dumps(facts | {"replaying": time.perf_counter() - ended}))
