"""The audit of an ONNX file, from loading it on, beside that of the same model in PyTorch."""

import tempfile
import warnings
from pathlib import Path

import subjects
import torch
from harness import Row, case, timed

import advgeom as ag


@case(
    "ONNX audit",
    {"mnist-fc": [500, 5000], "mnist": [100, 3000]},
    {"resnet": [16, 2000], "transformer": [200, 10_000]},
)
def auditing(name, samples, references):
    """The file is fixed to batches of one, as most exports are, which is the slowest case for the judge."""
    model, data = subjects.model(name), subjects.data(name)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        file = Path(folder, "model.onnx")
        torch.onnx.export(model, (data.x_test[:1],), file, verbose=False)
        ag.audit(file, data, samples=2, references=100, effort=0.1, rubbish=0)  # loads libraries and kernels
        options = {"samples": samples, "references": references}
        (theirs, plain), (ours, result) = (
            timed(lambda m=m: ag.audit(m, data, **options)) for m in (model, file)
        )
    ratios = [
        f"{norm} {adv.summary()['median_distance'] / plain.attacks[norm].summary()['median_distance']:.3f}"
        for norm, adv in result.attacks.items()
    ]
    yield Row(
        f"{samples:,} inputs", ours, "PyTorch", theirs, f"ratio of median distances: {', '.join(ratios)}"
    )
