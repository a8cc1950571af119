"""`advgeom compare`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import advgeom
from advgeom.cli import options, pipeline, terminal

if TYPE_CHECKING:
    from advgeom.workflows import Comparison


def compare(
    models: Annotated[
        list[str], Argument(metavar="MODEL MODEL...", help="As in audit. The first is the baseline.")
    ],
    data: options.Data,
    weights: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A factory's state dict. Repeat it for each model.")
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    shape: options.Shape = None,
    classes: options.Classes = None,
    label: options.Label = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    samples: Annotated[
        int | None, Option(help="Test inputs to compare on.  [default: 500, or 100 for large models]")
    ] = None,
    effort: options.Effort = 1,
    confidence: Annotated[
        float, Option(help="The calibrated probability that sign descent must reach.")
    ] = 0.9,
    bounds: options.AutoBounds = "auto",
    levels: options.Levels = None,
    references: options.References = None,
    k: options.Neighbours = None,
    output: options.Output = None,
    batch_size: options.BatchSize = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
    fail_if_worse: Annotated[
        bool,
        Option(
            "--fail-if-worse",
            help="Exit with 3 if a model is easier to fool than the first, or a check is unreliable.",
        ),
    ] = False,
) -> None:
    """Say whether a change made a classifier more robust."""
    out = options.folder(out, "advgeom-compare", overwrite)
    job = partial(
        advgeom.compare,
        models,
        data,
        weights=weights,
        **options.reading(mean, std, shape, label),
        classes=classes,
        out=out,
        overwrite=overwrite,
        samples=samples,
        effort=effort,
        confidence=confidence,
        bounds=options.auto_bounds(bounds),
        levels=levels,
        references=references,
        k=k,
        output=options.index_or_name(output),
        batch_size=batch_size,
        device=device,
        seed=seed,
    )
    pipeline.run(job, _show, out, as_json, (lambda result: result.shortfalls()) if fail_if_worse else None)


def _show(result: "Comparison") -> None:
    from advgeom.report.words import percent, size
    from advgeom.workflows.compare.page import MEASURES, verdicts

    for verdict in verdicts(result):
        terminal.say(f"{verdict.claim} {verdict.detail}")
    rows = [
        (
            name,
            "passed" if row["reliable"] else "UNRELIABLE",
            percent(row["accuracy"]),
            *(size(row["attacks"][key]["median_distance"]) for key in MEASURES),
        )
        for name, row in result.summary()["models"].items()
    ]
    terminal.table(("model", "check", "accuracy", *MEASURES.values()), rows, right=range(2, 8))
