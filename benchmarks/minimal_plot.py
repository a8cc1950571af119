"""Draw the JSON lines that minimal.py prints: python benchmarks/minimal_plot.py RUNS.jsonl FIGURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

runs = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
models, norms = (list(dict.fromkeys(run[key] for run in runs)) for key in ("model", "norm"))
figure = Figure((3 * len(norms), 2.2 * len(models)), layout="constrained")
for model, row in zip(models, figure.subplots(len(models), len(norms), squeeze=False), strict=True):
    for norm, axes in zip(norms, row, strict=True):
        here = [run for run in runs if (run["model"], run["norm"]) == (model, norm)]
        for attack in dict.fromkeys(run["attack"] for run in here):
            points = [(run["seconds"], run["mean"]) for run in here if run["attack"] == attack]
            axes.plot(*zip(*points, strict=True), "o-", markersize=3, label=attack)
        least = min(run["mean"] for run in here)
        top = min(2 * least, max(run["mean"] for run in here))  # worse points leave the panel
        margin = (top - least) / 15
        axes.set(xscale="log", ylim=(least - margin, top + margin))
        axes.set_title(f"{model}, {norm}", size=10)
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.legend(fontsize=8, frameon=False)
figure.supxlabel("seconds")
figure.supylabel("mean distance")
figure.savefig(sys.argv[2], dpi=90)
